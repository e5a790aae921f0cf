"""Sequence parallelism: under `shard_map`, a mesh axis splits the time axis, and devices exchange what they need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxattn.ops.blocks import contract

State = Float[Array, "batch heads key value"]
# What a part does to the state that enters it: a matrix, or a factor for each row of the state or for all.
Transition = Float[Array, "batch heads key key"] | Float[Array, "batch heads #key"]


@dataclasses.dataclass(frozen=True)
class SequenceShard:
    """One device's part of each sequence."""

    axis: str
    segment_ids: Int[Array, "batch whole"]  # every device has all of them

    @property
    def count(self) -> int:
        return lax.axis_size(self.axis)

    @property
    def length(self) -> int:
        return self.segment_ids.shape[1] // self.count

    @property
    def start(self) -> Int[Array, ""]:
        return lax.axis_index(self.axis) * self.length

    def own(self, sequences: PyTree) -> Any:
        """Returns this device's part of whole sequences."""
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, self.start, self.length, axis=1), sequences)

    def whole(self, part: PyTree) -> Any:
        """Returns the whole sequences, gathered from every device's part."""
        return lax.all_gather(part, self.axis, axis=1, tiled=True)

    def halo(self, part: Shaped[Array, "batch time ..."], size: int) -> Shaped[Array, "batch size ..."]:
        """Returns the `size` tokens just before this device's part, with zeros before the sequence's start."""
        halo = part[:, :0]
        for hop in range(1, self.count):
            missing = size - halo.shape[1]
            if not missing:
                break
            routes = [(source, (source + hop) % self.count) for source in range(self.count)]
            sender_is_earlier = lax.axis_index(self.axis) >= hop
            received = lax.ppermute(part[:, -missing:], self.axis, routes)
            halo = jnp.concatenate([jnp.where(sender_is_earlier, received, 0), halo], axis=1)
        pad_widths = [(0, 0)] * part.ndim
        pad_widths[1] = size - halo.shape[1], 0
        return jnp.pad(halo, pad_widths)

    def entering_state(self, transition: Transition, written: State) -> State:
        """Returns the state at the start of this device's part.

        Each part turns a state `S` into `transition @ S + written`, and the first starts from zero.
        """

        def pass_on(state: State, part: tuple[Transition, State]) -> tuple[State, State]:
            transition, written = part
            is_matrix = transition.ndim == 4
            carried = contract("bhij,bhjv->bhiv", transition, state) if is_matrix else transition[..., None] * state
            return carried + written, state

        all_parts = lax.all_gather((transition, written), self.axis)
        _, entering = lax.scan(pass_on, jnp.zeros_like(written), all_parts)
        return entering[lax.axis_index(self.axis)]


def keys_in_reach(
    keys: PyTree, segment_ids: Int[Array, "batch time"] | None, shard: SequenceShard | None, window: int | None = None
) -> tuple[Any, dict[str, Any]]:
    """Returns the keys that this device's queries can reach, and the ops' keywords that place the queries there."""
    if shard is None:
        return keys, {"segment_ids": segment_ids}
    if window is None or window > shard.length * (shard.count - 1):
        return shard.whole(keys), {"segment_ids": shard.segment_ids, "q_offset": shard.start}
    reach = window - 1
    padded = jnp.pad(shard.segment_ids, [(0, 0), (reach, 0)], constant_values=-1)
    segment_ids = lax.dynamic_slice_in_dim(padded, shard.start, reach + shard.length, axis=1)
    keys = jax.tree.map(lambda x: jnp.concatenate([shard.halo(x, reach), x], axis=1), keys)
    return keys, {"segment_ids": segment_ids, "q_offset": reach}

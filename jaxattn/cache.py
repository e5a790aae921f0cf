"""What a model keeps between the calls of `extend`."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Int, PyTree

from jaxattn.errors import InputError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    lengths: Int[Array, " batch"]  # the tokens that each row has seen, however few of them a layer keeps
    layers: tuple[PyTree, ...]
    max_length: int | None = dataclasses.field(metadata={"static": True})  # None is no limit

    def check_room(self, real: Bool[Array, "batch time"]) -> None:
        if self.max_length is None:
            return
        needed = (self.lengths + real.sum(1)).max()
        if not isinstance(needed, jax.core.Tracer) and needed > self.max_length:
            raise InputError(f"a row would have {needed} tokens, but the cache has max_length={self.max_length}")

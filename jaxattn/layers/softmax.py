"""What every kind of softmax attention shares: a token leaves entries, and later queries read them."""

import abc
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn import ops
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, Mixer
from jaxattn.layers.parts import projection_flops

PerHead = Float[Array, "batch time _ _"]
# The keys, then the values. One array may be both.
Entries = tuple[PerHead, ...]


def store(
    cache: Entries, entries: Entries, slots: Int[Array, "batch time"], keep: Bool[Array, "batch time"]
) -> Entries:
    """Writes the entries to `keep` into their slots. A slot past the end is dropped."""
    rows, slots = jnp.arange(len(slots))[:, None], jnp.where(keep, slots, cache[0].shape[1])
    return tuple(old.at[rows, slots].set(new, mode="drop") for old, new in zip(cache, entries, strict=True))


class SoftmaxMixer(Mixer):
    config: Any
    dtype: jnp.dtype
    scale: float
    entry_shapes: tuple[tuple[int, int], ...]  # heads and channels
    # For one query and one entry, over all heads.
    score_flops: int
    value_flops: int

    @abc.abstractmethod
    def project(self, x: Activations, context: Context) -> tuple[PerHead, Entries]:
        """Each token's query and entries."""

    @abc.abstractmethod
    def finish(self, out: PerHead, x: Activations) -> Activations: ...

    def attend(self, q: PerHead, entries: Entries, **keywords: Any) -> Any:
        return ops.attention(q, entries[0], entries[-1], scale=self.scale, **keywords)

    def read(self, q: PerHead, entries: Entries, x: Activations, context: Context) -> PerHead:
        """Attention over a whole sequence, under this mixer's mask."""
        return self.attend(q, entries, segment_ids=context.segment_ids, backend=self.config.backend)

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        return self.finish(self.read(*self.project(x, context), x, context), x), {}

    def first_token_mass(self, x: Activations, context: Context) -> Float[Array, "batch time heads"]:
        # With values of one at the first token and zero elsewhere, the output is that token's weight.
        q, entries = self.project(x, context)
        values = jnp.broadcast_to((context.positions == 0)[..., None, None], entries[-1].shape).astype(q.dtype)
        return self.read(q, (entries[0], values), x, context)[..., 0]

    def empty(self, batch: int, slots: int) -> Entries:
        return tuple(jnp.zeros((batch, slots, *shape), self.dtype) for shape in self.entry_shapes)

    def init_cache(self, batch: int, max_length: int) -> Any:
        return self.empty(batch, max_length)

    def extend(self, x: Activations, context: Context, cache: Any) -> tuple[Activations, Any]:
        q, entries = self.project(x, context)
        cache = store(cache, entries, context.positions, context.real)
        return self.finish(self.attend(q, cache, q_offset=context.positions[:, 0]), x), cache

    def tokens_read(self, lengths: Any) -> Any:
        """By a query whose document has that many tokens so far."""
        return lengths

    def forward_flops(self, lengths: Lengths) -> Flops:
        return projection_flops(self) + (self.score_flops + self.value_flops) * self.tokens_read(lengths)

    def decode_score_flops(self, length: int) -> float:
        return self.score_flops * float(self.tokens_read(length))

    def token_bytes(self, entry_bytes: int) -> int:
        return sum(map(math.prod, self.entry_shapes)) * entry_bytes

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return int(self.tokens_read(length)) * self.token_bytes(entry_bytes)

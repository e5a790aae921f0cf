"""What the caches of all layers, and of a whole model, have in common: how many tokens each sequence has seen."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxattn.errors import InputError
from jaxattn.layers.mixer import Activations, SeqLengths
from jaxattn.layers.segments import padding
from jaxattn.ops.checks import check_shapes
from jaxattn.ops.sharding import spec_of

Counts = Int[Array, " batch"]
Real = Bool[Array, "batch time"]


class BaseCache(struct.PyTreeNode):
    """An immutable pytree, in which every array leads with the batch axis.

    Attributes:
        lengths: How many tokens each sequence has seen.
        written: How many of them its arrays hold. It differs from `lengths` only after a caller has changed that.
        max_length: The most tokens that it has room for. None is no limit.
        can_truncate: Whether lowering `lengths` takes the last tokens back. It does if each token has a slot of its
            own. A ring has overwritten older tokens, and a state has mixed the last tokens with all the others.
    """

    lengths: Counts
    written: Counts
    max_length: int | None = struct.field(pytree_node=False)
    can_truncate: bool = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, batch: int, max_length: int | None, can_truncate: bool = False, **arrays: Any) -> Self:
        """Returns a cache that has seen no token, with these arrays in the subclass's fields."""
        # Two arrays, since one that is in a pytree twice can't be donated.
        lengths = jnp.zeros(batch, jnp.int32)
        written = jnp.zeros(batch, jnp.int32)
        return cls(lengths=lengths, written=written, max_length=max_length, can_truncate=can_truncate, **arrays)

    def advance(self, y: Activations, seq_lengths: SeqLengths) -> tuple[Activations, Self]:
        """Returns the results of a layer's `extend`: its output `y`, and the cache with the real tokens counted."""
        real = padding(y, seq_lengths) >= 0
        cache = self.counting(real.sum(1, dtype=jnp.int32))
        is_wrong = real & ~self.can_serve(jnp.arange(y.shape[1]))
        return jnp.where(is_wrong[..., None], jnp.nan, y), cache

    def counting(self, new_tokens: Counts) -> Self:
        """Returns the cache with so many more tokens counted."""
        self.check_next(new_tokens)
        lengths = self.lengths + new_tokens
        return self.replace(lengths=lengths, written=jnp.where(self._is_intact, lengths, self.written + new_tokens))

    def check_next(self, new_tokens: Counts) -> None:
        """Raises unless the cache can take so many more tokens. Under `jit` nothing can raise: see `can_serve`."""
        lengths = self.lengths + new_tokens
        if isinstance(lengths, jax.core.Tracer):
            return
        if not self._is_intact.all():
            changed = f"the cache's lengths were changed from {self.written.tolist()} to {self.lengths.tolist()}"
            if self.can_truncate:
                raise InputError(f"{changed}, but they can only be lowered, and not below 0")
            raise InputError(
                f"{changed}, but a window, a block or a recurrent state can't give tokens back; "
                "to roll back, keep the earlier cache and extend it by the tokens that you accept"
            )
        if self.max_length is not None and lengths.max() > self.max_length:
            raise InputError(
                f"a sequence would have {lengths.max()} tokens, but the cache has max_length={self.max_length}"
            )

    def can_serve(self, offsets: Int[Array, "*#batch time"]) -> Real:
        """Says whether the tokens at these offsets from `lengths` get the right output. The others are to get NaN."""
        is_intact = self._is_intact[:, None]
        if self.max_length is None:
            return is_intact
        return is_intact & (self.lengths[:, None] + offsets < self.max_length)

    @property
    def _is_intact(self) -> Bool[Array, " batch"]:
        if self.can_truncate:
            return (self.lengths >= 0) & (self.lengths <= self.written)
        return self.lengths == self.written


def cache_for[Cache](x: Activations, cache: Cache) -> Cache:
    """Checks that the cache has the batch of `x`. On a mesh with explicit axes, splits its batch as that of `x` is."""
    check_shapes(x=(x, "batch time width"))
    batch = len(jax.tree.leaves(cache)[0])
    if batch != len(x):
        raise ValueError(f"the cache is for batch = {batch}, but x has {len(x)}")
    batch_axes = spec_of(x)[0]
    if not batch_axes:
        return cache

    def split(array: Array) -> Array:
        spec = jax.P(batch_axes, *spec_of(array)[1:])
        return jax.sharding.reshard(array, jax.typeof(x).sharding.update(spec=spec))

    return jax.tree.map(split, cache)

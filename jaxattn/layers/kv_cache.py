"""The KV cache: what softmax attention keeps of each token in order to decode."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxattn.layers.cache import BaseCache, Real
from jaxattn.layers.parts import PerHead
from jaxattn.layers.segments import Positions
from jaxattn.ops.sharding import sharded_like

# The keys, then the values. Latent attention has one array that is both.
KeysValues = tuple[PerHead, ...]


class KVCache(BaseCache):
    """Slot `p` of `kv` holds the token at position `p`. A window's is a ring, where that is slot `p % slots`.

    A layer that follows another's keys and values has none of its own, and only counts its tokens.
    """

    kv: KeysValues
    # What some layers keep beside it: the tokens that outlast a window, an indexer's keys, or compressed entries.
    extra: tuple[Any, ...]


class CacheUpdate(NamedTuple):
    """The next tokens, and the cache before and after they were written. Neither cache counts them yet."""

    before: KVCache
    after: KVCache
    new_kv: KeysValues
    positions: Positions
    real: Real


def write(old: KeysValues, new: KeysValues, slots: Int[Array, "batch time"], keep: Real) -> KeysValues:
    """Puts the tokens to `keep` into their slots. A slot past the end is dropped."""
    slots = jnp.where(keep, slots, old[0].shape[1])
    put = jax.vmap(lambda cached, slots, tokens: cached.at[slots].set(tokens, mode="drop"))
    return tuple(put(sharded_like(cached, tokens), slots, tokens) for cached, tokens in zip(old, new, strict=True))

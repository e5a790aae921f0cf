"""Attention for one query a sequence, as in a decoding step. It reads the keys where they lie in the cache."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxattn.ops.attention.call import AttentionCall
from jaxattn.ops.blocks import contract
from jaxattn.ops.documents import zero_unless
from jaxattn.ops.hardware import platform_of
from jaxattn.ops.softmax import Partial, capped, masked_softmax, merged

_TILE = 256  # keys


def attend(call: AttentionCall) -> Partial:
    """Returns the attention over the keys alone, to which the caller adds any sink logits."""
    # Only the device knows how many tiles are filled, and a GPU would stop at each of them to tell the host.
    if platform_of(call.q) == "cpu" and call.k.shape[1] > _TILE:
        return _over_visible_tiles(call)
    return _over_all_keys(call)


def _over_all_keys(call: AttentionCall) -> Partial:
    call = call.without_padding()
    return _over(call, call.k.swapaxes(1, 2), call.v.swapaxes(1, 2), jnp.arange(call.k.shape[1]))


@jax.custom_jvp
def _over_visible_tiles(call: AttentionCall) -> Partial:
    """Skips the empty end of the cache, and copies only a tile of it at a time."""
    keys = call.k.shape[1]

    def over_tile(number: int | Int[Array, ""]) -> Partial:
        # The last tile may overlap the one before it. No query sees slot -1, so no key counts twice.
        start = jnp.minimum(number * _TILE, keys - _TILE)
        slots = start + jnp.arange(_TILE)
        slots = jnp.where(slots >= number * _TILE, slots, -1)
        k, v, real = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, _TILE, axis=1), (call.k, call.v, call.real_keys)
        )
        v = zero_unless(real, v)  # the scores of padding are masked, but a weight of zero doesn't remove a NaN
        # Without the barrier, XLA fuses these copies into the products, and a step takes several times as long.
        k, v = lax.optimization_barrier((k.swapaxes(1, 2), v.swapaxes(1, 2)))
        return _over(call, k, v, slots)

    tiles = call.past.last.max() // _TILE + 1
    return lax.fori_loop(1, tiles, lambda number, so_far: merged(so_far, over_tile(number)), over_tile(0))


@_over_visible_tiles.defjvp
def _differentiate_over_all_keys(primals: tuple[AttentionCall], tangents: tuple[AttentionCall]) -> tuple:
    """JAX can't run a loop backwards if its length is traced."""
    return jax.jvp(_over_all_keys, primals, tangents)


def _over(
    call: AttentionCall,
    k: Float[Array, "batch key_heads keys dim"],
    v: Float[Array, "batch key_heads keys value"],
    slots: Int[Array, " keys"],
) -> Partial:
    batch, _, heads, dim = call.q.shape
    by_key_head = call.q.reshape(batch, k.shape[1], -1, dim)
    scores = capped(call.scale * contract("bngd,bnsd->bngs", by_key_head, k), call.softcap)
    visible = call.pattern.visible(call.past, slots)[:, None]
    weights, lse = masked_softmax(scores, visible)
    out = contract("bngs,bnsd->bngd", weights.astype(v.dtype), v)
    return out.reshape(batch, 1, heads, -1), lse.reshape(batch, 1, heads)

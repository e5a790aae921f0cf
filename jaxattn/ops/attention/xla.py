"""Attention a tile at a time, with a running softmax. Tiles that no query sees are never computed.

The backward pass recomputes each tile's weights from the log-sum-exp, so memory is linear in length.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.attention.call import Attended, AttentionCall, Pattern
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.blocks import contract, from_blocks, to_blocks, wide
from jaxattn.ops.documents import Past
from jaxattn.ops.softmax import capped, masked_softmax

# A tile's rows are its queries, once for each head that shares a key head.
Tile = Float[Array, "batch key_heads rows dim"]
Tiles = Float[Array, "tiles batch key_heads rows dim"]
Scores = Float[Array, "batch key_heads rows columns"]


@dataclasses.dataclass(frozen=True)
class _Plan:
    pattern: Pattern
    scale: float
    softcap: float | None
    key_tile: int

    def tiles_to_visit(self, past: Past, tiles: int) -> tuple[Int[Array, " tiles"], Int[Array, ""]]:
        """The key tiles that some query of one query tile may see, moved to the front, and their number."""
        real, index = past.first <= past.last, jnp.arange(tiles)

        def touched(first: Int[Array, "batch time"], last: Int[Array, "batch time"]) -> Bool[Array, " tiles"]:
            low = jnp.where(real, first // self.key_tile, tiles).min(1, keepdims=True)
            high = jnp.where(real, last // self.key_tile, -1).max(1, keepdims=True)
            return ((low <= index) & (index <= high)).any(0)

        needed = touched(past.first if self.pattern.global_every else self.pattern.window_start(past), past.last)
        if self.pattern.sink_tokens:
            needed |= touched(past.first, jnp.minimum(past.first + self.pattern.sink_tokens - 1, past.last))
        return jnp.nonzero(needed, size=tiles)[0], needed.sum()

    def scores(self, q: Tile, k: Tile, past: Past, tile: Int[Array, ""]) -> tuple[Scores, Bool[Array, "..."]]:
        scores = capped(self.scale * contract("bhqd,bhkd->bhqk", q, k), self.softcap)
        return scores, self.pattern.visible(past, tile * self.key_tile + jnp.arange(self.key_tile))[:, None]


def attention(call: AttentionCall) -> Attended:
    batch, length, heads, _ = call.q.shape
    keys, key_heads = call.k.shape[1:3]
    if length == 1:
        return _one_query(call)
    group = heads // key_heads
    size = _tile_size(min(call.pattern.window or keys, keys))
    query_tile, key_tile = min(size, length), min(size, keys)

    def to_tiles(x: Float[Array, "batch time heads dim"], size: int) -> Tiles:
        x = to_blocks(x, size).reshape(-1, batch, size, key_heads, x.shape[2] // key_heads, x.shape[3])
        return x.transpose(0, 1, 3, 4, 2, 5).reshape(x.shape[0], batch, key_heads, -1, x.shape[-1])

    def from_tiles(x: Tiles) -> Float[Array, "batch time heads dim"]:
        return from_blocks(x.reshape(-1, batch, heads, query_tile, x.shape[-1]).swapaxes(2, 3), length)

    first, last = to_blocks(call.past.first, query_tile, fill=1), to_blocks(call.past.last, query_tile)
    out, lse = _attend(
        _Plan(call.pattern, call.scale, call.softcap, key_tile),
        to_tiles(call.q, query_tile),
        to_tiles(call.k, key_tile),
        to_tiles(call.v, key_tile),
        Past(jnp.tile(first, group), jnp.tile(last, group)),
    )
    return add_sink_logits(from_tiles(out), from_tiles(lse)[..., 0], call.sink_logits)


def _one_query(call: AttentionCall) -> Attended:
    """A decoding step. Its scores are small, while tiles would copy the whole cache."""
    (batch, _, heads, dim), (keys, key_heads) = call.q.shape, call.k.shape[1:3]
    products = contract("bngd,bsnd->bngs", call.q.reshape(batch, key_heads, -1, dim), call.k)
    visible = call.pattern.visible(call.past, jnp.arange(keys))[:, None]
    weights, lse = masked_softmax(capped(call.scale * products, call.softcap), visible)
    out = contract("bngs,bsnd->bngd", weights.astype(call.v.dtype), call.v).astype(call.q.dtype)
    return add_sink_logits(out.reshape(batch, 1, heads, -1), lse.reshape(batch, 1, heads), call.sink_logits)


def _tile_size(reach: int) -> int:
    """Small tiles waste less on the mask's edges; accelerators need large ones to stay busy."""
    low, high = (32, 128) if jax.default_backend() == "cpu" else (128, 512)
    return min(max(1 << (reach // 4).bit_length() >> 1, low), high)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, q: Tiles, k: Tiles, v: Tiles, past: Past) -> tuple[Tiles, Tiles]:
    def query_tile(queries: tuple[Tile, Past]) -> tuple[Tile, Tile]:
        q, past = queries
        order, count = plan.tiles_to_visit(past, len(k))

        def key_tile(step: Int[Array, ""], running: tuple[Tile, Tile, Tile]) -> tuple[Tile, Tile, Tile]:
            out, top, total = running
            tile = order[step]
            scores, visible = plan.scores(q, k[tile], past, tile)
            scores = jnp.where(visible, scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            shrink, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
            out = out * shrink + contract("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[tile])
            return out, new_top, total * shrink + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros_like(q[..., :1], wide(q.dtype))
        start = zeros.repeat(v.shape[-1], -1), zeros + jnp.finfo(zeros.dtype).min, zeros
        out, top, total = lax.fori_loop(0, count, key_tile, start)
        return (out / jnp.where(total == 0, 1, total)).astype(q.dtype), top + jnp.log(total)

    return lax.map(query_tile, (q, past))


def _forward(plan: _Plan, q: Tiles, k: Tiles, v: Tiles, past: Past) -> tuple[tuple[Tiles, Tiles], tuple]:
    out, lse = _attend(plan, q, k, v, past)
    return (out, lse), (q, k, v, past, out, lse)


def _backward(plan: _Plan, saved: tuple, cotangents: tuple[Tiles, Tiles]) -> tuple[Tiles, Tiles, Tiles, None]:
    q, k, v, past, out, lse = saved
    d_out, d_lse = cotangents
    # The part of a score's gradient that its whole row shares.
    shared = (d_out.astype(lse.dtype) * out).sum(-1, keepdims=True) - jnp.where(lse > -jnp.inf, d_lse, 0)

    def query_tile(d_kv: tuple[Tiles, Tiles], queries: tuple) -> tuple[tuple[Tiles, Tiles], Tile]:
        q, past, d_out, lse, shared = queries
        order, count = plan.tiles_to_visit(past, len(k))

        def key_tile(step: Int[Array, ""], sums: tuple[Tile, Tiles, Tiles]) -> tuple[Tile, Tiles, Tiles]:
            dq, dk, dv = sums
            tile = order[step]
            scores, visible = plan.scores(q, k[tile], past, tile)
            weights = jnp.where(visible, jnp.exp(scores - lse), 0)
            d_scores = plan.scale * weights * (contract("bhqd,bhkd->bhqk", d_out, v[tile]) - shared)
            if plan.softcap is not None:
                d_scores *= 1 - (scores / plan.softcap) ** 2
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            return (
                dq + contract("bhqk,bhkd->bhqd", d_scores, k[tile]),
                _add_to_tile(dk, tile, contract("bhqk,bhqd->bhkd", d_scores, q)),
                _add_to_tile(dv, tile, contract("bhqk,bhqd->bhkd", weights, d_out)),
            )

        dq, dk, dv = lax.fori_loop(0, count, key_tile, (jnp.zeros_like(q, lse.dtype), *d_kv))
        return (dk, dv), dq.astype(q.dtype)

    zeros = jnp.zeros_like(k, lse.dtype), jnp.zeros_like(v, lse.dtype)
    (dk, dv), dq = lax.scan(query_tile, zeros, (q, past, d_out, lse, shared))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


def _add_to_tile(tiles: Tiles, tile: Int[Array, ""], term: Tile) -> Tiles:
    return lax.dynamic_update_index_in_dim(tiles, tiles[tile] + term, tile, 0)


_attend.defvjp(_forward, _backward)

"""Attention over the chosen keys, which are gathered 64 at a time.

`entries` are the keys and the values, or one latent that is both and is gathered once.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from jaxattn.ops.attention.gpu.scores import LOG2_E, Scoring
from jaxattn.ops.hopper import matmul
from jaxattn.ops.softmax import masked_softmax
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.attention_gradients import Entries, Lse, PerHead, gradients
from jaxattn.ops.sparse.mosaic_gpu.block import (
    MULTIPROCESSORS,
    SIDE,
    SQUARE,
    Block,
    as_table,
    launch,
    padded,
    strip,
)
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads, Query
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index
from jaxattn.ops.warpgroup import ROWS, Ref, filled, per_row, transposed

# The channels that fit in shared memory beside a query's: of keys and of values, or of a latent.
WIDEST, WIDEST_LATENT = 256, 576
_WIDEST_SUMS = 192  # in registers


def _parts(width: int) -> int:
    """Blocks share out wider sums, and each computes all the scores."""
    return next(parts for parts in range(1, width) if width % (parts * SIDE) == 0 and width <= parts * _WIDEST_SUMS)


def attend_in_pieces(
    q: PerHead, entries: Entries, indices: Int[Array, "batch time top_k"], scoring: Scoring
) -> tuple[PerHead, Lse]:
    """Where the queries are too few to fill the chip, as in decoding, several blocks share out each one's keys."""
    (batch_size, length, top_k), blocks = indices.shape, math.prod(Heads.of(q, entries[0]).grid(q))
    pieces = min(MULTIPROCESSORS // (blocks * _parts(entries[-1].shape[-1])), top_k // (2 * SIDE))
    if pieces < 2:
        return attend(q, entries, Chosen.of(indices), scoring)
    chosen = Chosen.of(padded(indices, -1, pieces * SIDE).reshape(batch_size, length * pieces, -1))
    results = attend(jnp.repeat(q, pieces, 1), entries, chosen, scoring)
    outs, lses = (jnp.moveaxis(x.reshape(batch_size, length, pieces, *x.shape[2:]), 2, -1) for x in results)
    shares, lse = masked_softmax(lses, lses != -jnp.inf)
    return (outs * shares[..., None, :]).sum(-1).astype(q.dtype), lse


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def attend(q: PerHead, entries: Entries, chosen: Chosen, scoring: Scoring) -> tuple[PerHead, Lse]:
    heads, value = Heads.of(q, entries[0]), entries[-1].shape[-1]
    parts = _parts(value)

    def kernel(block: Block, inputs: Any, out: Ref, lse: Ref) -> None:
        q, tables, chosen = inputs
        query, columns = Query(chosen, heads, *block.index[:-1]), strip(block.index[-1], value // parts)
        (held,) = block.hold([query.own(q)], query.head_rows())

        def add_tile(step: Index, tiles: list[Ref], carry: tuple) -> tuple:
            sums, top, total = carry
            scores = jnp.where(query.sees(step), scoring.squash(matmul(held, transposed(tiles[0]))), -jnp.inf)
            new_top = jnp.maximum(top, scores.max(1) * scoring.to_exponent)
            weights = jnp.exp2(scores * scoring.to_exponent - per_row(new_top, SQUARE))
            shrink = jnp.exp2(top - new_top)
            sums = matmul(weights.astype(q.dtype), tiles[-1].at[:, columns], plus=sums * per_row(shrink, sums.shape))
            return sums, new_top, total * shrink + weights.sum(1)

        # A finite floor keeps a head that has seen nothing from subtracting infinities.
        floor = filled((SIDE,), float(jnp.finfo(jnp.float32).min), ROWS)
        start = filled((SIDE, value // parts), 0), floor, filled((SIDE,), 0, ROWS)
        tables = [table.at[query.batch] for table in tables]
        sums, top, total = block.sweep(tables, query.key_rows, query.steps, add_tile, start)
        sums *= per_row(1 / jnp.where(total == 0, 1, total), sums.shape)
        indexed.put_rows(query.own(out), query.head_rows(), columns.start, sums)

        @pl.when(block.index[-1] == 0)
        def _() -> None:
            query.by_head(lse)[...] = (top + jnp.log2(total)) * math.log(2)

    out, lse = launch(
        kernel,
        (q, [as_table(x) for x in entries], chosen),
        name="sparse_forward",
        grid=(*heads.grid(q), parts),
        held=[q],
        streamed=entries,
        results=[jax.ShapeDtypeStruct((*q.shape[:-1], value), q.dtype), heads.statistic(q)],
    )
    return out, heads.collect(lse)


def _forward(q: PerHead, entries: Entries, chosen: Chosen, scoring: Scoring) -> tuple[tuple[PerHead, Lse], tuple]:
    out, lse = attend(q, entries, chosen, scoring)
    return (out, lse), (q, entries, chosen, out, lse)


def _backward(scoring: Scoring, saved: tuple, cotangents: tuple[PerHead, Lse]) -> tuple[PerHead, Entries, None]:
    (q, entries, chosen, out, lse), (d_out, d_lse) = saved, cotangents
    shared = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1) - jnp.where(lse > -jnp.inf, d_lse, 0)
    statistics = jnp.where(lse > -jnp.inf, lse * LOG2_E, 0), shared
    return *gradients(q, entries, chosen, d_out, statistics, scoring, _parts(q.shape[-1])), None


attend.defvjp(_forward, _backward)

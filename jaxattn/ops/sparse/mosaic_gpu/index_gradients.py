"""From the gradient of the indexer's scores to those of its queries, keys and weights.

A block's rows are one head of 64 queries over their past, or the heads of one query over its chosen keys. Where those
heads are few, the keys are the rows instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxattn.ops.blocks import pad_time
from jaxattn.ops.documents import Past
from jaxattn.ops.hopper import matmul
from jaxattn.ops.sparse.call import Indexer
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import (
    SIDE,
    SQUARE,
    Block,
    Square,
    add_products,
    as_table,
    launch,
    load,
    run_of_rows,
    staged,
    staged_transposed,
    strip,
)
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads, Query
from jaxattn.ops.sparse.mosaic_gpu.head_sums import by_time, key_tiles
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Rows
from jaxattn.ops.warpgroup import MATRIX, ROWS, Ref, filled, iota, per_column, per_row, swizzled, transposed

_WIDEST_BY_KEYS = 128  # wider heads would spill registers with the keys as rows


def over_past(indexer: Indexer, past: Past, d_scores: Float[Array, "batch time padded_keys"]) -> Indexer:
    (batch_size, length, heads, _), keys, w = indexer.q.shape, indexer.k.shape[1], by_time(indexer.w)

    def kernel(block: Block, inputs: Any, dq: Ref, dw: Ref, dk: Ref, buffer: Ref) -> None:
        (q, k, w, tiles, d_scores), (batch, row_tile, head) = inputs, block.index
        start, stop = (bound[batch, row_tile] for bound in tiles)
        _sweep(
            block,
            buffer,
            *((q.at[batch], k.at[batch], w.at[batch, head, strip(row_tile)]) for q, k, w in ((q, k, w), (dq, dk, dw))),
            rows=run_of_rows(row_tile * SIDE, length, heads, head),
            key_rows=lambda step: run_of_rows((start + step) * SIDE, keys),
            steps=stop - start,
            d_scores=lambda step: load(d_scores.at[batch, strip(row_tile), strip(start + step)], MATRIX),
        )

    q = as_table(indexer.q)
    dq, dw, dk = launch(
        kernel,
        (q, indexer.k, w, key_tiles(past), pad_time(d_scores, SIDE)),
        name="index_gradients",
        grid=(batch_size, pl.cdiv(length, SIDE), heads),
        held=[q],
        streamed=[indexer.k],
        results=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, w)],
        sums=[indexer.k],
        scratch=[swizzled(SQUARE, q.dtype)],
    )
    return Indexer(dq.reshape(indexer.q.shape), dk, dw[..., :length].swapaxes(1, 2))


def over_chosen(indexer: Indexer, chosen: Chosen, d_scores: Float[Array, "batch time padded_top_k"]) -> Indexer:
    q, heads = indexer.q, Heads(1, indexer.q.shape[2])
    tile = heads.tile if q.shape[-1] <= _WIDEST_BY_KEYS else SIDE

    def kernel(block: Block, inputs: Any, dq: Ref, dw: Ref, dk: Ref, buffer: Ref) -> None:
        q, k, w, chosen, d_scores = inputs
        query = Query(chosen, heads, *block.index)
        if tile < SIDE:
            return _sweep_keys_as_rows(block, buffer, (q, k, w), (dq, dk, dw), query=query, d_scores=d_scores)
        _sweep(
            block,
            buffer,
            *((query.own(q), k.at[query.batch], query.by_head(w)) for q, k, w in ((q, k, w), (dq, dk, dw))),
            rows=query.head_rows(),
            key_rows=query.key_rows,
            steps=query.steps,
            d_scores=lambda step: query.by_key(d_scores, step),
        )

    dq, dw, dk = launch(
        kernel,
        (q, indexer.k, heads.spread(indexer.w), chosen, d_scores),
        name="chosen_index_gradients",
        grid=heads.grid(q),
        held=[q],
        held_rows=tile,
        streamed=[indexer.k],
        results=[jax.ShapeDtypeStruct(q.shape, q.dtype), heads.statistic(q)],
        sums=[indexer.k],
        scratch=[swizzled((tile, SIDE), q.dtype)],
    )
    return Indexer(dq, dk, heads.collect(dw))


def _sweep(
    block: Block,
    buffer: Ref,
    *arrays: tuple[Ref, Ref, Ref],
    rows: Rows,
    key_rows: Callable[[Index], Rows],
    steps: Index,
    d_scores: Callable[[Index], Square],
) -> None:
    (q, k, w), (dq, dk, dw) = arrays
    (held,), weights, width = block.hold([q], rows), load(w, ROWS), q.shape[-1]

    def add_tile(step: Index, tiles: list[Ref], sums: tuple[Array, Array]) -> tuple[Array, Array]:
        products = matmul(held, transposed(tiles[0]))
        active = jnp.where(products > 0, d_scores(step), 0)
        d_products = (active * per_row(weights, SQUARE)).astype(q.dtype)
        d_weights = sums[1] + (active * products).sum(1)
        add_products(dk, key_rows(step), transposed(staged(buffer, d_products)), held)
        return matmul(d_products, tiles[0], plus=sums[0]), d_weights

    sums, dw[...] = block.sweep([k], key_rows, steps, add_tile, (filled((SIDE, width), 0), filled((SIDE,), 0, ROWS)))
    indexed.put_rows(dq, rows, 0, sums)


def _sweep_keys_as_rows(block: Block, buffer: Ref, *arrays: tuple[Ref, Ref, Ref], query: Query, d_scores: Ref) -> None:
    (q, k, w), (dq, dk, dw) = arrays
    shape, columns = (SIDE, query.heads.tile), [strip(at) for at in range(q.shape[-1] // SIDE)]
    (held,) = block.hold([query.own(q)], query.head_rows())
    (addends,) = block.hold_addends([query.own(q)], query.head_rows())
    weights = query.per_head(w, shape[1])

    def add_tile(step: Index, tiles: list[Ref], sums: list[Array]) -> list[Array]:
        rows, slopes = query.key_rows(step), load(query.own(d_scores).at[strip(step)], ROWS)
        products = matmul(tiles[0], transposed(held))
        active = jnp.where(products > 0, per_row(slopes, shape), 0)
        d_products, d_weights = (active * weights).astype(q.dtype), sums[0] + active * products
        right = staged_transposed(buffer, d_products)
        add_products(dk.at[query.batch], rows, d_products, addends)
        pairs = zip(columns, sums[1:], strict=True)
        return [d_weights, *(matmul(transposed(tiles[0].at[:, at]), right, plus=x) for at, x in pairs)]

    zeros = [filled(shape, 0)] * (1 + len(columns))
    d_weights, *sums = block.sweep([k.at[query.batch]], query.key_rows, query.steps, add_tile, zeros)
    # JAX 0.12 refuses a plain store of less than a cache line.
    indexed.put(query.by_head(dw), iota(shape, 1), per_column(d_weights.sum(0), shape), iota(shape, 0) == 0)
    for at, x in zip(columns, sums, strict=True):
        query.put_heads(dq, at.start, x)

"""From the gradient of the indexer's scores to those of its queries, keys and weights.

A block's rows are one head of 64 queries over their past, or the heads of one query over its chosen keys.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxattn.ops.blocks import pad_time
from jaxattn.ops.documents import Past
from jaxattn.ops.hopper import MATRIX, ROWS, Ref, filled, matmul, per_row, transposed
from jaxattn.ops.sparse.call import Indexer
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import SIDE, SQUARE, Block, Square, as_table, launch, load, run_of_rows, strip
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads, Query
from jaxattn.ops.sparse.mosaic_gpu.head_sums import by_time, key_tiles
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Rows


def over_past(indexer: Indexer, past: Past, d_scores: Float[Array, "batch time padded_keys"]) -> Indexer:
    (batch_size, length, heads, _), keys, w = indexer.q.shape, indexer.k.shape[1], by_time(indexer.w)

    def kernel(block: Block, inputs: Any, dq: Ref, dw: Ref, dk: Ref) -> None:
        (q, k, w, tiles, d_scores), (batch, row_tile, head) = inputs, block.index
        start, stop = (bound[batch, row_tile] for bound in tiles)
        _sweep(
            block,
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
    )
    return Indexer(dq.reshape(indexer.q.shape), dk, dw[..., :length].swapaxes(1, 2))


def over_chosen(indexer: Indexer, chosen: Chosen, d_scores: Float[Array, "batch time padded_top_k"]) -> Indexer:
    q, heads = indexer.q, Heads(1, indexer.q.shape[2])

    def kernel(block: Block, inputs: Any, dq: Ref, dw: Ref, dk: Ref) -> None:
        q, k, w, chosen, d_scores = inputs
        query = Query(chosen, heads, *block.index)
        _sweep(
            block,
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
        streamed=[indexer.k],
        results=[jax.ShapeDtypeStruct(q.shape, q.dtype), heads.statistic(q)],
        sums=[indexer.k],
    )
    return Indexer(dq, dk, heads.collect(dw))


def _sweep(
    block: Block,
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
        block.add_transposed(dk, key_rows(step), d_products, held)
        return matmul(d_products, tiles[0], plus=sums[0]), d_weights

    sums, dw[...] = block.sweep([k], key_rows, steps, add_tile, (filled((SIDE, width), 0), filled((SIDE,), 0, ROWS)))
    indexed.put_rows(dq, rows, 0, sums)

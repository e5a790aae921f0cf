"""The backward kernels. One holds queries and one holds keys, so every sum has one owner and needs no atomics.

Both recompute the weights from the log-sum-exp.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.ops.attention.mosaic_gpu import pipeline
from jaxattn.ops.attention.mosaic_gpu.forward import LOG2_E
from jaxattn.ops.attention.mosaic_gpu.pipeline import WORKER_ROWS, Index, Matrix, Statistic, Tile, Worker
from jaxattn.ops.attention.mosaic_gpu.schedule import Spans
from jaxattn.ops.blocks import pad_time
from jaxattn.ops.hopper import COLUMNS, Ref, filled, matmul, per_column, per_row, transposed

# By head size, the widest tiles whose scores and score gradients fit in registers beside the sums.
_KEY_TILE = {64: 128, 128: 128}
_QUERY_TILE = {64: 128, 128: 64}


def backward(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    spans: Spans,
    scale: float,
    out: Matrix,
    lse: Statistic,
    d_out: Matrix,
    d_lse: Statistic,
) -> tuple[Matrix, Matrix, Matrix]:
    # The part of a score's gradient that all of a query's scores share.
    shared = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
    shared = pad_time(shared, pipeline.BLOCK_ROWS).swapaxes(1, 2) - jnp.where(lse > -jnp.inf, d_lse, 0)
    statistics = [lse * LOG2_E, shared]
    (dq,) = pipeline.sweep(
        lambda worker: _query_gradients(worker, scale),
        spans,
        name="attention_dq",
        held=[q, d_out],
        statistics=statistics,
        streamed=[[k, v]],
        results=[q],
        tile_columns=_KEY_TILE[q.shape[-1]],
        rows_are_queries=True,
    )
    dk, dv = pipeline.sweep(
        lambda worker: _key_and_value_gradients(worker, scale),
        spans.transposed(k.shape[1]),
        name="attention_dk_dv",
        held=[k, v],
        streamed=[[q, d_out, *statistics]],
        results=[k, v],
        tile_columns=_QUERY_TILE[q.shape[-1]],
        rows_are_queries=False,
    )
    return dq, dk, dv


def _query_gradients(worker: Worker, scale: float) -> tuple[Tile]:
    (ring,), (lse, shared) = worker.rings, worker.statistics

    def add_tile(step: Index, dq: Tile) -> Tile:
        k, v = ring.take(step)
        _, d_scores = _recompute(worker, step, scale, (k, v), lse, shared, per_row)
        dq = matmul(d_scores, k, plus=dq)
        ring.release(step)
        return dq

    return (lax.fori_loop(0, worker.steps, add_tile, filled(worker.held[0].shape, 0)) * scale,)


def _key_and_value_gradients(worker: Worker, scale: float) -> tuple[Tile, Tile]:
    """With keys as rows, the weights and score gradients are already the left operands that both sums need."""
    (ring,) = worker.rings

    def spread(statistic: Ref, shape: tuple[int, ...]) -> Tile:
        return per_column(plgpu.load(statistic, layout=COLUMNS), shape)

    def add_tile(step: Index, sums: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        q, d_out, lse, shared = ring.take(step)
        weights, d_scores = _recompute(worker, step, scale, (q, d_out), lse, shared, spread)

        def accumulate(sums: tuple[Ref, Ref]) -> None:
            plgpu.wgmma(sums[0], d_scores, q)
            plgpu.wgmma(sums[1], weights, d_out)
            plgpu.commit_smem()  # orders the plain reads of the statistics before the copy that replaces them

        sums = pl.run_state(accumulate)((plgpu.ACC.init(sums[0]), plgpu.ACC.init(sums[1])))
        ring.release(step)
        return sums

    zeros = filled(worker.held[0].shape, 0)
    dk, dv = lax.fori_loop(0, worker.steps, add_tile, (zeros, zeros))
    return dk * scale, dv


def _recompute(
    worker: Worker,
    step: Index,
    scale: float,
    streamed: tuple[Ref, Ref],
    lse: Ref,
    shared: Ref,
    spread: Callable[[Ref, tuple[int, ...]], Tile],
) -> tuple[Tile, Tile]:
    """A tile's weights and the gradients of its scaled scores. `spread` lays a statistic along the queries' axis."""
    shape, dtype = (WORKER_ROWS, streamed[0].shape[0]), streamed[0].dtype

    def overlapped(scores: Ref, d_weights: Ref) -> tuple[Tile, Tile]:
        for product, rows, columns in zip((scores, d_weights), worker.held, streamed, strict=True):
            plgpu.wgmma(product, rows, transposed(columns))
        exponents = plgpu.wgmma_accumulator_load(scores, wait_n=1) * (scale * LOG2_E) - spread(lse, shape)
        weights = worker.mask(jnp.exp2(exponents), step, 0)
        return weights.astype(dtype), (weights * (d_weights[...] - spread(shared, shape))).astype(dtype)

    return pl.run_scoped(overlapped, plgpu.ACC(shape, jnp.float32), plgpu.ACC(shape, jnp.float32))

"""The backward kernels. Each holds either queries or keys, so every sum has one owner and needs no atomics.

All recompute the weights from the log-sum-exp.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.ops.attention.gpu.host import RowTerms
from jaxattn.ops.attention.gpu.schedule import Mask
from jaxattn.ops.attention.gpu.scores import Matrix, Scoring, Tile
from jaxattn.ops.attention.mosaic_gpu import pipeline
from jaxattn.ops.attention.mosaic_gpu.pipeline import TILES, WORKER_ROWS, Worker
from jaxattn.ops.hopper import matmul
from jaxattn.ops.warpgroup import COLUMNS, Index, Ref, filled, per_column, per_row, transposed


def backward(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Mask,
    scoring: Scoring,
    d_out: Matrix,
    terms: RowTerms,
    tile: int,
) -> tuple[Matrix, Matrix, Matrix]:
    tiles = TILES[k.shape[-1], v.shape[-1]]
    # Soft capping, sink tokens and bits take registers, which leaves room for narrower tiles and sums.
    crowded = scoring.softcap is not None or mask.sinks is not None or mask.bits is not None
    widest_tile, widest_sums = (64, 256) if crowded else (128, 320)
    (dq,) = pipeline.sweep(
        functools.partial(_query_gradients, scoring),
        mask,
        name="attention_dq",
        held=[q, d_out],
        statistics=terms,
        streamed=[[k, v]],
        results=[q],
        tile_columns=min(tiles.dq, widest_tile, tile),
        rows_are_queries=True,
    )

    def of_keys(*wanted: str) -> Sequence[Matrix]:
        return pipeline.sweep(
            functools.partial(_key_and_value_gradients, scoring, wanted),
            mask.transposed(k.shape[1]),
            name="_".join(["attention", *wanted]),
            held=[k, v] if "dk" in wanted else [k],
            streamed=[[q, d_out, *terms]],
            results=[{"dk": k, "dv": v}[name] for name in wanted],
            tile_columns=min(tiles.dk_dv, widest_tile, tile),
            rows_are_queries=False,
        )

    dk, dv = of_keys("dk", "dv") if k.shape[-1] + v.shape[-1] <= widest_sums else (*of_keys("dk"), *of_keys("dv"))
    return dq, dk, dv


def _query_gradients(scoring: Scoring, worker: Worker) -> list[Tile]:
    (ring,), (lse, shared) = worker.rings, worker.statistics

    def add_tile(step: Index, dq: Tile) -> Tile:
        k, v = ring.take(step)
        _, d_scores = _recompute(worker, step, scoring, (k, v), lse, shared, per_row)
        dq = matmul(d_scores, k, plus=dq)
        ring.release(step)
        return dq

    return [lax.fori_loop(0, worker.steps, add_tile, filled(worker.held(0)[0].shape, 0)) * scoring.scale]


def _key_and_value_gradients(scoring: Scoring, wanted: Sequence[str], worker: Worker) -> list[Tile]:
    """With keys as rows, the weights and score gradients are already the left operands that both sums need."""
    (ring,) = worker.rings

    def spread(statistic: Ref, shape: tuple[int, ...]) -> Tile:
        return per_column(plgpu.load(statistic, layout=COLUMNS), shape)

    def add_tile(step: Index, sums: list[Tile]) -> list[Tile]:
        q, d_out, lse, shared = ring.take(step)
        weights, d_scores = _recompute(worker, step, scoring, (q, d_out), lse, shared, spread)
        factors = {"dk": (d_scores, q), "dv": (weights, d_out)}

        def accumulate(sums: list[Ref]) -> None:
            for name, total in zip(wanted, sums, strict=True):
                plgpu.wgmma(total, *factors[name])
            plgpu.commit_smem()  # orders the plain reads of the statistics before the copy that replaces them

        sums = pl.run_state(accumulate)([plgpu.ACC.init(total) for total in sums])
        ring.release(step)
        return sums

    widths = {"dk": ring.buffers[0].shape[-1], "dv": ring.buffers[1].shape[-1]}
    sums = lax.fori_loop(0, worker.steps, add_tile, [filled((WORKER_ROWS, widths[name]), 0) for name in wanted])
    return [total * scoring.scale if name == "dk" else total for name, total in zip(wanted, sums, strict=True)]


def _recompute(
    worker: Worker,
    step: Index,
    scoring: Scoring,
    streamed: tuple[Ref, Ref],
    lse: Ref,
    shared: Ref,
    spread: Callable[[Ref, tuple[int, ...]], Tile],
) -> tuple[Tile, Tile | None]:
    """A tile's weights and, if the worker holds what they need, the gradients of its scaled products.

    `spread` lays a statistic along the queries' axis.
    """
    shape, dtype = (WORKER_ROWS, streamed[0].shape[0]), streamed[0].dtype

    def overlapped(*products: Ref) -> tuple[Tile, Tile | None]:
        for product, rows, columns in zip(products, worker.held(step), streamed, strict=False):
            plgpu.wgmma(product, rows, transposed(columns))
        scores = plgpu.wgmma_accumulator_load(products[0], wait_n=len(products) - 1)
        squashed = worker.mask(scoring.squash(scores), step)
        weights = jnp.exp2(squashed * scoring.to_exponent - spread(lse, shape))
        if len(products) == 1:
            return weights.astype(dtype), None
        d_scores = scoring.through_squash(weights, squashed) * (products[1][...] - spread(shared, shape))
        return weights.astype(dtype), d_scores.astype(dtype)

    return pl.run_scoped(overlapped, *[plgpu.ACC(shape, jnp.float32) for _ in worker.held_buffers])

"""The forward kernel: a running softmax in base 2. Workers alternate between matmuls and softmax (FlashAttention-3)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops.attention.gpu.schedule import Mask
from jaxattn.ops.attention.gpu.scores import Matrix, Scoring, Statistic, Tile
from jaxattn.ops.attention.mosaic_gpu import pipeline
from jaxattn.ops.attention.mosaic_gpu.pipeline import TILES, WORKER_ROWS, Worker
from jaxattn.ops.hopper import matmul
from jaxattn.ops.warpgroup import ROWS, Index, Ref, filled, per_row, transposed

PerRow = Float[Array, " rows"]


class _Softmax(NamedTuple):
    weights: Tile  # of the latest tile
    shrink: PerRow  # puts what the earlier tiles gave on the scale of `weights`
    top: PerRow
    total: PerRow


def forward(q: Matrix, k: Matrix, v: Matrix, mask: Mask, scoring: Scoring, tile: int) -> tuple[Matrix, Statistic]:
    """The output and the log-sum-exp."""
    batch, length, heads, _ = q.shape
    value = v.shape[-1]
    tile_shape = WORKER_ROWS, min(TILES[k.shape[-1], value].forward, tile)

    def work(worker: Worker) -> tuple[Tile, PerRow]:
        keys, values = worker.rings

        def weigh(scores: Tile, step: Index, top: PerRow, total: PerRow) -> _Softmax:
            scores = worker.mask(scoring.squash(scores), step)
            new_top = jnp.maximum(top, scores.max(1) * scoring.to_exponent)
            weights = jnp.exp2(scores * scoring.to_exponent - per_row(new_top, tile_shape))
            shrink = jnp.exp2(top - new_top)
            return _Softmax(weights.astype(q.dtype), shrink, new_top, total * shrink + weights.sum(1))

        def add_values(out: Tile, softmax: _Softmax, step: Index, once_issued: Callable[[], None]) -> Tile:
            (value_tile,) = values.take(step)

            def accumulate(out: Ref) -> None:
                plgpu.wgmma(out, softmax.weights, value_tile)
                once_issued()

            # The barrier keeps the rescaling here, where it overlaps the scores' matmul.
            out *= per_row(lax.optimization_barrier(softmax.shrink), out.shape)
            out = pl.run_state(accumulate)(plgpu.ACC.init(out))
            values.release(step)
            return out

        def attend(step: Index, carry: tuple[Tile, _Softmax]) -> tuple[Tile, _Softmax]:
            """Issues this step's scores and the last step's values back to back, then leaves the tensor cores alone."""
            out, last = carry
            (key_tile,) = keys.take(step)
            worker.await_turn()

            def multiply(scores: Ref) -> tuple[Tile, Tile]:
                plgpu.wgmma(scores, worker.held(step)[0], transposed(key_tile))
                return add_values(out, last, step - 1, worker.pass_turn), scores[...]

            out, scores = pl.run_scoped(multiply, plgpu.ACC(tile_shape, jnp.float32))
            keys.release(step)
            return out, weigh(scores, step, last.top, last.total)

        scores = matmul(worker.held(0)[0], transposed(*keys.take(0)))
        keys.release(0)
        # A finite floor keeps a row that has seen nothing from subtracting infinities.
        floor = filled((WORKER_ROWS,), float(jnp.finfo(jnp.float32).min), ROWS)
        start = filled((WORKER_ROWS, value), 0), weigh(scores, 0, floor, filled((WORKER_ROWS,), 0, ROWS))
        out, last = lax.fori_loop(1, worker.steps, attend, start)
        out = add_values(out, last, worker.steps - 1, lambda: None)
        out *= per_row(1 / jnp.where(last.total == 0, 1, last.total), out.shape)
        return out, (last.top + jnp.log2(last.total)) * math.log(2)

    padded = pl.cdiv(length, pipeline.BLOCK_ROWS) * pipeline.BLOCK_ROWS
    out, lse = pipeline.sweep(
        work,
        mask,
        name="attention_forward",
        held=[q],
        streamed=[[k], [v]],
        results=[
            jax.ShapeDtypeStruct((batch, length, heads, value), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, padded), jnp.float32),
        ],
        tile_columns=tile_shape[1],
        rows_are_queries=True,
        least_steps=1,
    )
    return out, lse

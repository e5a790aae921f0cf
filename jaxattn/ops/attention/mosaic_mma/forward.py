"""The forward kernel: a running softmax in base 2, with each warp on rows of its own (FlashAttention-2)."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.ampere import dot_rows, fori_loop, matmul
from jaxattn.ops.attention.gpu.schedule import Mask
from jaxattn.ops.attention.gpu.scores import Matrix, Scoring, Statistic, Tile
from jaxattn.ops.attention.mosaic_mma.sweep import Block, TileShape, sweep
from jaxattn.ops.warpgroup import ROWS, Index, filled, per_row

PerRow = Float[Array, " rows"]


class _Running(NamedTuple):
    out: Tile  # not yet divided by the total
    top: PerRow  # the highest exponent so far
    total: PerRow


def forward(q: Matrix, k: Matrix, v: Matrix, mask: Mask, scoring: Scoring, tile: TileShape) -> tuple[Matrix, Statistic]:
    """Returns the output and the log-sum-exp."""
    batch, length, heads, _ = q.shape
    out, lse = sweep(
        functools.partial(_attend, scoring),
        mask,
        name="forward",
        held={"q": q},
        streamed={"k": k, "v": v},
        needed_first=["k"],
        results=[
            jax.ShapeDtypeStruct((batch, length, heads, v.shape[-1]), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
        ],
        tile=tile,
        rows_are_queries=True,
    )
    return out, lse


def _attend(scoring: Scoring, block: Block) -> tuple[Tile, PerRow]:
    q = block.buffers["q"]
    k = block.buffers["k"]
    v = block.buffers["v"]

    def add_tile(step: Index, so_far: _Running) -> _Running:
        with block.fetching(step, "v"):
            scores = block.mask(scoring.squash(dot_rows(q, k)), step)
        with block.fetching(step + 1, "k"):
            top = jnp.maximum(so_far.top, scores.max(1) * scoring.to_exponent)
            weights = jnp.exp2(scores * scoring.to_exponent - per_row(top, scores.shape))
            shrink = jnp.exp2(so_far.top - top)
            out = matmul(weights, v, plus=so_far.out * per_row(shrink, so_far.out.shape))
            return _Running(out, top, so_far.total * shrink + weights.sum(1))

    rows = q.shape[0]
    # A finite floor keeps a row that has seen nothing from subtracting infinities.
    floor = filled((rows,), float(jnp.finfo(jnp.float32).min), ROWS)
    nothing = _Running(filled((rows, v.shape[1]), 0), floor, filled((rows,), 0, ROWS))
    out, top, total = fori_loop(0, block.steps, add_tile, nothing)
    out *= per_row(1 / jnp.where(total == 0, 1, total), out.shape)
    return out, (top + jnp.log2(total)) * math.log(2)

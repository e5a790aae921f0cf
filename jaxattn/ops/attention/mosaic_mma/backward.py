"""The backward kernels. Each holds either queries or keys, so every sum has one owner and needs no atomics.

All recompute the weights from the log-sum-exp.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.ops.ampere import dot_rows, fori_loop, matmul
from jaxattn.ops.attention.gpu.host import RowTerms
from jaxattn.ops.attention.gpu.schedule import Mask
from jaxattn.ops.attention.gpu.scores import Matrix, Scoring, Tile
from jaxattn.ops.attention.mosaic_mma.sweep import Block, TileShape, sweep
from jaxattn.ops.warpgroup import COLUMNS, Index, Ref, filled, per_column, per_row

# Up to this many channels of keys and values together, the sums of both gradients fit in registers.
_WIDEST_SUMS = 256
# What the keys' kernels fetch in one go.
_WITH_QUERIES = "q", *RowTerms._fields


def backward(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Mask,
    scoring: Scoring,
    d_out: Matrix,
    terms: RowTerms,
    queries_tile: TileShape,
    keys_tile: TileShape,
) -> tuple[Matrix, Matrix, Matrix]:
    (dq,) = sweep(
        functools.partial(_query_gradients, scoring),
        mask,
        name="dq",
        held={"q": q, "d_out": d_out},
        statistics=terms,
        streamed={"k": k, "v": v},
        needed_first=["v"],
        results=[q],
        tile=queries_tile,
        rows_are_queries=True,
    )

    def of_keys(*wanted: str) -> Sequence[Matrix]:
        return sweep(
            functools.partial(_key_and_value_gradients, scoring, wanted),
            mask.transposed(k.shape[1]),
            name="_".join(wanted),
            held={"k": k, "v": v} if "dk" in wanted else {"k": k},
            streamed={"q": q, "d_out": d_out} | terms._asdict(),
            needed_first=_WITH_QUERIES,
            results=[{"dk": k, "dv": v}[name] for name in wanted],
            tile=keys_tile,
            rows_are_queries=False,
        )

    if k.shape[-1] + v.shape[-1] <= _WIDEST_SUMS:
        dk, dv = of_keys("dk", "dv")
    else:
        (dk,), (dv,) = of_keys("dk"), of_keys("dv")
    return dq, dk, dv


def _query_gradients(scoring: Scoring, block: Block) -> list[Tile]:
    q, d_out, k, v = (block.buffers[name] for name in ("q", "d_out", "k", "v"))
    log2_total, shared_gradient = block.statistics
    shape = q.shape[0], k.shape[0]

    def add_tile(step: Index, dq: Tile) -> Tile:
        with block.fetching(step, "k"):
            d_weights = dot_rows(d_out, v) - per_row(shared_gradient, shape)
        with block.fetching(step + 1, "v"):
            squashed = block.mask(scoring.squash(dot_rows(q, k)), step)
            weights = jnp.exp2(squashed * scoring.to_exponent - per_row(log2_total, shape))
            return matmul(scoring.through_squash(weights, squashed) * d_weights, k, plus=dq)

    return [scoring.scale * fori_loop(0, block.steps, add_tile, filled(q.shape, 0))]


def _key_and_value_gradients(scoring: Scoring, wanted: Sequence[str], block: Block) -> list[Tile]:
    """With keys as rows, the weights and score gradients are already the left operands that both sums need."""
    k = block.buffers["k"]
    q = block.buffers["q"]
    d_out = block.buffers["d_out"]
    shape = k.shape[0], q.shape[0]

    def of_queries(statistic: Ref) -> Tile:
        return per_column(plgpu.load(statistic.at[: shape[1]], layout=COLUMNS), shape)

    def add_tile(step: Index, sums: dict[str, Tile]) -> dict[str, Tile]:
        sums = dict(sums)
        with block.fetching(step, "d_out"):
            squashed = block.mask(scoring.squash(dot_rows(k, q)), step)
            weights = jnp.exp2(squashed * scoring.to_exponent - of_queries(block.buffers["log2_total"]))
        if "dk" in wanted:
            d_weights = dot_rows(block.buffers["v"], d_out) - of_queries(block.buffers["shared_gradient"])
            sums["dk"] = matmul(scoring.through_squash(weights, squashed) * d_weights, q, plus=sums["dk"])
        with block.fetching(step + 1, *_WITH_QUERIES):
            if "dv" in wanted:
                sums["dv"] = matmul(weights, d_out, plus=sums["dv"])
        return sums

    widths = {"dk": q.shape[1], "dv": d_out.shape[1]}
    sums = fori_loop(0, block.steps, add_tile, {name: filled((shape[0], widths[name]), 0) for name in wanted})
    return [scoring.scale * sums[name] if name == "dk" else sums[name] for name in wanted]

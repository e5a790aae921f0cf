"""The backward pass of attention over the chosen keys, which adds to their gradients in place.

A matmul has 64 rows. They are the heads where those fill over half of them, and otherwise the keys.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops.attention.gpu.scores import Scoring
from jaxattn.ops.hopper import matmul
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import (
    SIDE,
    SQUARE,
    Block,
    add_products,
    as_table,
    launch,
    load,
    staged,
    staged_transposed,
    strip,
)
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads, Query
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index
from jaxattn.ops.warpgroup import ROWS, Ref, filled, per_row, swizzled, transposed

PerHead = Float[Array, "batch time heads dim"]
Lse = Float[Array, "batch time heads"]
Entries = tuple[Float[Array, "batch keys key_heads dim"], ...]


class _Work(NamedTuple):
    """What one block reads and writes. It takes one of `parts` of the gradients' channels."""

    query: Query
    held: list[Ref]  # the query and the output's gradient
    tables: list[Ref]
    statistics: tuple[Ref, Ref]
    dq: Ref
    dk: Ref
    dv: Ref
    buffer: Ref
    part: Index
    parts: int


def gradients(
    q: PerHead,
    entries: Entries,
    chosen: Chosen,
    d_out: PerHead,
    statistics: tuple[Lse, Lse],
    scoring: Scoring,
    parts: int,
) -> tuple[PerHead, Entries]:
    """`statistics` are the log-sum-exp in base 2, and the part of a score's gradient that all of a head's share."""
    heads, tables = Heads.of(q, entries[0]), [as_table(x) for x in entries]

    def kernel(block: Block, inputs: Any, dq: Ref, *refs: Ref) -> None:
        (held, tables, chosen, statistics), (*d_tables, buffer) = inputs, refs
        query = Query(chosen, heads, *block.index[:-1])
        held, tables = [query.own(x) for x in held], [table.at[query.batch] for table in tables]
        dk, dv = (d_tables[which].at[query.batch] for which in (0, -1))
        work = _Work(query, held, tables, statistics, dq, dk, dv, buffer, block.index[-1], parts)
        (_keys_as_rows if heads.tile < SIDE else _heads_as_rows)(block, work, scoring)

    dq, *d_tables = launch(
        kernel,
        ((q, d_out), tables, chosen, tuple(map(heads.spread, statistics))),
        name="sparse_backward",
        grid=(*heads.grid(q), parts),
        held=[q, d_out],
        held_rows=heads.tile,
        streamed=entries,
        results=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
        sums=tables,
        scratch=[swizzled((heads.tile, SIDE), q.dtype)],
    )
    return dq, tuple(d.reshape(x.shape).astype(x.dtype) for d, x in zip(d_tables, entries, strict=True))


def _dot(a: Ref, b: Ref) -> Float[Array, "rows columns"]:
    """`a @ b.T`. A latent's is a loop, or the compiler would keep all its operands' descriptors, and spill them."""
    if a.shape[1] <= 256:
        return matmul(a, transposed(b))

    def product(accumulator: Ref) -> Float[Array, "rows columns"]:
        @pl.loop(0, a.shape[1] // SIDE)
        def _(at: Index) -> None:
            plgpu.wgmma(accumulator, a.at[:, strip(at)], transposed(b.at[:, strip(at)]))

        return accumulator[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def _weights_and_slopes(products: Array, seen: Array, lse: Array, scoring: Scoring) -> tuple[Array, Array]:
    squashed = jnp.where(seen, scoring.squash(products), -jnp.inf)
    weights = jnp.exp2(squashed * scoring.to_exponent - lse)
    return weights, scoring.through_squash(weights, squashed) * scoring.scale


def _heads_as_rows(block: Block, work: _Work, scoring: Scoring) -> None:
    query, width = work.query, work.dq.shape[-1] // work.parts
    (q, d_out), columns = block.hold(work.held, query.head_rows()), strip(work.part, width)
    lse, shared = (per_row(load(query.by_head(x), ROWS), SQUARE) for x in work.statistics)

    def add_tile(step: Index, tiles: list[Ref], sums: Array) -> Array:
        weights, slopes = _weights_and_slopes(_dot(q, tiles[0]), query.sees(step), lse, scoring)
        rows, left = query.key_rows(step), transposed(staged(work.buffer, weights.astype(q.dtype)))
        add_products(work.dv, rows, left, d_out, work.part, work.parts)
        d_scores = (slopes * (_dot(d_out, tiles[-1]) - shared)).astype(q.dtype)
        plgpu.commit_smem()  # no warp still multiplies by the weights
        add_products(work.dk, rows, transposed(staged(work.buffer, d_scores)), q, work.part, work.parts)
        return matmul(d_scores, tiles[0].at[:, columns], plus=sums)

    sums = block.sweep(work.tables, query.key_rows, query.steps, add_tile, filled((SIDE, width), 0))
    indexed.put_rows(query.own(work.dq), query.head_rows(), columns.start, sums)


def _keys_as_rows(block: Block, work: _Work, scoring: Scoring) -> None:
    query, strips = work.query, work.dq.shape[-1] // work.parts // SIDE
    shape, columns = (SIDE, query.heads.tile), [strip(work.part * strips + at) for at in range(strips)]
    q, d_out = block.hold(work.held, query.head_rows())
    q_addends, d_out_addends = block.hold_addends(work.held, query.head_rows())
    lse, shared = (query.per_head(x, shape[1]) for x in work.statistics)

    def add_tile(step: Index, tiles: list[Ref], sums: list[Array]) -> list[Array]:
        rows = query.key_rows(step)
        weights, slopes = _weights_and_slopes(_dot(tiles[0], q), per_row(rows, shape) >= 0, lse, scoring)
        d_scores = (slopes * (_dot(tiles[-1], d_out) - shared)).astype(q.dtype)
        right = staged_transposed(work.buffer, d_scores)
        add_products(work.dv, rows, weights.astype(q.dtype), d_out_addends, work.part, work.parts)
        add_products(work.dk, rows, d_scores, q_addends, work.part, work.parts)
        return [matmul(transposed(tiles[0].at[:, at]), right, plus=x) for at, x in zip(columns, sums, strict=True)]

    sums = block.sweep(work.tables, query.key_rows, query.steps, add_tile, [filled(shape, 0)] * strips)
    for at, x in zip(columns, sums, strict=True):
        query.put_heads(work.dq, at.start, x)

"""For each query and key, a sum over heads of `term(q . k, statistic)`: the indexer's scores, or attention's weights.

Only the sum leaves the chip. What a query doesn't see is left unwritten or meaningless, for the caller to mask.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxattn.ops import warpgroup
from jaxattn.ops.attention.gpu.schedule import Mask, Spans, Tiles, plan
from jaxattn.ops.documents import Past
from jaxattn.ops.hopper import matmul
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import SIDE, SQUARE, Block, as_table, launch, load, padded, run_of_rows, strip
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads, Query
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index
from jaxattn.ops.warpgroup import ROWS, Ref, filled, per_row, transposed

Term = Callable[[Array, Array], Array]
Queries = Float[Array, "batch time heads dim"]
Keys = Float[Array, "batch keys key_heads dim"]
PerHead = Float[Array, "batch time heads"]
Sums = Float[Array, "batch time padded_keys"]

_HELD_CHANNELS = 256  # of all a query's heads: more would spill registers
_RUN = 16  # the tiles of keys that share one copy of the queries


def key_tiles(past: Past) -> Tiles:
    """Those that each tile of queries sees."""
    return plan(Mask(Spans(*past)), SIDE, SIDE).visited


def by_time(x: PerHead) -> Float[Array, "batch heads padded_time"]:
    return padded(x.swapaxes(1, 2).astype(jnp.float32))


def over_past(name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, past: Past, multiple: int = SIDE) -> Sums:
    width = k.shape[1] + -k.shape[1] % multiple
    if q.shape[1] == 1:
        return _of_one_query(name, term, q, k, statistic, past, width)
    narrow = k.shape[2] == 1 and math.prod(q.shape[2:]) <= _HELD_CHANNELS
    return (_holding_queries if narrow else _holding_keys)(name, term, q, k, statistic, past, width)


def _of_one_query(name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, past: Past, width: int) -> Sums:
    """A tile of queries would be all padding. Instead, copies of the query each choose a run of the keys."""
    slots = jnp.arange(width, dtype=jnp.int32)
    runs = padded(jnp.where(past.holds(slots), slots, -1), -1, min(_RUN * SIDE, width))
    runs = runs.reshape(len(q), -1, min(_RUN * SIDE, width))
    q, statistic = (jnp.repeat(x, runs.shape[1], 1) for x in (q, statistic))
    return over_chosen(name, term, q, k, statistic, Chosen.of(runs)).reshape(len(q), 1, -1)[..., :width]


def _holding_queries(name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, past: Past, width: int) -> Sums:
    """A block holds every head of 64 queries, while a run of the keys streams past."""
    (batch_size, length, heads, _), keys = q.shape, k.shape[1]

    def kernel(block: Block, inputs: Any, out: Ref) -> None:
        (q, k, statistic, tiles), (batch, row_tile, run) = inputs, block.index
        start = jnp.maximum(tiles.start[batch, row_tile], run * _RUN)
        stop = jnp.minimum(tiles.stop[batch, row_tile], (run + 1) * _RUN)

        @pl.when(start < stop)
        def _() -> None:
            for head, buffer in enumerate(block.held):
                indexed.fetch_rows(q.at[batch], run_of_rows(row_tile * SIDE, length, heads, head), buffer)
            own = [per_row(load(statistic.at[batch, head, strip(row_tile)], ROWS), SQUARE) for head in range(heads)]

            def sum_tile(step: Index, tiles: list[Ref], _: None) -> None:
                terms = (term(matmul(held, transposed(tiles[0])), x) for held, x in zip(block.held, own, strict=True))
                sums = functools.reduce(jnp.add, terms)
                indexed.put_rows(out.at[batch], run_of_rows(row_tile * SIDE, length), (start + step) * SIDE, sums)

            block.sweep(
                [k.at[batch]], lambda step: run_of_rows((start + step) * SIDE, keys), stop - start, sum_tile, None
            )

    (sums,) = launch(
        kernel,
        (as_table(q), as_table(k), by_time(statistic), key_tiles(past)),
        name=name,
        grid=(batch_size, pl.cdiv(length, SIDE), pl.cdiv(keys, _RUN * SIDE)),
        held=[q] * heads,
        streamed=[k],
        results=[jax.ShapeDtypeStruct((batch_size, length, width), jnp.float32)],
    )
    return sums


def _holding_keys(name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, past: Past, width: int) -> Sums:
    """A block holds 64 keys, while each head of 64 queries streams past."""
    (batch_size, length, heads, _), (_, keys, key_heads, _) = q.shape, k.shape
    group = heads // key_heads

    def kernel(block: Block, inputs: Any, out: Ref) -> None:
        (q, k, statistic, tiles), (batch, key_head, row_tile, key_tile) = inputs, block.index

        @pl.when((tiles.start[batch, row_tile] <= key_tile) & (key_tile < tiles.stop[batch, row_tile]))
        def _() -> None:
            (held,) = block.hold([k.at[batch]], run_of_rows(key_tile * SIDE, keys, key_heads, key_head))

            def rows_of(step: Index) -> indexed.Rows:
                return run_of_rows(row_tile * SIDE, length, heads, key_head * group + step)

            def add_head(step: Index, tiles: list[Ref], sums: Array) -> Array:
                own = load(statistic.at[batch, key_head * group + step, strip(row_tile)], ROWS)
                return sums + term(matmul(tiles[0], transposed(held)), per_row(own, SQUARE))

            sums = block.sweep([q.at[batch]], rows_of, group, add_head, filled(SQUARE, 0))
            indexed.put_rows(out.at[batch, key_head], run_of_rows(row_tile * SIDE, length), key_tile * SIDE, sums)

    (sums,) = launch(
        kernel,
        (as_table(q), as_table(k), by_time(statistic), key_tiles(past)),
        name=name,
        grid=(batch_size, key_heads, pl.cdiv(length, SIDE), pl.cdiv(keys, SIDE)),
        held=[k],
        streamed=[q],
        results=[jax.ShapeDtypeStruct((batch_size, key_heads, length, width), jnp.float32)],
    )
    return sums.sum(1)


def over_chosen(
    name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, chosen: Chosen
) -> Float[Array, "batch time padded_top_k"]:
    """The keys are the matmul's rows, so few heads waste nothing."""
    heads = Heads.of(q, k)
    columns = min(heads.group + -heads.group % warpgroup.ROW_GROUP, SIDE)

    def kernel(block: Block, inputs: Any, out: Ref) -> None:
        q, k, statistic, chosen = inputs
        query = Query(chosen, heads, *block.index)
        (held,) = block.hold([query.own(q)], query.head_rows())
        own = query.per_head(statistic, columns)

        def sum_tile(step: Index, tiles: list[Ref], _: None) -> None:
            terms = term(matmul(tiles[0], transposed(held)), own)
            if heads.group % columns:
                terms = jnp.where(warpgroup.iota(terms.shape, 1) + query.head_tile * SIDE < heads.group, terms, 0)
            out[(*block.index, strip(step))] = terms.sum(1)

        block.sweep([k.at[query.batch]], query.key_rows, query.steps, sum_tile, None)

    (sums,) = launch(
        kernel,
        (q, as_table(k), heads.spread(statistic), chosen),
        name=f"chosen_{name}",
        grid=heads.grid(q),
        held=[q],
        held_rows=columns,
        streamed=[k],
        results=[jax.ShapeDtypeStruct((*heads.grid(q), chosen.slots.shape[-1]), jnp.float32)],
    )
    return sums.sum((2, 3))

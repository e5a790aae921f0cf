"""For each query and key, a sum over heads of `term(q . k, statistic)`: the indexer's scores, or attention's weights.

Only the sum leaves the chip. What a query doesn't see is left unwritten or meaningless, for the caller to mask.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxattn.ops import hopper
from jaxattn.ops.attention.mosaic_gpu.schedule import Mask, Spans, Tiles, plan
from jaxattn.ops.documents import Past
from jaxattn.ops.hopper import COLUMNS, ROWS, Ref, filled, matmul, per_column, per_row, transposed
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import SIDE, SQUARE, Block, as_table, launch, load, padded, run_of_rows, strip
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads, Query
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index

Term = Callable[[Array, Array], Array]
Queries = Float[Array, "batch time heads dim"]
Keys = Float[Array, "batch keys key_heads dim"]
PerHead = Float[Array, "batch time heads"]


def key_tiles(past: Past) -> Tiles:
    """Those that each tile of queries sees."""
    return plan(Mask(Spans(*past)), SIDE, SIDE).visited


def by_time(x: PerHead) -> Float[Array, "batch heads padded_time"]:
    return padded(x.swapaxes(1, 2).astype(jnp.float32))


def over_past(
    name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, past: Past, multiple: int = SIDE
) -> Float[Array, "batch time padded_keys"]:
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
        results=[jax.ShapeDtypeStruct((batch_size, key_heads, length, keys + -keys % multiple), jnp.float32)],
    )
    return sums.sum(1)


def over_chosen(
    name: str, term: Term, q: Queries, k: Keys, statistic: PerHead, chosen: Chosen, neutral: float
) -> Float[Array, "batch time padded_top_k"]:
    """The keys are the matmul's rows, so few heads waste nothing. A `neutral` statistic makes a term zero."""
    heads = Heads.of(q, k)
    shape = SIDE, min(heads.group + -heads.group % hopper.ROW_GROUP, SIDE)

    def kernel(block: Block, inputs: Any, out: Ref) -> None:
        q, k, statistic, chosen = inputs
        query = Query(chosen, heads, *block.index)
        (held,) = block.hold([query.own(q)], query.head_rows())
        own = load(query.by_head(statistic, shape[1]), COLUMNS)

        def sum_tile(step: Index, tiles: list[Ref], _: None) -> None:
            terms = term(matmul(tiles[0], transposed(held.at[: shape[1]])), per_column(own, shape))
            out[(*block.index, strip(step))] = terms.sum(1)

        block.sweep([k.at[query.batch]], query.key_rows, query.steps, sum_tile, None)

    (sums,) = launch(
        kernel,
        (q, as_table(k), heads.spread(statistic, neutral), chosen),
        name=f"chosen_{name}",
        grid=heads.grid(q),
        held=[q],
        streamed=[k],
        results=[jax.ShapeDtypeStruct((*heads.grid(q), chosen.slots.shape[-1]), jnp.float32)],
    )
    return sums.sum((2, 3))

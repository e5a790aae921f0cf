"""The gradients of `v`, of `beta` and of the pairs of tokens. One block takes one chunk of one head.

With `written = inverse @ values`, which is what the tokens really add to the state, a chunk is

    (I + beta * key_pairs) @ written = beta * errors
    out = scale * (from_start * (q @ S) + query_pairs @ written)
    S = kept * S + (to_end * k).T @ written

In linear attention `written` is `v`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.ops.ampere import Copy, dot_rows, fetch, fori_loop, matmul, send
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    PAIRS,
    WIDTH,
    Place,
    Tile,
    below_diagonal,
    buffer,
    indices,
    launch,
    narrow,
    ones_where,
    read_transposed,
    scale_columns,
    scale_rows,
)
from jaxattn.ops.recurrence.mosaic_mma.chunks import grid_of_chunks, padding_at, per_chunk, per_token, strip
from jaxattn.ops.warpgroup import ROWS, Ref, filled, read

PerRow = Float[Array, " rows"]


class Operands(NamedTuple):
    """Whole arrays, or a tile of each in shared memory. `errors` and `d_values` have value columns for rows."""

    d_out: Ref
    errors: Ref
    d_values: Ref
    query_pairs: Ref  # None for a decay per channel
    inverse: Ref  # None in linear attention
    key_pairs: Ref


class PairGradients(NamedTuple):
    dv: Ref
    d_qk: Ref  # of `q @ k.T`; with a decay per channel, of the decayed products
    d_kk: Ref = None  # the same for `k @ k.T`, plus its transpose, since `k` is on both sides
    written: Ref = None  # with value columns for rows
    d_beta: Ref = None
    d_between: Ref = None  # what the log decay per head gets from the pairs


def of_chunks(operands: Operands, table: gates.Table, padding: Ref | None, scale: float) -> PairGradients:
    pairs = per_token(table, CHUNK)
    numbers = per_chunk(table, CHUNK, dtype=jnp.float32)
    outputs = PairGradients(operands.d_out, pairs, d_between=None if operands.query_pairs is None else numbers)
    if operands.inverse is not None:
        outputs = outputs._replace(d_kk=pairs, written=operands.errors, d_beta=numbers)
    return launch(
        functools.partial(_differentiate_pairs, scale),
        "mma_pair_gradients",
        inputs=(operands, table, padding),
        outputs=outputs,
        scratch={"chunk": Operands(*(None if x is None else buffer(*PAIRS) for x in operands))},
        grid=grid_of_chunks(table),
    )


def _differentiate_pairs(
    scale: float, inputs: tuple[Operands, Ref, Ref | None], outputs: PairGradients, *, chunk: Operands
) -> None:
    arrays, tables, padding = inputs
    place = Place.of_block(heads=tables.shape[2])
    table = place.tile(tables)
    erases = arrays.inverse is not None
    of_pairs = zip(arrays[3:], chunk[3:], strict=True)
    fetch(*(Copy(place.tile(array), tile) for array, tile in of_pairs if array is not None))

    def add_strip(number: Int[Array, ""], sums: tuple[Tile, Tile, PerRow]) -> tuple[Tile, Tile, PerRow]:
        d_query_pairs, d_overlap, d_beta = sums
        columns = strip(number)
        fetch(
            Copy(place.tile(arrays.d_out, columns), chunk.d_out, padding_at(place, padding)),
            Copy(place.tile(arrays.errors, columns), chunk.errors),
            Copy(place.tile(arrays.d_values, columns), chunk.d_values),
        )
        d_values = read_transposed(chunk.d_values)
        written = chunk.errors
        if erases:
            d_beta += (d_values * read_transposed(chunk.errors)).sum(1)
            values = scale_columns(read(chunk.errors), gates.for_columns(table, gates.BETA))
            send(dot_rows(values, chunk.inverse), place.tile(outputs.written, columns), through=written)
            d_overlap = matmul(-d_values, written, plus=d_overlap)
        d_query_pairs = matmul(chunk.d_out, written, plus=d_query_pairs)
        dv = scale_rows(d_values, gates.for_rows(table, gates.BETA))
        send(dv, place.tile(outputs.dv, columns), through=chunk.d_values)
        return d_query_pairs, d_overlap, d_beta

    zeros = filled(PAIRS, 0), filled(PAIRS, 0), filled((CHUNK,), 0, ROWS)
    d_query_pairs, d_overlap, d_beta = fori_loop(0, arrays.d_out.shape[-1] // WIDTH, add_strip, zeros)
    free = chunk.d_out
    i, j = indices()
    d_query_pairs = jnp.where(j <= i, scale * d_query_pairs, 0.0)
    d_overlap = below_diagonal(d_overlap)
    d_key_pairs = scale_rows(d_overlap, gates.for_rows(table, gates.BETA))
    if erases:
        outputs.d_beta[place.batch, place.chunk, place.head] = d_beta + (d_overlap * read(chunk.key_pairs)).sum(1)

    if outputs.d_between is not None:
        d_log_between = d_query_pairs * read(chunk.query_pairs)
        if erases:
            d_log_between += d_key_pairs * read(chunk.key_pairs)
        # Token t decays the pairs with j < t <= i.
        free[...] = narrow(d_log_between)
        from_later_rows = matmul(ones_where(i <= j), free)
        outputs.d_between[place.batch, place.chunk, place.head] = below_diagonal(from_later_rows).sum(1)
        between = gates.between(table)
        d_query_pairs *= between
        d_key_pairs *= between

    send(d_query_pairs, place.tile(outputs.d_qk), through=free)
    if erases:
        free[...] = narrow(d_key_pairs)
        send(d_key_pairs + read_transposed(free), place.tile(outputs.d_kk), through=free)

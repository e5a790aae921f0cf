"""Reads every chunk's output at once, given the state before it. One block takes 64 value columns of one chunk."""

import functools
from typing import NamedTuple

from jaxattn.ops.ampere import Copy, dot_rows, fetch, send
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.tiles import CHUNK, PAIRS, WIDTH, Tokens, buffer, launch, scale_columns, scale_rows
from jaxattn.ops.recurrence.mosaic_mma.chunks import grid_of_chunks, padding_at, per_token, strip, strip_of_block
from jaxattn.ops.warpgroup import Ref, read


class Operands(NamedTuple):
    """Whole arrays, or a block's part of each in shared memory. The last two have value columns for rows."""

    q: Ref
    reads: Ref
    state: Ref
    errors: Ref


def of_chunks(operands: Operands, table: gates.Table, padding: Ref | None, scale: float) -> Tokens:
    value, key = operands.state.shape[3:]
    return launch(
        functools.partial(_read_columns, scale),
        "mma_outputs",
        inputs=(operands, table, padding),
        outputs=per_token(table, value),
        scratch={"chunk": Operands(buffer(CHUNK, key), buffer(*PAIRS), buffer(WIDTH, key), buffer(WIDTH, CHUNK))},
        grid=grid_of_chunks(table, strips=value // WIDTH),
    )


def _read_columns(scale: float, inputs: tuple[Operands, Ref, Ref | None], out: Ref, *, chunk: Operands) -> None:
    arrays, tables, padding = inputs
    place, number = strip_of_block(heads=out.shape[2], strips=out.shape[3] // WIDTH)
    columns = strip(number)
    beta = gates.for_columns(place.tile(tables), gates.BETA)
    from_start = gates.for_rows(place.tile(tables), gates.FROM_START)
    fetch(
        Copy(place.tile(arrays.q), chunk.q, padding_at(place, padding)),
        Copy(place.tile(arrays.reads), chunk.reads),
        Copy(place.tile(arrays.state, columns), chunk.state),
        Copy(place.tile(arrays.errors, columns), chunk.errors),
    )
    recalled = scale_rows(dot_rows(chunk.q, chunk.state), from_start)
    total = dot_rows(scale_columns(read(chunk.reads), beta), chunk.errors, plus=recalled)
    send(scale * total, place.tile(out, columns), through=chunk.reads)

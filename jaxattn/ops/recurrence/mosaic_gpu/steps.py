"""What `scan` does with one chunk. Where the operand that only the yield needs is missing, a step yields None."""

import functools

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.ops.hopper import matmul, sum_of_products
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.tiles import PAIRS, Tile, buffer, narrow, read_transposed, scale_columns
from jaxattn.ops.recurrence.mosaic_gpu.copies import publish
from jaxattn.ops.recurrence.mosaic_gpu.scan import Operands, Step
from jaxattn.ops.warpgroup import COLUMNS, Ref, transposed


def forward(operands: Operands, scale: float) -> Step:
    """Carries the state and yields the output."""
    return Step(functools.partial(_linear if operands.writes is None else _delta, scale), reverse=False)


def backward(operands: Operands, scale: float) -> Step:
    """Carries the state's gradient and yields that of `values`."""
    return Step(
        functools.partial(_linear_backward if operands.writes is None else _delta_backward, scale), reverse=True
    )


def _delta(scale: float, chunk: Operands, state: Tile) -> tuple[Tile, Tile | None]:
    rounded, from_start = narrow(state), gates.for_columns(chunk.table, gates.FROM_START)
    errors = scale_columns(matmul(rounded, transposed(chunk.k)), -from_start)
    if chunk.given is not None:
        errors += read_transposed(chunk.given)
    values = narrow(scale_columns(errors, gates.for_columns(chunk.table, gates.BETA)))
    out = None
    if chunk.q is not None:
        recalled = scale_columns(matmul(rounded, transposed(chunk.q)), from_start)
        out = scale * matmul(values, transposed(chunk.reads), plus=recalled)
    return matmul(values, chunk.writes, plus=_decayed(chunk, state)), out


def _delta_backward(scale: float, chunk: Operands, d_state: Tile) -> tuple[Tile, Tile | None]:
    from_start = gates.for_columns(chunk.table, gates.FROM_START)
    through_out = scale * matmul(transposed(chunk.given), chunk.reads)
    d_values = matmul(narrow(d_state), transposed(chunk.writes), plus=through_out)
    through_q = narrow(scale_columns(read_transposed(chunk.given), scale * from_start))
    through_k = narrow(scale_columns(d_values, -from_start * gates.for_columns(chunk.table, gates.BETA)))
    return sum_of_products((through_q, chunk.q), (through_k, chunk.k), plus=_decayed(chunk, d_state)), d_values


def _linear(scale: float, chunk: Operands, state: Tile) -> tuple[Tile, Tile | None]:
    def output(reads: Ref) -> Tile:
        _publish_reads(scale, chunk, reads)
        from_start = gates.for_columns(chunk.table, gates.FROM_START)
        recalled = scale_columns(matmul(narrow(state), transposed(chunk.q)), scale * from_start)
        return matmul(transposed(chunk.given), transposed(reads), plus=recalled)

    out = None if chunk.q is None else pl.run_scoped(output, buffer(*PAIRS))
    values = narrow(scale_columns(read_transposed(chunk.given), gates.for_columns(chunk.table, gates.TO_END)))
    return matmul(values, chunk.k, plus=_decayed(chunk, state)), out


def _linear_backward(scale: float, chunk: Operands, d_state: Tile) -> tuple[Tile, Tile | None]:
    def value_gradients(reads: Ref) -> Tile:
        _publish_reads(scale, chunk, reads)
        to_end = gates.for_columns(chunk.table, gates.TO_END)
        through_state = scale_columns(matmul(narrow(d_state), transposed(chunk.k)), to_end)
        return matmul(transposed(chunk.given), reads, plus=through_state)

    dv = None if chunk.k is None else pl.run_scoped(value_gradients, buffer(*PAIRS))
    from_start = gates.for_columns(chunk.table, gates.FROM_START)
    through_q = narrow(scale_columns(read_transposed(chunk.given), scale * from_start))
    return matmul(through_q, chunk.q, plus=_decayed(chunk, d_state)), dv


def _publish_reads(scale: float, chunk: Operands, reads: Ref) -> None:
    publish((reads, scale * matmul(chunk.q, transposed(chunk.k)) * gates.between(chunk.table)))


def _decayed(chunk: Operands, carry: Tile) -> Tile:
    if chunk.kept is None:
        return carry * gates.kept(chunk.table)
    return scale_columns(carry, plgpu.load(chunk.kept.at[0], layout=COLUMNS))

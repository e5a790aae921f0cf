"""Carries the state through the chunks, and its gradient back. One block takes 64 value columns of one head.

All is computed transposed, with value columns for rows. The state, and each product that leads to the next state, is
then a left operand, which `wgmma` takes straight from registers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxattn.ops.hopper import MATRIX, Ref, compiler_params, matmul, transposed
from jaxattn.ops.recurrence.mosaic_gpu import gates
from jaxattn.ops.recurrence.mosaic_gpu.tiles import (
    CHUNK,
    PAIRS,
    Place,
    States,
    Tile,
    Tokens,
    buffer,
    fetch,
    narrow,
    read_transposed,
    scale_columns,
    send,
    sum_of_products,
    write_transposed,
)

WIDTH = 64
STAGES = 3

State = Float[Array, "batch heads key value"]


class _Operands(NamedTuple):
    q: Ref
    k: Ref
    given: Ref  # v, or the output's gradient
    table: Ref
    reads: Ref
    writes: Ref


def forward(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    table: gates.Table,
    reads: Tokens,
    writes: Tokens,
    state: State,
    scale: float,
    save: bool,
) -> tuple[Tokens, State, States | None]:
    """Returns the output, the last state, and with `save` the state before each chunk."""

    def step(chunk: _Operands, state: Tile) -> tuple[Tile, Tile]:
        rounded, from_start = narrow(state), gates.for_columns(chunk.table, gates.FROM_START)
        errors = read_transposed(chunk.given) - scale_columns(matmul(rounded, transposed(chunk.k)), from_start)
        values = narrow(scale_columns(errors, gates.for_columns(chunk.table, gates.BETA)))
        recalled = scale_columns(matmul(rounded, transposed(chunk.q)), from_start)
        out = scale * matmul(values, transposed(chunk.reads), plus=recalled)
        return matmul(values, chunk.writes, plus=state * gates.kept(chunk.table)), out

    out, state, *states = _scan(step, _Operands(q, k, v, table, reads, writes), state, save=save, reverse=False)
    return out, state, states[0] if save else None


def backward(
    q: Tokens, k: Tokens, d_out: Tokens, table: gates.Table, reads: Tokens, writes: Tokens, d_state: State, scale: float
) -> tuple[Tokens, State, States]:
    """Returns the gradients of `values`, of the first state, and of the state after each chunk."""

    def step(chunk: _Operands, d_state: Tile) -> tuple[Tile, Tile]:
        from_start = gates.for_columns(chunk.table, gates.FROM_START)
        through_out = scale * matmul(transposed(chunk.given), chunk.reads)
        d_values = matmul(narrow(d_state), transposed(chunk.writes), plus=through_out)
        through_q = narrow(scale_columns(read_transposed(chunk.given), scale * from_start))
        through_k = narrow(scale_columns(d_values, -from_start * gates.for_columns(chunk.table, gates.BETA)))
        d_state *= gates.kept(chunk.table)
        return sum_of_products((through_q, chunk.q), (through_k, chunk.k), plus=d_state), d_values

    operands = _Operands(q, k, d_out, table, reads, writes)
    d_values, d_state, d_states = _scan(step, operands, d_state, save=True, reverse=True)
    return d_values, d_state, d_states


Step = Callable[[_Operands, Tile], tuple[Tile, Tile]]


def _scan(step: Step, operands: _Operands, state: State, save: bool, reverse: bool) -> tuple[Array, ...]:
    """Returns what the steps yield, the last carry, and with `save` the carry that each step began with."""
    batch, chunks, heads, *table = operands.table.shape
    key, value = state.shape[2:]
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (operands.given, state.mT)]
    if save:
        outputs.append(jax.ShapeDtypeStruct((batch, chunks, heads, value, key), jnp.bfloat16))
    keys = buffer(STAGES, CHUNK, key)
    staged_table = plgpu.SMEM((STAGES, *table), jnp.float32)
    yielded, state, *saved = plgpu.kernel(
        functools.partial(_scan_columns, step, reverse),
        out_type=outputs,
        scratch_types={
            "staged": _Operands(keys, keys, buffer(STAGES, CHUNK, WIDTH), staged_table, buffer(STAGES, *PAIRS), keys),
            "ready": plgpu.Barrier(num_arrivals=len(operands), num_barriers=STAGES),
            "yielded": buffer(CHUNK, WIDTH),
            "saved": buffer(WIDTH, key),
        },
        grid=(batch, heads, value // WIDTH),
        grid_names=("batch", "head", "columns"),
        compiler_params=compiler_params(),
        kernel_name="delta_rule_scan_backward" if reverse else "delta_rule_scan",
    )(operands, state.mT)
    return yielded, state.mT, *saved


def _scan_columns(
    step: Step,
    reverse: bool,
    gmem: _Operands,
    first_gmem: Ref,
    yielded_gmem: Ref,
    last_gmem: Ref,
    saved_gmem: Ref | None = None,
    *,
    staged: _Operands,
    ready: Ref,
    yielded: Ref,
    saved: Ref,
) -> None:
    chunks, heads = gmem.table.shape[1:3]
    batch, head, columns = (
        lax.axis_index("batch"),
        lax.axis_index("head"),
        pl.ds(lax.axis_index("columns") * WIDTH, WIDTH),
    )

    def locate(turn: Int[Array, ""]) -> tuple[Place, _Operands, Ref]:
        slot = lax.rem(turn, jnp.int32(STAGES))
        place = Place(batch, chunks - 1 - turn if reverse else turn, head, heads)
        return place, _Operands(*(tiles.at[slot] for tiles in staged)), ready.at[slot]

    def prefetch(turn: Int[Array, ""]) -> None:
        place, chunk, barrier = locate(turn)
        q, k, reads, writes = map(place.tile, (gmem.q, gmem.k, gmem.reads, gmem.writes))
        sources = _Operands(q, k, place.tile(gmem.given, columns), place.tile(gmem.table), reads, writes)
        fetch(barrier, *zip(sources, chunk, strict=True))

    def advance(turn: Int[Array, ""], carry: Tile) -> Tile:
        place, chunk, barrier = locate(turn)
        plgpu.barrier_wait(barrier)
        following, result = step(chunk, carry)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        write_transposed(yielded, result)
        copies = [(yielded, place.tile(yielded_gmem, columns))]
        if saved_gmem is not None:
            saved[...] = narrow(carry)
            copies.append((saved, place.tile(saved_gmem, columns)))
        # Its fence also orders this step's reads of the slot before the copies that refill it.
        send(*copies)
        pl.when(turn + STAGES < chunks)(lambda: prefetch(turn + STAGES))
        return following

    pl.loop(0, min(STAGES, chunks))(prefetch)
    first = plgpu.load(first_gmem.at[batch, head, columns], layout=MATRIX, optimized=False)
    last_gmem[batch, head, columns] = lax.fori_loop(0, chunks, advance, first)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)

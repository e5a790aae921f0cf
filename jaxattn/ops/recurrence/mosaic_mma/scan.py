"""The one serial pass: it carries the state through the chunks, or its gradient back.

One block takes 64 value columns of one head. All is computed transposed, with value columns for rows. The state, and
each product that leads to the next state, is then a left operand, and stays in registers.

A step has two halves. Each works on some of the buffers while the other half's are being filled.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxattn.ops.ampere import Copy, dot_rows, fetch, fetching, fori_loop, matmul, send
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    WIDTH,
    Place,
    State,
    Tile,
    buffer,
    launch,
    narrow,
    read_transposed,
    scale_columns,
)
from jaxattn.ops.recurrence.mosaic_mma.chunks import padding_at, per_chunk, strip
from jaxattn.ops.warpgroup import COLUMNS, MATRIX, Ref, filled, transposed

# A chunk's `factors` are `beta`, `from_start`, and what the chunk keeps of each of the state's channels.
_BETA = pl.ds(0, CHUNK)
_FROM_START = pl.ds(CHUNK, CHUNK)
_KEPT = 2 * CHUNK
_FACTORS = 256


class Operands(NamedTuple):
    """Whole arrays, or one chunk of each in shared memory. What a pass has no use for is None."""

    factors: Ref
    writes: Ref
    k: Ref  # None in linear attention, which erases nothing
    given: Ref  # `v`, or the output's gradient
    q: Ref = None  # in the backward pass
    reads: Ref = None


class Passed(NamedTuple):
    """What a pass leaves for each chunk, with value columns for rows. A pass that only sums up leaves None."""

    carries: Ref = None  # with which the chunk was entered
    terms: Ref = None  # the `errors`, or the gradient of the `values`


def factors(table: gates.Table, kept: Float[Array, "batch chunks heads 1 #key"]) -> Array:
    """Returns the few numbers that a step needs of a chunk, side by side, so that they come in one copy."""
    kept = kept[..., 0, :]
    room = _FACTORS - _KEPT
    kept = jnp.tile(kept, room // kept.shape[-1])
    return jnp.concatenate([table[..., gates.BETA, :], table[..., gates.FROM_START, :], kept], axis=-1)


class _Step(NamedTuple):
    """One chunk's buffers, and the means to overlap its work with copies."""

    chunk: Operands
    first_half: AbstractContextManager[None]  # during which the second half's buffers are filled
    second_half: AbstractContextManager[None]  # during which the next chunk's first ones are
    passed: Passed  # this chunk's parts of those arrays
    leaving: Ref

    def leave(self, x: Tile, destination: Ref | None) -> None:
        if destination is not None:
            for start in range(0, x.shape[1], WIDTH):
                send(x[:, start : start + WIDTH], destination.at[:, pl.ds(start, WIDTH)], through=self.leaving)


def forward(operands: Operands, padding: Array | None, state: State, leaves: bool) -> tuple[State, Passed]:
    """Returns the last state, and with `leaves` each chunk's first state and `errors`."""
    return _launch(_advance, operands, padding, state, leaves, reverse=False)


def backward(
    operands: Operands, padding: Array | None, d_state: State, leaves: bool, scale: float
) -> tuple[State, Passed]:
    """Returns the first state's gradient, and with `leaves` those of each chunk's last state and `values`."""
    return _launch(functools.partial(_retreat, scale), operands, padding, d_state, leaves, reverse=True)


def _advance(step: _Step, state: Tile) -> Tile:
    chunk = step.chunk
    with step.first_half:
        rounded = narrow(state)
        step.leave(rounded, step.passed.carries)
        errors = filled((WIDTH, CHUNK), 0) if chunk.given is None else read_transposed(chunk.given)
        if chunk.k is not None:
            errors -= scale_columns(dot_rows(rounded, chunk.k), _factor(chunk, _FROM_START))
        values = narrow(scale_columns(errors, _factor(chunk, _BETA)))
        state = _decayed(chunk, state)
    with step.second_half:
        step.leave(errors, step.passed.terms)
        return matmul(values, chunk.writes, plus=state)


def _retreat(scale: float, step: _Step, d_state: Tile) -> Tile:
    chunk = step.chunk
    with step.first_half:
        rounded = narrow(d_state)
        step.leave(rounded, step.passed.carries)
        d_out = plgpu.load(transposed(chunk.given), layout=MATRIX)
        d_values = dot_rows(rounded, chunk.writes, plus=scale * matmul(transposed(chunk.given), chunk.reads))
    with step.second_half:
        step.leave(d_values, step.passed.terms)
        from_start = _factor(chunk, _FROM_START)
        through_q = scale_columns(d_out.astype(jnp.float32), scale * from_start)
        d_state = matmul(through_q, chunk.q, plus=_decayed(chunk, d_state))
        if chunk.k is None:
            return d_state
        return matmul(scale_columns(d_values, -from_start * _factor(chunk, _BETA)), chunk.k, plus=d_state)


def _factor(chunk: Operands, part: pl.Slice) -> Float[Array, " columns"]:
    return plgpu.load(chunk.factors.at[part], layout=COLUMNS)


def _decayed(chunk: Operands, carry: Tile) -> Tile:
    return scale_columns(carry, _factor(chunk, pl.ds(_KEPT, carry.shape[1])))


def _launch(
    take_step: Callable[[_Step, Tile], Tile],
    operands: Operands,
    padding: Array | None,
    carry: State,
    leaves: bool,
    reverse: bool,
) -> tuple[State, Passed]:
    batch, heads, key, value = carry.shape
    passed = Passed(per_chunk(operands.factors, value, key), per_chunk(operands.factors, value, CHUNK))
    keys = buffer(CHUNK, key)
    pairs = buffer(CHUNK, WIDTH)
    buffers = Operands(plgpu.SMEM((_FACTORS,), jnp.float32), writes=keys, k=keys, given=pairs, q=keys, reads=pairs)
    name = "mma_scan"
    if not leaves:
        name = "mma_transition" if operands.given is None else "mma_summary"
    carry, passed = launch(
        functools.partial(_scan_columns, take_step, reverse),
        f"{name}_backward" if reverse else name,
        inputs=(operands, padding, carry.mT),
        outputs=(carry.mT, passed if leaves else Passed()),
        scratch={
            "chunk": Operands(*(None if x is None else tile for x, tile in zip(operands, buffers, strict=True))),
            "leaving": buffer(WIDTH, WIDTH) if leaves else None,
        },
        grid={"batch": batch, "head": heads, "strip": value // WIDTH},
    )
    return carry.mT, passed


def _scan_columns(
    take_step: Callable[[_Step, Tile], Tile],
    reverse: bool,
    inputs: tuple[Operands, Ref | None, Ref],
    outputs: tuple[Ref, Passed],
    *,
    chunk: Operands,
    leaving: Ref | None,
) -> None:
    arrays, padding, first_carry = inputs
    last_carry, passed = outputs
    chunks, heads = arrays.factors.shape[1:3]
    batch = lax.axis_index("batch")
    head = lax.axis_index("head")
    columns = strip(lax.axis_index("strip"))
    second_half = {"factors", "q", "k"} if reverse else {"writes"}
    first_half = set(Operands._fields) - second_half

    def place_of(turn: Int[Array, ""]) -> Place:
        return Place(batch, chunks - 1 - turn if reverse else turn, head, heads)

    def copies(names: set[str], place: Place) -> list[Copy]:
        wanted = []
        for name, array, tile in zip(Operands._fields, arrays, chunk, strict=True):
            if array is None or name not in names:
                continue
            if name == "factors":
                wanted.append(Copy(array.at[batch, place.chunk, head], tile))
            elif name in ("reads", "writes"):  # our own, and so already zero at padding
                wanted.append(Copy(place.tile(array), tile))
            else:
                source = place.tile(array, columns if name == "given" else slice(None))
                wanted.append(Copy(source, tile, padding_at(place, padding)))
        return wanted

    def take_turn(turn: Int[Array, ""], carry: Tile) -> Tile:
        place = place_of(turn)
        following = place_of(jnp.minimum(turn + 1, chunks - 1))  # the last turn fetches its own chunk again
        step = _Step(
            chunk,
            first_half=fetching(*copies(second_half, place)),
            second_half=fetching(*copies(first_half, following)),
            passed=Passed(*(None if array is None else place.tile(array, columns) for array in passed)),
            leaving=leaving,
        )
        return take_step(step, carry)

    fetch(*copies(first_half, place_of(jnp.int32(0))))
    # In JAX 0.11.2 a load's type varies over `shard_map`'s axes and a product's doesn't. A carry's must not change.
    first = 1 * plgpu.load(first_carry.at[batch, head, columns], layout=MATRIX, optimized=False)
    last_carry[batch, head, columns] = fori_loop(0, chunks, take_turn, first)

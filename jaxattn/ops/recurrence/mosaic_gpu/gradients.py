"""The gradients of a chunk's inputs, given the states around it. One block takes one chunk of one head.

With `written = inverse @ values`, which is what the tokens really add to the state, the chunk is

    (I + overlap) @ written = beta * (v - from_start * (k @ S))
    out = scale * (from_start * (q @ S) + (between * (q @ k.T)) @ written)
    S = kept * S + (to_end * k).T @ written
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops.hopper import ROWS, Ref, compiler_params, filled, iota, matmul, transposed
from jaxattn.ops.recurrence.mosaic_gpu import gates
from jaxattn.ops.recurrence.mosaic_gpu.tiles import (
    CHUNK,
    PAIRS,
    Place,
    States,
    Tokens,
    below_diagonal,
    buffer,
    fetch,
    narrow,
    publish,
    read,
    scale_rows,
    send,
    sum_of_products,
)


class _Inputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    table: Ref
    inverse: Ref
    state: Ref
    d_out: Ref
    d_values: Ref
    d_state: Ref


class _Results(NamedTuple):
    dq: Ref
    dk: Ref
    dv: Ref
    d_table: Ref


def of_chunks(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    table: gates.Table,
    inverse: Tokens,
    states: States,
    d_out: Tokens,
    d_values: Tokens,
    d_states: States,
    scale: float,
) -> tuple[Tokens, Tokens, Tokens, gates.Table]:
    """Returns the gradients of q, k and v, and the table for `gates.gradients`."""
    batch, chunks, heads, value, key = states.shape
    keys, values, pairs, state = buffer(CHUNK, key), buffer(CHUNK, value), buffer(*PAIRS), buffer(value, key)
    rows = plgpu.SMEM(table.shape[3:], table.dtype)
    per_head = jax.ShapeDtypeStruct((*v.shape[:3], key), k.dtype)
    dq, dk, dv, d_table = plgpu.kernel(
        functools.partial(_differentiate_chunk, scale),
        out_type=[per_head, per_head, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, table))],
        scratch_types={
            "chunk": _Inputs(keys, keys, values, rows, pairs, state, values, values, state),
            "results": _Results(keys, keys, values, rows),
            "d_qk": pairs,
            "d_kk": pairs,
            "ready": plgpu.Barrier(num_arrivals=3, num_barriers=3),
        },
        grid=(batch, chunks, heads),
        grid_names=("batch", "chunk", "head"),
        compiler_params=compiler_params(),
        kernel_name="delta_rule_gradients",
    )(_Inputs(q, k, v, table, inverse, states, d_out, d_values, d_states))
    dq, dk = (x.reshape(*k.shape[:3], -1, key).sum(3) for x in (dq, dk))
    return dq, dk, dv, d_table


def _differentiate_chunk(
    scale: float, gmem: _Inputs, *outputs: Ref, chunk: _Inputs, results: _Results, d_qk: Ref, d_kk: Ref, ready: Ref
) -> None:
    place = Place(lax.axis_index("batch"), lax.axis_index("chunk"), lax.axis_index("head"), gmem.table.shape[2])
    targets = _Results(*map(place.tile, outputs))
    copies = _Inputs(*zip(map(place.tile, gmem), chunk, strict=True))
    fetch(ready.at[0], copies.k, copies.state, copies.table)
    fetch(ready.at[1], copies.v, copies.d_values, copies.inverse)
    fetch(ready.at[2], copies.q, copies.d_out, copies.d_state)

    plgpu.barrier_wait(ready.at[0])
    beta = gates.for_rows(chunk.table, gates.BETA)
    recalled = scale_rows(matmul(chunk.k, transposed(chunk.state)), gates.for_rows(chunk.table, gates.FROM_START))

    # Row sums are stored at once: the compiler puts them off until then, and holds their terms in registers meanwhile.
    plgpu.barrier_wait(ready.at[1])
    d_values = read(chunk.d_values)
    results.d_table[gates.D_FROM_START] = -beta * (d_values * recalled).sum(1)
    errors = read(chunk.v) - recalled
    results.d_table[gates.D_BETA] = (d_values * errors).sum(1)
    results.dv[...] = narrow(scale_rows(d_values, beta))
    written = chunk.v
    publish((written, scale_rows(errors, beta)))
    plgpu.copy_smem_to_gmem(results.dv, targets.dv)
    publish((written, matmul(chunk.inverse, written)))

    plgpu.barrier_wait(ready.at[2])
    _through_pairs(chunk, written, d_qk, d_kk, results.d_table, scale)
    _through_q(chunk, d_qk, results, scale)
    send((results.dq, targets.dq))
    _through_k(chunk, written, d_qk, d_kk, results)
    send((results.dk, targets.dk))
    _through_kept(chunk, results.d_table)
    send((results.d_table, targets.d_table))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _through_pairs(chunk: _Inputs, written: Ref, d_qk: Ref, d_kk: Ref, d_table: Ref, scale: float) -> None:
    """Writes the gradients of `q @ k.T` and `k @ k.T`, and what beta and the log decay get from pairs of tokens."""
    beta, between = gates.for_rows(chunk.table, gates.BETA), gates.between(chunk.table)
    d_scores = scale * between * matmul(chunk.d_out, transposed(written))
    d_qk[...] = narrow(d_scores)
    d_log_between = d_scores * matmul(chunk.q, transposed(chunk.k))

    d_overlap = below_diagonal(-between * matmul(chunk.d_values, transposed(written)))
    d_kk[...] = narrow(scale_rows(d_overlap, beta))
    d_beta = d_overlap * matmul(chunk.k, transposed(chunk.k))
    _add(d_table, gates.D_BETA, d_beta.sum(1))

    # Token t decays the pairs with j < t <= i. The inverse has had its use, so its buffer is free.
    publish((chunk.inverse, d_log_between + scale_rows(d_beta, beta)))
    from_here_on = narrow(jnp.where(iota(PAIRS, 0) <= iota(PAIRS, 1), 1.0, 0.0))
    d_table[gates.D_BETWEEN] = below_diagonal(matmul(from_here_on, chunk.inverse)).sum(1)


def _through_q(chunk: _Inputs, d_qk: Ref, results: _Results, scale: float) -> None:
    reading = scale_rows(matmul(chunk.d_out, chunk.state), scale * gates.for_rows(chunk.table, gates.FROM_START))
    _add(results.d_table, gates.D_FROM_START, (reading * read(chunk.q)).sum(1))
    results.dq[...] = narrow(matmul(d_qk, chunk.k, plus=reading))


def _through_k(chunk: _Inputs, written: Ref, d_qk: Ref, d_kk: Ref, results: _Results) -> None:
    beta, from_start, to_end = (gates.for_rows(chunk.table, x) for x in (gates.BETA, gates.FROM_START, gates.TO_END))
    writing = scale_rows(matmul(written, chunk.d_state), to_end)
    results.d_table[gates.D_TO_END] = (writing * read(chunk.k)).sum(1)
    erasing = narrow(scale_rows(read(chunk.d_values), -beta * from_start)), chunk.state
    pairs = (transposed(d_qk), chunk.q), (d_kk, chunk.k), (transposed(d_kk), chunk.k)
    results.dk[...] = narrow(sum_of_products(erasing, *pairs, plus=writing))


def _through_kept(chunk: _Inputs, d_table: Ref) -> None:
    d_table[gates.D_KEPT] = filled((CHUNK,), 0, ROWS)
    for start in range(0, chunk.state.shape[0], CHUNK):
        rows = pl.ds(start, CHUNK)
        _add(d_table, gates.D_KEPT, (read(chunk.state.at[rows]) * read(chunk.d_state.at[rows])).sum(1))


def _add(d_table: Ref, row: int, terms: Float[Array, " size"]) -> None:
    d_table[row] = gates.for_rows(d_table, row) + terms

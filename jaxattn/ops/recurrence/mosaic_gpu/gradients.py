"""The gradients of a chunk's inputs, given the states around it. One block takes one chunk of one head.

With `written = inverse @ values`, which is what the tokens really add to the state, the chunk is

    (I + overlap) @ written = beta * (v - from_start * (k @ S))
    out = scale * (from_start * (q @ S) + (between * (q @ k.T)) @ written)
    S = kept * S + (to_end * k).T @ written

In linear attention `written` is `v`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops.hopper import matmul, sum_of_products
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    PAIRS,
    Place,
    Tokens,
    below_diagonal,
    buffer,
    launch,
    narrow,
    ones_where,
    scale_rows,
)
from jaxattn.ops.recurrence.mosaic_gpu.copies import buffer_for, fetch, publish, send
from jaxattn.ops.warpgroup import ROWS, Ref, filled, iota, read, transposed

# The rows of a chunk's table of gradients. After beta's come the terms that `gates.d_log_decay` takes, in its order.
D_BETA, D_BETWEEN, D_FROM_START, D_TO_END, D_KEPT = range(gates.GATES)


class Known(NamedTuple):
    """Whole arrays, or one chunk of each in shared memory."""

    q: Ref
    k: Ref
    v: Ref
    table: Ref
    inverse: Ref  # None for linear attention
    state: Ref
    d_out: Ref
    d_values: Ref
    d_state: Ref


class _Results(NamedTuple):
    dq: Ref
    dk: Ref
    dv: Ref
    d_table: Ref


# Of q and k for each value head, v, beta and the log decay.
Gradients = tuple[Tokens, Tokens, Tokens, gates.PerToken, Tokens]


def of_chunks(known: Known, scale: float) -> Gradients:
    batch, chunks, heads, _, key = known.state.shape
    erases = known.inverse is not None
    inputs = known if erases else known._replace(d_values=None)
    per_head = jax.ShapeDtypeStruct((*known.v.shape[:3], key), known.k.dtype)
    outputs = _Results(per_head, per_head, known.v if erases else None, known.table)
    dq, dk, dv, d_table = launch(
        functools.partial(_differentiate_chunk, scale),
        "gradients",
        inputs=inputs,
        outputs=outputs,
        scratch={
            "chunk": jax.tree.map(buffer_for, inputs),
            "results": jax.tree.map(buffer_for, outputs),
            "d_qk": buffer(*PAIRS),
            "d_kk": buffer(*PAIRS) if erases else None,
            "ready": (plgpu.Barrier(num_arrivals=6 if erases else 4), plgpu.Barrier(num_arrivals=3)),
        },
        grid={"batch": batch, "chunk": chunks, "head": heads},
    )
    d_beta, *terms = jnp.unstack(d_table, axis=-2)
    return dq, dk, dv if erases else known.d_values, gates.per_token(d_beta), gates.d_log_decay(known.table, *terms)


def _differentiate_chunk(
    scale: float, gmem: Known, outputs: _Results, *, chunk: Known, results: _Results, d_qk: Ref, d_kk: Ref, ready: Ref
) -> None:
    place = Place.of_block(heads=gmem.table.shape[2])
    needed_later = "q", "d_out", "d_state"
    for name in sorted(Known._fields, key=needed_later.__contains__):
        if (array := getattr(gmem, name)) is not None:
            fetch(ready[name in needed_later], (place.tile(array), getattr(chunk, name)))

    plgpu.barrier_wait(ready[0])
    if chunk.inverse is None:
        written = chunk.v
        results.d_table[D_FROM_START] = results.d_table[D_BETA] = filled((CHUNK,), 0, ROWS)
    else:
        written = through_values(chunk, results.dv, results.d_table)
        plgpu.copy_smem_to_gmem(results.dv, place.tile(outputs.dv))

    plgpu.barrier_wait(ready[1])
    _through_pairs(chunk, written, d_qk, d_kk, results, scale)
    _through_q(chunk, d_qk, results, scale)
    send((results.dq, place.tile(outputs.dq)))
    _through_k(chunk, written, d_qk, d_kk, results)
    send((results.dk, place.tile(outputs.dk)))
    _through_kept(chunk, results.d_table)
    send((results.d_table, place.tile(outputs.d_table)))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def through_values(chunk: Known, dv: Ref, d_table: Ref) -> Ref:
    """Writes what v, beta and `from_start` get from `values`. Returns `written`, which takes the place of v."""
    beta = gates.for_rows(chunk.table, gates.BETA)
    recalled = scale_rows(matmul(chunk.k, transposed(chunk.state)), gates.for_rows(chunk.table, gates.FROM_START))
    # Row sums are stored at once: the compiler puts them off until then, and holds their terms in registers meanwhile.
    d_values = read(chunk.d_values)
    d_table[D_FROM_START] = -beta * (d_values * recalled).sum(1)
    errors = read(chunk.v) - recalled
    d_table[D_BETA] = (d_values * errors).sum(1)
    publish((dv, scale_rows(d_values, beta)), (chunk.v, scale_rows(errors, beta)))
    publish((chunk.v, matmul(chunk.inverse, chunk.v)))
    return chunk.v


def _through_pairs(chunk: Known, written: Ref, d_qk: Ref, d_kk: Ref, results: _Results, scale: float) -> None:
    """Writes the gradients of `q @ k.T` and `k @ k.T`, and what beta and the log decay get from pairs of tokens."""
    between = gates.between(chunk.table)
    d_scores = scale * between * matmul(chunk.d_out, transposed(written))
    d_qk[...] = narrow(d_scores)
    d_log_between = d_scores * matmul(chunk.q, transposed(chunk.k))

    if chunk.inverse is not None:
        beta = gates.for_rows(chunk.table, gates.BETA)
        d_overlap = below_diagonal(-between * matmul(chunk.d_values, transposed(written)))
        d_kk[...] = narrow(scale_rows(d_overlap, beta))
        d_beta = d_overlap * matmul(chunk.k, transposed(chunk.k))
        add_to_row(results.d_table, D_BETA, d_beta.sum(1))
        d_log_between += scale_rows(d_beta, beta)

    # Token t decays the pairs with j < t <= i.
    free = results.dq.at[:, :CHUNK] if chunk.inverse is None else chunk.inverse
    publish((free, d_log_between))
    results.d_table[D_BETWEEN] = below_diagonal(matmul(ones_where(iota(PAIRS, 0) <= iota(PAIRS, 1)), free)).sum(1)


def _through_q(chunk: Known, d_qk: Ref, results: _Results, scale: float) -> None:
    reading = scale_rows(matmul(chunk.d_out, chunk.state), scale * gates.for_rows(chunk.table, gates.FROM_START))
    add_to_row(results.d_table, D_FROM_START, (reading * read(chunk.q)).sum(1))
    results.dq[...] = narrow(matmul(d_qk, chunk.k, plus=reading))


def _through_k(chunk: Known, written: Ref, d_qk: Ref, d_kk: Ref, results: _Results) -> None:
    beta, from_start, to_end = (gates.for_rows(chunk.table, x) for x in (gates.BETA, gates.FROM_START, gates.TO_END))
    writing = scale_rows(matmul(written, chunk.d_state), to_end)
    results.d_table[D_TO_END] = (writing * read(chunk.k)).sum(1)
    products = [(transposed(d_qk), chunk.q)]
    if chunk.inverse is not None:
        erasing = narrow(scale_rows(read(chunk.d_values), -beta * from_start))
        products += [(erasing, chunk.state), (d_kk, chunk.k), (transposed(d_kk), chunk.k)]
    results.dk[...] = narrow(sum_of_products(*products, plus=writing))


def _through_kept(chunk: Known, d_table: Ref) -> None:
    d_table[D_KEPT] = filled((CHUNK,), 0, ROWS)
    for start in range(0, chunk.state.shape[0], CHUNK):
        rows = pl.ds(start, CHUNK)
        add_to_row(d_table, D_KEPT, (read(chunk.state.at[rows]) * read(chunk.d_state.at[rows])).sum(1))


def add_to_row(d_table: Ref, row: int, terms: Float[Array, " size"]) -> None:
    d_table[row] = gates.for_rows(d_table, row) + terms

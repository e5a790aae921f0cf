"""The recurrences on a CPU or a TPU: a loop carries the state, and all else is found for every chunk at once.

A CPU spends as long on starting a small product as on working it out. So the loop has only the products that the next
state waits for, and its backward pass is written out so that it has no more.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxattn.ops.blocks import contract
from jaxattn.ops.recurrence.xla.chunks import Chunk, State
from jaxattn.ops.recurrence.xla.decay import Chunks


def all_chunks(state: State, chunks: Chunk, unroll: bool) -> tuple[State, Chunks]:
    """Returns the last state and the outputs."""
    dtype = chunks.v.dtype
    steps = _Step(chunks.kept, chunks.erasing, chunks.solver, chunks.writing, chunks.v)
    last, states, values = _carry(unroll, state, steps)
    recalled = _product(dtype, "ik,kv->iv", chunks.reading, states)
    return last, recalled + _product(dtype, "ij,jv->iv", chunks.pairs, values)


class _Step(NamedTuple):
    """The parts of a `Chunk` that lead to the next state, or their gradients."""

    kept: Array
    erasing: Chunks | None
    solver: Array | None
    writing: Chunks
    v: Chunks


def _product(dtype: jnp.dtype, equation: str, a: Array, b: Array) -> Array:
    """Multiplies the matrices in the last two axes, rounded to `dtype`, and sums in the state's type."""
    with_leading_axes = "..." + equation.replace(",", ",...").replace("->", "->...")
    return contract(with_leading_axes, a.astype(dtype), b.astype(dtype))


def _forward(unroll: bool, first: State, chunks: _Step) -> tuple[tuple[State, State, Chunks], tuple]:
    dtype = chunks.v.dtype

    def advance(state: State, chunk: _Step) -> tuple[State, tuple]:
        errors = None
        values = chunk.v.astype(state.dtype)
        if chunk.erasing is not None and chunk.solver is not None:
            errors = chunk.v - _product(dtype, "ik,kv->iv", chunk.erasing, state)
            values = _product(state.dtype, "ij,jv->iv", chunk.solver, errors)
        return chunk.kept * state + _product(dtype, "ik,iv->kv", chunk.writing, values), (state, errors, values)

    last, (states, errors, values) = lax.scan(advance, first, chunks, unroll=unroll)
    return (last, states, values), (chunks, states, errors, values)


def _backward(unroll: bool, saved: tuple, cotangents: tuple[State, State, Chunks]) -> tuple[State, _Step]:
    chunks, states, errors, values = saved
    d_last, d_states, d_values = cotangents
    dtype = chunks.v.dtype

    def retreat(d_end: State, inputs: tuple[_Step, State, Chunks]) -> tuple[State, tuple]:
        chunk, d_state, d_values = inputs
        d_state += chunk.kept * d_end
        d_values += _product(dtype, "ik,kv->iv", chunk.writing, d_end)
        dv = d_values
        if chunk.erasing is not None and chunk.solver is not None:
            dv = _product(d_end.dtype, "ij,iv->jv", chunk.solver, d_values)
            d_state -= _product(dtype, "ik,iv->kv", chunk.erasing, dv)
        return d_state, (d_end, d_values, dv)

    inputs = chunks, d_states, d_values
    d_first, (d_ends, d_values, dv) = lax.scan(retreat, d_last, inputs, reverse=True, unroll=unroll)

    # XLA sums a row several times as fast in a product with ones.
    d_kept = contract("...v,v->...", d_ends * states, jnp.ones(states.shape[-1], states.dtype))[..., None]
    if chunks.kept.shape[-2] == 1:
        d_kept = d_kept.sum(-2, keepdims=True)
    gradients = chunks._replace(v=dv.astype(dtype), kept=d_kept, writing=_product(dtype, "iv,kv->ik", values, d_ends))
    if chunks.solver is None:
        return d_first, gradients
    d_erasing = -_product(dtype, "iv,kv->ik", dv, states)
    return d_first, gradients._replace(erasing=d_erasing, solver=_product(states.dtype, "iv,jv->ij", d_values, errors))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _carry(unroll: bool, first: State, chunks: _Step) -> tuple[State, State, Chunks]:
    """Returns the last state, and each chunk's first state and its `values`."""
    return _forward(unroll, first, chunks)[0]


_carry.defvjp(_forward, _backward)

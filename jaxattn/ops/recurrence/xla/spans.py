"""Takes a long sequence a span at a time. A span stays in a CPU's cache, which repays redoing it in the backward pass.

This is `lax.scan` over `jax.checkpoint`, but it reads and writes each span where it lies in the sequence. A scan would
first copy every array to put the spans in front, and fresh memory of that size costs a CPU more than the products do.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxattn.ops.blocks import zeros_after
from jaxattn.ops.recurrence.call import Recurred
from jaxattn.ops.recurrence.xla.chunks import State, Tokens

Span = Callable[[State, Tokens], Recurred]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def in_spans(span: Span, size: int, state: State, tokens: Tokens) -> Recurred:
    """Returns what `span` would on all the tokens, whose count is a multiple of `size`."""
    return _forward(span, size, state, tokens)[0]


def _forward(span: Span, size: int, state: State, tokens: Tokens) -> tuple[Recurred, tuple[State, Tokens]]:
    def advance(so_far: Recurred, start: Int[Array, ""]) -> tuple[Recurred, State]:
        out, state = so_far
        part, following = span(state, _read(tokens, start, size))
        return (_write(out, part, start), following), state

    tokens, out = zeros_after(tokens, tokens.v)
    result, states = lax.scan(advance, (out, state), jnp.arange(0, tokens.v.shape[1], size))
    return result, (states, tokens)


def _backward(span: Span, size: int, saved: tuple[State, Tokens], cotangents: Recurred) -> tuple[State, Tokens]:
    states, tokens = saved
    (d_out, d_state), d_tokens = zeros_after(cotangents, tokens)

    def retreat(so_far: tuple[State, Tokens], place: tuple[Int[Array, ""], State]) -> tuple[tuple, None]:
        d_state, d_tokens = so_far
        start, state = place
        _, pull_back = jax.vjp(span, state, _read(tokens, start, size))
        d_state, d_part = pull_back((_read(d_out, start, size), d_state))
        return (d_state, _write(d_tokens, d_part, start)), None

    starts = jnp.arange(0, tokens.v.shape[1], size)
    return lax.scan(retreat, (d_state, d_tokens), (starts, states), reverse=True)[0]


in_spans.defvjp(_forward, _backward)


def _read(arrays: PyTree, start: Int[Array, ""], size: int) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, 1, allow_negative_indices=False), arrays)


def _write(arrays: PyTree, parts: PyTree, start: Int[Array, ""]) -> PyTree:
    write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=1, allow_negative_indices=False)
    return jax.tree.map(write, arrays, parts)

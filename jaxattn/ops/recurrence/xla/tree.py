"""The recurrences on a GPU, where a loop over the chunks would be spent on launching kernels.

Everything is found for all chunks at once, and their states by joining neighbours in a tree. A GPU then waits for its
memory, so whatever is only an operand of a matmul is kept in the inputs' type. For that, the chunk is written as

    errors = v - erasing @ S
    out = reading @ S + reads @ errors
    S = kept * S + writes.T @ errors

where `reads` and `writes` have the triangle's solution in them. Where keys are alike they are small differences of
large terms, so they are rounded only once they are whole.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.recurrence.triangle import COSTLY
from jaxattn.ops.recurrence.xla.chunks import Chunk, State
from jaxattn.ops.recurrence.xla.decay import Chunks

Kept = Float[Array, "chunks *leading #key 1"]


def all_chunks(state: State, chunks: Chunk) -> tuple[State, Chunks]:
    """Returns the last state and the outputs."""
    dtype = chunks.v.dtype
    reads = chunks.pairs.astype(dtype)
    writes = chunks.writing.astype(dtype)
    if chunks.solver is not None:
        reads = contract("...ij,...jk->...ik", chunks.pairs, chunks.solver)
        # XLA would otherwise join these two products, and then copy the parts of the result.
        writes = contract("...ji,...jk->...ik", lax.optimization_barrier(chunks.solver), chunks.writing)
        reads, writes = checkpoint_name((reads.astype(dtype), writes.astype(dtype)), COSTLY)
    erasing = None if chunks.erasing is None else chunks.erasing.astype(dtype)
    last, states, errors = _carry(state, chunks.kept, erasing, writes, chunks.v)
    recalled = _product("...ik,...kv->...iv", chunks.reading.astype(dtype), states)
    return last, recalled + _product("...ij,...jv->...iv", reads, errors)


def _product(equation: str, a: Array, b: Array) -> Array:
    """Returns an einsum whose operands and result are in the type of `a`."""
    return contract(equation, a, b.astype(a.dtype)).astype(a.dtype)


@jax.custom_vjp
def _carry(first: State, kept: Kept, erasing: Chunks | None, writes: Chunks, v: Chunks) -> tuple[State, State, Chunks]:
    """Returns the last state, and in the inputs' type each chunk's first state and its `errors`."""

    def transitions(kept: Kept, erasing: Chunks | None, writes: Chunks, v: Chunks) -> _Transition:
        erased = None if erasing is None else _product("...ik,...ij->...kj", writes, erasing)
        return _Transition(kept, erased, contract("...ik,...iv->...kv", writes, v))

    last, states = _starts(first, transitions, (kept, erasing, writes, v), reverse=False)
    states = states.astype(v.dtype)
    if erasing is None:
        return last, states, v
    return last, states, v - _product("...ik,...kv->...iv", erasing, states)


def _carry_forward(first: State, kept: Kept, erasing: Chunks | None, writes: Chunks, v: Chunks) -> tuple[tuple, tuple]:
    last, states, errors = _carry(first, kept, erasing, writes, v)
    states, errors = checkpoint_name((states, errors), COSTLY)
    return (last, states, errors), (kept, erasing, writes, states, errors)


def _carry_backward(saved: tuple, cotangents: tuple[State, State, Chunks]) -> tuple:
    """Takes the state's gradient back through the same transitions, transposed. It needs only the rounded states."""
    kept, erasing, writes, states, errors = saved
    d_last, d_states, d_errors = cotangents

    def transitions(
        kept: Kept, erasing: Chunks | None, writes: Chunks, d_states: State, d_errors: Chunks
    ) -> _Transition:
        added = d_states.astype(kept.dtype)
        if erasing is None:
            return _Transition(kept, None, added)
        erased = _product("...ik,...ij->...kj", erasing, writes)
        return _Transition(kept, erased, added - _product("...ik,...iv->...kv", erasing, d_errors))

    d_first, d_ends = _starts(d_last, transitions, (kept, erasing, writes, d_states, d_errors), reverse=True)
    d_ends = d_ends.astype(states.dtype)
    d_kept = d_ends.astype(kept.dtype) * states
    d_kept = d_kept.sum((-2, -1) if kept.shape[-2] == 1 else -1, keepdims=True)
    d_writes = _product("...iv,...kv->...ik", errors, d_ends)
    dv = d_errors + _product("...ik,...kv->...iv", writes, d_ends)
    d_erasing = None if erasing is None else -_product("...iv,...kv->...ik", dv, states)
    return d_first, d_kept, d_erasing, d_writes, dv


_carry.defvjp(_carry_forward, _carry_backward)


class _Transition(NamedTuple):
    """Turns `S` into `kept * S - erased @ S + added`. `kept` stands apart, so that it is never rounded."""

    kept: Kept
    erased: Float[Array, "chunks *leading key key"] | None
    added: State

    def apply(self, state: State) -> State:
        result = self.kept * state + self.added
        if self.erased is None:
            return result
        return result - _product("...ij,...jk->...ik", self.erased, state)

    def followed_by(self, later: "_Transition") -> "_Transition":
        erased = None
        if self.erased is not None and later.erased is not None:
            erased = later._replace(added=later.erased * self.kept.mT).apply(self.erased).astype(self.erased.dtype)
        return _Transition(later.kept * self.kept, erased, later.apply(self.added))


def _starts(first: State, make: Callable[..., _Transition], parts: tuple, reverse: bool) -> tuple[State, State]:
    """Returns the state after all the steps, and the one before each. With `reverse`, the last step is taken first.

    The steps are `make(*parts)`, and the first part is `kept`. The parts are paired first, since they can be smaller.
    """
    kept, *others = parts
    count = len(kept)
    if count == 1:
        return make(*parts).apply(first[None])[0], first[None]

    def in_pairs(x: Array, fill: float = 0) -> Array:
        padded = jnp.pad(x, [(0, count % 2)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return padded.reshape(-1, 2, *x.shape[1:])

    # An odd step is paired with one that changes nothing.
    pairs = in_pairs(kept, fill=1), *jax.tree.map(in_pairs, others)
    even_and_odd = jax.tree.map(lambda x: x[:, 0], pairs), jax.tree.map(lambda x: x[:, 1], pairs)
    # Without the barrier, XLA works out each level again for every level above it.
    even, odd = (make(*half) for half in lax.optimization_barrier(even_and_odd))
    earlier, later = (odd, even) if reverse else (even, odd)
    last, before_earlier = _starts(first, _Transition, earlier.followed_by(later), reverse)
    both = [before_earlier, earlier.apply(before_earlier)]
    return last, jnp.stack(both[::-1] if reverse else both, axis=1).reshape(-1, *first.shape)[:count]

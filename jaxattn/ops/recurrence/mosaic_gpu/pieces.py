"""Cuts long rows into pieces that are scanned side by side, so that few heads still fill the chip.

A piece turns the state `S` into `transition @ S + added`. Scans that yield nothing find those two for every piece at
once, from the identity without values and from zero with them. That gives the state at which each piece really starts.
Here the tokens' batch axis is rows times pieces.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.recurrence.mosaic_gpu import gates, steps
from jaxattn.ops.recurrence.mosaic_gpu.scan import Operands, State, last_carry, scan
from jaxattn.ops.recurrence.mosaic_gpu.tiles import States, Tokens

_MULTIPROCESSORS = 132
# Cutting about doubles a scan's matmuls, so it takes more than two pieces to gain.
_FEWEST_PIECES, _FEWEST_CHUNKS = 4, 8

Affine = tuple[Float[Array, "batch pieces heads key key"], Float[Array, "batch pieces heads key value"]]


def count(blocks: int, chunks: int) -> int:
    """For a scan of so many blocks. A power of two, since that divides the usual lengths."""
    most = min(_MULTIPROCESSORS // blocks, chunks // _FEWEST_CHUNKS)
    return 1 << most.bit_length() - 1 if most >= _FEWEST_PIECES else 1


def forward(
    operands: Operands, state: State, scale: float, save: bool
) -> tuple[Tokens, State, States | None, State | None]:
    """Returns the output, the last state, with `save` the state before each chunk, and any pieces' transitions."""
    pieces, transitions = len(operands.table) // len(state), None
    step = steps.forward(operands, scale)
    if pieces > 1:
        unread = operands._replace(q=None, reads=None)
        zeros = jnp.zeros_like(state).repeat(pieces, axis=0)
        transitions = jnp.broadcast_to(jnp.eye(state.shape[2]), (*zeros.shape[:3], state.shape[2]))
        if operands.writes is None:
            transitions *= operands.table[..., gates.FROM_START, -1].prod(1)[..., None, None]
        else:
            transitions = last_carry(step, unread._replace(given=None), transitions)
        state = _entries(state, transitions, last_carry(step, unread, zeros), reverse=False)
    out, state, states = scan(step, operands, state, save)
    return out, state[pieces - 1 :: pieces], states, transitions


def backward(
    operands: Operands, d_state: State, transitions: State | None, scale: float
) -> tuple[Tokens, State, States]:
    """Returns the gradients of `values`, of the first state, and of the state after each chunk."""
    pieces = len(operands.table) // len(d_state)
    step = steps.backward(operands, scale)
    if transitions is not None:
        needed = operands._replace(k=None) if operands.writes is None else operands
        added = last_carry(step, needed, jnp.zeros_like(d_state).repeat(pieces, axis=0))
        d_state = _entries(d_state, transitions.mT, added, reverse=True)
    d_values, d_state, d_states = scan(step, operands, d_state, save=True)
    assert d_states is not None
    return d_values, d_state[::pieces], d_states


def _entries(first: State, transitions: State, added: State, reverse: bool) -> State:
    """The carry with which each piece is entered."""

    def apply(transition: Array, x: Array) -> Array:
        return contract("...ij,...jk->...ik", transition, x)

    def compose(earlier: Affine, later: Affine) -> Affine:
        return apply(later[0], earlier[0]), apply(later[0], earlier[1]) + later[1]

    order = slice(None, None, -1 if reverse else 1)
    maps = tuple(x.reshape(len(first), -1, *x.shape[1:])[:, order][:, :-1] for x in (transitions, added))
    through, total = lax.associative_scan(compose, maps, axis=1)
    entries = jnp.concatenate([first[:, None], apply(through, first[:, None]) + total], axis=1)
    return entries[:, order].reshape(added.shape)

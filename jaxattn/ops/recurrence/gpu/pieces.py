"""Cuts long rows into pieces that are scanned side by side, so that few heads still fill the chip.

A piece turns the state `S` into `transition @ S + added`. Scans that yield nothing find those two for every piece at
once, from the identity without values and from zero with them. That gives the state at which each piece really starts.
Here the tokens' batch axis is rows times pieces.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.recurrence.gpu.tiles import State

_MULTIPROCESSORS = 132  # of an H100. Other cards have 58 to 170, and tuning times a scan both with and without pieces.
# Cutting about doubles a scan's matmuls, so it takes more than two pieces to gain.
_FEWEST_PIECES = 4
_FEWEST_CHUNKS = 8

Affine = tuple[Float[Array, "batch pieces heads key key"], Float[Array, "batch pieces heads key value"]]


def count(blocks: int, chunks: int) -> int:
    """Returns the pieces for a scan of so many blocks. It is a power of two, since that divides the usual lengths."""
    most = min(_MULTIPROCESSORS // blocks, chunks // _FEWEST_CHUNKS)
    return 1 << most.bit_length() - 1 if most >= _FEWEST_PIECES else 1


def zeros(state: State, pieces: int) -> State:
    """Returns a carry of zeros for each piece."""
    return jnp.zeros_like(state).repeat(pieces, axis=0)


def identities(state: State, pieces: int) -> State:
    """Returns an identity matrix for each piece, as large as the keys."""
    batch, heads, key, _ = state.shape
    return jnp.broadcast_to(jnp.eye(key, dtype=state.dtype), (batch * pieces, heads, key, key))


def entries(first: State, transitions: State, added: State, reverse: bool) -> State:
    """Returns the carry with which each piece is entered."""

    def apply(transition: Array, x: Array) -> Array:
        return contract("...ij,...jk->...ik", transition, x)

    def compose(earlier: Affine, later: Affine) -> Affine:
        return apply(later[0], earlier[0]), apply(later[0], earlier[1]) + later[1]

    order = slice(None, None, -1 if reverse else 1)
    maps = tuple(x.reshape(len(first), -1, *x.shape[1:])[:, order][:, :-1] for x in (transitions, added))
    through, total = lax.associative_scan(compose, maps, axis=1)
    entries = jnp.concatenate([first[:, None], apply(through, first[:, None]) + total], axis=1)
    return entries[:, order].reshape(added.shape)

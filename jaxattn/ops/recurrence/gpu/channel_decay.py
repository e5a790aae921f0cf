"""A decay per channel, which can't leave the dot product of two tokens.

Each pair of tokens straddles the middle of exactly one block of 2, 4, ... 64 tokens. Decaying the earlier forward and
the later back to that middle keeps both factors at or below one, so each size of block is one matmul. The log decays
are summed by matmuls too, with matrices of zeros and ones, so none is ever subtracted.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.recurrence.gpu.tiles import CHUNK, STRIP, STRIP_STARTS, Indices, Tile, Tokens, narrow, token_index
from jaxattn.ops.warpgroup import iota

LEVELS = CHUNK.bit_length() - 1
# Nothing is left after it, and unlike `-inf` it can be multiplied by zero.
_FORGETS = -1000.0

Chosen = Bool[Array, "size size"]


def log2_parts(log_decay: Tokens) -> tuple[Tokens, Tokens]:
    """Returns the decay's logarithm in base 2, as two bfloat16 parts whose sum has twice the precision of one."""
    log2_decay = jnp.maximum(log_decay, _FORGETS) * math.log2(math.e)
    high = lax.reduce_precision(log2_decay, exponent_bits=8, mantissa_bits=7)  # XLA may drop a pair of casts
    return narrow(high), narrow(log2_decay - high)


def kept(log_decay: Tokens) -> Float[Array, "batch chunks heads 1 key"]:
    """Returns what is left of each channel of a state after a whole chunk."""
    batch, _, heads, key = log_decay.shape
    return jnp.exp(log_decay.reshape(batch, -1, CHUNK, heads, 1, key).sum(2))


class Runs(NamedTuple):
    """Each token has the tokens from `start` up to `stop`. The bounds are repeated over a `STRIP` of columns."""

    start: Indices | int
    stop: Indices | int

    def chosen(self) -> Chosen:
        """Returns the runs as a matrix with a row for each token."""
        column = iota(STRIP, 1)
        start = self.start - column
        stop = self.stop - column
        return jnp.concatenate([(start <= at) & (at < stop) for at in STRIP_STARTS], axis=1)

    def ones(self) -> Tile:
        """Returns that matrix as zeros and ones. Arithmetic in bfloat16 makes two of them at a time."""
        column = iota(STRIP, 1)
        since_start = narrow((column - self.start + 1).astype(jnp.float32))
        until_stop = narrow((self.stop - column).astype(jnp.float32))
        strips = [(since_start + at) * (until_stop - at) for at in STRIP_STARTS]
        return jnp.minimum(jnp.maximum(jnp.concatenate(strips, axis=1), 0), 1)


def up_to() -> Runs:
    """Returns each token and those before it."""
    return Runs(0, token_index() + 1)


def before() -> Runs:
    return Runs(0, token_index())


def onward() -> Runs:
    """Returns each token and those after it."""
    return Runs(token_index(), CHUNK)


def after() -> Runs:
    return Runs(token_index() + 1, CHUNK)


def itself() -> Runs:
    token = token_index()
    return Runs(token, token + 1)


def to_middle(level: Int[Array, ""]) -> Runs:
    """Returns, for each token, those whose decays lie between it and the middle of its block of `2 << level` tokens."""
    token = token_index()
    middle = (token >> level | 1) << level
    return Runs(jnp.minimum(middle, token + 1), jnp.maximum(middle, token + 1))


def away_from_middle(level: Int[Array, ""]) -> Runs:
    """Returns the transpose of `to_middle`: for each token, those whose way to the middle its decay lies on."""
    token = token_index()
    half = token >> level
    edge = (half + (half & 1)) << level  # of the block, on the token's side of the middle
    return Runs(jnp.minimum(edge, token), jnp.maximum(edge, token))


def straddling(level: Int[Array, ""]) -> Runs:
    """Returns, for each token, those on the other side of such a middle."""
    first = (token_index() >> level ^ 1) << level
    return Runs(first, first + (1 << level))

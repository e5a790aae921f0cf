"""The few numbers that each token brings to the kernels: its beta, and its decays inside its chunk.

Sums of log decays start again at a token that forgets everything, as the first of a document does. So nothing before
such a token costs precision after it, or changes a bit there.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from jaxattn.ops.recurrence.gpu.tiles import CHUNK, PAIRS, Tile, indices
from jaxattn.ops.warpgroup import COLUMNS, ROWS, Ref, per_column, per_row

PerToken = Float[Array, "batch time heads"]
PerChunk = Float[Array, "batch chunks heads size"]
Table = Float[Array, "batch chunks heads gates size"]

# The rows of a chunk's table.
GATES = 5
(
    BETA,
    FROM_START,  # what is left at the token of the state that the chunk started from
    TO_END,  # what is left of the token at the chunk's end
    FIRST,  # the earliest token of the chunk of which anything is left
    LOG2_SINCE_FIRST,
) = range(GATES)

# The exponential of anything lower is zero in float32.
_FORGETS = -104.0


def tabulate(beta: PerToken, log_decay: PerToken) -> Table:
    # Where there is no decay per head, XLA would work out the table while it compiles, which takes seconds.
    log_decay = lax.optimization_barrier(log_decay)
    beta, log_decay = (x.reshape(x.shape[0], -1, CHUNK, x.shape[2]).mT for x in (beta, log_decay))
    i, j = jnp.indices(PAIRS, jnp.int32, sparse=True)
    first = jnp.where((j <= i) & (log_decay[..., None, :] < _FORGETS), j, 0).max(-1)
    rows = {
        BETA: beta,
        FROM_START: jnp.exp(_sum_where(j <= i, log_decay)),
        TO_END: jnp.exp(_sum_where(j > i, log_decay)),
        FIRST: first.astype(jnp.float32),
        LOG2_SINCE_FIRST: _sum_where((first[..., None] < j) & (j <= i), log_decay) * math.log2(math.e),
    }
    return jnp.stack([rows[gate] for gate in range(GATES)], axis=-2)


def d_log_decay(
    table: Table, d_between: PerChunk, d_from_start: PerChunk, d_to_end: PerChunk, d_kept: PerChunk
) -> Float[Array, "batch time heads 1"]:
    """Returns the log decay's gradient. A token's collects from just the decays that span it, so nothing cancels.

    Args:
        d_between: The gradients of the logarithms of the pairs' decays, summed over the pairs that each token decays.
        d_from_start: The gradient of that gate's logarithm.
        d_to_end: The same.
        d_kept: Terms whose sum is the gradient of what the whole chunk keeps of a state.
    """
    i, j = jnp.indices(PAIRS, jnp.int32, sparse=True)
    total = d_between + _sum_where(j >= i, d_from_start) + _sum_where(j < i, d_to_end)
    total += d_kept.sum(-1, keepdims=True) * table[..., FROM_START, -1:]
    return per_token(total)[..., None]


def per_token(x: PerChunk) -> PerToken:
    return x.mT.reshape(x.shape[0], -1, x.shape[2])


def _sum_where(chosen: Bool[Array, "... size size"], x: PerChunk) -> PerChunk:
    return jnp.where(chosen, x[..., None, :], 0).sum(-1)


def for_rows(table: Ref, gate: int) -> Float[Array, " size"]:
    return plgpu.load(table.at[gate], layout=ROWS, optimized=False)


def for_columns(table: Ref, gate: int) -> Float[Array, " size"]:
    return plgpu.load(table.at[gate], layout=COLUMNS, optimized=False)


def kept(table: Ref) -> Float[Array, ""]:
    """What is left of a state after the whole chunk."""
    return table[FROM_START, CHUNK - 1]


def between(table: Ref) -> Tile:
    """What is left of token `j` at token `i`, and zero for `j > i`."""
    i, j = indices()
    first = per_row(for_rows(table, FIRST).astype(jnp.int32), PAIRS)
    log2 = per_row(for_rows(table, LOG2_SINCE_FIRST), PAIRS) - per_column(for_columns(table, LOG2_SINCE_FIRST), PAIRS)
    return jnp.exp2(jnp.where((first <= j) & (j <= i), log2, -jnp.inf))

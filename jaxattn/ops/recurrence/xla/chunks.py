"""What a chunk needs that doesn't depend on the state.

A chunk of the delta rule that starts from the state `S` comes down to

    values = solver @ (v - erasing @ S)
    out = reading @ S + pairs @ values
    S = kept * S + writing.T @ values

where `reading`, `erasing` and `writing` are `q` and `k` with their decays. In linear attention, `values` is `v`.
"""

from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxattn.ops.recurrence.triangle import COSTLY, Pairs, inverse_by_halves
from jaxattn.ops.recurrence.xla import decay
from jaxattn.ops.recurrence.xla.decay import Chunks

State = Float[Array, "*leading key value"]


class Tokens(NamedTuple):
    """A call's arrays, each `[batch, time, heads, channels]`, or those cut into chunks."""

    q: Array
    k: Array
    v: Array
    beta: Array | None
    log_decay: Array


class Chunk(NamedTuple):
    """One chunk, or many along the first axis. `v` has the type of matmul operands, and the rest the state's."""

    reading: Chunks
    erasing: Chunks | None
    writing: Chunks
    v: Chunks
    pairs: Pairs
    solver: Pairs | None
    kept: Float[Array, "*leading #key 1"]


def prepare(tokens: Tokens) -> Chunk:
    q, k, v, beta, log_decay = tokens
    readers = [q] if beta is None else [q, k]
    if log_decay.shape[-1] == 1:
        pairs, *of_keys = decay.decayed_pairs(readers, k, log_decay)
    else:  # each level's factors are as large as the keys
        pairs, *of_keys = checkpoint_name(jax.checkpoint(decay.decayed_pairs)(readers, k, log_decay), COSTLY)
    since = decay.from_start(log_decay)
    chunk = Chunk(q * since, None, k * decay.to_end(log_decay), v, pairs, None, kept=since[..., -1, :, None])
    if beta is None:
        return chunk
    return chunk._replace(erasing=k * since, solver=inverse_by_halves(beta * of_keys[0]) * beta.mT)

"""The recurrences in chunks: matrix products inside a chunk, and a scan that carries the state between chunks.

Log decays are only ever summed over the tokens that they span, never subtracted. So no exponent is positive, no
precision is lost after a strong decay, and a document's start is just a decay too strong for anything to survive.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxattn.ops.blocks import contract, from_blocks, to_blocks
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall
from jaxattn.ops.recurrence.triangle import Pairs, inverse, levels

Chunks = Float[Array, "*leading size channels"]
State = Float[Array, "batch heads key value"]
Matmul = Callable[[Array, Array], Array]

_FORGET = -1e30


def _recur(call: RecurrenceCall) -> Recurred:
    length, heads = call.v.shape[1:3]
    size = min(32 if jax.default_backend() == "cpu" else 64, 1 << (length - 1).bit_length())
    # 16-bit inputs are no better than an accelerator's fast float32 product.
    matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST if call.v.dtype.itemsize > 2 else None)

    def to_chunks(x: Float[Array, "batch time heads channels"]) -> Chunks:
        return to_blocks(jnp.repeat(x, heads // x.shape[2], axis=2), size).swapaxes(2, 3).astype(call.state.dtype)

    log_decay = jnp.zeros_like(call.v[..., :1], call.state.dtype) if call.log_decay is None else call.log_decay
    if call.resets is not None:
        log_decay = jnp.where(call.resets[..., None, None], _FORGET, log_decay)
    if call.beta is None and call.v.shape[-1] == 1:
        return _with_one_value(call, log_decay)
    q, k, v, log_decay = map(to_chunks, (call.q, call.k, call.v, log_decay))
    from_start, to_end = jnp.exp(_sum_through(log_decay)), jnp.exp(_sum_after(log_decay))
    pairs = _pairs_per_head if log_decay.shape[-1] == 1 else jax.checkpoint(_pairs_per_channel, static_argnums=3)

    # A chunk that starts from state S writes the values `v - erased @ S`.
    erased = None
    if call.beta is not None:
        beta = to_chunks(call.beta[..., None])
        targets = beta * jnp.concatenate([v, k * from_start], axis=-1)
        solved = contract("...ij,...jc->...ic", inverse(beta * pairs(k, k, log_decay, matmul)), targets)
        v, erased = jnp.split(solved, [v.shape[-1]], axis=-1)

    def step(state: State, chunk: tuple) -> tuple[State, tuple[State, Chunks]]:
        k, v, erased, kept = chunk
        written = v if erased is None else v - matmul(erased, state)
        return kept * state + matmul(k.mT, written), (state, written)

    chunks: tuple = k * to_end, v, erased, from_start[..., -1, :, None]
    state, per_chunk = lax.scan(step, call.state, chunks)
    states, written = per_chunk
    out = call.scale * (matmul(q * from_start, states) + matmul(pairs(q, k, log_decay, matmul), written))
    return from_blocks(out.swapaxes(2, 3), length).astype(call.v.dtype), state


def _with_one_value(call: RecurrenceCall, log_decay: Float[Array, "batch time heads #key"]) -> Recurred:
    """As in Mamba. A state is then no larger than a key, so every token's is kept, and pairs would cost far more."""
    heads = call.v.shape[2]
    q, k, v = (jnp.repeat(x, heads // x.shape[2], axis=2).astype(call.state.dtype) for x in (call.q, call.k, call.v))

    def joined(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    kept, written = lax.associative_scan(joined, (jnp.exp(log_decay), k * v), axis=1)
    states = kept * call.state[:, None, ..., 0] + written
    return (call.scale * (q * states).sum(-1, keepdims=True)).astype(call.v.dtype), states[:, -1, ..., None]


def _sum_through(log_decay: Chunks) -> Chunks:
    """For each token, the sum up to and including it."""
    return jnp.cumsum(log_decay, axis=-2)


def _sum_after(log_decay: Chunks) -> Chunks:
    """For each token, the sum over those that follow it."""
    following = jnp.concatenate([log_decay[..., 1:, :], jnp.zeros_like(log_decay[..., :1, :])], axis=-2)
    return lax.cumsum(following, axis=log_decay.ndim - 2, reverse=True)


def _pairs_per_head(q: Chunks, k: Chunks, log_decay: Chunks, matmul: Matmul) -> Pairs:
    """`q[i] . k[j]`, decayed from `j` to `i`, for `j <= i`."""
    size = q.shape[-2]
    between = _sum_through(jnp.where(jnp.tri(size, k=-1, dtype=bool), log_decay, 0))
    return jnp.tril(matmul(q, k.mT) * jnp.exp(between))


def _pairs_per_channel(q: Chunks, k: Chunks, log_decay: Chunks, matmul: Matmul) -> Pairs:
    """The same where the decay can't leave the dot product.

    Each pair straddles the middle of exactly one block of 2, 4, 8, ... tokens. Decaying `k` forward and `q` back to
    that middle keeps both factors at or below one.
    """
    size = q.shape[-2]
    pairs = jnp.where(jnp.eye(size, dtype=bool), (q * k).sum(-1, keepdims=True), 0)
    for level, straddling in levels(size):
        halves = log_decay.reshape(*log_decay.shape[:-2], -1, 1 << level, log_decay.shape[-1])
        back, forward = (jnp.exp(total(halves)).reshape(q.shape) for total in (_sum_through, _sum_after))
        pairs = jnp.where(straddling, matmul(q * back, (k * forward).mT), pairs)
    return pairs


linear_attention = delta_rule = _recur

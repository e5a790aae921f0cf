"""The delta rule on Hopper's tensor cores, in chunks of 64 tokens.

A chunk that starts from the state `S` comes down to

    values = beta * (v - from_start * (k @ S))
    out = scale * (from_start * (q @ S) + reads @ values)
    S = kept * S + writes.T @ values

`reads` and `writes` account for what the chunk's tokens erase of each other. They don't depend on `S`, so `triangle`
finds them for all chunks at once, and `scan` then walks through the lines above. Backward, `scan` walks the other way
and `gradients` does the rest, again for all chunks at once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.ops import hopper
from jaxattn.ops.blocks import pad_time
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall
from jaxattn.ops.recurrence.mosaic_gpu import gates, gradients, scan, triangle
from jaxattn.ops.recurrence.mosaic_gpu.tiles import CHUNK, States, Tokens


def unsupported(call: RecurrenceCall) -> list[str]:
    batch, length, heads, _ = call.v.shape
    longest = CHUNK * hopper.GRID_LIMIT
    obstacles = {
        "a decay per channel": call.log_decay is not None and call.log_decay.shape[-1] > 1,
        # The state and its gradient are rounded to the inputs' type for each matmul, and can outgrow float16.
        f"{call.v.dtype} inputs (only bfloat16)": call.v.dtype != jnp.bfloat16,
        f"more than {longest} tokens in a row": length > longest,
        f"more than {hopper.GRID_LIMIT} rows or heads": max(batch, heads) > hopper.GRID_LIMIT,
    }
    # The shared check would let float16 through, so it is asked about shapes only.
    operands = jax.eval_shape(lambda *arrays: [x.astype(jnp.bfloat16) for x in arrays], call.k, call.v, call.state)
    return [name for name, applies in obstacles.items() if applies] + hopper.unsupported_arrays(*operands)


def delta_rule(call: RecurrenceCall) -> Recurred:
    assert call.beta is not None
    log_decay = jnp.zeros_like(call.beta) if call.log_decay is None else call.log_decay[..., 0]
    if call.resets is not None:
        log_decay = jnp.where(call.resets[..., None], -jnp.inf, log_decay)
    q, k, v, beta, log_decay = (pad_time(x, CHUNK) for x in (call.q, call.k, call.v, call.beta, log_decay))
    out, state = _whole_chunks(call.scale, (q, k, v, beta, log_decay, call.state))
    return out[:, : call.v.shape[1]], state


# q, k, v, beta, the log decay and the state.
_Inputs = tuple[Tokens, Tokens, Tokens, gates.PerToken, gates.PerToken, scan.State]


class _Saved(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    gates: gates.Table
    reads: Tokens
    writes: Tokens
    inverse: Tokens | None
    states: States | None


def _forward(scale: float, inputs: _Inputs, save: bool = True) -> tuple[Recurred, _Saved]:
    q, k, v, beta, log_decay, state = inputs
    table = gates.tabulate(beta, log_decay)
    reads, writes, inverse = triangle.solve(q, k, table, save)
    out, state, states = scan.forward(q, k, v, table, reads, writes, state, scale, save)
    return (out, state), _Saved(q, k, v, table, reads, writes, inverse, states)


def _backward(scale: float, saved: _Saved, cotangents: Recurred) -> tuple[_Inputs]:
    q, k, v, table, reads, writes, inverse, states = saved
    assert inverse is not None and states is not None
    d_out, d_state = cotangents
    d_values, d_state, d_states = scan.backward(q, k, d_out, table, reads, writes, d_state, scale)
    dq, dk, dv, d_table = gradients.of_chunks(q, k, v, table, inverse, states, d_out, d_values, d_states, scale)
    return ((dq, dk, dv, *gates.gradients(table, d_table), d_state),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _whole_chunks(scale: float, inputs: _Inputs) -> Recurred:
    return _forward(scale, inputs, save=False)[0]


_whole_chunks.defvjp(_forward, _backward)

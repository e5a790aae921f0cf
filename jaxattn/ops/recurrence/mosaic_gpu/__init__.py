"""The recurrences on Hopper's tensor cores, in chunks of 64 tokens.

A chunk of the delta rule that starts from the state `S` comes down to

    values = beta * (v - from_start * (k @ S))
    out = scale * (from_start * (q @ S) + reads @ values)
    S = kept * S + writes.T @ values

`reads` and `writes` account for what the chunk's tokens erase of each other. They don't depend on `S`, so `triangle`
finds them for all chunks at once, and `scan` then walks through the lines above. Backward, `scan` walks the other way
and `gradients` does the rest, again for all chunks at once.

Linear attention erases nothing: `values` is `v`, and `steps` makes `reads` and `writes` on its way. For a decay per
channel, `channels` takes the place of `triangle`, and hands `scan` a `q` and a `k` that are already decayed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxattn.ops import hopper
from jaxattn.ops.blocks import pad_time
from jaxattn.ops.record import Options
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall
from jaxattn.ops.recurrence.mosaic_gpu import channel_gradients, channels, gates, gradients, pieces, triangle
from jaxattn.ops.recurrence.mosaic_gpu.scan import Operands, State
from jaxattn.ops.recurrence.mosaic_gpu.tiles import CHUNK, WIDTH, States, Tokens


def unsupported(call: RecurrenceCall) -> list[str]:
    batch, length, heads, _ = call.v.shape
    key, value = call.state.shape[2:]
    # Linear attention's normaliser is one more value.
    widest = 192 if call.beta is None else 128
    padded_key, padded_value = _padded(key), _padded(value)
    largest = batch * heads * max(_padded(length) * max(padded_key, padded_value), _states(length, key, value))
    obstacles = {
        "a decay per channel": call.beta is None and _per_channel(call.log_decay),
        # The state and its gradient are rounded to the inputs' type for each matmul, and can outgrow float16.
        f"{call.v.dtype} inputs (only bfloat16)": call.v.dtype != jnp.bfloat16,
        f"keys of size {key} (at most 128)": key > 128,
        f"values of size {value} (at most {widest})": value > widest,
        f"more than {hopper.GRID_LIMIT} rows or heads": max(batch, heads) > hopper.GRID_LIMIT,
        "arrays of 2**31 elements or more": largest >= hopper.SIZE_LIMIT,
    }
    return [name for name, applies in obstacles.items() if applies]


def options(call: RecurrenceCall) -> list[Options]:
    """A chunk is the 64 rows of a tensor core's product. What can vary is whether a long sequence is cut up."""
    return [{"in_pieces": True}, {"in_pieces": False}]


def idle_options(call: RecurrenceCall) -> list[Options]:
    return [{"in_pieces": True}] if _count_pieces(call) == 1 else []


def _count_pieces(call: RecurrenceCall) -> int:
    batch, length, heads, value = call.v.shape
    return pieces.count(batch * heads * _padded(value) // WIDTH, _padded(length) // CHUNK)


def _padded(size: int) -> int:
    return size + -size % WIDTH


def _states(length: int, key: int, value: int) -> int:
    return _padded(length) // CHUNK * _padded(key) * _padded(value)


def _per_channel(log_decay: Array | None) -> bool:
    return log_decay is not None and log_decay.shape[-1] > 1


def _widened(x: Array, axes: int = 1) -> Array:
    """Channels of zeros change nothing."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + [(0, -size % WIDTH) for size in x.shape[-axes:]])


class _Inputs(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    beta: gates.PerToken | None
    log_decay: Tokens


def _recur(call: RecurrenceCall, in_pieces: bool) -> Recurred:
    (batch, length, _, value), key = call.v.shape, call.k.shape[-1]
    log_decay = call.decay_with_resets(-jnp.inf)
    if _per_channel(log_decay):
        log_decay = _widened(log_decay)
    count = _count_pieces(call) if in_pieces else 1

    def cut(x: Array) -> Array:
        return pad_time(x, count * CHUNK).reshape(batch * count, -1, *x.shape[2:])

    q, k, v = map(_widened, (call.q, call.k, call.v))
    inputs = jax.tree.map(cut, _Inputs(q, k, v, call.beta, log_decay))
    arrays = inputs, _widened(call.state, axes=2)
    out, state = _whole_chunks(call.scale, *hopper.varying_like(arrays, arrays))
    return out.reshape(batch, -1, *out.shape[2:])[:, :length, :, :value], state[..., :key, :value]


linear_attention = delta_rule = _recur


class _Saved(NamedTuple):
    operands: Operands
    inverse: Tokens | None
    undecayed: channels.Undecayed | None
    transitions: State | None
    states: States | None


def _forward(scale: float, inputs: _Inputs, state: State, save: bool = True) -> tuple[Recurred, _Saved]:
    q, k, v, beta, log_decay = inputs
    per_head = jnp.zeros_like(log_decay[..., 0]) if _per_channel(log_decay) else log_decay[..., 0]
    table = gates.tabulate(jnp.ones_like(per_head) if beta is None else beta, per_head)
    operands, inverse, undecayed = Operands(q, k, v, table), None, None
    if _per_channel(log_decay):
        operands, inverse, undecayed = channels.solve(operands, log_decay, save)
    elif beta is not None:
        reads, writes, inverse = triangle.solve(q, k, table, save)
        operands = operands._replace(reads=reads, writes=writes)
    out, state, states, transitions = pieces.forward(operands, state, scale, save)
    return (out, state), _Saved(operands, inverse, undecayed, transitions, states)


def _backward(scale: float, saved: _Saved, cotangents: Recurred) -> tuple[_Inputs, State]:
    (q, k, v, table, *_), (d_out, d_state) = saved.operands, cotangents
    operands = saved.operands._replace(given=d_out)
    d_values, d_state, d_states = pieces.backward(operands, d_state, saved.transitions, scale)
    known = gradients.Known(q, k, v, table, saved.inverse, saved.states, d_out, d_values, d_states)
    if saved.undecayed is not None:
        dq, dk, dv, d_beta, d_log_decay = channel_gradients.of_chunks(known, saved.undecayed, scale)
        k = saved.undecayed.k
    else:
        dq, dk, dv, d_beta, d_log_decay = gradients.of_chunks(known, scale)
    dq, dk = (x.reshape(*k.shape[:3], -1, k.shape[3]).sum(3) for x in (dq, dk))
    return _Inputs(dq, dk, dv, None if saved.inverse is None else d_beta, d_log_decay), d_state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _whole_chunks(scale: float, inputs: _Inputs, state: State) -> Recurred:
    return _forward(scale, inputs, state, save=False)[0]


_whole_chunks.defvjp(_forward, _backward)

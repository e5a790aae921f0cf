"""The recurrences on Hopper's tensor cores. `gpu/host.py` has the equations of a chunk.

`triangle` finds `reads` and `writes` for all chunks at once, and `scan` then walks through the chunks. Backward, `scan`
walks the other way and `gradients` does the rest, again for all chunks at once.

In linear attention, `steps` makes `reads` and `writes` on its way. For a decay per channel, `channels` takes the place
of `triangle`.
"""

import functools
from typing import NamedTuple

import jax

from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall
from jaxattn.ops.recurrence.gpu import gates, host, pieces
from jaxattn.ops.recurrence.gpu.host import Inputs
from jaxattn.ops.recurrence.gpu.tiles import State, States, Tokens
from jaxattn.ops.recurrence.mosaic_gpu import channel_gradients, channels, gradients, steps, triangle
from jaxattn.ops.recurrence.mosaic_gpu.scan import Operands, Step, last_carry, scan

options = host.options
idle_options = host.idle_options


def unsupported(call: RecurrenceCall) -> list[str]:
    value = call.v.shape[-1]
    # Linear attention's normaliser is one more value.
    widest = 192 if call.beta is None else 128
    obstacles = {
        "a decay per channel": call.beta is None and call.describe()["decay"] == "channel",
        f"values of size {value} (at most {widest})": value > widest,
    }
    return [name for name, applies in obstacles.items() if applies] + host.unsupported(call)


def _recur(call: RecurrenceCall, in_pieces: bool) -> Recurred:
    return host.recur(_whole_chunks, call.without_padding(), in_pieces)


linear_attention = delta_rule = _recur


class _Saved(NamedTuple):
    operands: Operands
    inverse: Tokens | None
    undecayed: channels.Undecayed | None
    transitions: State | None
    states: States | None


def _forward(scale: float, inputs: Inputs, state: State, save: bool = True) -> tuple[Recurred, _Saved]:
    table = inputs.table()
    operands, inverse, undecayed = Operands(inputs.q, inputs.k, inputs.v, table), None, None
    if inputs.decays_per_channel:
        operands, inverse, undecayed = channels.solve(operands, inputs.log_decay, save)
    elif inputs.beta is not None:
        reads, writes, inverse = triangle.solve(inputs.q, inputs.k, table, save)
        operands = operands._replace(reads=reads, writes=writes)

    step = steps.forward(operands, scale)
    count = len(table) // len(state)
    transitions = None
    if count > 1:
        unread = operands._replace(q=None, reads=None)
        transitions = _transitions(step, unread, pieces.identities(state, count))
        added = last_carry(step, unread, pieces.zeros(state, count))
        state = pieces.entries(state, transitions, added, reverse=False)
    out, state, states = scan(step, operands, state, save)
    return (out, state[count - 1 :: count]), _Saved(operands, inverse, undecayed, transitions, states)


def _transitions(step: Step, operands: Operands, identities: State) -> State:
    if operands.writes is None:  # nothing is erased, so a state only decays
        return identities * operands.table[..., gates.FROM_START, -1].prod(1)[..., None, None]
    return last_carry(step, operands._replace(given=None), identities)


def _backward(scale: float, saved: _Saved, cotangents: Recurred) -> tuple[Inputs, State]:
    (q, k, v, table, *_), (d_out, d_state) = saved.operands, cotangents
    operands = saved.operands._replace(given=d_out)
    step = steps.backward(operands, scale)
    count = len(table) // len(d_state)
    if saved.transitions is not None:
        needed = operands._replace(k=None) if operands.writes is None else operands
        added = last_carry(step, needed, pieces.zeros(d_state, count))
        d_state = pieces.entries(d_state, saved.transitions.mT, added, reverse=True)
    d_values, d_state, d_states = scan(step, operands, d_state, save=True)

    known = gradients.Known(q, k, v, table, saved.inverse, saved.states, d_out, d_values, d_states)
    if saved.undecayed is not None:
        dq, dk, dv, d_beta, d_log_decay = channel_gradients.of_chunks(known, saved.undecayed, scale)
        k = saved.undecayed.k
    else:
        dq, dk, dv, d_beta, d_log_decay = gradients.of_chunks(known, scale)
    dq, dk = (host.summed_over_groups(x, key_heads=k.shape[2]) for x in (dq, dk))
    return Inputs(dq, dk, dv, None if saved.inverse is None else d_beta, d_log_decay), d_state[::count]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _whole_chunks(scale: float, inputs: Inputs, state: State) -> Recurred:
    return _forward(scale, inputs, state, save=False)[0]


_whole_chunks.defvjp(_forward, _backward)

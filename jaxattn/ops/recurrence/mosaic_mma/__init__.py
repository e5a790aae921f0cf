"""The recurrences for every NVIDIA card from Ampere on. `gpu/host.py` has the equations of a chunk.

The work is divided as in flash-linear-attention's papers. Only `scan` is serial, and it does no more than carry the
state. Before it, `triangle` finds `reads` and `writes` for all chunks at once, and after it `outputs` reads all the
states at once. Backward, `scan` walks the other way, and `pair_gradients` and `key_gradients` do the rest.
"""

import functools
from typing import NamedTuple

import jax

from jaxattn.ops import ampere
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall
from jaxattn.ops.recurrence.gpu import channel_decay, gates, host, pieces
from jaxattn.ops.recurrence.gpu.host import Inputs
from jaxattn.ops.recurrence.gpu.tiles import CHUNK, State
from jaxattn.ops.recurrence.mosaic_mma import key_gradients, outputs, pair_gradients, scan, triangle
from jaxattn.ops.recurrence.mosaic_mma.chunks import Given, Solved

unsupported = host.unsupported
options = host.options
idle_options = host.idle_options


def _recur(call: RecurrenceCall, in_pieces: bool) -> Recurred:
    return host.recur(_whole_chunks, call, in_pieces)


linear_attention = delta_rule = _recur


class _Saved(NamedTuple):
    given: Given
    solved: Solved
    operands: scan.Operands
    transitions: State | None  # of the pieces, if there are several
    passed: scan.Passed


def _forward(scale: float, inputs: Inputs, state: State, save: bool = True) -> tuple[Recurred, _Saved]:
    table = inputs.table()
    padding = None if inputs.is_padding is None else ampere.padding_bits(inputs.is_padding, CHUNK)
    given = Given(inputs.q, inputs.k, inputs.v, table, None, padding)
    kept = table[..., gates.FROM_START, None, -1:]
    if inputs.decays_per_channel:
        given = given._replace(log2_decay=channel_decay.log2_parts(inputs.log_decay))
        kept = channel_decay.kept(inputs.log_decay)
    erases = inputs.beta is not None
    solved = triangle.solve(given, erases, save)

    q, k = (solved.decayed_q, solved.decayed_k) if inputs.decays_per_channel else (given.q, given.k)
    operands = scan.Operands(scan.factors(table, kept), solved.writes, k if erases else None, given.v)
    count = len(table) // len(state)
    transitions = None
    if count > 1:
        transitions = pieces.identities(state, count)
        if erases:
            transitions, _ = scan.forward(operands._replace(given=None), padding, transitions, leaves=False)
        else:
            transitions *= kept.prod(1)
        added, _ = scan.forward(operands, padding, pieces.zeros(state, count), leaves=False)
        state = pieces.entries(state, transitions, added, reverse=False)
    state, passed = scan.forward(operands, padding, state, leaves=True)

    out = outputs.of_chunks(outputs.Operands(q, solved.reads, *passed), table, padding, scale)
    for_backward = operands._replace(given=None, q=q, reads=solved.reads)
    return (out, state[count - 1 :: count]), _Saved(given._replace(v=None), solved, for_backward, transitions, passed)


def _backward(scale: float, saved: _Saved, cotangents: Recurred) -> tuple[Inputs, State]:
    given, solved, operands, transitions, (states, errors) = saved
    d_out, d_state = cotangents
    operands = operands._replace(given=d_out)
    count = len(given.table) // len(d_state)
    if transitions is not None:
        added, _ = scan.backward(operands, given.padding, pieces.zeros(d_state, count), leaves=False, scale=scale)
        d_state = pieces.entries(d_state, transitions.mT, added, reverse=True)
    d_state, (d_states, d_values) = scan.backward(operands, given.padding, d_state, leaves=True, scale=scale)

    erases = solved.inverse is not None
    query_pairs = solved.query_pairs
    if not erases and given.log2_decay is None:
        query_pairs = solved.reads
    of_pairs = pair_gradients.of_chunks(
        pair_gradients.Operands(d_out, errors, d_values, query_pairs, solved.inverse, solved.key_pairs),
        given.table,
        given.padding,
        scale,
    )
    written, d_values = (of_pairs.written, d_values) if erases else (errors, None)
    of_keys = key_gradients.of_chunks(
        given, key_gradients.Operands(states, d_states, d_out, written, d_values, of_pairs.d_qk, of_pairs.d_kk), scale
    )

    dq, dk = (host.summed_over_groups(x, key_heads=given.k.shape[2]) for x in (of_keys.dq, of_keys.dk))
    d_beta = gates.per_token(of_pairs.d_beta) if erases else None
    d_log_decay = of_keys.d_log_decay
    if given.log2_decay is None:
        of_strips = of_keys.d_from_start, of_keys.d_to_end, of_keys.d_kept
        d_log_decay = gates.d_log_decay(given.table, of_pairs.d_between, *(terms.sum(-2) for terms in of_strips))
    return Inputs(dq, dk, of_pairs.dv, d_beta, d_log_decay), d_state[::count]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _whole_chunks(scale: float, inputs: Inputs, state: State) -> Recurred:
    return _forward(scale, inputs, state, save=False)[0]


_whole_chunks.defvjp(_forward, _backward)

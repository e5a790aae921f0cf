"""The recurrences by their definition, one token at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall

State = Float[Array, "batch heads key value"]


def _recur(call: RecurrenceCall) -> Recurred:
    call = call.without_padding()
    heads = call.v.shape[2]
    q, k, v = (jnp.repeat(x, heads // x.shape[2], axis=2).astype(call.state.dtype) for x in (call.q, call.k, call.v))

    def step(state: State, token: tuple) -> tuple[State, Float[Array, "batch heads value"]]:
        q, k, v, beta, log_decay, reset = token
        if reset is not None:
            state = jnp.where(reset[:, None, None, None], 0, state)
        if log_decay is not None:
            state *= jnp.exp(log_decay)[..., None]
        if beta is not None:
            v = beta[..., None] * (v - contract("bhkv,bhk->bhv", state, k))
        state += k[..., None] * v[..., None, :]
        return state, call.scale * contract("bhkv,bhk->bhv", state, q)

    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), (q, k, v, call.beta, call.log_decay, call.resets))
    state, out = jax.lax.scan(step, call.state, tokens)
    return out.swapaxes(0, 1).astype(call.v.dtype), state


linear_attention = delta_rule = _recur

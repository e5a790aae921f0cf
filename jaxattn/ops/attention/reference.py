"""Attention by its definition, with all `time x keys` scores in memory."""

import jax.numpy as jnp

from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.blocks import contract, wide
from jaxattn.ops.softmax import masked_softmax


def attention(call: AttentionCall) -> Attended:
    call = call.without_padding()
    heads, keys = call.q.shape[2], call.k.shape[1]
    q, k, v = (jnp.repeat(x, heads // x.shape[2], axis=2).astype(wide(x.dtype)) for x in (call.q, call.k, call.v))
    scores = call.scale * contract("bthd,bshd->bths", q, k)
    if call.softcap is not None:
        scores = call.softcap * jnp.tanh(scores / call.softcap)
    visible = call.pattern.visible(call.past, jnp.arange(keys))[:, :, None]
    if call.sink_logits is not None:
        sinks = jnp.broadcast_to(call.sink_logits[:, None, :, None], scores[..., :1].shape)
        scores = jnp.concatenate([scores, sinks.astype(scores.dtype)], axis=-1)
        visible = jnp.concatenate([visible, visible.any(-1, keepdims=True)], axis=-1)
    weights, lse = masked_softmax(scores, visible)
    return contract("bths,bshd->bthd", weights[..., :keys], v).astype(call.q.dtype), lse

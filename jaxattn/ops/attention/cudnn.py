"""Attention through the cuDNN kernels that JAX ships."""

import jax
import jax.numpy as jnp

from jaxattn.ops.attention.call import Attended, AttentionCall


def unsupported(call: AttentionCall) -> list[str]:
    dim, value = call.q.shape[-1], call.v.shape[-1]
    obstacles = {
        "segment_ids": call.packed,
        "q_offset": call.offset,
        "sink_tokens": call.pattern.sink_tokens > 0,
        "global_every": call.pattern.global_every is not None,
        "sink_logits": call.sink_logits is not None,
        "softcap": call.softcap is not None,
        "return_lse": call.return_lse,  # JAX rounds it to the inputs' type
        f"{call.q.dtype} inputs (only bfloat16 and float16)": call.q.dtype not in (jnp.bfloat16, jnp.float16),
        f"head size {dim} (only multiples of 8 up to 128)": dim % 8 != 0 or dim > 128,
        f"values of size {value} on keys of size {dim}": value != dim,
    }
    return [name for name, applies in obstacles.items() if applies]


def attention(call: AttentionCall) -> Attended:
    window = call.pattern.window
    out = jax.nn.dot_product_attention(
        call.q,
        call.k,
        call.v,
        scale=call.scale,
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )
    return out, None

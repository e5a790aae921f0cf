"""Attention as Pallas kernels for Hopper GPUs."""

import jax

from jaxattn.ops import hopper
from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.attention.mosaic_gpu.backward import backward
from jaxattn.ops.attention.mosaic_gpu.forward import forward
from jaxattn.ops.attention.mosaic_gpu.pipeline import Matrix, Statistic
from jaxattn.ops.attention.mosaic_gpu.schedule import Spans
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.blocks import pad_time


def unsupported(call: AttentionCall) -> list[str]:
    dim, value = call.q.shape[-1], call.v.shape[-1]
    obstacles = {
        "sink_tokens": call.pattern.sink_tokens > 0,
        "global_every": call.pattern.global_every is not None,
        "softcap": call.softcap is not None,
        f"values of size {value} on keys of size {dim}": value != dim,
    }
    return [name for name, applies in obstacles.items() if applies] + hopper.unsupported_arrays(call.q, call.k)


def attention(call: AttentionCall) -> Attended:
    length, scale = call.q.shape[1], call.scale
    q, k, v = (pad_time(x, hopper.ROW_GROUP) for x in (call.q, call.k, call.v))
    if scale <= 0:  # the kernels find the top score before they scale it
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)
    inputs = q, k, v, Spans(call.pattern.window_start(call.past), call.past.last)
    out, lse = _attend(*hopper.varying_like(inputs, inputs), scale)
    return add_sink_logits(out[:, :length], lse[..., :length].swapaxes(1, 2), call.sink_logits)


_attend = jax.custom_vjp(forward, nondiff_argnums=(4,))


def _forward(q: Matrix, k: Matrix, v: Matrix, spans: Spans, scale: float) -> tuple[tuple[Matrix, Statistic], tuple]:
    out, lse = _attend(q, k, v, spans, scale)
    return (out, lse), (q, k, v, spans, out, lse)


def _backward(scale: float, saved: tuple, cotangents: tuple[Matrix, Statistic]) -> tuple[Matrix, Matrix, Matrix, None]:
    q, k, v, spans, out, lse = saved
    return *backward(q, k, v, spans, scale, out, lse, *cotangents), None


_attend.defvjp(_forward, _backward)

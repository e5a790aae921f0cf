"""Attention as Pallas kernels for Hopper GPUs."""

import jax
from jaxtyping import Array, Float

from jaxattn.ops import hopper
from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.attention.mosaic_gpu.backward import backward
from jaxattn.ops.attention.mosaic_gpu.forward import forward
from jaxattn.ops.attention.mosaic_gpu.pipeline import Matrix, Statistic
from jaxattn.ops.attention.mosaic_gpu.schedule import TILES, Mask
from jaxattn.ops.attention.mosaic_gpu.scores import Scoring, positive_scoring
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.blocks import pad_time


def unsupported(call: AttentionCall) -> list[str]:
    dim, value = call.q.shape[-1], call.v.shape[-1]
    offered = ", ".join(f"{keys}/{values}" for keys, values in TILES)
    obstacles = {
        "global_every": call.pattern.global_every is not None,
        f"keys/values of size {dim}/{value} (only {offered})": (dim, value) not in TILES,
        f"{call.q.dtype} inputs (only bfloat16 and float16)": call.q.dtype.name not in ("bfloat16", "float16"),
        "arrays of 2**31 elements or more": max(call.q.size, call.k.size) >= hopper.SIZE_LIMIT,
    }
    return [name for name, applies in obstacles.items() if applies]


def attention(call: AttentionCall) -> Attended:
    mask = Mask.of(call.pattern, call.past)
    return add_sink_logits(*masked_attention(call.q, call.k, call.v, mask, call.scale, call.softcap), call.sink_logits)


def masked_attention(
    q: Matrix, k: Matrix, v: Matrix, mask: Mask, scale: float, softcap: float | None
) -> tuple[Matrix, Float[Array, "batch time heads"]]:
    length = q.shape[1]
    q, k, v = (pad_time(x, hopper.ROW_GROUP) for x in (q, k, v))
    q, scoring = positive_scoring(q, scale, softcap)
    inputs = q, k, v, mask
    out, lse = _attend(*hopper.varying_like(inputs, inputs), scoring)
    return out[:, :length], lse[..., :length].swapaxes(1, 2)


_attend = jax.custom_vjp(forward, nondiff_argnums=(4,))


def _forward(q: Matrix, k: Matrix, v: Matrix, mask: Mask, scoring: Scoring) -> tuple[tuple[Matrix, Statistic], tuple]:
    out, lse = _attend(q, k, v, mask, scoring)
    return (out, lse), (q, k, v, mask, out, lse)


def _backward(scoring: Scoring, saved: tuple, cotangents: tuple[Matrix, Statistic]) -> tuple[Matrix | None, ...]:
    q, k, v, mask, out, lse = saved
    return *backward(q, k, v, mask, scoring, out, lse, *cotangents), None


_attend.defvjp(_forward, _backward)

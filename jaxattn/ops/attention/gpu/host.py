"""From a call to padded arrays, on which a set of kernels runs, and back.

Arrays are either matrices, `[batch, time, heads, dim]`, or statistics, `[batch, heads, time]` padded to whole blocks.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops import warpgroup
from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.attention.gpu.schedule import Mask
from jaxattn.ops.attention.gpu.scores import LOG2_E, Matrix, Scoring, Statistic, positive_scoring
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.blocks import pad_channels, pad_time

# The sizes of keys and values that have kernels. Others are padded to the first that holds them.
HEAD_SIZES = (64, 64), (128, 128), (192, 128), (256, 256)


class Kernels(NamedTuple):
    """One backend's two passes. Both take `q`, `k`, `v`, the mask and the scoring."""

    forward: Callable[..., tuple[Matrix, Statistic]]  # returns the output and the log-sum-exp
    backward: Callable[..., tuple[Matrix, Matrix, Matrix]]  # also takes the output's gradient and `RowTerms`
    time_multiple: int  # of the matrices' lengths


class RowTerms(NamedTuple):
    """What all of a query's scores share in the backward pass."""

    log2_total: Statistic  # of the softmax's denominator
    shared_gradient: Statistic


def head_sizes(call: AttentionCall) -> tuple[int, int] | None:
    """Returns the narrowest keys and values that have a kernel and hold the call's."""
    dim = call.q.shape[-1]
    value = call.v.shape[-1]
    return next((sizes for sizes in HEAD_SIZES if sizes[0] >= dim and sizes[1] >= value), None)


def unsupported(call: AttentionCall) -> list[str]:
    dim = call.q.shape[-1]
    value = call.v.shape[-1]
    sizes = head_sizes(call)
    largest = max(call.q.size, call.k.size) // dim * (sizes[0] if sizes else dim)
    obstacles = {
        "global_every": call.pattern.global_every is not None,
        f"keys/values of size {dim}/{value} (at most {HEAD_SIZES[-1][0]})": sizes is None,
        f"{call.q.dtype} inputs (only bfloat16 and float16)": call.q.dtype.name not in ("bfloat16", "float16"),
        "arrays of 2**31 elements or more": largest >= warpgroup.SIZE_LIMIT,
    }
    return [name for name, applies in obstacles.items() if applies]


def attend(kernels: Kernels, call: AttentionCall, mask: Mask) -> Attended:
    dim, value = head_sizes(call) or (0, 0)
    q = pad_channels(call.q, dim)
    k = pad_channels(call.k, dim)
    v = pad_channels(call.v, value)
    out, lse = masked_attention(kernels, q, k, v, mask, call.scale, call.softcap)
    return add_sink_logits(out[..., : call.v.shape[-1]], lse, call.sink_logits)


def masked_attention(
    kernels: Kernels, q: Matrix, k: Matrix, v: Matrix, mask: Mask, scale: float, softcap: float | None
) -> tuple[Matrix, Float[Array, "batch time heads"]]:
    """Returns the output and the log-sum-exp, for heads of one of the `HEAD_SIZES`."""
    length = q.shape[1]
    q, k, v = (pad_time(x, kernels.time_multiple) for x in (q, k, v))
    q, scoring = positive_scoring(q, scale, softcap)
    inputs = q, k, v, mask
    out, lse = _attend(*warpgroup.varying_like(inputs, inputs), scoring, kernels)
    return out[:, :length], lse[..., :length].swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Matrix, k: Matrix, v: Matrix, mask: Mask, scoring: Scoring, kernels: Kernels
) -> tuple[Matrix, Statistic]:
    return kernels.forward(q, k, v, mask, scoring)


def _forward(
    q: Matrix, k: Matrix, v: Matrix, mask: Mask, scoring: Scoring, kernels: Kernels
) -> tuple[tuple[Matrix, Statistic], tuple]:
    out, lse = _attend(q, k, v, mask, scoring, kernels)
    return (out, lse), (q, k, v, mask, out, lse)


def _backward(
    scoring: Scoring, kernels: Kernels, saved: tuple, cotangents: tuple[Matrix, Statistic]
) -> tuple[Matrix | None, ...]:
    q, k, v, mask, out, lse = saved
    d_out, d_lse = cotangents
    sees_keys = lse > -jnp.inf
    through_out = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
    through_out = pad_time(through_out, lse.shape[-1]).swapaxes(1, 2)
    terms = RowTerms(jnp.where(sees_keys, lse * LOG2_E, 0), through_out - jnp.where(sees_keys, d_lse, 0))
    return *kernels.backward(q, k, v, mask, scoring, d_out, terms), None


_attend.defvjp(_forward, _backward)

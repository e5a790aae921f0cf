"""Softmax attention over the whole past or a window of it."""

from typing import Any, Literal, overload

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.ops.attention.call import AttentionCall, Pattern
from jaxattn.ops.backends import Backend, dispatch
from jaxattn.ops.checks import check_count, check_groups, check_shapes, checked_softcap, common_float, scale_or_default
from jaxattn.ops.documents import past_of_queries, real_tokens
from jaxattn.ops.record import Options

_BACKENDS: tuple[Backend, ...] = ("mosaic_gpu", "cudnn", "mosaic_mma", "mosaic_tpu", "xla", "reference")
_NOT_GIVEN = object()


@overload
def attention(q: Array, k: Array, v: Array, *, return_lse: Literal[True], **keywords: Any) -> tuple[Array, Array]: ...
@overload
def attention(q: Array, k: Array, v: Array, *, return_lse: Literal[False] = ..., **keywords: Any) -> Array: ...
def attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch keys key_heads dim"],
    v: Float[Array, "batch keys key_heads value"],
    *,
    window: int | None = None,
    sink_tokens: int = 0,
    global_every: int | None = None,
    sink_logits: Float[Array, " heads"] | None = None,
    softcap: float | None = None,
    segment_ids: Int[Array, "batch keys"] | None = None,
    scale: float | None = None,
    q_offset: int | Int[Array, "*#batch"] | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
    backend_options: Options | None = None,
    mask: Any = _NOT_GIVEN,
    **unknown: Any,
) -> Float[Array, "batch time heads value"] | tuple[Array, Float[Array, "batch time heads"]]:
    """Causal attention. Query heads share key heads in consecutive groups.

    With positions counted inside the document, `i` sees `j <= i` when `i - j < window`, or `j < sink_tokens`, or
    `j % global_every == 0`.

    Args:
        window: How many tokens a query sees, itself included. None is the whole past.
        sink_tokens: How many of a document's first tokens stay visible beyond the window.
        global_every: The stride of the tokens that stay visible beyond the window.
        sink_logits: One more term in each head's softmax denominator, neither scaled nor capped.
        softcap: Scores become `softcap * tanh(score / softcap)`, after `scale`.
        segment_ids: The keys' documents. Negative ids are padding, which outputs zeros.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        q_offset: The key slot of the first query, when there are fewer queries than keys. May be traced.
        return_lse: Also return the log of each softmax's denominator, in float32; `-inf` where it is empty.
        backend: The implementation. A named one raises `ValueError` for a call that it can't run.
        backend_options: A named backend's tile size, as in `{"tile": 128}`. `jaxattn tune` lists each one's choices.
        mask: Always refused. Linen drops any keyword that an `attention_fn` doesn't name, so this one is named.
    """
    if mask is not _NOT_GIVEN:
        raise ValueError(
            "attention takes no mask; give it segment_ids and a window, or use ops.flax_attention, "
            "which takes any mask and is the attention_fn for Flax's modules"
        )
    if unknown:
        raise TypeError(f"attention has no keyword {', '.join(unknown)}")
    sizes = check_shapes(
        q=(q, "batch time heads dim"),
        k=(k, "batch keys key_heads dim"),
        v=(v, "batch keys key_heads value"),
        sink_logits=(sink_logits, "heads"),
        segment_ids=(segment_ids, "batch keys"),
    )
    check_groups(sizes)
    q, k, v = common_float(q, k, v)
    if sink_logits is not None:
        # One row for each sequence, made from q so that a mesh splits it as it does q.
        sink_logits = sink_logits + jnp.zeros_like(q[:, 0, :, 0], jnp.result_type(sink_logits))
    call = AttentionCall(
        q,
        k,
        v,
        real_keys=real_tokens(segment_ids),
        past=past_of_queries(sizes["batch"], sizes["time"], sizes["keys"], segment_ids, q_offset),
        pattern=_pattern(window, sink_tokens, global_every, sizes["keys"]),
        sink_logits=sink_logits,
        scale=scale_or_default(scale, q),
        softcap=checked_softcap(softcap),
        return_lse=return_lse,
        offset=q_offset is not None,
    )
    out, lse = dispatch(__package__, "attention", _BACKENDS, backend, backend_options, call)
    return (out, lse) if return_lse else out


def _pattern(window: int | None, sink_tokens: int, global_every: int | None, keys: int) -> Pattern:
    check_count("sink_tokens", sink_tokens, least=0)
    for name, value in (("window", window), ("global_every", global_every)):
        if value is not None:
            check_count(name, value)
    if window is None or window >= keys:
        return Pattern()
    return Pattern(int(window), int(sink_tokens), global_every and int(global_every))

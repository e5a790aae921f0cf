"""Attention through the cuDNN kernels that JAX ships.

cuDNN knows causal masks and windows. Packed documents reach it as offsets, on Hopper and later, or as a dense mask,
as does anything else that hides keys. The limits here are those that cudnn-frontend 1.35 and JAX's wrapper enforce.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# `jax.nn.dot_product_attention` calls this, but passes on neither offsets nor values of another size.
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from jaxattn.ops import hardware
from jaxattn.ops.attention import xla
from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.blocks import pad_channels, pad_time
from jaxattn.ops.documents import Past
from jaxattn.ops.record import Options

Out = Float[Array, "batch time heads value"]

# cuDNN's memory grows with the documents that a sequence may hold. A batch that has more in one takes `xla`.
_MAX_DOCUMENTS = 32
_SIZE_LIMIT = 2**31  # its offsets have 32 bits


class _Card(NamedTuple):
    """The GPU and the cuDNN that a call is for. A version such as 9.10.2 is written 91002."""

    capability: float
    version: int

    @classmethod
    def here(cls) -> "_Card":
        """Without a GPU or cuDNN the call is only being traced or lowered, so the most able card stands in."""
        try:
            version = fused.check_cudnn_version()
        except (RuntimeError, SystemError):
            version = 99999
        return cls(hardware.compute_capability() or 9, version)

    def head_sizes(self, dim: int, value: int, must_be_equal: bool = False) -> tuple[int, int] | None:
        """Returns the narrowest keys and values that hold these and have a backward pass, or None if there are none."""
        generation = int(self.capability)
        size = max(dim, value) + -max(dim, value) % 8
        if size <= 128:
            return size, size
        # DeepSeek's latent attention has a kernel of its own.
        if generation in (9, 10) and self.version >= 91100 and dim <= 192 and value <= 128 and not must_be_equal:
            return 192, 128
        if generation == 9 and size <= 256:
            return size, size
        if generation == 10 and self.version >= 92300 and size <= 256:
            return 256, 256
        return None

    @property
    def is_refused(self) -> bool:
        """Says whether this version has no sound attention kernels for this card."""
        return self.version in (91000, 91001) or (self.capability == 10.3 and self.version < 91100)


def _head_sizes(call: AttentionCall, by_offsets: bool = False) -> tuple[int, int] | None:
    """JAX scales the offsets of the values by the size of the keys, so with offsets the two must be equal."""
    return _Card.here().head_sizes(call.q.shape[-1], call.v.shape[-1], must_be_equal=by_offsets)


def _can_use_offsets(call: AttentionCall) -> bool:
    hides_only_documents = call.packed and not (call.offset or call.pattern.outlasts)
    return hides_only_documents and _Card.here().capability >= 9 and _head_sizes(call, by_offsets=True) is not None


def _is_plain(call: AttentionCall) -> bool:
    return not (call.packed or call.offset or call.pattern.outlasts)


def _mask_fits(call: AttentionCall) -> bool:
    return call.past.first.size * call.k.shape[1] < _SIZE_LIMIT


def unsupported(call: AttentionCall) -> list[str]:
    card = _Card.here()
    dim, value = call.q.shape[-1], call.v.shape[-1]
    widest = 256 if card.head_sizes(256, 256) else 128
    sizes = _head_sizes(call)
    largest = max(call.q.size, call.k.size) // dim * (sizes[0] if sizes else dim)
    obstacles = {
        "a length of 1": call.q.shape[1] == 1,  # its backward pass rejects that
        "sink_logits": call.sink_logits is not None,
        "softcap": call.softcap is not None,
        "return_lse": call.return_lse,  # JAX passes no gradient through it
        f"{call.q.dtype} inputs (only bfloat16 and float16)": call.q.dtype not in (jnp.bfloat16, jnp.float16),
        f"head size {max(dim, value)} (at most {widest} on this GPU)": sizes is None,
        f"anything in cuDNN {card.version // 10000}.{card.version // 100 % 100}; upgrade it": card.is_refused,
        "arrays of 2**31 elements or more": largest >= _SIZE_LIMIT,
        "a mask of 2**31 elements or more": not (_is_plain(call) or _can_use_offsets(call) or _mask_fits(call)),
    }
    return [name for name, applies in obstacles.items() if applies]


def unproven(call: AttentionCall) -> list[str]:
    dim, value = call.q.shape[-1], call.v.shape[-1]
    doubts = {
        "segment_ids": call.packed,
        "q_offset": call.offset,
        "sink or global tokens": call.pattern.outlasts,
        f"keys/values of size {dim}/{value}": dim != value or dim > 128 or dim % 8 != 0,
    }
    return [name for name, applies in doubts.items() if applies]


def options(call: AttentionCall) -> list[Options]:
    """With a `max_documents` of 0, documents go by a mask."""
    if not _can_use_offsets(call):
        return []
    return [{"max_documents": _MAX_DOCUMENTS}, *[{"max_documents": 0}] * _mask_fits(call)]


def attention(call: AttentionCall, max_documents: int = 0) -> Attended:
    call = call.without_padding()
    length, real = call.q.shape[1], call.past.first <= call.past.last
    # JAX's backward pass takes only even lengths. The added token is padding, which no real one sees.
    q, k, v = (pad_time(x, 2) for x in (call.q, call.k, call.v))
    past = Past(pad_time(call.past.first, 2, fill=1), pad_time(call.past.last, 2))
    real_keys = None if call.real_keys is None else pad_time(call.real_keys, 2)
    call = dataclasses.replace(call, q=q, k=k, v=v, real_keys=real_keys, past=past)
    if _is_plain(call):
        return _fused(call)[:, :length], None
    if max_documents:
        starts = _run_starts(past)
        fits = starts.sum(1).max() <= max_documents
        by_offsets = functools.partial(_by_offsets, call, starts, max_documents)
        out = lax.cond(fits, by_offsets, lambda: xla.attention(call, **xla.options(call)[0])[0])
    else:
        # A query that sees nothing would have a softmax of huge negative numbers alone.
        visible = call.pattern.visible(past, jnp.arange(k.shape[1])) | (past.first > past.last)[..., None]
        out = _fused(call, mask=visible[:, None])
    return jnp.where(real[..., None, None], out[:, :length], 0), None


def _run_starts(past: Past) -> Array:
    """Where a document or a run of padding begins. Padding attends to itself, so that cuDNN writes every output."""
    document = jnp.where(past.first <= past.last, past.first, -1)
    return jnp.diff(document, axis=1, prepend=-2) != 0


def _by_offsets(call: AttentionCall, starts: Array, most: int) -> Out:
    length = call.q.shape[1]
    bounds: Int[Array, "batch most+1"]
    bounds = jax.vmap(lambda starts: jnp.flatnonzero(starts, size=most + 1, fill_value=length))(starts)
    bounds = bounds.astype(jnp.int32)
    offsets = jnp.where(bounds < length, bounds, -1)
    sizes = jnp.where(offsets[:, :-1] >= 0, jnp.diff(bounds, axis=1), -1)
    return _fused(call, q_seqlen=sizes, kv_seqlen=sizes, q_offsets=offsets, kv_offsets=offsets)


def _fused(call: AttentionCall, **layout: Array) -> Out:
    value = call.v.shape[-1]
    padded_dim, padded_value = _head_sizes(call, by_offsets="q_offsets" in layout) or (0, 0)
    q = pad_channels(call.q, padded_dim)
    k = pad_channels(call.k, padded_dim)
    v = pad_channels(call.v, padded_value)
    # A mask holds the window too, but told of it, cuDNN skips the tiles outside. Before 9.10.2 it can't take both.
    takes_window = not (call.offset or call.pattern.outlasts or ("mask" in layout and _Card.here().version < 91002))
    kernel = functools.partial(
        fused.dot_product_attention,
        scale=call.scale,
        mask_type=fused.MaskType.NO_MASK if call.offset else fused.MaskType.CAUSAL,
        sliding_window_length=call.pattern.window if takes_window else None,
    )
    if layout or v.shape[-1] != q.shape[-1]:
        return _unbatched(kernel, (q, k, v), layout)[..., :value]
    return kernel(q, k, v)[..., :value]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unbatched(kernel: Callable[..., Out], qkv: tuple[Array, ...], layout: dict[str, Array]) -> Out:
    """The kernel, as a loop under `vmap`. JAX's own rule misshapes offsets, shared masks and values of another size."""
    return sequential_vmap(lambda qkv, layout: kernel(*qkv, **layout))(qkv, layout)


def _forward(kernel: Callable[..., Out], qkv: tuple[Array, ...], layout: dict[str, Array]) -> tuple[Out, Callable]:
    return sequential_vmap(lambda qkv, layout: jax.vjp(functools.partial(kernel, **layout), *qkv))(qkv, layout)


def _backward(kernel: Callable[..., Out], pull_back: Callable, d_out: Out) -> tuple[tuple[Array, ...], None]:
    return sequential_vmap(lambda pull_back, d_out: pull_back(d_out))(pull_back, d_out), None


_unbatched.defvjp(_forward, _backward)

"""`attention` in the form of an `attention_fn`, for Flax's own attention modules in NNX and in linen."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.attention.api import attention
from jaxattn.ops.backends import Backend
from jaxattn.ops.blocks import from_blocks, to_blocks
from jaxattn.ops.checks import check_count, check_groups, check_shapes, common_float
from jaxattn.ops.documents import past_of_queries
from jaxattn.ops.heads import contract_by_key_head
from jaxattn.ops.sharding import sharding_on_mesh_of, spec_of
from jaxattn.ops.softmax import masked_softmax

Mask = Bool[Array, "batch #heads time keys"]

_QUERIES_IN_A_BLOCK = 128


def flax_attention(
    query: Float[Array, "batch time heads dim"],
    key: Float[Array, "batch keys key_heads dim"],
    value: Float[Array, "batch keys key_heads value"],
    *,
    window: int | None = None,
    backend: Backend = "auto",
    mask: Array | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    dtype: Any = None,
    precision: Any = None,
) -> Float[Array, "batch time heads value"]:
    """Gives what Flax's `dot_product_attention` does under the module's mask, and can add a window to it.

    A causal mask, also one of packed documents and padding, runs on the backends of `attention`. Any other mask, and a
    step of decoding, runs as plain attention on a block of queries at a time. A query that sees nothing outputs zeros.

    Args:
        window: How many tokens a query sees of its past, itself included. None is all that the mask allows.
        backend: That of `attention`.
        mask: From the module: `[batch, heads, time, keys]`, where any of the first axes may be 1 or left out.
        is_causal: From the module in NNX. Without it, there must be a mask.

    The other keywords are those that the modules pass. Dropout, `sow_weights` and einsums of your own are refused,
    since no kernel forms the weights. `precision` has no effect: float32 is always multiplied in full.
    """
    if dropout_rate and not deterministic:
        raise ValueError(f"flax_attention has no dropout, but the module has dropout_rate={dropout_rate}")
    if module is not None:
        raise ValueError("flax_attention never forms the attention weights, so it can't do sow_weights=True")
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError("flax_attention can't use qk_attn_weights_einsum or attn_weights_value_einsum")
    if mask is None and not is_causal:
        raise ValueError("flax_attention is for causal attention: call the module with a mask, or with is_causal=True")
    if window is not None:
        check_count("window", window)
    sizes = check_shapes(
        query=(query, "batch time heads dim"),
        key=(key, "batch keys key_heads dim"),
        value=(value, "batch keys key_heads value"),
    )
    check_groups(sizes)
    if sizes["time"] != sizes["keys"] and (sizes["time"] > 1 or is_causal):
        raise ValueError(f"flax_attention is for self-attention, not {sizes['time']} queries on {sizes['keys']} keys")
    q, k, v = common_float(*(jnp.asarray(x, dtype) for x in (query, key, value)))
    if mask is None:
        return attention(q, k, v, window=window, backend=backend)

    mask = _with_all_axes(mask, q, sizes["keys"])
    slots = jnp.arange(sizes["keys"])
    if sizes["time"] < sizes["keys"]:  # a step of decoding, whose token is the last that it sees
        own_slot = jnp.where(mask, slots, 0).max(-1, keepdims=True)
        return _plain_attention(q, k, v, _in_window(mask, own_slot - slots, window))

    distances = slots[:, None] - slots
    if is_causal:
        mask &= distances >= 0
    segment_ids = _documents_of(mask)
    past = past_of_queries(sizes["batch"], sizes["time"], sizes["keys"], segment_ids, None)
    return lax.cond(
        (mask == past.holds(slots)[:, None]).all(),
        lambda: attention(q, k, v, window=window, segment_ids=segment_ids, backend=backend),
        lambda: _plain_attention(q, k, v, _in_window(mask, distances, window)),
    )


def _with_all_axes(mask: Array, q: Array, keys: int) -> Mask:
    batch, length, heads, _ = q.shape
    whole = batch, heads, length, keys
    shape = jnp.shape(mask)
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape[::-1], whole[::-1], strict=False)):
        raise ValueError(f"mask has shape {shape}, which doesn't broadcast to [batch, heads, time, keys] = {whole}")
    # Made from q, so that a mesh splits its batch as it does that of q.
    nothing = jnp.zeros((batch, 1, length, keys), bool, out_sharding=sharding_on_mesh_of(q, spec_of(q)[0]))
    return nothing | jnp.asarray(mask, bool)


def _in_window(mask: Mask, distances: Int[Array, "... keys"], window: int | None) -> Mask:
    return mask if window is None else mask & (distances < window)


def _documents_of(mask: Mask) -> Int[Array, "batch time"]:
    """Returns the documents that the mask has, if it has any. One starts at a token that doesn't see the one before."""
    in_any_head = mask.any(1)
    slots = jnp.arange(mask.shape[-1])
    distances = slots[:, None] - slots
    sees_itself = in_any_head.any(-1, where=distances == 0)
    sees_previous = in_any_head.any(-1, where=distances == 1)
    return jnp.where(sees_itself, jnp.cumsum(~sees_previous, axis=1), -1)


def _plain_attention(q: Array, k: Array, v: Array, mask: Mask) -> Float[Array, "batch time heads value"]:
    @jax.checkpoint
    def of_block(block: tuple[Array, Array]) -> Array:
        q, visible = block
        scores = q.shape[-1] ** -0.5 * contract_by_key_head("btngd,bsnd->btngs", q, k)
        weights, _ = masked_softmax(scores, visible)
        return contract_by_key_head("btngs,bsnd->btngd", weights.astype(v.dtype), v).astype(v.dtype)

    length = q.shape[1]
    size = min(length, _QUERIES_IN_A_BLOCK)
    return from_blocks(lax.map(of_block, (to_blocks(q, size), to_blocks(mask.swapaxes(1, 2), size))), length)

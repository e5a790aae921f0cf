"""The sparse ops by their definition: dense scores under a mask."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.blocks import contract, wide
from jaxattn.ops.documents import Past, zero_unless
from jaxattn.ops.softmax import masked_softmax
from jaxattn.ops.sparse.call import IndexerLossCall, Scoring, SelectionCall, SparseAttentionCall
from jaxattn.ops.sparse.key_blocks import Selection
from jaxattn.ops.sparse.scores import (
    divergence_from,
    index_scores,
    largest_in_blocks,
    largest_in_runs,
    mean_attention,
    mean_over_devices,
    normalised,
)


def select_tokens(call: SelectionCall) -> Int[Array, "batch time top_k"]:
    visible = call.past.holds(jnp.arange(call.indexer.k.shape[1]))
    # The sort is stable, so reversing it puts the later of two equal tokens first.
    best = jnp.lexsort((index_scores(*call.indexer), visible))[..., ::-1][..., : call.top_k]
    best = jnp.where(jnp.take_along_axis(visible, best, axis=-1), best, -1).astype(jnp.int32)
    return jnp.pad(best, [(0, 0), (0, 0), (0, call.top_k - best.shape[-1])], constant_values=-1)


def sparse_attention(
    call: SparseAttentionCall,
) -> tuple[Float[Array, "batch time heads value"], Float[Array, "batch time heads"]]:
    by_key_head = _mask(call.selection.slots(call.k.shape[1]), call.k.shape[1])
    is_read = by_key_head.any(1).swapaxes(1, 2)[..., None]
    k, v = (jnp.where(is_read, x, 0) for x in (call.k, call.entries[-1]))
    visible = by_key_head.repeat(call.q.shape[2] // by_key_head.shape[2], axis=2)
    weights, lse = masked_softmax(_logits(call.q, k, call.scoring), visible)
    return contract("bths,bshd->bthd", weights, _per_head(v, call.q)).astype(call.q.dtype), lse


def indexer_loss(call: IndexerLossCall) -> Float[Array, "batch time"]:
    keys = call.k.shape[1]
    visible = _mask(call.support, call.indexer.k.shape[1])
    if isinstance(call.tokens, Selection):
        attended = _mask(call.tokens.slots(keys)[:, :, 0], keys)
    else:
        attended = _mask(call.tokens.past, keys) if call.tokens else visible
    logits = _logits(call.q, zero_unless(attended.any(1), call.k), call.scoring)
    target = mean_over_devices(mean_attention(logits, call.lse, attended), call.head_devices)

    if isinstance(call.tokens, Selection):
        # Each chosen block's target goes to its row.
        slots = call.tokens.slots(keys)[:, :, 0]
        by_choice = largest_in_runs(jnp.take_along_axis(target, slots, axis=-1), call.tokens.starts.shape[-1])
        target = (jax.nn.one_hot(call.support, visible.shape[-1]) * by_choice[..., None]).sum(-2)
    elif call.tokens:
        target = largest_in_blocks(target, call.tokens.starts, call.block)
    if call.block > 1:
        target = normalised(target, visible)
    scores = index_scores(call.indexer.q, zero_unless(visible.any(1), call.indexer.k), call.indexer.w)
    return divergence_from(target, scores, visible)


def _mask(support: Int[Array, "batch time ... top_k"] | Past, keys: int) -> Bool[Array, "batch time ... keys"]:
    if isinstance(support, Past):
        return support.holds(jnp.arange(keys))
    # One slot more takes every -1.
    empty = jnp.zeros_like(support, bool, shape=(*support.shape[:-1], keys + 1))
    return jnp.put_along_axis(empty, support, True, axis=-1, inplace=False)[..., :keys]


def _per_head(x: Float[Array, "batch keys _ dim"], q: Array) -> Float[Array, "batch keys heads dim"]:
    return jnp.repeat(x, q.shape[2] // x.shape[2], axis=2).astype(wide(x.dtype))


def _logits(q: Array, k: Array, scoring: Scoring) -> Float[Array, "batch time heads keys"]:
    return scoring(contract("bthd,bshd->bths", q.astype(wide(q.dtype)), _per_head(k, q)))

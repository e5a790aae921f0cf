"""The sparse ops, a block of queries at a time. Attention gathers the chosen entries and reads no others."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxattn.ops.blocks import contract, from_blocks, to_blocks
from jaxattn.ops.documents import Past
from jaxattn.ops.softmax import masked_softmax
from jaxattn.ops.sparse.call import IndexerLossCall, Scoring, SelectionCall, SparseAttentionCall
from jaxattn.ops.sparse.gather import map_gathered
from jaxattn.ops.sparse.scores import divergence, index_scores

Chosen = Bool[Array, "batch size top_k"]


def select_tokens(call: SelectionCall, score: Callable[..., Array] = index_scores) -> Int[Array, "batch time top_k"]:
    length, keys = call.indexer.q.shape[1], call.indexer.k.shape[1]
    slots = jnp.arange(keys)

    def select(block: tuple[Array, Array, Past]) -> Int[Array, "batch size top_k"]:
        q, w, past = block
        scores = score(q, call.indexer.k, w)
        scores = jnp.where(past.holds(slots), jnp.maximum(scores, jnp.finfo(scores.dtype).min), -jnp.inf)
        # `lax.top_k` gives a tie to the lower index, so the scores go in backwards.
        best, places = lax.top_k(scores[..., ::-1], min(call.top_k, keys))
        return jnp.where(best == -jnp.inf, -1, keys - 1 - places)

    indices = from_blocks(lax.map(select, _blocks((call.indexer.q, call.indexer.w, call.past))), length)
    return jnp.pad(indices, [(0, 0), (0, 0), (0, call.top_k - indices.shape[-1])], constant_values=-1)


def sparse_attention(
    call: SparseAttentionCall,
) -> tuple[Float[Array, "batch time heads value"], Float[Array, "batch time heads"]]:
    attend = functools.partial(_attend, call.scoring)
    out, lse = map_gathered(attend, _blocks(call.q), call.entries, _blocks(call.indices, fill=-1))
    return from_blocks(out, call.q.shape[1]), from_blocks(lse, call.q.shape[1])


def indexer_loss(call: IndexerLossCall) -> Float[Array, "batch time"]:
    queries = _blocks((call.indexer.q, call.indexer.w, call.q, call.lse))
    keys = call.indexer.k, call.k
    if isinstance(call.support, Past):
        slots = jnp.arange(call.k.shape[1])
        past = Past(_blocks(call.support.first, fill=1), _blocks(call.support.last))
        dense = jax.checkpoint(lambda block: _divergence(call.scoring, block[0], keys, block[1].holds(slots)))
        loss = lax.map(dense, (queries, past))
    else:
        gathered = functools.partial(_gathered_divergence, call.scoring)
        loss = map_gathered(gathered, queries, keys, _blocks(call.support, fill=-1))
    return from_blocks(loss, call.q.shape[1])


def _blocks(arrays: PyTree, fill: int = 0) -> Any:
    size = 32 if jax.default_backend() == "cpu" else 256
    return jax.tree.map(lambda x: to_blocks(x, min(size, x.shape[1]), fill), arrays)


def _logits(
    q: Float[Array, "*batch time heads dim"], k: Float[Array, "*batch keys key_heads dim"], scoring: Scoring
) -> Float[Array, "*batch time heads keys"]:
    grouped = q.reshape(*q.shape[:-2], k.shape[-2], -1, q.shape[-1])
    return scoring(contract("...tngd,...snd->...tngs", grouped, k).reshape(*q.shape[:-1], -1))


def _attend(scoring: Scoring, q: Array, rows: tuple[Array, ...], chosen: Chosen) -> tuple[Array, Array]:
    k, v = rows[0], rows[-1]
    weights, lse = masked_softmax(_logits(q[:, :, None], k, scoring)[:, :, 0], chosen[:, :, None])
    grouped = weights.reshape(*q.shape[:2], v.shape[-2], -1, weights.shape[-1]).astype(v.dtype)
    return contract("btngs,btsnd->btngd", grouped, v).reshape(*q.shape[:-1], -1).astype(q.dtype), lse


def _divergence(scoring: Scoring, queries: tuple, keys: tuple[Array, Array], visible: Bool[Array, "..."]) -> Array:
    (index_q, index_w, q, lse), (index_k, k) = queries, keys
    return divergence(index_scores(index_q, index_k, index_w), _logits(q, k, scoring), lse, visible)


def _gathered_divergence(scoring: Scoring, queries: tuple, rows: tuple[Array, Array], chosen: Chosen) -> Array:
    """Each query has keys of its own, so it is a batch entry with a time axis of one."""
    queries, chosen = jax.tree.map(lambda x: x[:, :, None], (queries, chosen))
    return _divergence(scoring, queries, rows, chosen)[:, :, 0]

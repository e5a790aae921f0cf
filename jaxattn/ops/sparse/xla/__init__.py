"""The sparse ops, a block of queries at a time. Attention gathers the chosen keys and values, and reads no others."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxattn.ops.blocks import causal_stages, contract, from_blocks, map_blocks, tiles_near, to_blocks
from jaxattn.ops.documents import Past
from jaxattn.ops.hardware import platform_of
from jaxattn.ops.record import Options
from jaxattn.ops.softmax import masked_softmax
from jaxattn.ops.sparse.call import IndexerLossCall, Scoring, SelectionCall, SparseAttentionCall
from jaxattn.ops.sparse.scores import divergence, divergence_from, index_scores, mean_attention, sum_over_heads
from jaxattn.ops.sparse.xla.gather import Rows, dot_rows, map_gathered, mix_rows
from jaxattn.ops.sparse.xla.top_k import best_slots

Chosen = Bool[Array, "batch size top_k"]

_SHORTEST_STAGE = 512
# On a CPU, and on an accelerator.
_SCORES_AT_ONCE, _GATHERED_AT_ONCE = (1 << 20, 1 << 26), (1 << 19, 1 << 28)


def options(call: SelectionCall | SparseAttentionCall | IndexerLossCall) -> list[Options]:
    """A tile is a block's queries. By default its scores or gathered rows fit a CPU's cache, or fill an accelerator."""
    sizes = call.describe()
    if isinstance(call, SelectionCall) or "top_k" not in sizes:
        each, room = sizes["keys"] * sizes.get("heads", sizes["index_heads"]), _SCORES_AT_ONCE
    else:
        each, room = sizes["top_k"] * sizes["key_heads"] * sizes["dim"], _GATHERED_AT_ONCE
    if platform_of(jax.tree.leaves(call)[0]) == "cpu":
        return tiles_near(room[0] / (sizes["batch"] * each), (32, 64, 128))
    return tiles_near(room[1] / (sizes["batch"] * each), (256, 512, 1024))


def select_tokens(
    call: SelectionCall, tile: int, score: Callable[..., Array] = index_scores
) -> Int[Array, "batch time top_k"]:
    length, keys = call.indexer.q.shape[1], call.indexer.k.shape[1]

    def of_stage(start: int, stop: int) -> Int[Array, "batch time top_k"]:
        k = call.indexer.k[:, : keys if call.reach.offset else stop]

        def select(block: tuple[Array, Array, Past]) -> Int[Array, "batch size top_k"]:
            q, w, past = block
            return best_slots(score(q, k, w), past.holds(jnp.arange(k.shape[1])), min(call.top_k, k.shape[1]))

        queries = jax.tree.map(lambda x: x[:, start:stop], (call.indexer.q, call.indexer.w, call.past))
        indices = from_blocks(map_blocks(select, _blocks(queries, tile)), stop - start)
        return jnp.pad(indices, [(0, 0), (0, 0), (0, call.top_k - indices.shape[-1])], constant_values=-1)

    stages = [(0, length)] if call.reach.offset else causal_stages(length, max(tile, _SHORTEST_STAGE))
    return jnp.concatenate([of_stage(*stage) for stage in stages], axis=1)


def sparse_attention(
    call: SparseAttentionCall, tile: int
) -> tuple[Float[Array, "batch time heads value"], Float[Array, "batch time heads"]]:
    attend = functools.partial(_attend, call.scoring)
    out, lse = map_gathered(attend, _blocks(call.q, tile), call.entries, _blocks(call.indices, tile, fill=-1))
    return from_blocks(out, call.q.shape[1]), from_blocks(lse, call.q.shape[1])


def indexer_loss(call: IndexerLossCall, tile: int) -> Float[Array, "batch time"]:
    index_queries, queries = _blocks(((call.indexer.q, call.indexer.w), (call.q, call.lse)), tile)
    if isinstance(call.support, Past):
        past = Past(_blocks(call.support.first, tile, fill=1), _blocks(call.support.last, tile))
        dense = jax.checkpoint(functools.partial(_dense_divergence, call.scoring, call.indexer.k, call.k))
        loss = lax.map(dense, (index_queries, queries, past))
    else:
        # The targets are no larger than the indices, so they are kept, and the backward pass gathers no attention key.
        indices = _blocks(call.support, tile, fill=-1)
        targets = map_gathered(functools.partial(_target, call.scoring), queries, (call.k,), indices)
        loss = map_gathered(_gathered_divergence, (*index_queries, targets), (call.indexer.k[:, :, None],), indices)
    return from_blocks(loss, call.q.shape[1])


def _blocks(arrays: PyTree, size: int, fill: int = 0) -> Any:
    return jax.tree.map(lambda x: to_blocks(x, min(size, x.shape[1]), fill), arrays)


def _attend(scoring: Scoring, q: Array, rows: tuple[Rows, ...], chosen: Chosen) -> tuple[Array, Array]:
    weights, lse = masked_softmax(scoring(dot_rows(q, rows[0])), chosen[:, :, None])
    return mix_rows(weights.astype(q.dtype), rows[-1]).astype(q.dtype), lse


def _target(scoring: Scoring, queries: tuple, rows: tuple[Rows], chosen: Chosen) -> Float[Array, "batch size top_k"]:
    q, lse = queries
    return mean_attention(scoring(dot_rows(q, rows[0])), lse, chosen)


def _gathered_divergence(queries: tuple, rows: tuple[Rows], chosen: Chosen) -> Float[Array, "batch size"]:
    index_q, index_w, target = queries
    scores = sum_over_heads(index_w[..., None] * jax.nn.relu(dot_rows(index_q, rows[0])), unfused=True)
    return divergence_from(lax.stop_gradient(target), scores, chosen)


def _dense_divergence(scoring: Scoring, index_k: Array, k: Array, block: tuple) -> Float[Array, "batch size"]:
    (index_q, index_w), (q, lse), past = block
    products = contract("btngd,bsnd->btngs", q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]), k)
    logits, visible = scoring(products.reshape(*q.shape[:3], -1)), past.holds(jnp.arange(k.shape[1]))
    return divergence(index_scores(index_q, index_k, index_w), logits, lse, visible)

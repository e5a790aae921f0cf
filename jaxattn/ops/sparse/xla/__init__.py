"""The sparse ops, a block of queries at a time. Attention gathers the chosen keys and values, and reads no others."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxattn.ops.blocks import causal_stages, contract, from_blocks, map_blocks, tiles_near, to_blocks
from jaxattn.ops.documents import Past
from jaxattn.ops.hardware import platform_of
from jaxattn.ops.record import Options
from jaxattn.ops.softmax import masked_softmax
from jaxattn.ops.sparse.call import IndexerLossCall, Scoring, SelectionCall, SparseAttentionCall, WholePast
from jaxattn.ops.sparse.key_blocks import Selection, block_rows
from jaxattn.ops.sparse.scores import (
    divergence_from,
    index_scores,
    largest_in_blocks,
    largest_in_runs,
    mean_attention,
    mean_over_devices,
    normalised,
    sum_over_heads,
)
from jaxattn.ops.sparse.xla.gather import IsRead, Rows, dot_rows, map_gathered, mix_rows
from jaxattn.ops.sparse.xla.top_k import best_slots

_SHORTEST_STAGE = 512
# On a CPU, and on an accelerator.
_SCORES_AT_ONCE, _GATHERED_AT_ONCE = (1 << 20, 1 << 26), (1 << 19, 1 << 28)


def options(call: SelectionCall | SparseAttentionCall | IndexerLossCall) -> list[Options]:
    """A tile is a block's queries. By default its scores or gathered rows fit a CPU's cache, or fill an accelerator."""
    sizes = call.describe()
    if isinstance(call, SelectionCall):
        each, room = call.indexer.k.shape[1] * sizes["index_heads"], _SCORES_AT_ONCE
    elif "top_k" not in sizes:
        each, room = call.k.shape[1] * sizes["heads"], _SCORES_AT_ONCE
    else:
        tokens = sizes["top_k"] * (1 if sizes.get("compressed") else sizes.get("block", 1))
        each, room = tokens * sizes["key_heads"] * sizes["dim"], _GATHERED_AT_ONCE
    if platform_of(jax.tree.leaves(call)[0]) == "cpu":
        return tiles_near(room[0] / (sizes["batch"] * each), (32, 64, 128))
    return tiles_near(room[1] / (sizes["batch"] * each), (256, 512, 1024))


def select_tokens(
    call: SelectionCall, tile: int, score: Callable[..., Array] = index_scores
) -> Int[Array, "batch time top_k"]:
    length, keys = call.indexer.q.shape[1], call.indexer.k.shape[1]

    def of_stage(start: int, stop: int) -> Int[Array, "batch time top_k"]:
        k = call.indexer.k[:, : keys if call.reach.offset else block_rows(stop, call.block)]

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
    def attend(q: Array, entries: tuple[Array, ...], selection: Selection) -> tuple[Array, Array]:
        attend_tile = functools.partial(_attend, call.scoring)
        tiles = map_gathered(attend_tile, _blocks(q, tile), entries, _blocks(selection, tile, fill=-1))
        return jax.tree.map(lambda x: from_blocks(x, q.shape[1]), tiles)

    if not _goes_head_by_head(call.selection, call.k):
        return attend(call.q, call.entries, call.selection)
    key_heads = call.k.shape[2]
    starts = jnp.broadcast_to(call.selection.starts, (*call.q.shape[:2], key_heads, call.selection.starts.shape[-1]))

    def of_key_head(arrays: tuple) -> tuple[Array, Array]:
        q, entries, starts = arrays
        return attend(q, entries, dataclasses.replace(call.selection, starts=starts))

    by_key_head = lax.map(of_key_head, _by_key_head((call.q, call.entries, starts), key_heads))
    return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4), by_key_head)


def _goes_head_by_head(selection: Selection, k: Array) -> bool:
    """A CPU gathers blocks over twice as fast from one head's table, in which each block is one stretch of memory.

    That takes a copy of the keys, so it doesn't pay for the few queries of a decoding step.
    """
    _, length, _, top_k = selection.starts.shape
    _, keys, key_heads, _ = k.shape
    return platform_of(k) == "cpu" and selection.block > 1 and key_heads > 1 and length * top_k > keys


def _by_key_head(arrays: PyTree, key_heads: int) -> Any:
    """Cuts the heads of `[batch, time, heads, ...]` arrays into groups, along a new first axis."""
    return jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:2], key_heads, -1, *x.shape[3:]), 2, 0), arrays)


def indexer_loss(call: IndexerLossCall, tile: int) -> Float[Array, "batch time"]:
    index_queries = _blocks((call.indexer.q, call.indexer.w), tile)
    if isinstance(call.support, Past):
        attended = call.tokens.past if isinstance(call.tokens, WholePast) else call.support
        pasts = [Past(_blocks(past.first, tile, fill=1), _blocks(past.last, tile)) for past in (call.support, attended)]
        dense = jax.checkpoint(functools.partial(_dense_divergence, call))
        loss = lax.map(dense, (index_queries, _blocks((call.q, call.lse), tile), *pasts))
    else:
        # The targets are no larger than the indices, so they are kept, and the backward pass gathers no attention key.
        support = _blocks(Selection(call.support[:, :, None]), tile, fill=-1)
        if isinstance(call.tokens, Selection):
            weights = _mean_attention(call, call.tokens, tile)
            targets = largest_in_runs(weights, call.support.shape[-1])
        else:
            targets = _mean_attention(call, Selection(call.support[:, :, None]), tile)
        if call.block > 1:
            targets = normalised(targets, support.starts[..., 0, :] >= 0)
        loss = map_gathered(_gathered_divergence, (*index_queries, targets), (call.indexer.k[:, :, None],), support)
    return from_blocks(loss, call.q.shape[1])


def _blocks(arrays: PyTree, size: int, fill: int = 0) -> Any:
    return jax.tree.map(lambda x: to_blocks(x, min(size, x.shape[1]), fill), arrays)


def _attend(scoring: Scoring, q: Array, rows: tuple[Rows, ...], is_read: IsRead) -> tuple[Array, Array]:
    if is_read.shape[2] > 1:
        is_read = is_read.repeat(q.shape[2] // is_read.shape[2], axis=2)
    weights, lse = masked_softmax(scoring(dot_rows(q, rows[0])), is_read)
    return mix_rows(weights.astype(q.dtype), rows[-1]).astype(q.dtype), lse


def _mean_attention(call: IndexerLossCall, selection: Selection, tile: int) -> Float[Array, "blocks batch size tokens"]:
    """Returns the weight of each selected token, as a mean over all heads."""
    selection_tiles = _blocks(selection, tile, fill=-1)

    def of_tile(queries: tuple, rows: tuple[Rows], is_read: IsRead) -> Float[Array, "batch size tokens"]:
        q, lse = queries
        return mean_attention(call.scoring(dot_rows(q, rows[0])), lse, is_read[:, :, 0])

    def of_heads(arrays: tuple) -> Float[Array, "blocks batch size tokens"]:
        q, k, lse = arrays
        return map_gathered(of_tile, _blocks((q, lse), tile), (k,), selection_tiles)

    arrays = call.q, call.k, call.lse
    if _goes_head_by_head(selection, call.k):
        weights = lax.map(of_heads, _by_key_head(arrays, call.k.shape[2])).mean(0)
    else:
        weights = of_heads(arrays)
    return mean_over_devices(weights, call.head_devices)


def _gathered_divergence(queries: tuple, rows: tuple[Rows], is_read: IsRead) -> Float[Array, "batch size"]:
    index_q, index_w, target = queries
    scores = sum_over_heads(index_w[..., None] * jax.nn.relu(dot_rows(index_q, rows[0])), unfused=True)
    return divergence_from(lax.stop_gradient(target), scores, is_read[:, :, 0])


def _dense_divergence(call: IndexerLossCall, tile: tuple) -> Float[Array, "batch size"]:
    (index_q, index_w), (q, lse), support, attended = tile
    _, keys, key_heads, dim = call.k.shape
    products = contract("btngd,bsnd->btngs", q.reshape(*q.shape[:2], key_heads, -1, dim), call.k)
    logits = call.scoring(products.reshape(*q.shape[:3], keys))
    target = mean_attention(logits, lse, attended.holds(jnp.arange(keys)))
    target = mean_over_devices(target, call.head_devices)
    visible = support.holds(jnp.arange(call.indexer.k.shape[1]))
    if isinstance(call.tokens, WholePast):
        target = largest_in_blocks(target, call.tokens.starts, call.block)
    if call.block > 1:
        target = normalised(target, visible)
    return divergence_from(lax.stop_gradient(target), index_scores(index_q, call.indexer.k, index_w), visible)

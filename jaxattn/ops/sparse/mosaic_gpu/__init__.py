"""The sparse ops as Pallas kernels for Hopper GPUs."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxattn.ops import warpgroup
from jaxattn.ops.attention.gpu.host import HEAD_SIZES, masked_attention
from jaxattn.ops.attention.gpu.schedule import Mask, Spans
from jaxattn.ops.attention.gpu.scores import positive_scoring
from jaxattn.ops.attention.mosaic_gpu import kernels
from jaxattn.ops.attention.mosaic_gpu.pipeline import BLOCK_ROWS
from jaxattn.ops.blocks import from_blocks, to_blocks
from jaxattn.ops.documents import Past, zero_unless
from jaxattn.ops.record import Options
from jaxattn.ops.softmax import Partial
from jaxattn.ops.sparse.call import IndexerLossCall, Scoring, SelectionCall, SparseAttentionCall, WholePast
from jaxattn.ops.sparse.key_blocks import Selection
from jaxattn.ops.sparse.mosaic_gpu import head_sums, top_k
from jaxattn.ops.sparse.mosaic_gpu.attention import WIDEST, WIDEST_LATENT, attend, attend_in_pieces
from jaxattn.ops.sparse.mosaic_gpu.block import SIDE, padded
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen, Heads
from jaxattn.ops.sparse.mosaic_gpu.loss import Teacher, divergence, index_term

# The float32 scores that a block of queries may take: enough to fill the chip at any length that fits it.
SCORES_AT_ONCE = 2**27
# What a gathered key costs, in masked scores of one head. It is counted, and only sets the default: tuning times both.
GATHER_COST = 256


def unsupported(call: SelectionCall | SparseAttentionCall | IndexerLossCall) -> list[str]:
    widths: list[tuple[str, Array, int]] = []
    if isinstance(call, SparseAttentionCall):
        apart = [("keys apart from values", call.k, WIDEST), ("values", call.entries[-1], WIDEST)]
        widths += apart if len(call.entries) > 1 else [("a latent", call.k, WIDEST_LATENT)]
    else:
        widths += [("indexer keys", call.indexer.k, WIDEST)]
    if isinstance(call, IndexerLossCall):
        alone = call.lse is None and isinstance(call.support, Past)
        widths += [("no lse or indices with keys", call.k, WIDEST) if alone else ("keys", call.k, WIDEST_LATENT)]
    obstacles = [f"{name} over {most} wide" for name, x, most in widths if x.shape[-1] > most]
    dtypes = {x.dtype.name for _, x, _ in widths} - {"bfloat16", "float16"}
    obstacles += [f"{dtype} inputs (only bfloat16 and float16)" for dtype in sorted(dtypes)]
    if widths[0][1].shape[1] > top_k.MOST_KEYS:
        obstacles.append(f"more than {top_k.MOST_KEYS} keys")
    # Offsets within an example are unsigned 32-bit counts of bytes, up to four to a number.
    sizes = [jax.eval_shape(padded, x).size if x.ndim > 2 else x.size for x in jax.tree.leaves(call)]
    if isinstance(call, SparseAttentionCall):
        sizes.append(jax.eval_shape(lambda: padded(call.selection.slots(call.k.shape[1]))).size)
    if isinstance(call, IndexerLossCall) and not isinstance(call.support, Past):
        tokens = call.support.shape[-1] * (call.block if call.tokens else 1)
        sizes.append(math.prod(Heads.of(call.q, call.k).grid(call.q)) * tokens)  # the target's parts
    if max(sizes) >= warpgroup.SIZE_LIMIT // 2:
        obstacles.append("arrays of 2**30 elements or more")
    return obstacles


def options(call: SelectionCall | SparseAttentionCall | IndexerLossCall) -> list[Options]:
    """Attention can be a masked pass over all keys. That shares a tile of them between a block of queries."""
    if not isinstance(call, SparseAttentionCall):
        return []
    (_, length, heads, _), (_, keys, key_heads, _) = call.q.shape, call.k.shape
    if tuple(jax.eval_shape(padded, x).shape[-1] for x in (call.k, call.entries[-1])) not in HEAD_SIZES:
        return [{"masked": False}]
    tokens = call.selection.starts.shape[-1] * call.selection.block
    pays = length >= BLOCK_ROWS and keys * heads <= GATHER_COST * tokens * key_heads
    return [{"masked": pays}, {"masked": not pays}]


def select_tokens(call: SelectionCall) -> Int[Array, "batch time top_k"]:
    k = padded(call.indexer.k)[:, :, None]

    def select(q: Array, w: Array, past: Past) -> Int[Array, "batch size top_k"]:
        scores = head_sums.over_past("index_scores", index_term, q, k, w, past, top_k.CHUNK)
        return top_k.best_slots(scores, past, call.top_k)

    return _map_blocks(select, (padded(call.indexer.q), call.indexer.w), (call.past,), k.shape[1] + top_k.CHUNK)


def sparse_attention(call: SparseAttentionCall, masked: bool) -> Partial:
    """Runs the kernels, which take single tokens that all heads share.

    So a block is listed token by token, and key/value heads that choose for themselves count as separate sequences.
    """
    slots = call.selection.slots(call.k.shape[1])
    choices = slots.shape[2]

    def as_sequences(x: Shaped[Array, "batch time heads last"]) -> Shaped[Array, "sequences time group last"]:
        by_choice = x.reshape(*x.shape[:2], choices, -1, x.shape[-1])
        return lax.collapse(by_choice.swapaxes(1, 2), 0, 2)

    def as_heads(x: Float[Array, "sequences time group ..."]) -> Float[Array, "batch time heads ..."]:
        return lax.collapse(x.reshape(-1, choices, *x.shape[1:]).swapaxes(1, 2), 2, 4)

    q, entries, slots = jax.tree.map(as_sequences, (call.q, call.entries, slots))
    out, lse = _attend_to_tokens(q, entries, slots[:, :, 0], call.scoring, masked)
    return as_heads(out[..., : entries[-1].shape[-1]]), as_heads(lse)


def _attend_to_tokens(
    q: Array, entries: tuple[Array, ...], slots: Int[Array, "batch time top_k"], scoring: Scoring, masked: bool
) -> Partial:
    q = padded(q)
    entries = tuple(map(padded, entries))
    if not masked:
        q, positive = positive_scoring(q, scoring.scale, scoring.softcap)
        inputs = q, entries, slots
        return attend_in_pieces(*warpgroup.varying_like(inputs, inputs), positive)
    batch, keys = entries[0].shape[:2]
    # This pass reads every key, so those that no query chose must not hold NaN.
    mark = jax.vmap(lambda chosen, slots: chosen.at[slots].set(True, mode="drop", wrap_negative_indices=False))
    chosen = mark(jnp.zeros_like(slots, bool, shape=(batch, keys)), slots)
    entries = tuple(zero_unless(chosen, x) for x in entries)
    mask = Mask.of_slots(slots, keys)
    return masked_attention(kernels(), q, entries[0], entries[-1], mask, scoring.scale, scoring.softcap)


def indexer_loss(call: IndexerLossCall) -> Float[Array, "batch time"]:
    call = warpgroup.varying_like(call, call)
    (q, scoring), k = positive_scoring(padded(call.q), call.scoring.scale, call.scoring.softcap), padded(call.k)
    indexer = call.indexer._replace(q=padded(call.indexer.q), k=padded(call.indexer.k).astype(jnp.float32))
    if not isinstance(call.support, Past):
        slots, runs = call.support, None
        if isinstance(call.tokens, Selection):
            slots = call.tokens.slots(k.shape[1])[:, :, 0]
            runs = call.support.shape[-1], min(call.block, k.shape[1])
        chosen = Chosen.of(slots)
        lse = attend(q, (k,), chosen, scoring)[1] if call.lse is None else call.lse
        teacher = Teacher(q, k, lse, chosen, scoring, call.block, call.head_devices, runs=runs)
        return divergence(indexer, teacher, Chosen.of(call.support))

    attended, starts = call.tokens if isinstance(call.tokens, WholePast) else (call.support, None)

    def of_block(index_q: Array, w: Array, q: Array, lse: Array, support: Past, attended: Past) -> Array:
        teacher = Teacher(q, k, lse, attended, scoring, call.block, call.head_devices, starts=starts)
        return divergence(indexer._replace(q=index_q, w=w), teacher, support)

    if call.lse is not None:
        lse = call.lse
    else:
        wide_q, wide_k = (padded(x, multiple=pl.next_power_of_2(x.shape[-1])) for x in (q, k))
        _, lse = masked_attention(kernels(), wide_q, wide_k, wide_k, Mask(Spans(*attended)), *scoring)
    return _map_blocks(of_block, (indexer.q, indexer.w, q, lse), (call.support, attended), k.shape[1] * k.shape[2])


def _map_blocks(
    function: Callable[..., Array], arrays: PyTree, pasts: tuple[Past, ...], scores_per_query: int
) -> Array:
    """`function(*arrays, *pasts)` on as many queries at a time as may hold their scores."""
    batch, length = pasts[0].first.shape
    size = min(max(SCORES_AT_ONCE // (batch * scores_per_query * SIDE), 1) * SIDE, length)
    blocks = [to_blocks(x, size) for x in arrays]
    past_blocks = [Past(to_blocks(past.first, size, 1), to_blocks(past.last, size)) for past in pasts]
    return from_blocks(lax.map(lambda block: function(*block), (*blocks, *past_blocks)), length)

"""What the layers that read an indexer's choice of tokens have in common: their passes, their cache and their cost."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxattn import ops
from jaxattn.errors import InputError
from jaxattn.layers.capturing import show
from jaxattn.layers.indexer import HeadWeights
from jaxattn.layers.kv_cache import KeysValues, KVCache
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations, AuxLosses, Flops, Lengths, Phase, SegmentIds, SeqLengths, check_phase
from jaxattn.layers.parts import PerHead, projection_flops
from jaxattn.layers.pooling import BlockKeys
from jaxattn.layers.segments import Positions, positions
from jaxattn.layers.sequence_parallel import SequenceShard, keys_in_reach
from jaxattn.layers.sharing import Shared, SharedPart, follow
from jaxattn.layers.softmax_mixer import MatrixRows, Queries
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.backends import Backend
from jaxattn.ops.sparse.key_blocks import Selection, block_rows

if TYPE_CHECKING:
    from jaxattn.layers.dsa import SparseLayer

LogSumExp = Float[Array, "batch time heads"]
Indices = Int[Array, "batch time top_k"]

_MOST_GATHERED_ENTRIES = 1 << 28


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopKMask(Mask):
    """A query reads the `top_k` of its visible tokens that an indexer scores highest.

    With a `block`, those are its best `top_k // block` complete blocks, and it also reads its unfinished one.
    """

    top_k: int
    block: int
    index_flops: int  # for the indexer to score one key for one query
    # The size of the indexer's key, which is cached for every block, and of the rest of its cache. A follower has none.
    index_dim: int
    tail_entries: int

    def __post_init__(self) -> None:
        if self.top_k < self.block:
            raise InputError(f"top_k={self.top_k} counts tokens, so it must be at least block={self.block}")
        if self.window and self.block > 1:
            raise InputError("within can't be combined with blocks")

    def candidates(self, lengths: Any) -> Any:
        """Returns how many keys the indexer scores."""
        return self.visible(lengths) // self.block

    def chosen(self, lengths: Any) -> Any:
        """Returns how many of those it keeps."""
        return np.minimum(self.candidates(lengths), self.top_k // self.block)

    def read(self, lengths: Any) -> Any:
        return self.chosen(lengths) * self.block + self.visible(lengths) % self.block

    def cached(self, length: int) -> int:
        """An indexer saves reads, but not memory."""
        return length

    def selection_flops(self, lengths: Any) -> Any:
        return self.index_flops * self.candidates(lengths) if self.index_dim else 0

    def selection_entries(self, length: int) -> int:
        return block_rows(length, self.block) * self.index_dim + self.tail_entries

    @property
    def choice_layout(self) -> str:
        """Says what is chosen, which must be the same for an owner and its followers."""
        in_blocks = f" in blocks of {self.block}" if self.block > 1 else ""
        within = f" within the last {self.window}" if self.window else ""
        return f"a choice of {self.top_k} tokens{in_blocks}{within}"


class Choice(NamedTuple):
    """What an indexer chose in a whole pass, and what a layer needs to teach it."""

    indices: Indices | None  # None in the dense phase
    index_q: PerHead
    index_k: BlockKeys
    index_w: HeadWeights
    loss_weight: float  # so that the KLs of all the layers that it serves add up to their mean


def sparse_pass(
    layer: "SparseLayer",
    x: Activations,
    segment_ids: SegmentIds,
    phase: Phase,
    shard: SequenceShard | None,
    shared: Shared | None,
) -> tuple[Activations, AuxLosses, Shared]:
    """Computes the equations of `DeepSeekSparseAttention`, in their order."""
    check_phase(phase)
    mask = layer.mask
    q, own_kv = layer.project_or_follow(x, positions(segment_ids, x, shard), shared)
    kv, layout = keys_in_reach(own_kv, segment_ids, shard, mask.window)
    choice = _choose_or_follow(layer, x, segment_ids, phase, shard, shared)
    backend = gathering_backend(layer.backend)

    if choice.indices is None:
        attended, lse = _attend_to_all(layer, q, kv, window=mask.window, **layout)
    else:
        show(layer, "choice", choice.indices)
        layer.show_attention(x, segment_ids, shard, shared)
        attended, lse = _attend_to_chosen(layer, q, kv, choice.indices, layout.get("q_offset"), backend)
    y = layer.output(attended, x)
    to_share = layer.kv_to_share(own_kv) | {"choice": SharedPart(choice, _layout_in_pass(mask, phase))}
    if phase == "inference":
        return y, {}, to_share

    keywords: Any = {"block": mask.block, "window": mask.window, "scale": layer.scale, "softcap": layer.softcap}
    keywords |= {"indices": choice.indices, "lse": lse, "backend": backend, **layout}
    kl = ops.indexer_loss(choice.index_q, choice.index_k, choice.index_w, q, kv[0], **keywords)
    return y, {"indexer_kl": choice.loss_weight * kl}, to_share


def gathering_backend(backend: Backend) -> Backend:
    """Returns the backend for attending to a choice, and for its KL. A TPU's only sparse kernel selects."""
    return "xla" if backend == "mosaic_tpu" else backend


def _layout_in_pass(mask: TopKMask, phase: Phase) -> str:
    return f"{mask.choice_layout}, from a {'dense' if phase == 'dense' else 'sparse'} pass"


def _choose_or_follow(
    layer: "SparseLayer",
    x: Activations,
    segment_ids: SegmentIds,
    phase: Phase,
    shard: SequenceShard | None,
    shared: Shared | None,
) -> Choice:
    if layer.indexer is None:
        return follow(shared, "choice", _layout_in_pass(layer.mask, phase))
    token_positions = positions(segment_ids, x, shard)
    index_q, features, index_w = layer.indexer(x, layer.low_rank_query(x), token_positions)
    features, layout = keys_in_reach(features, segment_ids, shard, layer.mask.window)
    index_k = layer.indexer.pooling(features, layout["segment_ids"])
    indices = None
    if phase != "dense":
        indices = _select(layer.mask, index_q, index_k, index_w, backend=layer.backend, **layout)
        own_slots = layout.get("q_offset", 0) + jnp.arange(x.shape[1])
        is_real = True if segment_ids is None else segment_ids >= 0
        indices = _with_unfinished_block(indices, layer.mask.block, own_slots, token_positions, is_real)
    return Choice(indices, index_q, index_k, index_w, loss_weight=1 / layer.layers_served)


def _select(mask: TopKMask, q: PerHead, k: BlockKeys, w: HeadWeights, **keywords: Any) -> Indices:
    top_k = min(mask.top_k // mask.block, k.shape[1])
    return ops.select_tokens(q, k, w, top_k=top_k, block=mask.block, window=mask.window, **keywords)


def _with_unfinished_block(
    indices: Indices, block: int, own_slots: Array, positions: Positions, is_real: Any
) -> Indices:
    """Adds the start of the block that each query is in, unless the query completes it."""
    if block == 1:
        return indices
    is_unfinished = is_real & ((positions + 1) % block > 0)
    own_block = jnp.where(is_unfinished, own_slots - positions % block, -1)
    return jnp.concatenate([indices, jnp.zeros_like(indices[..., :1]) + own_block[..., None]], axis=-1)


def with_index_cache(layer: "SparseLayer", cache: KVCache, max_length: int) -> KVCache:
    """Returns the empty cache with room for the indexer's keys, in `extra`."""
    # A block's key is pooled from the last few tokens' features, which are kept only until the next tokens come.
    cache = cache.replace(can_truncate=layer.mask.block == 1)
    if layer.indexer is None:
        return cache
    index_cache = layer.indexer.pooling.init_cache(len(cache.lengths), max_length, layer.dtype)
    return cache.replace(extra=(index_cache,))


def extend_sparse(
    layer: "SparseLayer", x: Activations, cache: KVCache, seq_lengths: SeqLengths, shared: Shared | None
) -> tuple[Activations, KVCache, Shared]:
    q, update, cache = layer.write_or_follow(x, cache, seq_lengths, shared)
    layout = f"{layer.mask.choice_layout}, from decoding"
    if layer.indexer is None:
        indices = follow(shared, "choice", layout)
    else:
        index_q, features, index_w = layer.indexer(x, layer.low_rank_query(x), update.positions)
        index_cache = layer.indexer.pooling.extend(features, cache.extra[0], cache.lengths, update.real)
        cache = cache.replace(extra=(index_cache,))
        indices = _select(layer.mask, index_q, index_cache.keys, index_w, q_offset=cache.lengths)
        indices = _with_unfinished_block(indices, layer.mask.block, update.positions, update.positions, update.real)
    show(layer, "choice", indices)
    attended, _ = _attend_to_chosen(layer, q, update.after.kv, indices, cache.lengths, "auto")
    y, cache = cache.advance(layer.output(attended, x), seq_lengths)
    return y, cache, layer.kv_to_share(update) | {"choice": SharedPart(indices, layout)}


def _attend_to_chosen(
    layer: "SparseLayer", q: PerHead, kv: KeysValues, indices: Indices, q_offset: Any, backend: Backend
) -> tuple[PerHead, LogSumExp]:
    keywords = {"indices": indices, "block": layer.mask.block, "q_offset": q_offset, "backend": backend}
    return _attend_with_lse(layer, ops.sparse_attention, q, kv, **keywords)


def _attend_to_all(
    layer: "SparseLayer", q: PerHead, kv: KeysValues, **keywords: Any
) -> tuple[PerHead, LogSumExp | None]:
    """Only the Hopper kernels are asked for the log-sum-exp, since that would rule out cuDNN and splash."""
    if layer.backend != "mosaic_gpu":
        return layer.attend(q, kv, backend=layer.backend, **keywords), None
    is_latent = len(kv) == 1
    backend = "xla" if is_latent else "mosaic_gpu"  # the dense kernel has no room for a latent
    return _attend_with_lse(layer, ops.attention, q, kv, backend=backend, **keywords)


def _attend_with_lse(
    layer: "SparseLayer", op: Any, q: PerHead, kv: KeysValues, **keywords: Any
) -> tuple[PerHead, LogSumExp]:
    """The log-sum-exp, which the KL reuses, is over the tokens alone and leaves out any sink logits."""
    attended, lse = op(q, kv[0], kv[-1], scale=layer.scale, softcap=layer.softcap, return_lse=True, **keywords)
    sinks = layer.sinks()
    attended, _ = add_sink_logits(attended, lse, None if sinks is None else sinks[None])
    return attended, lse


def sparse_train_flops(layer: "SparseLayer", lengths: Lengths, phase: Phase) -> Flops:
    mask = layer.mask
    read = mask.visible(lengths) if phase == "dense" else mask.read(lengths)
    in_the_kl = mask.candidates(lengths) if phase == "dense" else mask.chosen(lengths)
    projections = 3 * projection_flops(layer)
    if layer.indexer is None:
        scored = in_the_kl  # for a follower's own KL
    else:
        scored = mask.candidates(lengths)
        projections -= layer.indexer.detached_flops
    attention = 3 * (layer.score_flops + layer.value_flops) * read
    # The indexer scores the whole past, but learns only from what is read.
    indexer = mask.index_flops * (scored + 2 * in_the_kl)
    kl_target = layer.score_flops * read  # it has no backward pass
    return projections + attention + indexer + kl_target


def bytes_of_a_choice(chosen: Any) -> int:
    """A query keeps the index of each key that it chose, and the indexer's target for it, in four bytes each."""
    return 8 * int(chosen)


def bytes_to_gather(rows: int, kv_shape: tuple[int, int]) -> int:
    """A step gathers the keys or values of a tile of queries, and has their gradients in float32."""
    return 6 * min(rows * math.prod(kv_shape), _MOST_GATHERED_ENTRIES)


def chosen_rows(layer: "SparseLayer", x: Activations, segment_ids: SegmentIds, shared: Shared | None) -> MatrixRows:
    """Returns a function that says which tokens some queries read."""
    length = x.shape[1]
    indices = _choose_or_follow(layer, x, segment_ids, "inference", None, shared).indices
    assert indices is not None

    def rows(queries: Queries) -> Bool[Array, "batch queries time"]:
        selection = Selection(indices[:, queries, None], queries[None], layer.mask.block)
        empty = jnp.zeros(length + 1, bool)  # the last slot takes every -1
        mark = jax.vmap(jax.vmap(lambda slots: empty.at[slots].set(True)))
        return mark(selection.slots(length)[:, :, 0])[..., :length]

    return rows

"""DeepSeek Sparse Attention (DSA): attention over the `top_k` tokens that a small indexer chooses."""

import dataclasses
import math
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from pydantic import PositiveInt

from jaxattn import ops
from jaxattn.errors import InputError, unknown
from jaxattn.layers.attention import Attention
from jaxattn.layers.indexer import Indexer
from jaxattn.layers.kv_cache import KeysValues, KVCache, write
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations, AuxLosses, Flops, Lengths, Phase, SegmentIds, SeqLengths
from jaxattn.layers.mla import LatentAttention
from jaxattn.layers.parts import PerHead, projection_flops, validated
from jaxattn.layers.segments import cache_for, positions
from jaxattn.layers.sequence_parallel import SequenceShard, keys_in_reach
from jaxattn.layers.softmax_mixer import MatrixRows, Queries, Variant
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.backends import Backend

LogSumExp = Float[Array, "batch time heads"]

_MOST_GATHERED_ENTRIES = 1 << 28


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopKMask(Mask):
    """A query reads the `top_k` of its visible tokens that an indexer scores highest."""

    top_k: int
    index_dim: int  # the size of the indexer's key, which is cached for every token
    index_flops: int  # for the indexer to score one token for one query

    def read(self, lengths: Any) -> Any:
        return np.minimum(self.visible(lengths), self.top_k)

    def cached(self, length: int) -> int:
        """An indexer saves reads, but not memory."""
        return length

    def selection_flops(self, lengths: Any) -> Any:
        return self.index_flops * self.visible(lengths)

    def selection_entries(self, length: int) -> int:
        return length * self.index_dim


class DeepSeekSparseAttention(Attention):
    """DeepSeek Sparse Attention (DSA), from DeepSeek-V3.2, over plain keys and values.

    A cheap indexer scores every earlier token, and attention reads only the best `top_k`. A choice has no gradient,
    so the indexer learns from a loss of its own: it imitates the attention weights.

        I_ts = sum_j w_tj * relu(index_q_tj . index_k_s)         j runs over the indexer's heads
        S_t  = the top_k tokens s <= t, by I_ts
        a_ts = softmax over s in S_t of (scale * q_t . k_s)
        y_t  = W_out sum_s a_ts v_s
        indexer_kl_t = KL(mean over heads of a_t || softmax over S_t of I_t)

    To train it, call `with_losses` and add `indexer_kl` to your loss. Start with `phase="dense"`, in which `S_t` is
    the whole past, since an untrained indexer chooses at random.

    Paper: <https://arxiv.org/abs/2512.02556>.

    Example:
        >>> layer = DeepSeekSparseAttention(64, heads=4, top_k=4, rngs=nnx.Rngs(0))
        >>> y, losses = layer.with_losses(jnp.ones((1, 10, 64)), phase="train")
        >>> y.shape, losses["indexer_kl"].shape
        ((1, 10, 64), (1, 10))

    Args:
        width: The size of the input and the output.
        top_k: How many tokens a query reads.
        index_heads: The indexer's heads; by default `heads`, up to 4.
        index_dim: Their size; by default half of `head_dim`.
        index_interleaved: Whether the indexer's RoPE pairs neighbouring channels, as in GLM-5.
        index_norm: A LayerNorm on the indexer's input, whose scale varies widely in a pretrained model.
        within: The indexer chooses among this many of the latest tokens; by default among all.
        rngs: Draws the weights.
        **keywords: Those of `Attention`, such as `heads`.
    """

    kind = "dsa"
    variant = Variant(family="attention", mask="indexed")
    span_key = "top_k"
    has_dense_phase = True
    auxiliary = ("indexer",)
    mask: TopKMask

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        top_k: PositiveInt = 2048,
        index_heads: PositiveInt | None = None,
        index_dim: PositiveInt | None = None,
        index_interleaved: bool = False,
        index_norm: bool = False,
        within: PositiveInt | None = None,
        rngs: nnx.Rngs,
        **keywords: Any,
    ) -> None:
        super().__init__(width, rngs=rngs, **keywords)
        index_heads = index_heads or min(self.heads, 4)
        index_dim = index_dim or (self.head_dim + 1) // 2
        rope = dataclasses.replace(self.rope, channels=index_dim // 2, interleaved=index_interleaved)
        self.indexer = Indexer(
            width, index_heads, index_dim, rope, query_rank=0, norm=index_norm, dtype=self.dtype, rngs=rngs
        )
        self.mask = TopKMask(within, top_k=top_k, index_dim=index_dim, index_flops=self.indexer.score_flops)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        y, _ = sparse_pass(self, x, segment_ids, "inference", shard)
        return y

    def with_losses(
        self, x: Activations, segment_ids: SegmentIds = None, phase: Phase = "train", **keywords: Any
    ) -> tuple[Activations, AuxLosses]:
        return sparse_pass(self, x, segment_ids, phase, **keywords)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        return add_index_keys(self, super().init_cache(batch, max_length))

    def extend(self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None) -> tuple[Activations, KVCache]:
        return extend_sparse(self, x, cache, seq_lengths)

    def low_rank_query(self, x: Activations) -> None:
        """Unlike MLA's, this layer's queries and its indexer's are projected from `x` itself."""
        return None

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        return _train_flops(self, lengths, phase)

    def kept_bytes(self, length: int) -> int:
        return _kept_bytes(self, length)

    def scratch_bytes(self, tokens: int) -> int:
        return _scratch_bytes(self, tokens)

    def mask_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        return _chosen_rows(self, x, segment_ids)


def sparse_pass(
    layer: "SparseLayer", x: Activations, segment_ids: SegmentIds, phase: Phase, shard: SequenceShard | None = None
) -> tuple[Activations, AuxLosses]:
    """Computes the equations of `DeepSeekSparseAttention`, in their order."""
    if phase not in get_args(Phase):
        raise unknown("phase", phase, get_args(Phase))
    within = layer.mask.window
    token_positions = positions(segment_ids, x, shard)
    q, kv = layer.project(x, token_positions)
    index_q, index_k, index_w = layer.indexer(x, layer.low_rank_query(x), token_positions)
    (kv, index_k), layout = keys_in_reach((kv, index_k), segment_ids, shard, within)
    # A TPU's only sparse kernel is the selection's.
    backend: Backend = "xla" if layer.backend == "mosaic_tpu" else layer.backend

    if phase == "dense":
        chosen = None
        attended, lse = _attend_to_all(layer, q, kv, window=within, **layout)
    else:
        chosen = _select(layer, index_q, index_k, index_w, backend=layer.backend, **layout)
        attended, lse = _attend_with_lse(layer, ops.sparse_attention, q, kv, chosen, backend=backend)
    y = layer.output(attended, x)
    if phase == "inference":
        return y, {}

    keywords: Any = {"window": within, "scale": layer.scale, "softcap": layer.softcap, "backend": backend, **layout}
    indexer_kl = ops.indexer_loss(index_q, index_k, index_w, q, kv[0], indices=chosen, lse=lse, **keywords)
    return y, {"indexer_kl": indexer_kl}


class LatentSparseAttention(LatentAttention):
    """DeepSeek Sparse Attention as DeepSeek-V3.2 has it: over the latents of multi-head latent attention.

    The indexer and its loss are those of `DeepSeekSparseAttention`, with queries made from MLA's low-rank query. It
    always works in the absorbed form, so that all heads share each latent that is gathered.

        S_t  = the top_k tokens s <= t, by the indexer's score
        a_ts = softmax over s in S_t of (scale * ((W_k_up^T q_t) . c_s + RoPE(q_rope_t) . RoPE(k_rope_s)))
        y_t  = W_out W_v_up sum_s a_ts c_s

    Paper: <https://arxiv.org/abs/2512.02556>.

    Example:
        >>> layer = LatentSparseAttention(64, heads=4, top_k=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    It takes the indexer's keywords from `DeepSeekSparseAttention`, and the others from `LatentAttention`. Here
    `index_dim` defaults to `head_dim`.
    """

    kind = "mla-dsa"
    variant = Variant(family="mla", mask="indexed")
    span_key = "top_k"
    has_dense_phase = True
    auxiliary = ("indexer",)
    mask: TopKMask

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        top_k: PositiveInt = 2048,
        index_heads: PositiveInt | None = None,
        index_dim: PositiveInt | None = None,
        index_interleaved: bool = False,
        index_norm: bool = False,
        within: PositiveInt | None = None,
        rngs: nnx.Rngs,
        **keywords: Any,
    ) -> None:
        super().__init__(width, rngs=rngs, **keywords)
        index_heads = index_heads or min(self.heads, 4)
        index_dim = index_dim or self.head_dim
        if index_dim < self.rope.channels:
            raise InputError(f"index_dim={index_dim} is less than the {self.rope.channels} channels that RoPE rotates")
        rope = dataclasses.replace(self.rope, interleaved=index_interleaved)
        self.indexer = Indexer(
            width, index_heads, index_dim, rope, self.query_rank, norm=index_norm, dtype=self.dtype, rngs=rngs
        )
        self.mask = TopKMask(within, top_k=top_k, index_dim=index_dim, index_flops=self.indexer.score_flops)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        y, _ = sparse_pass(self, x, segment_ids, "inference", shard)
        return y

    def with_losses(
        self, x: Activations, segment_ids: SegmentIds = None, phase: Phase = "train", **keywords: Any
    ) -> tuple[Activations, AuxLosses]:
        return sparse_pass(self, x, segment_ids, phase, **keywords)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        return add_index_keys(self, super().init_cache(batch, max_length))

    def extend(self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None) -> tuple[Activations, KVCache]:
        return extend_sparse(self, x, cache, seq_lengths)

    def forward_flops(self, lengths: Lengths) -> Flops:
        return self.absorbed_flops(lengths)

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        return _train_flops(self, lengths, phase)

    def kept_bytes(self, length: int) -> int:
        return _kept_bytes(self, length)

    def scratch_bytes(self, tokens: int) -> int:
        return _scratch_bytes(self, tokens)

    def mask_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        return _chosen_rows(self, x, segment_ids)


SparseLayer = DeepSeekSparseAttention | LatentSparseAttention


def add_index_keys(layer: SparseLayer, cache: KVCache) -> KVCache:
    """Returns the empty cache with room for the indexer's keys, in `extra`."""
    batch, slots = cache.kv[0].shape[:2]
    index_keys = jnp.zeros((batch, slots, layer.mask.index_dim), layer.dtype)
    return dataclasses.replace(cache, extra=(index_keys,))


def extend_sparse(
    layer: SparseLayer, x: Activations, cache: KVCache, seq_lengths: SeqLengths
) -> tuple[Activations, KVCache]:
    cache = cache_for(x, cache)
    token_positions, real = cache.place(x, seq_lengths)
    q, new_kv = layer.project(x, token_positions)
    index_q, index_k, index_w = layer.indexer(x, layer.low_rank_query(x), token_positions)
    kv = write(cache.kv, new_kv, token_positions, real)
    (index_keys,) = write(cache.extra, (index_k,), token_positions, real)
    chosen = _select(layer, index_q, index_keys, index_w, q_offset=cache.lengths)
    attended, _ = _attend_with_lse(layer, ops.sparse_attention, q, kv, chosen)
    return cache.advance(layer.output(attended, x), real, kv, (index_keys,))


def _select(layer: SparseLayer, q: Array, k: Array, w: Array, **keywords: Any) -> Int[Array, "batch time top_k"]:
    top_k = min(layer.mask.top_k, k.shape[1])
    return ops.select_tokens(q, k, w, top_k=top_k, window=layer.mask.window, **keywords)


def _attend_with_lse(
    layer: SparseLayer, op: Any, q: PerHead, kv: KeysValues, *chosen: Array, **keywords: Any
) -> tuple[PerHead, LogSumExp]:
    """The log-sum-exp, which the KL reuses, is over the tokens alone and leaves out any sink logits."""
    attended, lse = op(q, kv[0], kv[-1], *chosen, scale=layer.scale, softcap=layer.softcap, return_lse=True, **keywords)
    sinks = layer.sinks()
    attended, _ = add_sink_logits(attended, lse, None if sinks is None else sinks[None])
    return attended, lse


def _attend_to_all(layer: SparseLayer, q: PerHead, kv: KeysValues, **keywords: Any) -> tuple[PerHead, LogSumExp | None]:
    """Only the Hopper kernels are asked for the log-sum-exp, since that would rule out cuDNN and splash."""
    if layer.backend != "mosaic_gpu":
        return layer.attend(q, kv, backend=layer.backend, **keywords), None
    is_latent = len(kv) == 1
    backend = "xla" if is_latent else "mosaic_gpu"  # the dense kernel has no room for a latent
    return _attend_with_lse(layer, ops.attention, q, kv, backend=backend, **keywords)


def _train_flops(layer: SparseLayer, lengths: Lengths, phase: Phase) -> Flops:
    scored = layer.mask.visible(lengths)
    read = scored if phase == "dense" else layer.mask.read(lengths)
    projections = 3 * projection_flops(layer) - layer.indexer.detached_flops
    attention = 3 * (layer.score_flops + layer.value_flops) * read
    # The indexer scores the whole past, but learns only from what is read.
    indexer = layer.mask.index_flops * (scored + 2 * read)
    kl_target = layer.score_flops * read  # it has no backward pass
    return projections + attention + indexer + kl_target


def _kept_bytes(layer: SparseLayer, length: int) -> int:
    """A query keeps the index of each token that it chose, and the indexer's target for it, in four bytes each."""
    return 8 * min(layer.mask.top_k, length)


def _scratch_bytes(layer: SparseLayer, tokens: int) -> int:
    """A step gathers the keys or values of a block of queries, and has their gradients in float32."""
    gathered = tokens * layer.mask.top_k * math.prod(layer.kv_shapes[0])
    return 6 * min(gathered, _MOST_GATHERED_ENTRIES)


def _chosen_rows(layer: SparseLayer, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
    batch, length, _ = x.shape
    index_q, index_k, index_w = layer.indexer(x, layer.low_rank_query(x), positions(segment_ids, x))
    chosen = _select(layer, index_q, index_k, index_w, segment_ids=segment_ids)

    def rows(queries: Queries) -> Bool[Array, "batch queries time"]:
        empty = jnp.zeros((batch, len(queries), length + 1), bool)  # the last slot takes every -1
        marked = jnp.put_along_axis(empty, chosen[:, queries], True, axis=-1, inplace=False)
        return marked[..., :length]

    return rows

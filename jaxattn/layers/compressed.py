"""Attention over a window of tokens, and one compressed entry for each earlier block, as in DeepSeek-V4."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn import ops
from jaxattn.errors import InputError
from jaxattn.layers.cache import Real
from jaxattn.layers.capturing import show
from jaxattn.layers.compressed_entries import CompressedIndexer, CompressedMask, Compressor, attend_to_all_entries
from jaxattn.layers.indexer import index_flops
from jaxattn.layers.kv_cache import KeysValues, KVCache
from jaxattn.layers.mixer import Activations, AuxLosses, Flops, Lengths, Phase, SegmentIds, SeqLengths, check_phase
from jaxattn.layers.parts import (
    Channels,
    PerHead,
    RMSNorm,
    check_devices_divide,
    compute_dtype,
    grouped_projection,
    head_size,
    join_heads,
    on_every_device,
    projection,
    projection_flops,
    split_heads,
    unit_rms,
    validated,
)
from jaxattn.layers.pooling import BlockKeys
from jaxattn.layers.rope import Rope, RopeBase, RopeFraction, RopeScaling
from jaxattn.layers.segments import Positions, padding, positions
from jaxattn.layers.sequence_parallel import SequenceShard, keys_in_reach
from jaxattn.layers.sharing import Shared
from jaxattn.layers.sliding_window import attend_to_ring, write_ring
from jaxattn.layers.softmax_mixer import MatrixRows, Queries, SoftmaxMixer
from jaxattn.layers.sparse_mixing import Indices, bytes_of_a_choice, bytes_to_gather, gathering_backend
from jaxattn.ops.backends import Backend
from jaxattn.ops.documents import past_of_queries
from jaxattn.ops.sharding import sharded_like, sharding_on_mesh_of, spec_of
from jaxattn.ops.softmax import Partial, masked_softmax, merged
from jaxattn.ops.sparse.key_blocks import block_rows, block_starts, rows_in_past

_BLOCK_WITH_AN_INDEXER = 4


class CompressedAttention(SoftmaxMixer):
    """DeepSeek-V4's compressed sparse attention (CSA) or, with `top_k=None`, its heavily compressed attention (HCA).

    Each complete block of tokens is compressed into one entry, and only a short window of tokens is kept raw. So the
    KV cache grows by one entry for each `block` tokens. CSA has small blocks, and an indexer that chooses `top_k` of
    the entries. HCA has large blocks, and reads all of them.

        q_t = RoPE(rms(W_q RMSNorm(W_q_down x_t))),  for each head
        r_s = RoPE(RMSNorm(W_kv x_s)),  for a raw token
        e_c = RoPE(RMSNorm(sum over i in block c of softmax_i(W_g x_i + b_i) * W_c x_i)),  channel by channel
        a_t = one softmax of (scale * q_t . r_s) in the window, (scale * q_t . e_c) for the entries, and a sink logit
        y_t = W_out W_groups RoPE^-1(sum_s a_ts r_s + sum_c a_tc e_c)

    There is one key/value head, and each key is its own value. So RoPE turns the values too, and the output is turned
    back by the query's position. With an indexer, the sum for an entry also covers the block before. Train the indexer
    as you would that of `DeepSeekSparseAttention`; its target is the entries' share of `a_t`.

    Reference: `DeepseekV4Attention` in transformers. Paper, for the indexer: <https://arxiv.org/abs/2512.02556>.

    Example:
        >>> layer = CompressedAttention(64, heads=4, block=4, top_k=2, window=4, rngs=nnx.Rngs(0))
        >>> y, losses = layer.with_losses(jnp.ones((1, 18, 64)), phase="train")
        >>> y.shape, losses["indexer_kl"].shape
        ((1, 18, 64), (1, 18))

    Args:
        width: The size of the input and the output.
        heads: How many query heads there are.
        head_dim: The size of a query and of an entry; by default `width / heads`.
        block: How many tokens an entry stands for; by default 4 with an indexer, and otherwise `window`. With 0 there
            are no entries, as in the first layers of DeepSeek-V4-Flash.
        top_k: How many entries a query reads. None reads all of them, without an indexer.
        window: How many raw tokens a query reads, itself included.
        query_rank: The size of `W_q_down x`; by default half of the width.
        output_groups: Into how many groups `W_groups` divides the heads, each with a matrix of its own.
        output_rank: The size of each group's output; by default `width / output_groups`.
        index_heads: The indexer's heads; by default `heads`, up to 4.
        index_dim: Their size; by default half of `head_dim`.
        rope_fraction: The share of each head's channels that RoPE rotates, which are the last ones.

    The other keywords mean what they do in `Attention`.
    """

    kind = "compressed"
    span_key = "window"
    auxiliary = ("indexer",)
    mask: CompressedMask

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        block: NonNegativeInt | None = None,
        top_k: PositiveInt | None = 512,
        window: PositiveInt = 128,
        query_rank: PositiveInt | None = None,
        output_groups: PositiveInt = 1,
        output_rank: PositiveInt | None = None,
        index_heads: PositiveInt | None = None,
        index_dim: PositiveInt | None = None,
        rope_base: RopeBase = 10_000,
        rope_fraction: RopeFraction = 0.125,
        rope_scaling: RopeScaling | None = None,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        norm_eps: PositiveFloat = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        if heads % output_groups:
            raise InputError(f"output_groups={output_groups} must divide heads={heads}")
        head_dim = head_size(width, heads, head_dim)
        if block is None:
            block = _BLOCK_WITH_AN_INDEXER if top_k else max(window, 2)
        if block == 1:
            raise InputError("block=1 would compress nothing; it must be at least 2, or 0 for no entries")
        top_k = top_k if block else None
        query_rank = query_rank or (width + 1) // 2
        output_rank = output_rank or -(-width // output_groups)
        index_heads = index_heads or min(heads, 4)
        index_dim = index_dim or (head_dim + 1) // 2
        self.heads = heads
        self.head_dim = head_dim
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.norm_eps = norm_eps
        self.scale = head_dim**-0.5
        self.rope = Rope(int(head_dim * rope_fraction), rope_base, rope_scaling, interleaved=True, at_the_end=True)
        self.kv_shapes = ((1, head_dim),)
        self.score_flops = 2 * heads * head_dim
        self.value_flops = 2 * heads * head_dim
        self.has_dense_phase = top_k is not None

        linear = functools.partial(projection, dtype=self.dtype, rngs=rngs)
        self.q_down = linear(width, query_rank)
        self.q_norm = RMSNorm(query_rank, norm_eps, self.dtype)
        self.q = linear(query_rank, heads * head_dim)
        self.kv = linear(width, head_dim)
        self.kv_norm = RMSNorm(head_dim, norm_eps, self.dtype)
        self.sink_logits = nnx.Param(jnp.zeros(heads, jnp.float32))
        group_channels = heads * head_dim // output_groups
        self.groups = grouped_projection(output_groups, group_channels, output_rank, dtype=self.dtype, rngs=rngs)
        self.out = linear(output_groups * output_rank, width, depth=depth)

        common: Any = {"block": block, "rope": self.rope, "norm_eps": norm_eps, "dtype": self.dtype, "rngs": rngs}
        self.compressor = Compressor(width, head_dim, overlap=bool(top_k), **common) if block else None
        self.indexer = CompressedIndexer(width, index_heads, index_dim, query_rank, **common) if top_k else None
        self.mask = CompressedMask(
            window,
            block=block,
            top_k=top_k,
            index_flops=index_flops(index_heads, index_dim) if top_k else 0,
            index_dim=index_dim if top_k else 0,
            tail_entries=sum(part.pooling.tail_entries for part in (self.compressor, self.indexer) if part),
        )

    def with_losses(
        self, x: Activations, segment_ids: SegmentIds = None, phase: Phase = "train", **keywords: Any
    ) -> tuple[Activations, AuxLosses]:
        y, losses, _ = self.call_and_share(x, segment_ids, phase, **keywords)
        return y, losses

    def call_and_share(
        self,
        x: Activations,
        segment_ids: SegmentIds = None,
        phase: Phase = "train",
        shard: SequenceShard | None = None,
        shared: Shared | None = None,
    ) -> tuple[Activations, AuxLosses, Shared]:
        """Returns the output and the losses. This layer has nothing to share."""
        check_phase(phase)
        if phase != "dense" or self.indexer is None:
            self.show_attention(x, segment_ids, shard, shared)
        token_positions = positions(segment_ids, x, shard)
        q, raw = self.project(x, token_positions)
        raw, layout = keys_in_reach(raw, segment_ids, shard, self.mask.window)
        near = self.attend(q, raw, window=self.mask.window, return_lse=True, backend=self.backend, **layout)
        if self.compressor is None:
            return self._turned_back(near, x, token_positions), {}, {}

        features, layout = keys_in_reach(self.compressor(x), segment_ids, shard)
        entries = self.compressor.pooling(features, layout["segment_ids"])
        index = self._index(x, segment_ids, shard) if self.indexer else None
        chosen = self._select(*index, backend=self.backend, **layout) if index and phase != "dense" else None
        attended, lse = merged(near, self._attend_to_entries(q, entries, chosen, self.backend, **layout))
        y = self._turned_back((attended, lse), x, token_positions)
        if index is None or phase == "inference":
            return y, {}, {}

        keywords: Any = {"block": self.mask.block, "scale": self.scale, "backend": gathering_backend(self.backend)}
        keywords |= {"indices": chosen, "lse": lse, **layout}
        index_q, index_k, index_w = index
        kl = ops.indexer_loss(index_q, index_k, index_w, q, entries[:, :, None], **keywords)
        return y, {"indexer_kl": kl}, {}

    def project(self, x: Activations, positions: Positions) -> tuple[PerHead, KeysValues]:
        """Returns the queries, and the one array that is each raw token's key and value."""
        q = unit_rms(split_heads(self.q(self.low_rank_query(x)), self.head_dim), self.norm_eps).astype(self.dtype)
        raw = self.kv_norm(on_every_device(self.kv(x)))[:, :, None]
        return self.rope(q, positions), (self.rope(raw, positions),)

    def low_rank_query(self, x: Activations) -> Channels:
        """Returns what the queries, and the indexer's, are projected from."""
        return self.q_norm(self.q_down(x))

    def sinks(self) -> Float[Array, " heads"]:
        return self.sink_logits[...]

    def output(self, attended: PerHead, x: Activations) -> Activations:
        group_channels, groups, _ = self.groups.kernel.shape
        joined = join_heads(attended)
        if groups > 1:
            return self.out(join_heads(self.groups(split_heads(joined, group_channels))))
        # A mesh splits the one group's channels, so the devices must add up their products.
        summed = sharding_on_mesh_of(joined, spec_of(joined)[0])
        return self.out(join_heads(self.groups(joined[:, :, None], out_sharding=summed)))

    def head_axes(self, devices: int) -> dict[str, int]:
        """All heads share the tokens and the entries, so every device has the whole cache."""
        check_devices_divide(devices, heads=self.heads)
        groups = self.groups.kernel.shape[-2]
        if groups == 1:
            return {"q": -1, "sink_logits": -1, "groups": -3}
        check_devices_divide(devices, output_groups=groups)
        return {"q": -1, "sink_logits": -1, "groups": -2, "out.kernel": -2}

    def _turned_back(self, attended: Partial, x: Activations, positions: Positions) -> Activations:
        """Returns the layer's output, in which a value's rotation depends only on its distance from the query."""
        out, _ = attended
        return self.output(self.rope(out, -positions).astype(self.dtype), x)

    def _index(
        self, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None
    ) -> tuple[Array, Array, Array]:
        """Returns the `index_q`, `index_k` and `index_w` of whole sequences."""
        assert self.indexer is not None
        index_q, features, index_w = self.indexer(x, self.low_rank_query(x), positions(segment_ids, x, shard))
        features, layout = keys_in_reach(features, segment_ids, shard)
        return index_q, self.indexer.pooling(features, layout["segment_ids"]), index_w

    def _select(self, index_q: Array, index_k: Array, index_w: Array, **keywords: Any) -> Indices:
        """Returns the slot at which each chosen entry's block starts."""
        assert self.mask.top_k is not None
        top_k = min(self.mask.top_k, index_k.shape[1])
        return ops.select_tokens(index_q, index_k, index_w, top_k=top_k, block=self.mask.block, **keywords)

    def _attend_to_entries(
        self, q: PerHead, entries: BlockKeys, chosen: Indices | None, backend: Backend, **layout: Any
    ) -> Partial:
        """Attends to the chosen entries or, without a choice, to those of all complete blocks."""
        kv = entries[:, :, None]
        if chosen is None:
            return attend_to_all_entries(q, kv, self.mask.block, scale=self.scale, backend=backend, **layout)
        rows = show(self, "choice", chosen) // self.mask.block
        return ops.sparse_attention(
            q, kv, kv, rows, scale=self.scale, return_lse=True, backend=gathering_backend(backend)
        )

    # Decoding. The window is in a ring buffer, and `extra` has the compressor's cache, and then the indexer's.

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        limit = self.cache_limit(batch, max_length)
        ring = self.empty_kv(batch, min(max_length, self.mask.window))
        parts = [part for part in (self.compressor, self.indexer) if part]
        extra = tuple(part.pooling.init_cache(batch, max_length, self.dtype) for part in parts)
        return KVCache.empty(batch, limit, kv=ring, extra=extra)

    def write(self, cache: KVCache, new_kv: KeysValues, positions: Positions, real: Real) -> KVCache:
        return write_ring(cache, new_kv, positions, real)

    def extend_and_share(
        self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None, shared: Shared | None = None
    ) -> tuple[Activations, KVCache, Shared]:
        """Returns what `extend` does. This layer has nothing to share."""
        q, update, cache = self.write_or_follow(x, cache, seq_lengths, shared)
        attended = attend_to_ring(self, q, update, self.mask.window)
        if self.compressor is not None:
            entry_cache = self.compressor.pooling.extend(self.compressor(x), cache.extra[0], cache.lengths, update.real)
            extra = [entry_cache]
            chosen = None
            if self.indexer is not None:
                index_q, features, index_w = self.indexer(x, self.low_rank_query(x), update.positions)
                index_cache = self.indexer.pooling.extend(features, cache.extra[1], cache.lengths, update.real)
                extra.append(index_cache)
                chosen = self._select(index_q, index_cache.keys, index_w, q_offset=cache.lengths)
            far = self._attend_to_entries(q, entry_cache.keys, chosen, "auto", q_offset=cache.lengths)
            attended = merged(attended, far)
            cache = cache.replace(extra=tuple(extra))
        y, cache = cache.advance(self._turned_back(attended, x, update.positions), seq_lengths)
        return y, cache, {}

    # Costs.

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        if self.indexer is None:
            return super().train_flops(lengths, phase)
        scored = self.mask.entries(lengths)
        entries_read = scored if phase == "dense" else self.mask.entries_read(lengths)
        projections = 3 * projection_flops(self) - self.indexer.detached_flops
        attention = 3 * (self.score_flops + self.value_flops) * (self.mask.visible(lengths) + entries_read)
        # The indexer scores every entry, but learns only from those that are read.
        indexer = self.mask.index_flops * (scored + 2 * entries_read)
        kl_target = self.score_flops * entries_read  # it has no backward pass
        return projections + attention + indexer + kl_target

    def kept_bytes(self, length: int) -> int:
        return bytes_of_a_choice(self.mask.entries_read(length)) if self.indexer else 0

    def scratch_bytes(self, tokens: int) -> int:
        return bytes_to_gather(tokens * (self.mask.top_k or 0), self.kv_shapes[0])

    # Probes. An entry's weight is spread evenly over the tokens of its block.

    def mask_rows(self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None) -> MatrixRows:
        in_window = super().mask_rows(x, segment_ids)
        if self.compressor is None:
            return in_window
        is_read = self._entry_mask_rows(x, segment_ids)
        return lambda queries: in_window(queries) | (self._over_tokens(is_read(queries), x, segment_ids) > 0)

    def head_rows(
        self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None, with_sinks: bool = False
    ) -> MatrixRows:
        if self.compressor is None:
            return super().head_rows(x, segment_ids, with_sinks=with_sinks)
        length = x.shape[1]
        q, (raw,) = self.project(x, positions(segment_ids, x))
        entries = self.compressor.pooling(self.compressor(x), segment_ids)
        keys = jnp.concatenate([raw, entries[:, :, None]], axis=1)
        in_window = super().mask_rows(x, segment_ids)
        entry_is_read = self._entry_mask_rows(x, segment_ids)

        def rows(queries: Queries) -> Float[Array, "batch queries heads time"]:
            of_entries = entry_is_read(queries)
            is_read = jnp.concatenate([sharded_like(in_window(queries), of_entries), of_entries], axis=-1)
            weights, lse = masked_softmax(self.scores(q[:, queries], keys), is_read[:, :, None])
            if with_sinks:
                weights *= jax.nn.sigmoid(lse - self.sinks())[..., None]
            return weights[..., :length] + self._over_tokens(weights[..., length:], x, segment_ids)

        return rows

    def _entry_mask_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        """Returns a function that says which entries some queries read."""
        batch, length, _ = x.shape
        block = self.mask.block
        entry_rows = jnp.arange(block_rows(length, block))
        past = rows_in_past(past_of_queries(batch, length, length, segment_ids, None), block)
        chosen = self._select(*self._index(x, segment_ids, None), segment_ids=segment_ids) if self.indexer else None

        def rows(queries: Queries) -> Bool[Array, "batch queries blocks"]:
            if chosen is None:
                return jax.tree.map(lambda bound: bound[:, queries], past).holds(entry_rows)
            return (chosen[:, queries, :, None] // block == entry_rows).any(2)

        return rows

    def _over_tokens(
        self, of_entries: Float[Array, "batch ... blocks"], x: Activations, segment_ids: SegmentIds
    ) -> Float[Array, "batch ... time"]:
        batch, length, _ = x.shape
        block = self.mask.block
        if segment_ids is None:
            segment_ids = padding(x)  # which a mesh splits as it does x
        own_starts = jnp.broadcast_to(jnp.arange(length) - positions(segment_ids, x) % block, (batch, length))
        starts = block_starts(batch, length, block, segment_ids)
        has_entry = jnp.take_along_axis(starts, own_starts // block, axis=1, mode="clip") == own_starts

        def of_a_sequence(of_entries: Array, rows: Array, has_entry: Array) -> Array:
            return jnp.where(has_entry, jnp.take(of_entries, rows, axis=-1, mode="clip") / block, 0)

        return jax.vmap(of_a_sequence)(of_entries, own_starts // block, has_entry)

"""DeepSeek Sparse Attention (DeepSeek-V3.2): attention over the `top_k` tokens that a small indexer chooses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn import ops
from jaxattn.errors import InputError
from jaxattn.layers.attention import GroupedConfig, GroupedHeads
from jaxattn.layers.latent import Absorbed, LatentConfig
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, MixerConfig, Phase
from jaxattn.layers.parts import projection, projection_flops, split_heads
from jaxattn.layers.rope import Rope
from jaxattn.layers.size import Heads, Size
from jaxattn.layers.softmax import Entries, PerHead, SoftmaxMixer, store

# The `index_q`, `index_k` and `index_w` of the sparse ops.
Index = tuple[Array, Array, Array]


class SelectionConfig(Heads, MixerConfig):
    top_k: PositiveInt
    index_heads: PositiveInt | None = None  # by default `heads`, up to 4
    index_dim: PositiveInt | None = None
    index_interleaved: bool = False  # the layout of the indexer's RoPE: true in GLM-5

    @property
    def span(self) -> tuple[str, int]:
        return "top_k", self.top_k


class SparseConfig(SelectionConfig, GroupedConfig):
    def dense(self) -> MixerConfig:
        return self.as_kind("attention")


class SparseLatentConfig(SelectionConfig, LatentConfig):
    def dense(self) -> MixerConfig:
        return self.as_kind("mla")


class Indexer(nnx.Module):
    def __init__(self, config: SelectionConfig, size: Size, sources: int, dim: int, rope: Rope, rngs: nnx.Rngs) -> None:
        self.heads, self.dim, self.rope = config.index_heads or min(config.heads, 4), dim, rope
        self.q = projection(sources, self.heads * dim, size, rngs)
        self.k = projection(size.width, dim, size, rngs)
        self.k_norm = nnx.LayerNorm(dim, dtype=size.arithmetic, use_fast_variance=False, rngs=rngs)
        self.w = projection(size.width, self.heads, size, rngs)

    def __call__(self, query_source: Float[Array, "batch time _"], x: Activations, context: Context) -> Index:
        """No gradient goes back through the inputs."""
        query_source, x = jax.lax.stop_gradient((query_source, x))
        q = self.rope(split_heads(self.q(query_source), self.dim), context.positions)
        k = self.rope(split_heads(self.k_norm(self.k(x)), self.dim), context.positions)
        return q, k[:, :, 0], self.w(x).astype(jnp.float32) * (self.heads * self.dim) ** -0.5

    @property
    def score_flops(self) -> int:
        """For one query and one key: a dot product for each head, and their weighted sum."""
        return 2 * self.heads * (self.dim + 1)


class SparseCache(NamedTuple):
    entries: Entries
    index_keys: Float[Array, "batch slots dim"]


class Selective(SoftmaxMixer):
    """Turns any softmax mixer's attention into attention over the indexer's choice."""

    has_dense_phase = True
    auxiliary = ("indexer",)
    indexer: Indexer

    def query_source(self, x: Activations) -> Float[Array, "batch time _"]:
        return x

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        (q, entries), index = self.project(x, context), self.indexer(self.query_source(x), x, context)
        k, v, backend = entries[0], entries[-1], self.config.backend
        shared = {"segment_ids": context.segment_ids, "backend": backend}
        if context.phase == "dense":
            indices = None
            out, lse = self.attend(q, entries, return_lse=True, **shared)
        else:
            indices = ops.select_tokens(*index, top_k=min(self.config.top_k, x.shape[1]), **shared)
            out, lse = ops.sparse_attention(q, k, v, indices, scale=self.scale, return_lse=True, backend=backend)
        losses = {}
        if context.phase != "inference":
            losses["indexer_kl"] = ops.indexer_loss(*index, q, k, indices=indices, scale=self.scale, lse=lse, **shared)
        return self.finish(out, x), losses

    def read(self, q: PerHead, entries: Entries, x: Activations, context: Context) -> PerHead:
        index, top_k = self.indexer(self.query_source(x), x, context), min(self.config.top_k, x.shape[1])
        indices = ops.select_tokens(*index, top_k=top_k, segment_ids=context.segment_ids)
        return ops.sparse_attention(q, entries[0], entries[-1], indices, scale=self.scale)

    def init_cache(self, batch: int, max_length: int) -> SparseCache:
        return SparseCache(self.empty(batch, max_length), jnp.zeros((batch, max_length, self.indexer.dim), self.dtype))

    def extend(self, x: Activations, context: Context, cache: SparseCache) -> tuple[Activations, SparseCache]:
        q, entries = self.project(x, context)
        index_q, index_k, index_w = self.indexer(self.query_source(x), x, context)
        *kept, keys = store((*cache.entries, cache.index_keys), (*entries, index_k), context.positions, context.real)
        top_k = min(self.config.top_k, keys.shape[1])
        indices = ops.select_tokens(index_q, keys, index_w, top_k=top_k, q_offset=context.positions[:, 0])
        out = ops.sparse_attention(q, kept[0], kept[-1], indices, scale=self.scale)
        return self.finish(out, x), SparseCache(tuple(kept), keys)

    def tokens_read(self, lengths: Any) -> Any:
        return np.minimum(lengths, self.config.top_k)

    def forward_flops(self, lengths: Lengths) -> Flops:
        return super().forward_flops(lengths) + self.indexer.score_flops * lengths

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        read = lengths if phase == "dense" else self.tokens_read(lengths)
        attention = 3 * (projection_flops(self) + (self.score_flops + self.value_flops) * read)
        # The indexer scores the whole past, but learns only from what is read. The KL's target has no backward pass.
        return attention + self.indexer.score_flops * (lengths + 2 * read) + self.score_flops * read

    def decode_score_flops(self, length: int) -> float:
        return super().decode_score_flops(length) + self.indexer.score_flops * length

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return length * (self.token_bytes(entry_bytes) + self.indexer.dim * entry_bytes)

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        return super().cache_bytes(length, entry_bytes) + length * self.indexer.dim * entry_bytes

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        lengths = np.arange(1, length + 1)[:, None]
        return np.tri(length) * self.tokens_read(lengths) / lengths


class SparseAttention(Selective, GroupedHeads):
    kind = "dsa"
    Config = SparseConfig

    def __init__(self, config: SparseConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        GroupedHeads.__init__(self, config, size, rngs=rngs)
        dim = config.index_dim or (config.head_dim + 1) // 2
        self.indexer = Indexer(config, size, size.width, dim, Rope(config, dim // 2, config.index_interleaved), rngs)


class SparseLatentAttention(Absorbed, Selective):
    """Always in the absorbed form, so that all heads share each entry that is gathered."""

    kind = "mla-dsa"
    Config = SparseLatentConfig

    def __init__(self, config: SparseLatentConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        Absorbed.__init__(self, config, size, rngs=rngs)
        dim, rope = config.index_dim or config.head_dim, Rope(config, self.rope.channels, config.index_interleaved)
        if dim < rope.channels:
            raise InputError(f"index_dim={dim} is less than the {rope.channels} channels that RoPE turns")
        self.indexer = Indexer(config, size, self.query_rank or size.width, dim, rope, rngs)

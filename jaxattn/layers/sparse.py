"""DeepSeek Sparse Attention (DeepSeek-V3.2): attention over the `top_k` tokens that a small indexer chooses."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from pydantic import PositiveInt

from jaxattn import ops
from jaxattn.layers.attention import Attention, AttentionConfig
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, Phase
from jaxattn.layers.parts import projection, projection_flops, rope, split_heads
from jaxattn.layers.size import Size


class SparseConfig(AttentionConfig):
    top_k: PositiveInt
    index_heads: PositiveInt | None = None  # by default `heads`, up to 4
    index_dim: PositiveInt | None = None  # by default half of `head_dim`

    @property
    def span(self) -> tuple[str, int]:
        return "top_k", self.top_k


class Indexer(nnx.Module):
    def __init__(self, config: SparseConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.heads = config.index_heads or min(config.heads, 4)
        self.dim = config.index_dim or (config.head_dim + 1) // 2
        self.rope_base = config.rope_base
        self.q = projection(size.width, self.heads * self.dim, size, rngs)
        self.k = projection(size.width, self.dim, size, rngs)
        self.k_norm = nnx.LayerNorm(self.dim, dtype=size.arithmetic, rngs=rngs)
        self.w = projection(size.width, self.heads, size, rngs)

    def __call__(self, x: Activations, context: Context) -> tuple[Array, Array, Array]:
        """The `index_q`, `index_k` and `index_w` of the sparse ops. No gradient goes back through `x`."""
        x = jax.lax.stop_gradient(x)
        q = rope(split_heads(self.q(x), self.dim), context.positions, self.rope_base, 0.5)
        k = rope(split_heads(self.k_norm(self.k(x)), self.dim), context.positions, self.rope_base, 0.5)
        return q, k[:, :, 0], self.w(x).astype(jnp.float32) * (self.heads * self.dim) ** -0.5

    @property
    def score_flops(self) -> int:
        """For one query and one key: a dot product for each head, and their weighted sum."""
        return 2 * self.heads * (self.dim + 1)


class SparseAttention(Attention):
    kind = "dsa"
    Config = SparseConfig
    has_dense_phase = True
    auxiliary = ("indexer",)

    def __init__(self, config: SparseConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, size, rngs=rngs)
        self.top_k = config.top_k
        self.indexer = Indexer(config, size, rngs=rngs)

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        q, k, v = self.project(x, context)
        index, segment_ids, backend = self.indexer(x, context), context.segment_ids, self.config.backend
        if context.phase == "dense":
            indices = None
            out, lse = ops.attention(q, k, v, segment_ids=segment_ids, return_lse=True, backend=backend)
        else:
            indices = ops.select_tokens(
                *index, top_k=min(self.top_k, x.shape[1]), segment_ids=segment_ids, backend=backend
            )
            out, lse = ops.sparse_attention(q, k, v, indices, return_lse=True, backend=backend)
        losses = {}
        if context.phase != "inference":
            kl = ops.indexer_loss(*index, q, k, indices=indices, segment_ids=segment_ids, lse=lse, backend=backend)
            losses["indexer_kl"] = kl
        return self.finish(out, x), losses

    def forward_flops(self, lengths: Lengths) -> Flops:
        attention = 2 * self.score_flops * np.minimum(lengths, self.top_k)
        return projection_flops(self) + self.indexer.score_flops * lengths + attention

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        read = lengths if phase == "dense" else np.minimum(lengths, self.top_k)
        # The indexer scores the whole past, but learns only from what is read. The KL's target has no backward pass.
        indexer = self.indexer.score_flops * (lengths + 2 * read)
        return 3 * (projection_flops(self) + 2 * self.score_flops * read) + indexer + self.score_flops * read

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return super().cache_bytes(length, entry_bytes) + length * self.indexer.dim * entry_bytes

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        return super().cache_bytes(min(length, self.top_k), entry_bytes) + length * self.indexer.dim * entry_bytes

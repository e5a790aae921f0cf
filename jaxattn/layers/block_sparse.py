"""Attention over the blocks of tokens that a small indexer chooses, as in Qwen4."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveInt

from jaxattn.layers.dsa import DeepSeekSparseAttention
from jaxattn.layers.indexer import Indexer, Projections, layer_norm
from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import Channels, RMSNorm, on_every_device, projection, split_heads, validated
from jaxattn.layers.pooling import MeanPooling
from jaxattn.layers.rope import Rope
from jaxattn.layers.segments import Positions
from jaxattn.layers.softmax_mixer import Variant


class BlockSparseAttention(DeepSeekSparseAttention):
    """Block-sparse attention, as in Qwen4.

    It is DeepSeek Sparse Attention with an indexer that scores blocks and not tokens, which divides the indexer's work
    and its cache by `block`. Attention still reads raw tokens, so the KV cache is no smaller.

        index_k_c = RoPE(RMSNorm(mean over the tokens s of block c of W_index_k x_s))
        I_tc = sum_j relu(index_q_tj . index_k_c) / sqrt(index_dim)        j runs over the indexer's heads
        S_t  = the tokens of the best top_k // block complete blocks, and of the unfinished block that t is in
        a_ts = softmax over s in S_t of (scale * q_t . k_s)
        y_t  = W_out sum_s a_ts v_s
        indexer_kl_t = KL(each chosen block's largest mean over heads of a_t, normalised || softmax of I_t)

    Blocks are counted from the start of each document. Train it as you would `DeepSeekSparseAttention`.

    Reference: `Qwen4TextAttention` in transformers. Papers: DSA, <https://arxiv.org/abs/2512.02556>; for a block's
    mean as its key, MoBA, <https://arxiv.org/abs/2502.13189>.

    Example:
        >>> layer = BlockSparseAttention(64, heads=4, top_k=8, block=4, rngs=nnx.Rngs(0))
        >>> y, losses = layer.with_losses(jnp.ones((1, 18, 64)), phase="train")
        >>> y.shape, losses["indexer_kl"].shape
        ((1, 18, 64), (1, 18))

    Args:
        width: The size of the input and the output.
        block: How many tokens a block has.
        **keywords: Those of `DeepSeekSparseAttention`, except for `within`. `top_k` counts tokens.
    """

    kind = "block-sparse"
    variant = Variant(family="attention", mask="block-indexed")

    @validated
    def __init__(self, width: PositiveInt, *, block: PositiveInt = 4, **keywords: Any) -> None:
        self.block = block
        super().__init__(width, **keywords)

    def _new_indexer(self, width: int, heads: int, dim: int, interleaved: bool, norm: bool, rngs: nnx.Rngs) -> Indexer:
        rope = dataclasses.replace(self.rope, channels=min(self.rope.channels, dim), interleaved=interleaved)
        return MeanIndexer(width, heads, dim, rope, self.block, norm, self.norm_eps, self.dtype, rngs)


class MeanIndexer(Indexer):
    """Qwen4's indexer. A block's key is the mean of its tokens', and all heads have the same weight."""

    query_rank = 0

    def __init__(
        self,
        width: int,
        heads: int,
        dim: int,
        rope: Rope,
        block: int,
        norm: bool,
        norm_eps: float,
        dtype: jnp.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(projection, dtype=dtype, rngs=rngs)
        self.heads = heads
        self.dim = dim
        self.rope = rope
        self.q = linear(width, heads * dim)
        self.q_norm = RMSNorm(dim, norm_eps, dtype)
        self.k = linear(width, dim)
        self.pooling = MeanPooling(block, dim, RMSNorm(dim, norm_eps, dtype), rope)
        self.norm = layer_norm(width, dtype, rngs) if norm else None

    def project(self, x: Activations, query_input: Channels, positions: Positions) -> Projections:
        q = self.rope(self.q_norm(split_heads(self.q(query_input), self.dim)), positions)
        w = jnp.full_like(q[..., 0], self.dim**-0.5, jnp.float32)
        return q, on_every_device(self.k(x)), w

"""DeepSeek Sparse Attention (DeepSeek-V3.2): attention over the `top_k` tokens that a small indexer chooses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from pydantic import PositiveInt

from jaxattn import ops
from jaxattn.errors import InputError
from jaxattn.layers.attention import Attention, AttentionConfig
from jaxattn.layers.indexer import Indexer
from jaxattn.layers.latent import Absorbed, LatentConfig
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, MixerConfig, Phase
from jaxattn.layers.parts import projection_flops
from jaxattn.layers.rope import Rope
from jaxattn.layers.size import Heads, Size
from jaxattn.layers.softmax import Entries, PerHead, Rows, SoftmaxMixer, store
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.backends import Backend

# The `index_q`, `index_k` and `index_w` of the sparse ops.
Index = tuple[Array, Array, Array]
Indices = Int[Array, "batch time top_k"]


class SelectionConfig(Heads, MixerConfig):
    top_k: PositiveInt
    index_heads: PositiveInt | None = None  # by default `heads`, up to 4
    index_dim: PositiveInt | None = None
    index_interleaved: bool = False  # the layout of the indexer's RoPE: true in GLM-5
    index_norm: bool = False  # a LayerNorm on the indexer's input, whose scale varies widely in a pretrained model
    within: PositiveInt | None = None  # the indexer chooses among this many of the latest tokens

    def unindexed(self) -> MixerConfig:
        return (self.windowed(self.within, 0) if self.within else None) or self.dense()

    @property
    def indexer_heads(self) -> int:
        return self.index_heads or min(self.heads, 4)

    @property
    def span(self) -> tuple[str, int]:
        return "top_k", self.top_k


class SparseConfig(SelectionConfig, AttentionConfig):
    def dense(self) -> MixerConfig:
        return self.as_kind("attention")


class SparseLatentConfig(SelectionConfig, LatentConfig):
    def dense(self) -> MixerConfig:
        return self.as_kind("mla")


class SparseCache(NamedTuple):
    entries: Entries
    index_keys: Float[Array, "batch slots dim"]


class Selective(SoftmaxMixer):
    """Turns any softmax mixer's attention into attention over the indexer's choice."""

    has_dense_phase = True
    auxiliary = ("indexer",)
    indexer: Indexer

    def low_rank_query(self, x: Activations) -> Float[Array, "batch time rank"] | None:
        """What the indexer makes its queries from, if not from the layer's input."""
        return None

    def index(self, x: Activations, context: Context) -> Index:
        q, w = self.indexer.queries(x, self.low_rank_query(x), context.positions)
        return q, self.indexer.keys(x, context.positions), w

    def select(self, index: Index, **keywords: Any) -> Indices:
        top_k = min(self.config.top_k, index[1].shape[1])
        return ops.select_tokens(*index, top_k=top_k, window=self.config.within, **keywords)

    def _with_lse(self, op: Any, q: PerHead, entries: Entries, *rest: Array, **keywords: Any) -> tuple[PerHead, Array]:
        """The log-sum-exp is over the tokens alone."""
        keywords |= {"scale": self.scale, "softcap": self.softcap}
        out, lse = op(q, entries[0], entries[-1], *rest, return_lse=True, **keywords)
        return add_sink_logits(out, lse, None if self.sinks is None else self.sinks[None])[0], lse

    def read_chosen(self, q: PerHead, entries: Entries, indices: Indices, **keywords: Any) -> tuple[PerHead, Array]:
        return self._with_lse(ops.sparse_attention, q, entries, indices, **keywords)

    def read_all(self, q: PerHead, entries: Entries, **keywords: Any) -> tuple[PerHead, Array | None]:
        """Only the Hopper kernels are asked for the log-sum-exp, since that would rule out cuDNN and splash."""
        if self.config.backend != "mosaic_gpu":
            return self.attend(q, entries, backend=self.config.backend, **keywords), None
        backend = "mosaic_gpu" if len(entries) > 1 else "xla"  # the dense kernel has no room for a latent
        return self._with_lse(ops.attention, q, entries, backend=backend, **keywords)

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        (q, entries), (index_q, index_k, index_w) = self.project(x, context), self.index(x, context)
        (entries, index_k), places = context.keys((entries, index_k), self.config.within)
        index, backend = (index_q, index_k, index_w), self.config.backend
        gathering: Backend = "xla" if backend == "mosaic_tpu" else backend  # a TPU's only kernel is the selection's
        indices = None
        if context.phase == "dense":
            out, lse = self.read_all(q, entries, window=self.config.within, **places)
        else:
            indices = self.select(index, backend=backend, **places)
            out, lse = self.read_chosen(q, entries, indices, backend=gathering)
        if context.phase == "inference":
            return self.finish(out, x), {}
        keywords: Any = places | {"window": self.config.within, "scale": self.scale, "softcap": self.softcap}
        loss = ops.indexer_loss(*index, q, entries[0], indices=indices, lse=lse, backend=gathering, **keywords)
        return self.finish(out, x), {"indexer_kl": loss}

    def read(self, q: PerHead, entries: Entries, x: Activations, context: Context) -> PerHead:
        return self.read_chosen(q, entries, self.select(self.index(x, context), segment_ids=context.segment_ids))[0]

    def mask_rows(self, x: Activations, context: Context) -> Rows:
        indices, length = self.select(self.index(x, context), segment_ids=context.segment_ids), x.shape[1]

        def rows(queries: Int[Array, " queries"]) -> Bool[Array, "batch queries time"]:
            # One slot more takes every -1.
            empty = jnp.zeros((len(x), len(queries), length + 1), bool)
            return jnp.put_along_axis(empty, indices[:, queries], True, axis=-1, inplace=False)[..., :length]

        return rows

    def init_cache(self, batch: int, max_length: int) -> SparseCache:
        return SparseCache(self.empty(batch, max_length), jnp.zeros((batch, max_length, self.indexer.dim), self.dtype))

    def extend(self, x: Activations, context: Context, cache: SparseCache) -> tuple[Activations, SparseCache]:
        (q, entries), (index_q, index_k, index_w) = self.project(x, context), self.index(x, context)
        *kept, keys = store((*cache.entries, cache.index_keys), (*entries, index_k), context.positions, context.real)
        indices = self.select((index_q, keys, index_w), q_offset=context.positions[:, 0])
        return self.finish(self.read_chosen(q, tuple(kept), indices)[0], x), SparseCache(tuple(kept), keys)

    def tokens_scored(self, lengths: Any) -> Any:
        return np.minimum(lengths, self.config.within) if self.config.within else lengths

    def tokens_read(self, lengths: Any) -> Any:
        return np.minimum(self.tokens_scored(lengths), self.config.top_k)

    def forward_flops(self, lengths: Lengths) -> Flops:
        return super().forward_flops(lengths) + self.indexer.score_flops * self.tokens_scored(lengths)

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        scored = self.tokens_scored(lengths)
        read = scored if phase == "dense" else self.tokens_read(lengths)
        attention = 3 * (projection_flops(self) + (self.score_flops + self.value_flops) * read)
        # The indexer scores the whole past, but learns only from what is read. The KL's target has no backward pass.
        return attention + self.indexer.score_flops * (scored + 2 * read) + self.score_flops * read

    def decode_score_flops(self, length: int) -> float:
        return super().decode_score_flops(length) + self.indexer.score_flops * int(self.tokens_scored(length))

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return length * (self.token_bytes(entry_bytes) + self.indexer.dim * entry_bytes)

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        return super().cache_bytes(length, entry_bytes) + length * self.indexer.dim * entry_bytes

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        lengths = np.arange(1, length + 1)[:, None]
        candidates = np.tri(length) - np.tri(length, k=-(self.config.within or length))
        return candidates * self.tokens_read(lengths) / self.tokens_scored(lengths)


class SparseAttention(Selective, Attention):
    kind = "dsa"
    Config = SparseConfig

    def __init__(self, config: SparseConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        Attention.__init__(self, config, size, rngs=rngs)
        dim = config.index_dim or (config.head_dim + 1) // 2
        rope = Rope(config, dim // 2, config.index_interleaved)
        self.indexer = Indexer(size, config.indexer_heads, dim, rope, norm=config.index_norm, rngs=rngs)


class SparseLatentAttention(Absorbed, Selective):
    """Always in the absorbed form, so that all heads share each entry that is gathered."""

    kind = "mla-dsa"
    Config = SparseLatentConfig

    def __init__(self, config: SparseLatentConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        Absorbed.__init__(self, config, size, rngs=rngs)
        dim, rope = config.index_dim or config.head_dim, Rope(config, self.rope.channels, config.index_interleaved)
        if dim < rope.channels:
            raise InputError(f"index_dim={dim} is less than the {rope.channels} channels that RoPE turns")
        self.indexer = Indexer(
            size, config.indexer_heads, dim, rope, self.query_rank, norm=config.index_norm, rngs=rngs
        )

    def low_rank_query(self, x: Activations) -> Float[Array, "batch time rank"] | None:
        return self.query_source(x) if self.query_rank else None

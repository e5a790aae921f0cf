"""Softmax attention, over the whole past or a sliding window."""

from typing import ClassVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn import ops
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, Mixer, MixerConfig
from jaxattn.layers.parts import RMSNorm, join_heads, projection, projection_flops, rope, split_heads
from jaxattn.layers.size import AttentionStyle, Size

PerHead = Float[Array, "batch time _ dim"]


class AttentionConfig(AttentionStyle, MixerConfig):
    pass


class WindowConfig(AttentionConfig):
    window: PositiveInt

    @property
    def span(self) -> tuple[str, int]:
        return "window", self.window


class Attention(Mixer):
    kind = "attention"
    Config: ClassVar[type[AttentionConfig]] = AttentionConfig

    def __init__(self, config: AttentionConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.window = config.window if isinstance(config, WindowConfig) else None
        inner, shared = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q = projection(size.width, inner, size, rngs)
        self.k = projection(size.width, shared, size, rngs)
        self.v = projection(size.width, shared, size, rngs)
        self.out = projection(inner, size.width, size, rngs, residual=True)
        if config.output_gate:
            self.gate = projection(size.width, inner, size, rngs)
        if config.qk_norm != "none":
            self.q_norm = RMSNorm(config.head_dim, size, zero_centred=config.qk_norm == "zero-centred")
            self.k_norm = RMSNorm(config.head_dim, size, zero_centred=config.qk_norm == "zero-centred")

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        q, k, v = self.project(x, context)
        out = ops.attention(q, k, v, window=self.window, segment_ids=context.segment_ids, backend=self.config.backend)
        return self.finish(out, x), {}

    def project(self, x: Activations, context: Context) -> tuple[PerHead, PerHead, PerHead]:
        q, k, v = (split_heads(part(x), self.config.head_dim) for part in (self.q, self.k, self.v))
        if self.config.qk_norm != "none":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rope(part, context.positions, self.config.rope_base, self.config.rope_fraction) for part in (q, k))
        return q, k, v

    def finish(self, out: PerHead, x: Activations) -> Activations:
        joined = join_heads(out)
        return self.out(joined * jax.nn.sigmoid(self.gate(x)) if self.config.output_gate else joined)

    @property
    def score_flops(self) -> int:
        """For one query and one key, over all heads. Weighting the value costs as much again."""
        return 2 * self.config.heads * self.config.head_dim

    def forward_flops(self, lengths: Lengths) -> Flops:
        return projection_flops(self) + 2 * self.score_flops * np.minimum(lengths, self.window or np.inf)

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return min(length, self.window or length) * 2 * self.config.kv_heads * self.config.head_dim * entry_bytes


class WindowAttention(Attention):
    kind = "window"
    Config = WindowConfig

"""Softmax attention over the whole past, with any number of key/value heads."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from jaxattn.layers.mixer import Activations, Context, MixerConfig
from jaxattn.layers.parts import RMSNorm, join_heads, projection, split_heads
from jaxattn.layers.rope import Rope
from jaxattn.layers.size import AttentionStyle, Size
from jaxattn.layers.softmax import Entries, PerHead, SoftmaxMixer


class AttentionConfig(AttentionStyle, MixerConfig):
    scale: PositiveFloat | None = None  # by default head_dim ** -0.5
    qkv_bias: bool = False
    out_bias: bool = False
    softcap: PositiveFloat | None = None
    sink_logits: bool = False


class Attention(SoftmaxMixer):
    kind = "attention"
    windowed_kind = "window"
    indexed_kind = "dsa"
    Config: ClassVar[type[AttentionConfig]] = AttentionConfig

    def __init__(self, config: AttentionConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        inner, shared = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.config, self.dtype, self.scale = config, size.arithmetic, config.scale or config.head_dim**-0.5
        self.entry_shapes = ((config.kv_heads, config.head_dim),) * 2
        self.score_flops = self.value_flops = 2 * inner
        self.rope, self.softcap = Rope(config, int(config.head_dim * config.rope_fraction)), config.softcap

        self.q = projection(size.width, inner, size, rngs, bias=config.qkv_bias)
        self.k = projection(size.width, shared, size, rngs, bias=config.qkv_bias)
        self.v = projection(size.width, shared, size, rngs, bias=config.qkv_bias)
        self.out = projection(inner, size.width, size, rngs, residual=True, bias=config.out_bias)
        if config.output_gate:
            self.gate = projection(size.width, inner, size, rngs)
        if config.qk_norm != "none":
            self.q_norm = RMSNorm(config.head_dim, size, zero_centred=config.qk_norm == "zero-centred")
            self.k_norm = RMSNorm(config.head_dim, size, zero_centred=config.qk_norm == "zero-centred")
        if config.sink_logits:
            self.sink_logits = nnx.Param(jnp.zeros(config.heads, jnp.float32))

    @property
    def sinks(self) -> Float[Array, " heads"] | None:
        return self.sink_logits[...] if self.config.sink_logits else None

    def project(self, x: Activations, context: Context) -> tuple[PerHead, Entries]:
        q, k, v = (split_heads(part(x), self.config.head_dim) for part in (self.q, self.k, self.v))
        if self.config.qk_norm != "none":
            q, k = self.q_norm(q), self.k_norm(k)
        return self.rope(q, context.positions), (self.rope(k, context.positions), v)

    def finish(self, out: PerHead, x: Activations) -> Activations:
        joined = join_heads(out)
        return self.out(joined * jax.nn.sigmoid(self.gate(x)) if self.config.output_gate else joined)

"""Multi-head latent attention (DeepSeek-V2): every head's keys and values come from one small cached vector."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, MixerConfig
from jaxattn.layers.parts import RMSNorm, join_heads, projection, projection_flops, split_heads
from jaxattn.layers.rope import Rope, RopeStyle
from jaxattn.layers.size import Heads, Size
from jaxattn.layers.softmax import Entries, PerHead, SoftmaxMixer
from jaxattn.ops.blocks import contract


class LatentConfig(RopeStyle, Heads, MixerConfig):
    """A key has `head_dim` channels from the latent, and `rope_dim` more that all heads share."""

    rope_dim: PositiveInt | None = None  # by default half of head_dim
    value_dim: PositiveInt | None = None  # by default head_dim
    latent_dim: PositiveInt | None = None  # by default a head_dim for each two heads, from 1 to 4
    query_rank: NonNegativeInt | None = None  # by default half of the width; 0 projects queries directly
    scale: PositiveFloat | None = None  # by default (head_dim + rope_dim) ** -0.5
    output_gate: bool


class Absorbed(SoftmaxMixer):
    """The absorbed form: queries move into the latent's space, which then serves as one key and value for all heads."""

    def __init__(self, config: LatentConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        heads, dim = config.heads, config.head_dim
        self.rope_dim, self.value_dim = config.rope_dim or (dim + 1) // 2, config.value_dim or dim
        self.latent_dim = config.latent_dim or dim * min(4, (heads + 1) // 2)
        self.query_rank = (size.width + 1) // 2 if config.query_rank is None else config.query_rank
        self.config, self.dtype, self.scale = config, size.arithmetic, config.scale or (dim + self.rope_dim) ** -0.5
        self.entry_shapes = ((1, self.latent_dim + self.rope_dim),)
        self.score_flops, self.value_flops = 2 * heads * (self.latent_dim + self.rope_dim), 2 * heads * self.latent_dim
        self.rope = Rope(config, int(self.rope_dim * config.rope_fraction), interleaved=True)

        inner_size = size.replace(norm_eps=1e-6)  # published models keep this, whatever their other norms have
        if self.query_rank:
            self.q_down = projection(size.width, self.query_rank, size, rngs)
            self.q_norm = RMSNorm(self.query_rank, inner_size)
        self.q = projection(self.query_rank or size.width, heads * (dim + self.rope_dim), size, rngs)
        self.kv_down = projection(size.width, self.latent_dim + self.rope_dim, size, rngs)
        self.kv_norm = RMSNorm(self.latent_dim, inner_size)
        self.k_up = projection(self.latent_dim, heads * dim, size, rngs)
        self.v_up = projection(self.latent_dim, heads * self.value_dim, size, rngs)
        self.out = projection(heads * self.value_dim, size.width, size, rngs, residual=True)
        if config.output_gate:
            self.gate = projection(size.width, heads * self.value_dim, size, rngs)

    def query_source(self, x: Activations) -> Float[Array, "batch time rank"]:
        return self.q_norm(self.q_down(x)) if self.query_rank else x

    def parts(self, x: Activations, context: Context) -> tuple[PerHead, PerHead, PerHead, PerHead]:
        """The queries' plain and turned channels, the latent, and the keys' turned channels."""
        dim = self.config.head_dim
        q, q_turned = jnp.split(split_heads(self.q(self.query_source(x)), dim + self.rope_dim), [dim], axis=-1)
        latent, k_turned = jnp.split(self.kv_down(x)[:, :, None], [self.latent_dim], axis=-1)
        return q, self.rope(q_turned, context.positions), self.kv_norm(latent), self.rope(k_turned, context.positions)

    def project(self, x: Activations, context: Context) -> tuple[PerHead, Entries]:
        q, q_turned, latent, k_turned = self.parts(x, context)
        absorbed = contract("bthd,lhd->bthl", q, self._by_head(self.k_up)).astype(self.dtype)
        return jnp.concatenate([absorbed, q_turned], axis=-1), (jnp.concatenate([latent, k_turned], axis=-1),)

    def finish(self, out: PerHead, x: Activations) -> Activations:
        values = contract("bthl,lhd->bthd", out[..., : self.latent_dim], self._by_head(self.v_up))
        return self.mix_heads(values.astype(self.dtype), x)

    def mix_heads(self, values: PerHead, x: Activations) -> Activations:
        joined = join_heads(values)
        return self.out(joined * jax.nn.sigmoid(self.gate(x)) if self.config.output_gate else joined)

    def _by_head(self, up: nnx.Linear) -> Float[Array, "latent heads dim"]:
        return up.kernel[...].astype(self.dtype).reshape(self.latent_dim, self.config.heads, -1)


class LatentAttention(Absorbed):
    """Decodes in the absorbed form. A whole sequence is cheaper with each head's keys and values written out."""

    kind = "mla"
    windowed_kind = "mla-window"
    indexed_kind = "mla-dsa"
    Config: ClassVar[type[LatentConfig]] = LatentConfig

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        q, q_turned, latent, k_turned = self.parts(x, context)
        (latent, k_turned), places = context.keys((latent, k_turned))
        k = split_heads(self.k_up(latent[:, :, 0]), self.config.head_dim)
        v = split_heads(self.v_up(latent[:, :, 0]), self.value_dim)
        q = jnp.concatenate([q, q_turned], axis=-1)
        k = jnp.concatenate([k, k_turned.repeat(self.config.heads, axis=2)], axis=-1)
        out = self.attend(q, (k, v), backend=self.config.backend, **places)
        return self.mix_heads(out, x), {}

    def forward_flops(self, lengths: Lengths) -> Flops:
        channels = self.config.head_dim + self.rope_dim + self.value_dim
        return projection_flops(self) + 2 * self.config.heads * channels * lengths

    def decode_flops(self, length: int) -> float:
        return float(super().forward_flops(np.array([length], float))[0])

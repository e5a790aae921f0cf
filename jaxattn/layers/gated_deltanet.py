"""Gated DeltaNet (Yang et al., 2024): the delta rule with a learned decay for each head."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn import ops
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, Mixer, MixerConfig
from jaxattn.layers.parts import RMSNorm, ShortConvolution, join_heads, projection, projection_flops, split_heads
from jaxattn.layers.size import Heads, Size


class GatedDeltaNetConfig(Heads, MixerConfig):
    conv_taps: PositiveInt = 4


class GatedDeltaNet(Mixer):
    kind = "gated-deltanet"
    Config = GatedDeltaNetConfig
    no_decay = ("conv",)

    def __init__(self, config: GatedDeltaNetConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.config = config
        inner = config.heads * config.head_dim
        self.qkv = projection(size.width, 3 * inner, size, rngs)
        self.conv = ShortConvolution(3 * inner, config.conv_taps, rngs=rngs)
        self.beta_and_dt = projection(size.width, 2 * config.heads, size, rngs)
        self.gate = projection(size.width, inner, size, rngs)
        self.norm = RMSNorm(config.head_dim, size)
        self.out = projection(inner, size.width, size, rngs, residual=True)

        # As in Mamba-2: rates from 1 to 16, and time steps log-uniform from 0.001 to 0.1.
        rate = jax.random.uniform(rngs.params(), (config.heads,), jnp.float32, 1, 16)
        log_dt = jax.random.uniform(rngs.params(), (config.heads,), jnp.float32, math.log(1e-3), math.log(0.1))
        self.log_rate = nnx.Param(jnp.log(rate))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(jnp.exp(log_dt))))

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        dim = self.config.head_dim
        q, k, v = (split_heads(part, dim) for part in jnp.split(jax.nn.silu(self.conv(self.qkv(x), context)), 3, -1))
        beta, dt = jnp.split(self.beta_and_dt(x).astype(jnp.float32), 2, axis=-1)
        out, _ = ops.delta_rule(
            _unit(q),
            _unit(k),
            v,
            jax.nn.sigmoid(beta),
            log_decay=-jnp.exp(self.log_rate[...]) * jax.nn.softplus(dt + self.dt_bias[...]),
            segment_ids=context.segment_ids,
            backend=self.config.backend,
        )
        return self.out(join_heads(self.norm(out)) * jax.nn.silu(self.gate(x))), {}

    @property
    def state_size(self) -> int:
        return self.config.heads * self.config.head_dim**2

    def forward_flops(self, lengths: Lengths) -> Flops:
        # A token reads the state with its key, writes it, and reads it with its query.
        return np.full_like(lengths, projection_flops(self) + 2 * self.conv.kernel.size + 2 * 3 * self.state_size)

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        taps, channels = self.conv.kernel.shape
        return 4 * self.state_size + (taps - 1) * channels * entry_bytes


def _unit(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).sum(-1, keepdims=True) + 1e-6)).astype(x.dtype)

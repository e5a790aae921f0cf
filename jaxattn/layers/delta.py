"""The delta rule: DeltaNet (Yang et al., 2024), with a decay for each head (Gated DeltaNet) or channel (KDA)."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt, model_validator

from jaxattn.layers.mixer import Activations, Context, MixerConfig
from jaxattn.layers.parts import RMSNorm, join_heads, projection, split_heads
from jaxattn.layers.recurrent import Channels, Decay, Memory, Recurrent, ShortConvolution
from jaxattn.layers.size import Heads, Size


class DeltaConfig(Heads, MixerConfig):
    key_heads: PositiveInt | None = None  # by default `heads`
    value_dim: PositiveInt | None = None  # by default head_dim
    conv_taps: PositiveInt = 4

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.heads % (self.key_heads or 1):
            raise ValueError(f"key_heads={self.key_heads} must divide heads={self.heads}")
        return self


class DeltaNet(Recurrent):
    kind = "deltanet"
    Config: ClassVar[type[DeltaConfig]] = DeltaConfig
    state_passes = 3  # the key reads it too

    def __init__(self, config: DeltaConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.config, self.value_dim = config, config.value_dim or config.head_dim
        self.state_shape = config.heads, config.head_dim, self.value_dim
        self.keys, self.inner = (config.key_heads or config.heads) * config.head_dim, config.heads * self.value_dim
        self.qkv = projection(size.width, 2 * self.keys + self.inner, size, rngs)
        self.conv = ShortConvolution(2 * self.keys + self.inner, config.conv_taps, size, rngs=rngs)
        self.beta = projection(size.width, config.heads, size, rngs)
        self.norm = RMSNorm(self.value_dim, size)
        self.out = projection(self.inner, size.width, size, rngs, residual=True)

    def log_decay(self, x: Activations) -> Float[Array, "batch time heads *key"] | None:
        return None

    def gated(self, out: Channels, x: Activations) -> Channels:
        return out

    def extend(self, x: Activations, context: Context, cache: Memory) -> tuple[Activations, Memory]:
        mixed, tail = self.conv(self.qkv(x), context, cache.tail)
        q, k, v = jnp.split(jax.nn.silu(mixed), [self.keys, 2 * self.keys], axis=-1)
        out, state = self.recur(
            _unit(split_heads(q, self.config.head_dim)),
            _unit(split_heads(k, self.config.head_dim)),
            split_heads(v, self.value_dim),
            context,
            cache.state,
            beta=jax.nn.sigmoid(self.beta(x).astype(jnp.float32)),
            log_decay=self.log_decay(x),
            scale=self.config.head_dim**-0.5,
        )
        return self.out(self.gated(join_heads(self.norm(out)), x)), Memory(state, tail)


class GatedDeltaNet(DeltaNet):
    kind = "gated-deltanet"

    def __init__(self, config: DeltaConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, size, rngs=rngs)
        self.step = projection(size.width, config.heads, size, rngs)
        self.decay = Decay.drawn((config.heads,), (config.heads,), rngs=rngs)
        self.gate = projection(size.width, self.inner, size, rngs)

    def log_decay(self, x: Activations) -> Float[Array, "batch time heads"]:
        return self.decay(self.step(x))[1]

    def gated(self, out: Channels, x: Activations) -> Channels:
        return out * jax.nn.silu(self.gate(x))


class KimiDeltaAttention(DeltaNet):
    """Its decay and its gate have a value for each channel, so both pass through a low rank."""

    kind = "kda"

    def __init__(self, config: DeltaConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, size, rngs=rngs)
        heads, dim = config.heads, config.head_dim
        self.step_down, self.step = projection(size.width, dim, size, rngs), projection(dim, heads * dim, size, rngs)
        self.decay = Decay.drawn((heads, 1), (heads, dim), rngs=rngs)
        self.gate_down, self.gate = projection(size.width, dim, size, rngs), projection(dim, self.inner, size, rngs)

    def log_decay(self, x: Activations) -> Float[Array, "batch time heads key"]:
        return self.decay(self.step(self.step_down(x)))[1]

    def gated(self, out: Channels, x: Activations) -> Channels:
        return out * jax.nn.sigmoid(self.gate(self.gate_down(x)))


def _unit(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).sum(-1, keepdims=True) + 1e-6)).astype(x.dtype)

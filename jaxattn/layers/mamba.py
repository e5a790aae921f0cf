"""Selective state spaces (Gu and Dao, 2023 and 2024), as linear attention with `q = C`, `k = B` and `v = dt * x`."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveInt, model_validator

from jaxattn.layers.mixer import Activations, Context, MixerConfig
from jaxattn.layers.parts import RMSNorm, join_heads, projection, split_heads
from jaxattn.layers.recurrent import Decay, Memory, Recurrent, ShortConvolution
from jaxattn.layers.size import Heads, Size


class MambaConfig(Heads, MixerConfig):
    expand: PositiveInt = 2  # the mixer has expand x heads x head_dim channels
    state_dim: PositiveInt | None = None  # by default 16 for Mamba, and head_dim for Mamba-2
    conv_taps: PositiveInt = 4
    conv_bias: bool = True


class Mamba2Config(MambaConfig):
    groups: PositiveInt = 1  # of heads that share B and C, and are normalised together
    bias: bool = False

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.expand * self.heads % self.groups:
            raise ValueError(f"groups={self.groups} must divide expand x heads = {self.expand * self.heads}")
        return self


class Mamba(Recurrent):
    """Each channel is a head with one value, and each entry of its state has a decay of its own."""

    kind = "mamba"
    Config = MambaConfig

    def __init__(self, config: MambaConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        inner, states = config.expand * config.heads * config.head_dim, config.state_dim or 16
        self.config, self.state_shape, rank = config, (inner, states, 1), -(-size.width // 16)
        self.inputs = projection(size.width, 2 * inner, size, rngs)
        self.conv = ShortConvolution(inner, config.conv_taps, size, bias=config.conv_bias, rngs=rngs)
        self.selection = projection(inner, 2 * states + rank, size, rngs)
        self.step = projection(rank, inner, size, rngs)
        self.step.kernel[...] = jax.random.uniform(rngs.params(), (rank, inner), jnp.float32, -1, 1) * rank**-0.5
        self.decay = Decay(jnp.tile(jnp.arange(1, states + 1, dtype=jnp.float32), (inner, 1)), (inner, 1), rngs=rngs)
        self.skip = nnx.Param(jnp.ones(inner, jnp.float32))
        self.out = projection(inner, size.width, size, rngs, residual=True)

    def extend(self, x: Activations, context: Context, cache: Memory) -> tuple[Activations, Memory]:
        states = self.state_shape[1]
        x, gate = jnp.split(self.inputs(x), 2, axis=-1)
        x, tail = self.conv(x, context, cache.tail)
        x = jax.nn.silu(x)
        k, q, low_rank = jnp.split(self.selection(x), [states, 2 * states], axis=-1)
        step, log_decay = self.decay(self.step(low_rank))
        v = (step * x[..., None]).astype(x.dtype)
        out, state = self.recur(q[:, :, None], k[:, :, None], v, context, cache.state, log_decay=log_decay)
        return self.out((out[..., 0] + self.skip[...] * x) * jax.nn.silu(gate)), Memory(state, tail)


class Mamba2(Recurrent):
    kind = "mamba2"
    Config = Mamba2Config

    def __init__(self, config: Mamba2Config, size: Size, *, rngs: nnx.Rngs) -> None:
        heads, states = config.expand * config.heads, config.state_dim or config.head_dim
        self.config, self.state_shape = config, (heads, states, config.head_dim)
        self.inner, self.keys = heads * config.head_dim, config.groups * states
        self.inputs = projection(size.width, 2 * self.inner + 2 * self.keys + heads, size, rngs, bias=config.bias)
        self.conv = ShortConvolution(
            self.inner + 2 * self.keys, config.conv_taps, size, bias=config.conv_bias, rngs=rngs
        )
        self.decay = Decay.drawn((heads,), (heads,), rngs=rngs)
        self.skip = nnx.Param(jnp.ones(heads, jnp.float32))
        self.norm = RMSNorm(self.inner, size, groups=config.groups)
        self.out = projection(self.inner, size.width, size, rngs, residual=True, bias=config.bias)

    def extend(self, x: Activations, context: Context, cache: Memory) -> tuple[Activations, Memory]:
        _, states, dim = self.state_shape
        gate, mixed, step = jnp.split(self.inputs(x), [self.inner, 2 * self.inner + 2 * self.keys], axis=-1)
        mixed, tail = self.conv(mixed, context, cache.tail)
        x, k, q = jnp.split(jax.nn.silu(mixed), [self.inner, self.inner + self.keys], axis=-1)
        x, (step, log_decay) = split_heads(x, dim), self.decay(step)
        q, k, v = split_heads(q, states), split_heads(k, states), (step[..., None] * x).astype(x.dtype)
        out, state = self.recur(q, k, v, context, cache.state, log_decay=log_decay)
        gated = join_heads(out + self.skip[...][:, None] * x) * jax.nn.silu(gate)
        return self.out(self.norm(gated)), Memory(state, tail)

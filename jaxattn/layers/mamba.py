"""Selective state spaces, computed as linear attention with `q = C`, `k = B` and `v = dt * u`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.layers.cache import cache_for
from jaxattn.layers.capturing import show
from jaxattn.layers.mixer import Activations, SegmentIds, SeqLengths
from jaxattn.layers.parts import (
    Channels,
    RMSNorm,
    check_devices_divide,
    compute_dtype,
    head_size,
    join_heads,
    projection,
    split_heads,
    validated,
)
from jaxattn.layers.recurrent_mixer import Decay, DecayInit, RecurrentCache, RecurrentMixer
from jaxattn.layers.segments import padding
from jaxattn.layers.sequence_parallel import SequenceShard, State
from jaxattn.layers.short_conv import ShortConvolution
from jaxattn.ops.backends import Backend


class Mamba(RecurrentMixer):
    """Mamba, a selective state space.

    Each channel keeps a small vector `h` that decays at rates of its own. The token sets the time step `dt`, and so
    chooses how much to forget and how much to write.

        u_t, z_t = W_inputs x_t,  then u = silu(conv(u))
        B_t, C_t, r_t = W_selection u_t;   dt_t = softplus(W_step r_t + dt_bias)
        h_t = exp(-exp(A_log) dt_t) * h_{t-1} + B_t dt_t u_t              for each channel
        y_t = W_out ((C_t . h_t + D u_t) * silu(z_t))

    Paper: Gu and Dao, <https://arxiv.org/abs/2312.00752>.

    Example:
        >>> layer = Mamba(64, heads=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    Args:
        width: The size of the input and the output.
        expand: `u` has `expand * heads * head_dim` channels, which by default is `expand * width`.
        state_dim: The size of `h`; by default 16.
        conv_taps: How many tokens the convolution covers.
        conv_bias: Whether it has a bias.

    The other keywords mean what they do in `Attention`.
    """

    kind = "mamba"

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        expand: PositiveInt = 2,
        state_dim: PositiveInt | None = None,
        conv_taps: PositiveInt = 4,
        conv_bias: bool = True,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        rngs: nnx.Rngs,
    ) -> None:
        inner = expand * heads * head_size(width, heads, head_dim)
        dt_rank = math.ceil(width / 16)
        self.state_dim = state_dim or 16
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.state_shape = inner, self.state_dim, 1  # each channel is a head with one value

        linear = functools.partial(projection, dtype=self.dtype, rngs=rngs)
        self.inputs = linear(width, 2 * inner)
        self.conv = ShortConvolution(inner, conv_taps, bias=conv_bias, rngs=rngs)
        self.selection = linear(inner, 2 * self.state_dim + dt_rank)
        self.step = linear(dt_rank, inner)
        self.step.kernel[...] = jax.random.uniform(rngs.params(), (dt_rank, inner), jnp.float32, -1, 1) * dt_rank**-0.5
        rates = jnp.tile(jnp.arange(1, self.state_dim + 1, dtype=jnp.float32), (inner, 1))
        self.decay = Decay(rates, (inner, 1), rngs=rngs)
        self.skip = nnx.Param(jnp.ones(inner, jnp.float32))  # D
        self.out = linear(inner, width, depth=depth)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        u, z = jnp.split(self.inputs(x), 2, axis=-1)
        u = jax.nn.silu(self.conv(u, segment_ids, shard))
        out, _ = self._state_space(u, segment_ids=segment_ids, shard=shard)
        return self._output(out, z)

    def extend(
        self, x: Activations, cache: RecurrentCache, seq_lengths: SeqLengths = None
    ) -> tuple[Activations, RecurrentCache]:
        cache = cache_for(x, cache)
        u, z = jnp.split(self.inputs(x), 2, axis=-1)
        u, tail = self.conv.extend(u, cache.tail, seq_lengths)
        out, state = self._state_space(jax.nn.silu(u), segment_ids=padding(x, seq_lengths), state=cache.state)
        return cache.replace(state=state, tail=tail).advance(self._output(out, z), seq_lengths)

    def head_axes(self, devices: int) -> dict[str, int]:
        """Each channel of `u` is a head."""
        return {"inputs": -1, "conv": -1, "selection": -2, "step": -1, "decay": -2, "skip": -1, "out.kernel": -2}

    def _output(self, out: Channels, z: Channels) -> Activations:
        return self.out(out * show(self, "output_gate", jax.nn.silu(z)))

    def _state_space(self, u: Channels, **keywords: Any) -> tuple[Channels, State]:
        b, c, low_rank = jnp.split(self.selection(u), [self.state_dim, 2 * self.state_dim], axis=-1)
        dt, log_decay = self.decay(self.step(low_rank))
        v = (dt * u[..., None]).astype(u.dtype)
        out, state = self.recur(c[:, :, None], b[:, :, None], v, log_decay, **keywords)
        return out[..., 0] + self.skip[...] * u, state


class Mamba2(RecurrentMixer):
    """Mamba-2, a selective state space with one decay for each head.

    A head's channels share their decay, which turns the recurrence into matrix products and makes a much larger state
    affordable. It is linear attention with a decay that depends on the token.

        z_t, (u_t, B_t, C_t), r_t = W_inputs x_t,  then u, B, C = silu(conv(u, B, C))
        dt_t = softplus(r_t + dt_bias)
        S_t  = exp(-exp(A_log) dt_t) S_{t-1} + B_t (dt_t u_t)^T           for each head
        y_t  = W_out RMSNorm((S_t^T C_t + D u_t) * silu(z_t))

    Paper: Dao and Gu, <https://arxiv.org/abs/2405.21060>.

    Example:
        >>> layer = Mamba2(64, heads=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    Args:
        width: The size of the input and the output.
        expand: The layer has `expand * heads` heads of `head_dim` channels.
        state_dim: The size of `B` and `C`; by default `head_dim`.
        conv_taps: How many tokens the convolution covers.
        conv_bias: Whether it has a bias.
        groups: The heads of a group share `B` and `C`, and are normalised together.
        bias: Whether the two projections have biases.
        decay_init: How the decays start: drawn as in `mamba`, or `spread` over memories of 16 to 1,024 tokens.

    The other keywords mean what they do in `Attention`.
    """

    kind = "mamba2"

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        expand: PositiveInt = 2,
        state_dim: PositiveInt | None = None,
        conv_taps: PositiveInt = 4,
        conv_bias: bool = True,
        groups: PositiveInt = 1,
        bias: bool = False,
        decay_init: DecayInit = "mamba",
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        norm_eps: PositiveFloat = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        head_dim = head_size(width, heads, head_dim)
        state_dim = state_dim or head_dim
        heads = expand * heads
        if heads % groups:
            raise InputError(f"groups={groups} must divide expand x heads = {heads}")
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.state_shape = heads, state_dim, head_dim
        self.inner = heads * head_dim  # the channels of u
        self.mixed = self.inner + 2 * groups * state_dim  # those of u, B and C, which the convolution mixes

        linear = functools.partial(projection, bias=bias, dtype=self.dtype, rngs=rngs)
        self.inputs = linear(width, self.inner + self.mixed + heads)
        self.conv = ShortConvolution(self.mixed, conv_taps, bias=conv_bias, rngs=rngs)
        self.decay = Decay.drawn((heads,), (heads,), decay_init, rngs=rngs)
        self.skip = nnx.Param(jnp.ones(heads, jnp.float32))  # D
        self.norm = RMSNorm(self.inner, norm_eps, self.dtype, groups=groups)
        self.out = linear(self.inner, width, depth=depth)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        z, ubc, r = jnp.split(self.inputs(x), [self.inner, self.inner + self.mixed], axis=-1)
        ubc = jax.nn.silu(self.conv(ubc, segment_ids, shard))
        out, _ = self._state_space(ubc, r, segment_ids=segment_ids, shard=shard)
        return self._output(out, z)

    def extend(
        self, x: Activations, cache: RecurrentCache, seq_lengths: SeqLengths = None
    ) -> tuple[Activations, RecurrentCache]:
        cache = cache_for(x, cache)
        z, ubc, r = jnp.split(self.inputs(x), [self.inner, self.inner + self.mixed], axis=-1)
        ubc, tail = self.conv.extend(ubc, cache.tail, seq_lengths)
        out, state = self._state_space(jax.nn.silu(ubc), r, segment_ids=padding(x, seq_lengths), state=cache.state)
        return cache.replace(state=state, tail=tail).advance(self._output(out, z), seq_lengths)

    def head_axes(self, devices: int) -> dict[str, int]:
        check_devices_divide(devices, heads=self.state_shape[0])
        if self.norm.groups > 1:
            check_devices_divide(devices, groups=self.norm.groups)
        return {"inputs": -1, "conv": -1, "decay": -1, "skip": -1, "norm": -1, "out.kernel": -2}

    def _output(self, out: Channels, z: Channels) -> Activations:
        return self.out(self.norm(out * show(self, "output_gate", jax.nn.silu(z))))

    def _state_space(self, ubc: Channels, r: Channels, **keywords: Any) -> tuple[Channels, State]:
        _, state_dim, head_dim = self.state_shape
        u, b, c = jnp.split(ubc, [self.inner, (self.inner + self.mixed) // 2], axis=-1)
        u = split_heads(u, head_dim)
        b = split_heads(b, state_dim)
        c = split_heads(c, state_dim)
        dt, log_decay = self.decay(r)
        v = (dt[..., None] * u).astype(u.dtype)
        out, state = self.recur(c, b, v, log_decay, **keywords)
        return join_heads(out + self.skip[...][:, None] * u), state

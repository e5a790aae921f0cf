"""The delta rule, with a decay for each head (Gated DeltaNet), none (DeltaNet), or one for each channel (KDA)."""

import functools
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import NegativeFloat, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.layers.cache import cache_for
from jaxattn.layers.capturing import show
from jaxattn.layers.mixer import Activations, SegmentIds, SeqLengths
from jaxattn.layers.parts import (
    Channels,
    PerHead,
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
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.layers.short_conv import ShortConvolution
from jaxattn.ops.backends import Backend
from jaxattn.ops.heads import repeat_heads
from jaxattn.ops.recurrence.api import LogDecay


class GatedDeltaNet(RecurrentMixer):
    """Gated DeltaNet, as in Qwen3-Next.

    Each head keeps a matrix `S` that maps keys to values. A token lets the whole of it fade by `alpha`, and then
    corrects what it holds for this token's key, so that a new value replaces an old one instead of adding to it.

        q_t, k_t, v_t = silu(conv(W_qkv x))_t,  with q_t and k_t of length 1
        beta_t  = sigmoid(W_beta x_t)
        alpha_t = exp(-exp(A_log) * softplus(W_step x_t + dt_bias))
        S_t = alpha_t S_{t-1} + beta_t k_t (v_t - alpha_t S_{t-1}^T k_t)^T
        y_t = W_out (RMSNorm(S_t^T q_t / sqrt(head_dim)) * silu(W_gate x_t))

    Paper: Yang, Kautz and Hatamizadeh, <https://arxiv.org/abs/2412.06464>.

    Example:
        >>> layer = GatedDeltaNet(64, heads=4, rngs=nnx.Rngs(0))
        >>> x = jnp.ones((1, 10, 64))
        >>> layer(x).shape
        (1, 10, 64)
        >>> y, cache = layer.extend(x, layer.init_cache(batch=1, max_length=32))
        >>> cache.state.shape
        (1, 4, 16, 16)

    Args:
        width: The size of the input and the output.
        heads: How many heads there are, each with its own state and value.
        head_dim: The size of a query and a key; by default `width / heads`.
        key_heads: How many queries and keys the heads share; by default each has its own.
        value_dim: The size of a value; by default `head_dim`.
        conv_taps: How many tokens the convolution covers.
        negative_eigenvalues: Doubles `beta`, so that a token can also reflect the state. Tracking parity needs that
            (Grazzi et al., <https://arxiv.org/abs/2411.12537>).
        decay_init: How the decays start: drawn as in `mamba`, or `spread` over memories of 16 to 1,024 tokens.
        gate_activation: That of the output's gate; by default `silu`, and in KDA `sigmoid`.
        output_norm_eps: The epsilon of the output's norm, if it isn't `norm_eps`.

    The other keywords mean what they do in `Attention`.
    """

    kind = "gated-deltanet"
    state_passes = 3  # the key reads it too
    compiler_bytes: ClassVar = {"delta rule": 550 << 20}
    gate_activation = "silu"

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        key_heads: PositiveInt | None = None,
        value_dim: PositiveInt | None = None,
        conv_taps: PositiveInt = 4,
        negative_eigenvalues: bool = False,
        decay_init: DecayInit = "mamba",
        gate_activation: Literal["silu", "sigmoid"] | None = None,
        output_norm_eps: PositiveFloat | None = None,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        norm_eps: PositiveFloat = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads = heads
        self.key_heads = key_heads or heads
        self.head_dim = head_size(width, heads, head_dim)
        if heads % self.key_heads:
            raise InputError(f"key_heads={key_heads} must divide heads={heads}")
        self.value_dim = value_dim or self.head_dim
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.state_shape = heads, self.head_dim, self.value_dim
        self.scale = self.head_dim**-0.5
        self.max_beta = 2 if negative_eigenvalues else 1
        self.decay_init = decay_init
        self.gate_activation = gate_activation or self.gate_activation

        linear = functools.partial(projection, dtype=self.dtype, rngs=rngs)
        channels = 2 * self.key_heads * self.head_dim + heads * self.value_dim
        self.qkv = linear(width, channels)
        self.conv = ShortConvolution(channels, conv_taps, rngs=rngs)
        self.beta = linear(width, heads)
        self.norm = RMSNorm(self.value_dim, output_norm_eps or norm_eps, self.dtype)
        self.out = linear(heads * self.value_dim, width, depth=depth)
        self._add_gates(width, linear, rngs)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        q, k, v = self._split(jax.nn.silu(self.conv(self.qkv(x), segment_ids, shard)))
        beta = self._beta(x, k)
        out, _ = self.recur(q, k, v, self._log_alpha(x), beta, scale=self.scale, segment_ids=segment_ids, shard=shard)
        return self.out(self._gated(join_heads(self.norm(out)), x))

    def extend(
        self, x: Activations, cache: RecurrentCache, seq_lengths: SeqLengths = None
    ) -> tuple[Activations, RecurrentCache]:
        cache = cache_for(x, cache)
        mixed, tail = self.conv.extend(self.qkv(x), cache.tail, seq_lengths)
        q, k, v = self._split(jax.nn.silu(mixed))
        beta = self._beta(x, k)
        segment_ids = padding(x, seq_lengths)
        out, state = self.recur(
            q, k, v, self._log_alpha(x), beta, scale=self.scale, segment_ids=segment_ids, state=cache.state
        )
        y = self.out(self._gated(join_heads(self.norm(out)), x))
        return cache.replace(state=state, tail=tail).advance(y, seq_lengths)

    def head_axes(self, devices: int) -> dict[str, int]:
        check_devices_divide(devices, heads=self.heads)
        return {"qkv": -1, "conv": -1, "beta": -1, "step": -1, "decay": -1, "gate": -1, "out.kernel": -2}

    def _split(self, qkv: Channels) -> tuple[PerHead, PerHead, PerHead]:
        keys = self.key_heads * self.head_dim
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=-1)
        return (
            _unit(split_heads(q, self.head_dim)),
            _unit(split_heads(k, self.head_dim)),
            split_heads(v, self.value_dim),
        )

    def _beta(self, x: Activations, k: PerHead) -> Float[Array, "batch time heads"]:
        beta = self.max_beta * jax.nn.sigmoid(self.beta(x).astype(jnp.float32))
        if self.max_beta == 1 or k.dtype.itemsize > 2:
            return beta
        # A token multiplies what the state holds for its key by `1 - beta * |k|^2`, which must be -1 to reflect it.
        # In 16 bits `|k|^2` is 1 only to 1%, and over many tokens that would blow the state up, or fade it.
        squared_length = jnp.square(k.astype(jnp.float32)).sum(-1)
        # A key that is far from length 1 was too near zero to be normalised, and needs no correction.
        squared_length = jnp.where(squared_length > 0.98, squared_length, 1)
        return beta / repeat_heads(jax.lax.stop_gradient(squared_length), self.heads, like=beta)

    # The two gates. They are all that the other layers of this file change.

    def _add_gates(self, width: int, linear: Any, rngs: nnx.Rngs) -> None:
        self.step = linear(width, self.heads)
        self.decay = Decay.drawn((self.heads,), (self.heads,), self.decay_init, rngs=rngs)
        self.gate = linear(width, self.heads * self.value_dim)

    def _log_alpha(self, x: Activations) -> LogDecay | None:
        _, log_alpha = self.decay(self.step(x))
        return log_alpha

    def _gated(self, out: Channels, x: Activations) -> Channels:
        return out * show(self, "output_gate", getattr(jax.nn, self.gate_activation)(self.gate(x)))


class DeltaNet(GatedDeltaNet):
    """DeltaNet: the delta rule without a decay or an output gate.

    A token corrects what the state holds for its key, which is one step of gradient descent on `|S^T k - v|^2`.
    Nothing fades, so a memory stays until a similar key overwrites it.

        S_t = S_{t-1} + beta_t k_t (v_t - S_{t-1}^T k_t)^T
        y_t = W_out RMSNorm(S_t^T q_t / sqrt(head_dim))

    Paper: Yang et al., <https://arxiv.org/abs/2406.06484>.

    Example:
        >>> layer = DeltaNet(64, heads=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    Its keywords, and `q`, `k`, `v` and `beta`, are those of `GatedDeltaNet`.
    """

    kind = "deltanet"

    def _add_gates(self, width: int, linear: Any, rngs: nnx.Rngs) -> None:
        pass

    def _log_alpha(self, x: Activations) -> None:
        return None

    def _gated(self, out: Channels, x: Activations) -> Channels:
        return out


class KimiDeltaAttention(GatedDeltaNet):
    """Kimi Delta Attention (KDA), from Kimi Linear.

    It is Gated DeltaNet with a decay for each channel of the key, so one head can hold short and long memories at
    once. Both gates pass through a low rank, to keep them cheap.

        alpha_t = exp(-exp(A_log) * softplus(W_step W_step_down x_t + dt_bias))         a vector
        S_t = diag(alpha_t) S_{t-1} + beta_t k_t (v_t - (diag(alpha_t) S_{t-1})^T k_t)^T
        y_t = W_out (RMSNorm(S_t^T q_t / sqrt(head_dim)) * sigmoid(W_gate W_gate_down x_t))

    Paper: <https://arxiv.org/abs/2510.26692>.

    Example:
        >>> layer = KimiDeltaAttention(64, heads=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    Args:
        width: The size of the input and the output.
        min_log_decay: Bounds the decay, as GLM-5.3 does with -5. Then
            `log(alpha_t) = min_log_decay * sigmoid(exp(A_log) * (W_step W_step_down x_t + dt_bias))`.
        **keywords: Those of `GatedDeltaNet`, whose `q`, `k`, `v` and `beta` it has too.
    """

    kind = "kda"
    gate_activation = "sigmoid"

    @validated
    def __init__(self, width: PositiveInt, *, min_log_decay: NegativeFloat | None = None, **keywords: Any) -> None:
        super().__init__(width, **keywords)
        self.min_log_decay = min_log_decay
        if min_log_decay is not None:
            self.decay.start_bounded(min_log_decay)

    def head_axes(self, devices: int) -> dict[str, int]:
        return super().head_axes(devices) | {"decay": -2}

    def _add_gates(self, width: int, linear: Any, rngs: nnx.Rngs) -> None:
        rank = self.head_dim
        self.step_down = linear(width, rank)
        self.step = linear(rank, self.heads * self.head_dim)
        self.decay = Decay.drawn((self.heads, 1), (self.heads, self.head_dim), self.decay_init, rngs=rngs)
        self.gate_down = linear(width, rank)
        self.gate = linear(rank, self.heads * self.value_dim)

    def _log_alpha(self, x: Activations) -> LogDecay:
        step = self.step(self.step_down(x))
        if self.min_log_decay is not None:
            return self.decay.bounded(step, self.min_log_decay)
        _, log_alpha = self.decay(step)
        return log_alpha

    def _gated(self, out: Channels, x: Activations) -> Channels:
        return super()._gated(out, self.gate_down(x))


def _unit(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt((wide * wide).sum(-1, keepdims=True) + 1e-6)
    if x.dtype.itemsize == 2:
        # XLA may skip a cast for some of a value's readers, but `_beta` must see the key that the recurrence sees.
        bits = jnp.finfo(x.dtype)
        unit = jax.lax.reduce_precision(unit, bits.nexp, bits.nmant)
    return unit.astype(x.dtype)

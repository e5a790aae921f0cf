"""Linear attention: attention without the softmax, which makes it a recurrence."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.layers.cache import cache_for
from jaxattn.layers.capturing import show
from jaxattn.layers.mixer import Activations, SegmentIds, SeqLengths
from jaxattn.layers.parts import (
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
from jaxattn.layers.recurrent_mixer import RecurrentCache, RecurrentMixer
from jaxattn.layers.segments import padding
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.ops.backends import Backend
from jaxattn.ops.checks import check_shapes


class LinearAttention(RecurrentMixer):
    """Linear attention with `elu + 1` features.

    With `phi(q) . phi(k)` in place of `exp(q . k)`, the sum over the past can be kept as one matrix for each head. So
    a token's cost and the cache are fixed, but all memories are added on top of each other, and none is ever erased.

        S_t = S_{t-1} + phi(k_t) v_t^T           phi(x) = elu(x) + 1
        z_t = z_{t-1} + phi(k_t)
        y_t = W_out (S_t^T phi(q_t) / (z_t . phi(q_t)))

    Paper: Katharopoulos et al., <https://arxiv.org/abs/2006.16236>.

    Example:
        >>> layer = LinearAttention(64, heads=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    Its keywords mean what they do in `Attention`.
    """

    kind = "linear"

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_dim = head_size(width, heads, head_dim)
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.state_shape = heads, self.head_dim, self.head_dim + 1
        self.qkv = projection(width, 3 * heads * self.head_dim, dtype=self.dtype, rngs=rngs)
        self.out = projection(heads * self.head_dim, width, depth=depth, dtype=self.dtype, rngs=rngs)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        sums, _ = self.recur(*self._qkv(x), segment_ids=segment_ids, shard=shard)
        return self._output(sums)

    def extend(
        self, x: Activations, cache: RecurrentCache, seq_lengths: SeqLengths = None
    ) -> tuple[Activations, RecurrentCache]:
        cache = cache_for(x, cache)
        sums, state = self.recur(*self._qkv(x), segment_ids=padding(x, seq_lengths), state=cache.state)
        return cache.replace(state=state).advance(self._output(sums), seq_lengths)

    def head_axes(self, devices: int) -> dict[str, int]:
        check_devices_divide(devices, heads=self.state_shape[0])
        return {"qkv": -1, "out.kernel": -2}

    def _qkv(self, x: Activations) -> tuple[PerHead, PerHead, PerHead]:
        check_shapes(x=(x, "batch time width"))
        q, k, v = jnp.split(split_heads(self.qkv(x), self.head_dim), 3, axis=2)
        # One more value that is always 1 makes z the last column of S.
        return _phi(q), _phi(k), jnp.concatenate([v, jnp.ones_like(v[..., :1])], axis=-1)

    def _output(self, sums: PerHead) -> Activations:
        numerator = sums[..., :-1]
        denominator = jnp.maximum(sums[..., -1:], 1e-6)
        return self.out(join_heads(numerator / denominator))


class LightningAttention(RecurrentMixer):
    """Linear attention with a fixed decay for each head, as in MiniMax-01 and MiniMax-M1.

    Old memories fade, at rates that range from a few tokens to hundreds, and more slowly in later layers. A norm and a
    gate take the place of linear attention's denominator.

        q_t, k_t, v_t = silu(W_qkv x_t)
        S_t = exp(-rate) S_{t-1} + k_t v_t^T      rate = 2 ** (-8 h / heads) * (1 - layer / (depth - 1)) in head h
        y_t = W_out (RMSNorm(S_t^T q_t) * sigmoid(W_gate x_t))

    Paper: MiniMax-01, <https://arxiv.org/abs/2501.08313>.

    Example:
        >>> layer = LightningAttention(64, heads=4, layer=2, depth=8, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    Args:
        layer: This one's number among the model's `depth` layers, from 0.

    The other keywords mean what they do in `Attention`.
    """

    kind = "lightning"

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        backend: Backend = "auto",
        dtype: Any = None,
        layer: NonNegativeInt = 0,
        depth: PositiveInt = 1,
        norm_eps: PositiveFloat = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        if layer >= depth:
            raise InputError(f"layer={layer} must be less than depth={depth}, or the state would grow without bound")
        self.head_dim = head_size(width, heads, head_dim)
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.state_shape = heads, self.head_dim, self.head_dim
        self.fading = 1 - layer / max(depth - 1, 1) + 1e-5

        linear = functools.partial(projection, dtype=self.dtype, rngs=rngs)
        inner = heads * self.head_dim
        self.qkv = linear(width, 3 * inner)
        self.gate = linear(width, inner)
        self.norm = RMSNorm(inner, norm_eps, self.dtype)
        self.out = linear(inner, width, depth=depth)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        out, _ = self.recur(*self._qkv_and_log_decay(x), segment_ids=segment_ids, shard=shard)
        return self._output(out, x)

    def extend(
        self, x: Activations, cache: RecurrentCache, seq_lengths: SeqLengths = None
    ) -> tuple[Activations, RecurrentCache]:
        cache = cache_for(x, cache)
        out, state = self.recur(*self._qkv_and_log_decay(x), segment_ids=padding(x, seq_lengths), state=cache.state)
        return cache.replace(state=state).advance(self._output(out, x), seq_lengths)

    def head_axes(self, devices: int) -> dict[str, int]:
        check_devices_divide(devices, heads=self.state_shape[0])
        return {"qkv": -1, "gate": -1, "norm": -1, "out.kernel": -2}

    def rates(self) -> Float[Array, " heads"]:
        heads = self.state_shape[0]
        return 2 ** (-8 * jnp.arange(1, heads + 1) / heads) * self.fading

    def _qkv_and_log_decay(self, x: Activations) -> tuple[PerHead, PerHead, PerHead, Float[Array, "batch time heads"]]:
        check_shapes(x=(x, "batch time width"))
        qkv = split_heads(jax.nn.silu(self.qkv(x)), self.head_dim)
        q, k, v = jnp.split(qkv, 3, axis=2)
        log_decay = jnp.zeros_like(v[..., 0], jnp.float32) - self.rates()
        return q, k, v, log_decay

    def _output(self, out: PerHead, x: Activations) -> Activations:
        gate = show(self, "output_gate", jax.nn.sigmoid(self.gate(x)))
        return self.out(self.norm(join_heads(out)) * gate)


def _phi(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns `elu(x) + 1`, without the subtraction that would round small features to zero in bfloat16."""
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x)))

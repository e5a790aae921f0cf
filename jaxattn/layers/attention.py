"""Softmax attention over the whole past."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.layers.capturing import show
from jaxattn.layers.kv_cache import KeysValues
from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import (
    PerHead,
    RMSNorm,
    check_devices_divide,
    compute_dtype,
    head_size,
    join_heads,
    projection,
    split_heads,
    unit_rms,
    validated,
)
from jaxattn.layers.rope import Rope, RopeBase, RopeFraction, RopeScaling
from jaxattn.layers.segments import PositionCount, Positions
from jaxattn.layers.softmax_mixer import SoftmaxMixer, Variant
from jaxattn.ops.backends import Backend

QKNorm = Literal["none", "rms", "zero-centred", "across-heads"]


class Attention(SoftmaxMixer):
    """Causal softmax attention, with RoPE and grouped-query attention (GQA).

    Each token compares its query with the key of every earlier token, and takes a weighted mean of their values. It
    forgets nothing, so its work for a token and its KV cache both grow with the length.

        q_t, k_t, v_t = RoPE(W_q x_t), RoPE(W_k x_t), W_v x_t
        a_ts = softmax over s <= t of (scale * q_t . k_s)
        y_t  = W_out sum_s a_ts v_s

    Papers: Vaswani et al., <https://arxiv.org/abs/1706.03762>; for GQA, <https://arxiv.org/abs/2305.13245>.

    Example:
        >>> layer = Attention(64, heads=4, kv_heads=2, rngs=nnx.Rngs(0))
        >>> x = jnp.ones((1, 10, 64))
        >>> layer(x).shape
        (1, 10, 64)
        >>> y, cache = layer.extend(x, layer.init_cache(batch=1, max_length=32))
        >>> cache.lengths.tolist()
        [10]

    Args:
        width: The size of the input and the output.
        heads: How many query heads there are.
        head_dim: Their size; by default `width / heads`.
        kv_heads: How many key/value heads they share; by default each has its own.
        qk_norm: An RMSNorm on each head's query and key. A `zero-centred` one multiplies by `1 + scale`, and one
            that goes `across-heads` normalises all heads together, as in Olmo.
        value_norm: Divides each head's value by its root mean square, as in Gemma 4.
        output_gate: Multiplies the heads' output by `sigmoid(W_gate x_t)`.
        rope_base: The base of RoPE's wavelengths.
        rope_fraction: The share of each head's channels that RoPE rotates.
        rope_proportional: That share is of the frequencies that a whole head would have, the fastest first, as in
            Gemma 4. Otherwise the rotated channels have all wavelengths up to `rope_base`.
        rope_scaling: Stretches RoPE over a longer context, as in `{"kind": "linear", "factor": 4}`.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        log_scale: Multiplies the query at position `t` by `1 + log_scale * ln(1 + (t + 1) // log_scale_length)`, so
            that attention stays sharp in a long context. Llama 4 has 0.1 in its layers without RoPE.
        log_scale_length: The length from which that factor is more than 1.
        qkv_bias: Adds a bias to the queries, keys and values.
        out_bias: Adds a bias to the output.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sink_logits: Adds a learned term to each softmax's denominator, so that a head can attend to nothing.
        shared_kv: Makes it a follower. It has no keys, values or KV cache of its own, and reads those of an earlier
            layer, which it takes as `shared`.
        backend: The implementation of the op.
        dtype: The type of the arithmetic, by default float32. Weights are always float32.
        depth: How many layers the model has. In a deeper one, `W_out` starts smaller.
        norm_eps: The epsilon of the norms.
        rngs: Draws the weights.
    """

    kind = "attention"
    variant = Variant(family="attention", mask="dense")

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        kv_heads: PositiveInt | None = None,
        qk_norm: QKNorm = "none",
        value_norm: bool = False,
        output_gate: bool = False,
        rope_base: RopeBase = 10_000,
        rope_fraction: RopeFraction = 1.0,
        rope_proportional: bool = False,
        rope_scaling: RopeScaling | None = None,
        scale: PositiveFloat | None = None,
        log_scale: NonNegativeFloat = 0.0,
        log_scale_length: PositionCount = 8192,
        qkv_bias: bool = False,
        out_bias: bool = False,
        softcap: PositiveFloat | None = None,
        sink_logits: bool = False,
        shared_kv: bool = False,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        norm_eps: PositiveFloat = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        head_dim = head_size(width, heads, head_dim)
        kv_heads = kv_heads or heads
        check_kv_heads(heads, kv_heads)
        self.heads = heads
        self.head_dim = head_dim
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.scale = scale or head_dim**-0.5
        self.softcap = softcap
        self.log_scale = log_scale
        self.log_scale_length = log_scale_length if log_scale else None
        self.value_norm = value_norm
        self.norm_eps = norm_eps
        self.shared_kv = shared_kv
        if rope_proportional:
            self.rope = Rope(head_dim, rope_base, rope_scaling, turning_share=rope_fraction)
        else:
            self.rope = Rope(int(head_dim * rope_fraction), rope_base, rope_scaling)
        self.kv_shapes = (kv_heads, head_dim), (kv_heads, head_dim)
        self.score_flops = 2 * heads * head_dim
        self.value_flops = 2 * heads * head_dim

        linear = functools.partial(projection, dtype=self.dtype, rngs=rngs)
        norm = functools.partial(RMSNorm, eps=norm_eps, dtype=self.dtype, zero_centred=qk_norm == "zero-centred")
        self.q = linear(width, heads * head_dim, bias=qkv_bias)
        self.k = None if shared_kv else linear(width, kv_heads * head_dim, bias=qkv_bias)
        self.v = None if shared_kv else linear(width, kv_heads * head_dim, bias=qkv_bias)
        self.out = linear(heads * head_dim, width, bias=out_bias, depth=depth)
        self.gate = linear(width, heads * head_dim) if output_gate else None
        query_channels = heads * head_dim if qk_norm == "across-heads" else head_dim
        key_channels = kv_heads * head_dim if qk_norm == "across-heads" else head_dim
        self.q_norm = None if qk_norm == "none" else norm(query_channels)
        self.k_norm = None if qk_norm == "none" or shared_kv else norm(key_channels)
        self.sink_logits = nnx.Param(jnp.zeros(heads, jnp.float32)) if sink_logits else None

    def project(self, x: Activations, positions: Positions) -> tuple[PerHead, KeysValues]:
        q = self.rope(_normed(split_heads(self.q(x), self.head_dim), self.q_norm), positions)
        if self.log_scale_length:
            growth = jnp.log1p((positions + 1) // self.log_scale_length)
            q = (q * (1 + self.log_scale * growth[..., None, None])).astype(q.dtype)
        if self.k is None or self.v is None:
            return q, ()
        k = self.rope(_normed(split_heads(self.k(x), self.head_dim), self.k_norm), positions)
        v = split_heads(self.v(x), self.head_dim)
        if self.value_norm:
            v = unit_rms(v, self.norm_eps).astype(v.dtype)
        return q, (k, v)

    def output(self, attended: PerHead, x: Activations) -> Activations:
        joined = join_heads(attended)
        if self.gate is not None:
            joined = joined * show(self, "output_gate", jax.nn.sigmoid(self.gate(x)))
        return self.out(joined)

    def sinks(self) -> Float[Array, " heads"] | None:
        return None if self.sink_logits is None else self.sink_logits[...]

    def head_axes(self, devices: int) -> dict[str, int]:
        """Key/value heads that are too few to split stay whole on every device."""
        check_devices_divide(devices, heads=self.heads)
        kv_heads, _ = self.kv_shapes[0]
        axes = {"q": -1, "gate": -1, "sink_logits": -1, "out.kernel": -2}
        if kv_heads % devices == 0:
            axes |= {"k": -1, "v": -1}
        for name, norm in (("q", self.q_norm), ("k", self.k_norm)):
            if name in axes and norm is not None and norm.scale.shape[-1] > self.head_dim:
                axes[f"{name}_norm"] = -1
        return axes


def _normed(x: PerHead, norm: RMSNorm | None) -> PerHead:
    """The norm's size says whether it takes each head alone, or all together."""
    if norm is None:
        return x
    head_dim = x.shape[-1]
    if norm.scale.size == head_dim:
        return norm(x)
    return split_heads(norm(join_heads(x)), head_dim)


def check_kv_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        divisors = [count for count in range(1, heads + 1) if heads % count == 0]
        nearest = min(divisors, key=lambda count: abs(count - kv_heads))
        raise InputError(f"kv_heads={kv_heads} must divide heads={heads}; the nearest is {nearest}")

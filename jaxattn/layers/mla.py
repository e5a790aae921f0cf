"""Multi-head latent attention (MLA)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.layers.capturing import show
from jaxattn.layers.kv_cache import KeysValues
from jaxattn.layers.mixer import Activations, Flops, Lengths, SegmentIds
from jaxattn.layers.parts import (
    PerHead,
    RMSNorm,
    check_devices_divide,
    compute_dtype,
    head_size,
    join_heads,
    on_every_device,
    projection,
    projection_flops,
    split_heads,
    validated,
)
from jaxattn.layers.rope import Rope, RopeBase, RopeFraction, RopeScaling
from jaxattn.layers.segments import Positions, positions
from jaxattn.layers.sequence_parallel import SequenceShard, keys_in_reach
from jaxattn.layers.sharing import Shared
from jaxattn.layers.softmax_mixer import SoftmaxMixer, Variant
from jaxattn.ops.backends import Backend
from jaxattn.ops.blocks import contract
from jaxattn.ops.sharding import gathered_for

_NORM_EPS = 1e-6  # published models keep this, whatever their other norms have


class LatentAttention(SoftmaxMixer):
    """Multi-head latent attention (MLA), from DeepSeek-V2.

    Every head's keys and values are projected from one small vector for each token, the latent. Only that is cached,
    with a few channels for RoPE that all heads share, so the KV cache is a fraction of plain attention's.

        q_t, q_rope_t = W_q RMSNorm(W_q_down x_t)
        c_t, k_rope_t = W_kv_down x_t,  with c_t normalised
        k_t, v_t      = W_k_up c_t, W_v_up c_t
        a_ts = softmax over s <= t of (scale * (q_t . k_s + RoPE(q_rope_t) . RoPE(k_rope_s)))
        y_t  = W_out sum_s a_ts v_s

    Decoding uses the absorbed form, which never builds `k` or `v`: `q_t . k_s = (W_k_up^T q_t) . c_s`, and `W_v_up`
    is applied after the sum.

    Paper: <https://arxiv.org/abs/2405.04434>.

    Example:
        >>> layer = LatentAttention(64, heads=4, latent_dim=24, rope_dim=8, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)
        >>> layer.cache_bytes(length=1, entry_bytes=2)  # plain attention would keep 256
        64

    Args:
        width: The size of the input and the output.
        heads: How many heads there are.
        head_dim: The channels of a key that come from the latent; by default `width / heads`.
        rope_dim: The channels of a key that all heads share; by default half of `head_dim`.
        value_dim: The size of a head's value; by default `head_dim`.
        latent_dim: The size of `c`; by default a `head_dim` for each two heads, from 1 to 4.
        query_rank: The size of `W_q_down x`; by default half of the width. 0 projects queries from `x` directly.
        scale: Multiplies the scores; by default `(head_dim + rope_dim) ** -0.5`.

    The other keywords are those of `Attention`.
    """

    kind = "mla"
    variant = Variant(family="mla", mask="dense")

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        heads: PositiveInt,
        head_dim: PositiveInt | None = None,
        rope_dim: NonNegativeInt | None = None,
        value_dim: PositiveInt | None = None,
        latent_dim: PositiveInt | None = None,
        query_rank: NonNegativeInt | None = None,
        scale: PositiveFloat | None = None,
        output_gate: bool = False,
        rope_base: RopeBase = 10_000,
        rope_fraction: RopeFraction = 1.0,
        rope_scaling: RopeScaling | None = None,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        rngs: nnx.Rngs,
    ) -> None:
        head_dim = head_size(width, heads, head_dim)
        self.heads = heads
        self.head_dim = head_dim
        self.dtype = compute_dtype(dtype)
        self.backend = backend
        self.rope_dim = (head_dim + 1) // 2 if rope_dim is None else rope_dim
        self.value_dim = value_dim or head_dim
        self.latent_dim = latent_dim or head_dim * min(4, (heads + 1) // 2)
        self.query_rank = (width + 1) // 2 if query_rank is None else query_rank
        self.scale = scale or (head_dim + self.rope_dim) ** -0.5
        self.rope = Rope(int(self.rope_dim * rope_fraction), rope_base, rope_scaling, interleaved=True)
        self.kv_shapes = ((1, self.latent_dim + self.rope_dim),)
        self.score_flops = 2 * heads * (self.latent_dim + self.rope_dim)
        self.value_flops = 2 * heads * self.latent_dim

        linear = functools.partial(projection, dtype=self.dtype, rngs=rngs)
        if self.query_rank:
            self.q_down = linear(width, self.query_rank)
            self.q_norm = RMSNorm(self.query_rank, _NORM_EPS, self.dtype)
        self.q = linear(self.query_rank or width, heads * (head_dim + self.rope_dim))
        self.kv_down = linear(width, self.latent_dim + self.rope_dim)
        self.kv_norm = RMSNorm(self.latent_dim, _NORM_EPS, self.dtype)
        self.k_up = linear(self.latent_dim, heads * head_dim)
        self.v_up = linear(self.latent_dim, heads * self.value_dim)
        self.out = linear(heads * self.value_dim, width, depth=depth)
        self.gate = linear(width, heads * self.value_dim) if output_gate else None

    def __call__(
        self,
        x: Activations,
        segment_ids: SegmentIds = None,
        shard: SequenceShard | None = None,
        shared: Shared | None = None,
    ) -> Activations:
        self.show_attention(x, segment_ids, shard, shared)
        q, q_rope, latent, k_rope = self._compress(x, positions(segment_ids, x, shard))
        (latent, k_rope), layout = keys_in_reach((latent, k_rope), segment_ids, shard)
        k = split_heads(self.k_up(latent[:, :, 0]), self.head_dim)
        v = split_heads(self.v_up(latent[:, :, 0]), self.value_dim)
        q = jnp.concatenate([q, q_rope], axis=-1)
        every_heads_k_rope = k_rope + jnp.zeros_like(k[..., :1])  # a mesh then splits it as it does k
        k = jnp.concatenate([k, every_heads_k_rope], axis=-1)
        attended = self.attend(q, (k, v), backend=self.backend, **layout)
        return self._join(attended, x)

    def project(self, x: Activations, positions: Positions) -> tuple[PerHead, KeysValues]:
        """Returns the absorbed form's queries, and the one array that is the key and the value of all heads."""
        q, q_rope, latent, k_rope = self._compress(x, positions)
        absorbed = contract("bthd,lhd->bthl", q, self._by_head(self.k_up, x)).astype(self.dtype)
        queries = jnp.concatenate([absorbed, q_rope], axis=-1)
        cached = jnp.concatenate([latent, k_rope], axis=-1)
        return queries, (cached,)

    def output(self, attended: PerHead, x: Activations) -> Activations:
        values = contract("bthl,lhd->bthd", attended[..., : self.latent_dim], self._by_head(self.v_up, x))
        return self._join(values.astype(self.dtype), x)

    def low_rank_query(self, x: Activations) -> Float[Array, "batch time rank"] | None:
        """Returns what the queries are projected from, or None if that is `x` itself."""
        return self.q_norm(self.q_down(x)) if self.query_rank else None

    def _compress(self, x: Activations, positions: Positions) -> tuple[PerHead, PerHead, PerHead, PerHead]:
        """Returns `q`, `RoPE(q_rope)`, the latent `c` and `RoPE(k_rope)`."""
        low_rank = self.low_rank_query(x)
        query_input = x if low_rank is None else low_rank
        queries = split_heads(self.q(query_input), self.head_dim + self.rope_dim)
        q, q_rope = jnp.split(queries, [self.head_dim], axis=-1)
        latent, k_rope = jnp.split(on_every_device(self.kv_down(x))[:, :, None], [self.latent_dim], axis=-1)
        return q, self.rope(q_rope, positions), self.kv_norm(latent), self.rope(k_rope, positions)

    def _join(self, values: PerHead, x: Activations) -> Activations:
        joined = join_heads(values)
        if self.gate is not None:
            joined = joined * show(self, "output_gate", jax.nn.sigmoid(self.gate(x)))
        return self.out(joined)

    def _by_head(self, up: nnx.Linear, x: Activations) -> Float[Array, "latent heads dim"]:
        kernel = gathered_for(up.kernel[...].astype(self.dtype), x)
        return split_heads(kernel, up.out_features // self.heads)

    def head_axes(self, devices: int) -> dict[str, int]:
        """All heads share the latent, so every device has the whole cache."""
        check_devices_divide(devices, heads=self.heads)
        return {"q": -1, "k_up": -1, "v_up": -1, "gate": -1, "out.kernel": -2}

    def forward_flops(self, lengths: Lengths) -> Flops:
        """Counts the form of `__call__`, which builds every head's keys and values."""
        per_token_read = 2 * self.heads * (self.head_dim + self.rope_dim + self.value_dim)
        return projection_flops(self) + per_token_read * lengths

    def absorbed_flops(self, lengths: Lengths) -> Flops:
        """Returns each token's FLOPs in the absorbed form."""
        return super().forward_flops(lengths)

    def decode_flops(self, length: int) -> float:
        return float(self.absorbed_flops(np.array([length], float))[0])

"""Linear attention with `elu + 1` features (Katharopoulos et al., 2020)."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxattn import ops
from jaxattn.layers.mixer import Activations, AuxLosses, Context, Flops, Lengths, Mixer, MixerConfig
from jaxattn.layers.parts import join_heads, projection, projection_flops, split_heads
from jaxattn.layers.size import Heads, Size


class LinearConfig(Heads, MixerConfig):
    pass


class LinearAttention(Mixer):
    kind = "linear"
    Config = LinearConfig

    def __init__(self, config: LinearConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.config = config
        inner = config.heads * config.head_dim
        self.qkv = projection(size.width, 3 * inner, size, rngs)
        self.out = projection(inner, size.width, size, rngs, residual=True)

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        q, k, v = jnp.split(split_heads(self.qkv(x), self.config.head_dim), 3, axis=2)
        # One more value that is always 1 sums the weights, which is the normaliser.
        v = jnp.concatenate([v, jnp.ones_like(v[..., :1])], axis=-1)
        sums, _ = ops.linear_attention(
            _features(q), _features(k), v, segment_ids=context.segment_ids, scale=1, backend=self.config.backend
        )
        return self.out(join_heads(sums[..., :-1] / jnp.maximum(sums[..., -1:], 1e-6))), {}

    @property
    def state_size(self) -> int:
        return self.config.heads * self.config.head_dim * (self.config.head_dim + 1)

    def forward_flops(self, lengths: Lengths) -> Flops:
        # A token writes the state once and reads it once.
        return np.full_like(lengths, projection_flops(self) + 2 * 2 * self.state_size)

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return 4 * self.state_size


def _features(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`elu(x) + 1`, without the subtraction that would round small features to zero in bfloat16."""
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x)))

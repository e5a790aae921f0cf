"""Linear attention: with `elu + 1` features (Katharopoulos et al., 2020), or with MiniMax's fixed decays."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxattn import ops
from jaxattn.layers.mixer import Activations, Context, MixerConfig
from jaxattn.layers.parts import RMSNorm, join_heads, projection, split_heads
from jaxattn.layers.recurrent import Memory, Recurrent
from jaxattn.layers.size import Heads, Size


class LinearConfig(Heads, MixerConfig):
    pass


class LinearAttention(Recurrent):
    kind = "linear"
    Config = LinearConfig

    def __init__(self, config: LinearConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.config, self.state_shape = config, (config.heads, config.head_dim, config.head_dim + 1)
        inner = config.heads * config.head_dim
        self.qkv = projection(size.width, 3 * inner, size, rngs)
        self.out = projection(inner, size.width, size, rngs, residual=True)

    def extend(self, x: Activations, context: Context, cache: Memory) -> tuple[Activations, Memory]:
        q, k, v = jnp.split(split_heads(self.qkv(x), self.config.head_dim), 3, axis=2)
        sums, state = ops.linear_attention(
            _features(q),
            _features(k),
            # One more value that is always 1 sums the weights, which is the normaliser.
            jnp.concatenate([v, jnp.ones_like(v[..., :1])], axis=-1),
            state=cache.state,
            segment_ids=context.segment_ids,
            scale=1,
            backend=self.config.backend,
        )
        return self.out(join_heads(sums[..., :-1] / jnp.maximum(sums[..., -1:], 1e-6))), Memory(state)


class LightningAttention(Recurrent):
    kind = "lightning"
    Config = LinearConfig

    def __init__(self, config: LinearConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.config, self.depth, self.state_shape = config, size.depth, (config.heads, config.head_dim, config.head_dim)
        inner = config.heads * config.head_dim
        self.qkv = projection(size.width, 3 * inner, size, rngs)
        self.gate = projection(size.width, inner, size, rngs)
        self.norm = RMSNorm(inner, size)
        self.out = projection(inner, size.width, size, rngs, residual=True)

    def rates(self, layer: int) -> Float[Array, " heads"]:
        """ALiBi's slopes, fading from the first layer to almost nothing in the last."""
        slopes = 2 ** (-8 * jnp.arange(1, self.config.heads + 1) / self.config.heads)
        return slopes * (1 - layer / max(self.depth - 1, 1) + 1e-5)

    def extend(self, x: Activations, context: Context, cache: Memory) -> tuple[Activations, Memory]:
        q, k, v = jnp.split(split_heads(jax.nn.silu(self.qkv(x)), self.config.head_dim), 3, axis=2)
        out, state = ops.linear_attention(
            q,
            k,
            v,
            log_decay=jnp.broadcast_to(-self.rates(context.layer), v.shape[:3]),
            state=cache.state,
            segment_ids=context.segment_ids,
            scale=1,
            backend=self.config.backend,
        )
        return self.out(self.norm(join_heads(out)) * jax.nn.sigmoid(self.gate(x))), Memory(state)


def _features(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`elu(x) + 1`, without the subtraction that would round small features to zero in bfloat16."""
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x)))

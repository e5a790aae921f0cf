"""The small pieces that mixers and blocks are made of."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxattn.layers.mixer import Context
from jaxattn.layers.size import Size


def projection(inputs: int, outputs: int, size: Size, rngs: nnx.Rngs, *, residual: bool = False) -> nnx.Linear:
    """One that writes to the residual stream starts smaller, so that the stream's scale doesn't grow with depth."""
    variance = 1 / inputs / (2 * size.depth if residual else 1)
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=False,
        dtype=size.arithmetic,
        precision=jax.lax.Precision.HIGHEST if size.arithmetic == jnp.float32 else None,
        kernel_init=nnx.initializers.normal(variance**0.5),
        rngs=rngs,
    )


def projection_flops(module: nnx.Module) -> int:
    """For one token to pass through every linear map in `module`."""
    linear = (part for _, part in nnx.iter_modules(module) if isinstance(part, nnx.Linear))
    return sum(2 * part.in_features * part.out_features for part in linear)


def split_heads(x: Float[Array, "batch time channels"], dim: int) -> Float[Array, "batch time heads dim"]:
    return x.reshape(*x.shape[:2], -1, dim)


def join_heads(x: Float[Array, "batch time heads dim"]) -> Float[Array, "batch time channels"]:
    return x.reshape(*x.shape[:2], -1)


class RMSNorm(nnx.Module):
    """A zero-centred one multiplies by `1 + scale`, and starts at zero."""

    def __init__(self, features: int, size: Size, *, zero_centred: bool = False) -> None:
        self.offset, self.dtype = float(zero_centred), size.arithmetic
        self.scale = nnx.Param(jnp.full(features, 1 - self.offset, jnp.float32))

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        x = x.astype(jnp.float32)
        unit = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return (unit * (self.offset + self.scale[...])).astype(self.dtype)


def rope(
    x: Float[Array, "batch time heads dim"], positions: Int[Array, "#batch time"], base: float, fraction: float
) -> Float[Array, "batch time heads dim"]:
    """Turns the first `fraction` of the channels, pairing their first half with their second."""
    pairs = int(x.shape[-1] * fraction) // 2
    frequencies = jnp.array([base ** (-pair / pairs) for pair in range(pairs)], jnp.float32)
    angles = positions[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).astype(x.dtype)


class ShortConvolution(nnx.Module):
    """Causal, one filter a channel, and blind to whatever precedes a document's start."""

    def __init__(self, channels: int, taps: int, *, rngs: nnx.Rngs) -> None:
        bound = taps**-0.5
        self.kernel = nnx.Param(jax.random.uniform(rngs.params(), (taps, channels), jnp.float32, -bound, bound))

    def __call__(self, x: Float[Array, "batch time channels"], context: Context) -> Float[Array, "batch time channels"]:
        taps, length = self.kernel.shape[0], x.shape[1]
        padded = jnp.pad(x, [(0, 0), (taps - 1, 0), (0, 0)])
        out = self.kernel[-1] * x
        for tap in range(taps - 1):
            inside = context.positions[..., None] >= taps - 1 - tap
            out += self.kernel[tap] * jnp.where(inside, padded[:, tap : tap + length], 0)
        return out.astype(x.dtype)

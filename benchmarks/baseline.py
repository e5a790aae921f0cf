"""What a whole step is compared with: a Llama-style model as anyone would write it in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from benchmarks import timing
from jaxattn.layers.size import Size
from jaxattn.ops.backends import compute_capability


def _normalised(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _turned(x: Float[Array, "batch time heads dim"]) -> Float[Array, "batch time heads dim"]:
    first, second = jnp.split(x, 2, axis=-1)
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def _loss(size: Size, weights: PyTree, tokens: Int[Array, "batch time"]) -> Float[Array, ""]:
    embedding, layers = optax.tree.cast(weights, size.arithmetic)
    kernel: str | None = "cudnn" if compute_capability() else None
    x = embedding[tokens[:, :-1]]
    for qkv, out, up, down in layers:
        q, k, v = jnp.split((_normalised(x) @ qkv).reshape(*x.shape[:2], -1, size.head_dim), 3, axis=2)
        mixed = jax.nn.dot_product_attention(_turned(q), _turned(k), v, is_causal=True, implementation=kernel)  # type: ignore[arg-type]
        x += mixed.reshape(*x.shape[:2], -1) @ out
        gate, value = jnp.split(_normalised(x) @ up, 2, axis=-1)
        x += (jax.nn.silu(gate) * value) @ down
    logits = (_normalised(x) @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def step_seconds(size: Size, batch: int, length: int) -> float:
    assert size.vocab_size
    inner, key = size.heads * size.head_dim, jax.random.key(0)
    layer = (size.width, 3 * inner), (inner, size.width), (size.width, 2 * size.mlp_width), (size.mlp_width, size.width)
    draw = functools.partial(jax.nn.initializers.normal(0.02), key)
    weights = draw((size.vocab_size, size.width)), [list(map(draw, layer)) for _ in range(size.depth)]
    adamw = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-4))
    state, tokens = (weights, adamw.init(weights)), jax.random.randint(key, (batch, length + 1), 0, size.vocab_size)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: PyTree, moments: PyTree, tokens: Array) -> tuple[PyTree, PyTree]:
        updates, moments = adamw.update(jax.grad(_loss, 1)(size, weights, tokens), moments, weights)
        return optax.apply_updates(weights, updates), moments

    def advance() -> PyTree:
        nonlocal state
        return (state := step(*state, tokens))

    return timing.seconds(advance)

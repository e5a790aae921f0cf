"""Pairs query heads with the key heads that they share, also where a mesh splits the query heads."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.sharding import device_count, sharding_on_mesh_of, spec_of


def repeat_heads(x: Float[Array, "batch time key_heads ..."], heads: int, like: Array) -> Array:
    """Repeats each key head so that there are `heads` in all, which a mesh splits as it does those of `like`."""
    return jnp.repeat(x, heads // x.shape[2], axis=2, out_sharding=sharding_on_mesh_of(like, *spec_of(like)[:3]))


def contract_by_key_head(
    equation: str, of_queries: Float[Array, "batch time heads _"], of_keys: Float[Array, "batch keys key_heads _"]
) -> Float[Array, "batch time heads _"]:
    """Contracts each query head with its key head. In the equation, each of `n` key heads has `g` query heads."""
    batch, length, heads, _ = of_queries.shape
    # On a mesh, each device needs a key head of its own.
    key_heads = math.lcm(of_keys.shape[2], device_count(of_queries, 2))
    if key_heads > of_keys.shape[2]:
        of_keys = repeat_heads(of_keys, key_heads, like=of_queries)
    sharding = sharding_on_mesh_of(of_queries, *spec_of(of_queries)[:3])
    grouped = jnp.reshape(of_queries, (batch, length, key_heads, heads // key_heads, -1), out_sharding=sharding)
    return jnp.reshape(contract(equation, grouped, of_keys), (batch, length, heads, -1), out_sharding=sharding)

"""The delta rule's triangle, inverted with nothing but masks and products, which any device and a TPU kernel have."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.blocks import contract

Pairs = Float[Array, "*leading size size"]
# The name, for `jax.checkpoint`, of what is small and takes long to find again.
COSTLY = "costly"
_SMALLEST_HALF = 16  # smaller products fill neither a tensor core nor a CPU's vectors


def indices(size: int) -> list[Int[Array, "size size"]]:
    return [jax.lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1)]


def levels(size: int) -> Iterator[tuple[int, Bool[Array, "size size"]]]:
    """For blocks of 2, 4, 8, ... tokens, the pairs `i > j` that lie in different halves of one."""
    i, j = indices(size)
    for level in range(size.bit_length() - 1):
        yield level, (i > j) & ((i ^ j) >> level == 1)


@jax.custom_vjp
def inverse(lower: Pairs) -> Pairs:
    """Of the identity plus what lies below the diagonal. The inverses of ever larger blocks are merged in pairs."""
    i, j = indices(lower.shape[-1])
    merged = (i == j).astype(lower.dtype)
    for level, straddling in levels(lower.shape[-1]):
        corner = lower * straddling.astype(lower.dtype)
        if level:
            corner = contract("...ij,...jk->...ik", merged, contract("...ij,...jk->...ik", corner, merged))
        merged -= corner
    return jnp.broadcast_to(merged, lower.shape)


def _backward(merged: Pairs, cotangent: Pairs) -> tuple[Pairs]:
    i, j = indices(merged.shape[-1])
    d_lower = -contract("...ji,...jk->...ik", merged, contract("...ij,...kj->...ik", cotangent, merged))
    return (jnp.where(i > j, d_lower, 0),)


inverse.defvjp(lambda lower: (inverse(lower),) * 2, _backward)


@jax.custom_vjp
def inverse_by_halves(lower: Pairs) -> Pairs:
    """Returns `inverse`, and spends no product on the zeros above the diagonal. It slices, so it is not for kernels."""
    half = lower.shape[-1] // 2
    if half < _SMALLEST_HALF:
        return inverse(lower)
    first, second = inverse_by_halves(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -contract("...ij,...jk->...ik", second, contract("...ij,...jk->...ik", lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


inverse_by_halves.defvjp(lambda lower: (checkpoint_name(inverse_by_halves(lower), COSTLY),) * 2, _backward)

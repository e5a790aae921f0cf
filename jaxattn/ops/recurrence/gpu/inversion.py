"""Inverts the delta rule's triangle on the tensor cores, by forward substitution on blocks that double in size.

Given the inverses of the diagonal blocks of one size, a Newton step inside blocks of twice the size is exactly the
substitution that merges them. It also mends earlier rounding, so only one last step has to be precise.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.ops.recurrence.gpu.tiles import CHUNK, Tile, indices, narrow, split
from jaxattn.ops.warpgroup import Ref


def invert(
    overlap: Tile,
    parts: tuple[Ref, Ref],
    estimate: Ref,
    publish: Callable[..., None],
    sum_of_products: Callable[..., Tile],
) -> Tile:
    """Returns `(I + overlap) ** -1`.

    Args:
        overlap: Zero on and above the diagonal.
        parts: Two buffers, which are overwritten.
        estimate: A third.
        publish: Takes pairs of a buffer and a tile, and writes each tile where a matmul can read it.
        sum_of_products: Takes pairs of a tile and a buffer, and adds their products to `plus`.
    """
    publish(*zip(parts, split(overlap), strict=True))

    def negated_inside(block: jax.Array | int, x: Tile) -> Tile:
        """Returns `-x` below the diagonal of the blocks of that size, and zeros elsewhere."""
        i, j = indices()
        return jnp.where((i & -block <= j) & (j < i), -x, 0.0)

    def newton_step(inverse: Tile, block: jax.Array | int, parts: tuple[Ref, ...]) -> Tile:
        rounded = narrow(inverse)
        publish((estimate, rounded))
        inverse = rounded.astype(jnp.float32)
        product = sum_of_products(*((rounded, part) for part in parts), plus=inverse)
        residual = negated_inside(block, product)  # the identity minus the product, whose diagonal is all ones
        return sum_of_products((narrow(residual), estimate), plus=inverse)

    i, j = indices()
    inverse = jnp.where(i == j, 1.0, negated_inside(2, overlap))
    inverse = lax.fori_loop(2, CHUNK.bit_length(), lambda level, x: newton_step(x, 1 << level, parts[:1]), inverse)
    return newton_step(inverse, CHUNK, parts)

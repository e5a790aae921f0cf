"""From a tile of dot products to the exponents of its softmax, which the kernels take in base 2."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Matrix = Float[Array, "batch time heads dim"]
Statistic = Float[Array, "batch heads padded"]
Tile = Float[Array, "rows columns"]

LOG2_E = math.log2(math.e)


class Scoring(NamedTuple):
    """A score is `squash(products)` times a positive number, which can wait until the top score is known."""

    scale: float
    softcap: float | None

    def squash(self, products: Tile) -> Tile:
        return products if self.softcap is None else jnp.tanh(products * (self.scale / self.softcap))

    def through_squash(self, gradient: Tile, squashed: Tile) -> Tile:
        """From the gradient of the scores to that of `scale * products`. What is masked is `-inf` in `squashed`."""
        return gradient if self.softcap is None else gradient * jnp.maximum(1 - squashed * squashed, 0)

    @property
    def to_exponent(self) -> float:
        return (self.softcap or self.scale) * LOG2_E


def positive_scoring(q: Matrix, scale: float, softcap: float | None) -> tuple[Matrix, Scoring]:
    """Moves the scale's sign into the queries."""
    if scale <= 0:
        q, scale = (-q, -scale) if scale else (0 * q, 1.0)
    return q, Scoring(scale, softcap)

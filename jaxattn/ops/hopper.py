"""Matrix products with `wgmma`, which only Hopper has. It reads its operands from shared memory by itself."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops.warpgroup import Ref, filled


def matmul(
    a: Ref | Float[Array, "rows inner"], b: Ref, plus: Float[Array, "rows columns"] | None = None
) -> Float[Array, "rows columns"]:
    """`a @ b + plus` in float32, awaited. `b` is in shared memory; `a` is there or in registers."""
    if plus is not None:
        return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(plgpu.ACC.init(plus))

    def product(accumulator: Ref) -> Float[Array, "rows columns"]:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def sum_of_products(
    *operands: Sequence[Ref | Float[Array, "rows inner"]], plus: Float[Array, "rows columns"] | None = None
) -> Float[Array, "rows columns"]:
    """Returns `matmul` summed over several pairs, with one wait for them all."""

    def accumulate(accumulator: Ref) -> None:
        for a, b in operands:
            plgpu.wgmma(accumulator, a, b)

    if plus is None:
        plus = filled((operands[0][0].shape[0], operands[0][1].shape[1]), 0)
    return pl.run_state(accumulate)(plgpu.ACC.init(plus))

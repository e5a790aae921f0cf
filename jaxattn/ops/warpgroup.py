"""What all our GPU kernels share: buffers and register layouts that suit the tensor cores, and the hardware's limits.

A kernel's code is that of one warpgroup, which is 128 threads. The instructions are in `hopper.py` and `ampere.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

# A reference to global or shared memory, or to a barrier. Pallas has no public type that covers their views.
Ref = Any
Index = Int[Array, ""] | int

# How a warpgroup's registers hold a matrix, one value for each of its rows, and one for each of its columns.
MATRIX = plgpu.Layout.WGMMA
ROWS = MATRIX.reduce(1)
COLUMNS = MATRIX.reduce(0)

# The type of a reference that inlined instructions only read. JAX 0.11 doesn't ask.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()

# Copies to and from a `swizzled` buffer move whole groups of rows, so the array's length must be a multiple of this.
ROW_GROUP = 8
# CUDA's limit on a grid's y and z. Pallas puts the last axis on x, the one before on y, and all others together on z.
GRID_LIMIT = 65535
# Offsets into global memory have 32 bits.
SIZE_LIMIT = 2**31
# The bits in a word of a mask.
WORD = 32


def compiler_params(**overrides: Any) -> plgpu.CompilerParams:
    """Lane semantics take layouts as written; the default's search for them can run for minutes."""
    return plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane).replace(**overrides)


def is_interpreted() -> bool:
    """Says whether kernels are being traced for the interpreter, which can't run inlined instructions."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None  # the GPU's interpreter sets it too


def swizzled(shape: Sequence[int], dtype: DTypeLike, inner: int = 64) -> pl.MemoryRef:
    """Shared memory whose last two axes a matmul can read, as they are or transposed, in sums of `inner` terms."""
    return plgpu.SMEM(shape, dtype, transforms=swizzling(shape, dtype, inner))


def swizzling(shape: Sequence[int], dtype: DTypeLike, inner: int = 64) -> tuple[Any, ...]:
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(128, shape[-1] * itemsize, inner * itemsize)
    tiling = plgpu.TilingTransform((ROW_GROUP, swizzle // itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def transposed(buffer: Ref) -> Ref:
    return buffer.transpose((1, 0))


def read(tile: Ref) -> Float[Array, "rows columns"]:
    """Returns a buffer's matrix in float32."""
    return plgpu.load(tile, layout=MATRIX).astype(jnp.float32)


def filled(shape: Sequence[int], value: float, layout: Any = MATRIX) -> Float[Array, "..."]:
    """A float32 constant with a layout, as the start of a loop's carry needs."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: Sequence[int], axis: int) -> Shaped[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def per_row(x: Shaped[Array, " rows"], shape: Sequence[int]) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), MATRIX)


def per_column(x: Shaped[Array, " columns"], shape: Sequence[int]) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [1]), MATRIX)


def varying_like[Tree](tree: Tree, others: Any) -> Tree:
    """Under `shard_map`, marks `tree` as varying over every mesh axis that any of `others` does. Kernels forget to."""
    axes = {axis for x in jax.tree.leaves(others) for axis in jax.typeof(x).manual_axis_type.varying}
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(sorted(axes - jax.typeof(x).manual_axis_type.varying)), to="varying"), tree
    )

"""A chunk's tiles, and their ways between global memory, shared memory and registers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.hopper import (
    MATRIX,
    Ref,
    compiler_params,
    filled,
    iota,
    per_column,
    per_row,
    swizzled,
    transposed,
    varying_like,
)

CHUNK = 64
WIDTH = 64  # of the strips into which keys and values are cut
PAIRS = (CHUNK, CHUNK)

Tokens = Float[Array, "batch time heads dim"]
States = Float[Array, "batch chunks heads value key"]
Tile = Float[Array, "rows columns"]


class Place(NamedTuple):
    """One chunk of one value head."""

    batch: Int[Array, ""]
    chunk: Int[Array, ""]
    head: Int[Array, ""]
    heads: int

    @classmethod
    def of_block(cls, heads: int) -> "Place":
        return cls(lax.axis_index("batch"), lax.axis_index("chunk"), lax.axis_index("head"), heads)

    def channels(self, array: Ref, channels: pl.Slice) -> Ref:
        """Some of a tile's columns."""
        if len(array.shape) == 5:
            return array.at[self.batch, self.chunk, self.head, :, channels]
        return self.tile(array, channels)

    def tile(self, array: Ref, values: Any = slice(None)) -> Ref:
        """Of `[batch, chunks, heads, value, :]`, or of `[batch, time, heads, value]`, whose heads may serve groups."""
        if len(array.shape) == 5:
            return array.at[self.batch, self.chunk, self.head, values]
        head = lax.div(self.head, jnp.int32(self.heads // array.shape[2]))
        return array.at[self.batch, pl.ds(self.chunk * CHUNK, CHUNK), head, values]


def launch(kernel: Callable[..., None], name: str, *, inputs: Any, outputs: Any, scratch: dict, grid: dict) -> Any:
    """Runs `kernel(inputs, outputs, **scratch)` in blocks of one warpgroup. `outputs` gives shapes and types only."""
    shapes, structure = jax.tree.flatten(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs))
    results = plgpu.kernel(
        lambda inputs, *outputs, **scratch: kernel(inputs, jax.tree.unflatten(structure, outputs), **scratch),
        out_type=shapes,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=compiler_params(),
        kernel_name=f"recurrence_{name}",
    )(varying_like(inputs, inputs))
    return jax.tree.unflatten(structure, varying_like(results, inputs))


def buffer_for(array: Array | jax.ShapeDtypeStruct, *stages: int) -> pl.MemoryRef:
    """For what `Place.tile` takes of the array."""
    shape = *stages, *(array.shape[3:] if array.ndim == 5 else (CHUNK, array.shape[3]))
    return buffer(*shape) if array.dtype == jnp.bfloat16 else plgpu.SMEM(shape, array.dtype)


def buffer(*shape: int) -> pl.MemoryRef:
    return swizzled(shape, jnp.bfloat16)


def fetch(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    """Starts copies into shared memory. Each is one arrival at the barrier."""
    for source, destination in copies:
        plgpu.copy_gmem_to_smem(source, destination, barrier)


def send(*copies: tuple[Ref, Ref]) -> None:
    """Starts copies out of shared memory."""
    plgpu.commit_smem()
    for source, destination in copies:
        plgpu.copy_smem_to_gmem(source, destination)


def narrow(x: Tile) -> Tile:
    return x.astype(jnp.bfloat16)


def read(tile: Ref) -> Tile:
    return plgpu.load(tile, layout=MATRIX).astype(jnp.float32)


def read_transposed(tile: Ref) -> Tile:
    return plgpu.load(transposed(tile), layout=MATRIX).astype(jnp.float32)


def write_transposed(tile: Ref, x: Tile) -> None:
    transposed(tile)[...] = narrow(x)


def publish(*stores: tuple[Ref, Tile]) -> None:
    """Writes tiles for `wgmma` to read."""
    for tile, x in stores:
        tile[...] = narrow(x)
    plgpu.commit_smem()


def split(x: Tile) -> tuple[Tile, Tile]:
    """Two bfloat16 parts whose sum has twice the precision of one."""
    high = narrow(x)
    return high, narrow(x - high.astype(jnp.float32))


def publish_split(parts: tuple[Ref, Ref], x: Tile) -> None:
    publish(*zip(parts, split(x), strict=True))


def ones_where(chosen: Bool[Array, "rows columns"]) -> Tile:
    return narrow(jnp.where(chosen, 1.0, 0.0))


def sum_of_products(*operands: Sequence[Ref | Tile], plus: Tile | None = None) -> Tile:
    """`hopper.matmul` for several pairs, with one wait for them all."""

    def accumulate(accumulator: Ref) -> None:
        for a, b in operands:
            plgpu.wgmma(accumulator, a, b)

    if plus is None:
        plus = filled((operands[0][0].shape[0], operands[0][1].shape[1]), 0)
    return pl.run_state(accumulate)(plgpu.ACC.init(plus))


def scale_rows(x: Tile, factors: Float[Array, " rows"]) -> Tile:
    return x * per_row(factors, x.shape)


def scale_columns(x: Tile, factors: Float[Array, " columns"]) -> Tile:
    return x * per_column(factors, x.shape)


def below_diagonal(pairs: Tile) -> Tile:
    return jnp.where(iota(PAIRS, 0) > iota(PAIRS, 1), pairs, 0.0)

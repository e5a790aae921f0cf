"""A chunk's tiles: where they lie in global memory, and arithmetic on them in registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.warpgroup import (
    Ref,
    compiler_params,
    iota,
    per_column,
    per_row,
    read,
    swizzled,
    transposed,
    varying_like,
)

CHUNK = 64
WIDTH = 64  # of the strips into which keys and values are cut
PAIRS = (CHUNK, CHUNK)
# Masks are built from a few columns and constants. From a whole tile's indices, each would take a register.
STRIP, STRIP_STARTS = (CHUNK, 8), range(0, CHUNK, 8)

Tokens = Float[Array, "batch time heads dim"]
State = Float[Array, "batch heads key value"]
States = Float[Array, "batch chunks heads value key"]
Tile = Float[Array, "rows columns"]
Indices = Int[Array, "rows columns"]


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
        compiler_params=compiler_params(reduction_scratch_bytes=0),
        kernel_name=f"recurrence_{name}",
    )(varying_like(inputs, inputs))
    return jax.tree.unflatten(structure, varying_like(results, inputs))


def buffer(*shape: int) -> pl.MemoryRef:
    return swizzled(shape, jnp.bfloat16)


def token_index() -> Indices:
    """Returns each row's number, over a `STRIP`.

    The barrier keeps the compiler from sharing masks between distant steps, and holding them in registers meanwhile.
    """
    return lax.optimization_barrier(iota(STRIP, 0))


def indices() -> tuple[Indices, Indices]:
    """Returns the row and the column of each pair of tokens."""
    row, column = token_index(), iota(STRIP, 1)
    rows = jnp.concatenate([row for _ in STRIP_STARTS], axis=1)
    columns = jnp.concatenate([column + start for start in STRIP_STARTS], axis=1)
    return rows, columns


def narrow(x: Tile) -> Tile:
    return x.astype(jnp.bfloat16)


def read_transposed(tile: Ref) -> Tile:
    return read(transposed(tile))


def split(x: Tile) -> tuple[Tile, Tile]:
    """Two bfloat16 parts whose sum has twice the precision of one."""
    high = narrow(x)
    return high, narrow(x - high.astype(jnp.float32))


def ones_where(chosen: Bool[Array, "rows columns"]) -> Tile:
    return narrow(jnp.where(chosen, 1.0, 0.0))


def scale_rows(x: Tile, factors: Float[Array, " rows"]) -> Tile:
    return x * per_row(factors, x.shape)


def scale_columns(x: Tile, factors: Float[Array, " columns"]) -> Tile:
    return x * per_column(factors, x.shape)


def below_diagonal(pairs: Tile) -> Tile:
    i, j = indices()
    return jnp.where(j < i, pairs, 0.0)

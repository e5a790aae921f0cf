"""The frame of the sparse kernels: a warpgroup holds up to 64 rows of some tables while rows of others stream past.

Any rows can be asked for. A table is `[rows, channels]`, of 16-bit numbers, with a multiple of 64 channels.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, PyTree, Shaped

from jaxattn.ops import hopper, warpgroup
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Rows
from jaxattn.ops.warpgroup import Ref

SIDE = 64
SQUARE = SIDE, SIDE
Square = Float[Array, "64 64"]

MULTIPROCESSORS = 132
_SHARED_BYTES = 224 * 1024


@dataclasses.dataclass(frozen=True)
class Block:
    index: list[Index]
    held: list[Ref]
    addends: list[Ref]
    stages: list[Ref]

    def hold(self, tables: Sequence[Ref], rows: Rows) -> list[Ref]:
        """The rows have arrived by the first step of `sweep`."""
        for table, buffer in zip(tables, self.held, strict=True):
            indexed.fetch_rows(table, rows, buffer)
        return self.held

    def hold_addends(self, tables: Sequence[Ref], rows: Rows) -> list[Ref]:
        """Second copies for `add_products`, since a sum over fewer than 64 rows needs a narrower swizzle."""
        for table, buffer in zip(tables, self.addends, strict=True):
            indexed.fetch_rows(table, rows, buffer, inner=buffer.shape[0])
        return self.addends

    def sweep[Carry](
        self,
        tables: Sequence[Ref],
        rows_of: Callable[[Index], Rows],
        steps: Index,
        work: Callable[[Index, list[Ref], Carry], Carry],
        start: Carry,
    ) -> Carry:
        """`work(step, tiles, carry)` for each step. It must await its matmuls, since their stage is filled next."""
        count = self.stages[0].shape[0]

        def tiles(step: Index) -> list[Ref]:
            return [buffer.at[lax.rem(jnp.int32(step), jnp.int32(count))] for buffer in self.stages]

        def fetch(step: Index, rows: Rows) -> None:
            @pl.when(step < steps)
            def _() -> None:
                for table, tile in zip(tables, tiles(step), strict=True):
                    indexed.fetch_rows(table, rows, tile)

            indexed.end_group()

        def advance(step: Index, carry: Carry) -> Carry:
            ahead = step + count - 1
            rows = rows_of(jnp.minimum(ahead, steps - 1))  # before the wait, which hides their latency
            indexed.await_groups(but=0)
            fetch(ahead, rows)
            if count == 1:
                indexed.await_groups(but=0)
            return work(step, tiles(step), carry)

        if count > 1:
            fetch(0, rows_of(0))
        result = lax.fori_loop(0, steps, advance, start)
        indexed.end_group()
        indexed.await_groups(but=0)  # without a step, the held rows are still on their way
        return result


def add_products(sums: Ref, rows: Rows, left: Ref | Array, right: Ref, part: Index = 0, parts: int = 1) -> None:
    """Adds `left @ right` to those rows of `sums`, or this block's `part` of the columns."""

    @pl.loop(0, pl.cdiv(right.shape[1] // SIDE - part, parts))
    def _(turn: Index) -> None:
        columns = strip(turn * parts + part)
        indexed.add_rows(sums, rows, columns.start, hopper.matmul(left, right.at[:, columns]))


def staged(buffer: Ref, x: Float[Array, "rows columns"]) -> Ref:
    """`x` where a matmul can read it. No warp may still be reading `buffer`, as none is at the start of a step."""
    buffer[...] = x
    plgpu.commit_smem()
    return buffer


def staged_transposed(buffer: Ref, x: Float[Array, "rows columns"]) -> Ref:
    """The same through a buffer of `[columns, rows]`, whose swizzle then suits however few the columns are."""
    return staged(warpgroup.transposed(buffer), plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED))


def launch(
    kernel: Callable[..., None],
    inputs: PyTree,
    *,
    name: str,
    grid: Sequence[int],
    held: Sequence[Array] = (),
    held_rows: int = SIDE,
    streamed: Sequence[Array] = (),
    results: Sequence[jax.ShapeDtypeStruct],
    sums: Sequence[Array] = (),
    scratch: Sequence[pl.MemoryRef] = (),
) -> list[Array]:
    """Runs `kernel(block, inputs, *results, *sums, *scratch)`, and gives the results and the sums.

    `held` and `streamed` only size the buffers. The sums are float32 zeros at first, with the shapes of `sums`.
    """
    addends = held if sums and held_rows < SIDE else ()
    fixed = (
        [warpgroup.swizzled((held_rows, x.shape[-1]), x.dtype) for x in held],
        [warpgroup.swizzled((held_rows, x.shape[-1]), x.dtype, inner=held_rows) for x in addends],
    )
    taken = sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in (*fixed[0], *fixed[1], *scratch))
    stage_bytes = sum(SIDE * x.shape[-1] * x.dtype.itemsize for x in streamed)
    stages = 2 if taken + 2 * stage_bytes <= _SHARED_BYTES else 1
    buffers = *fixed, [warpgroup.swizzled((stages, SIDE, x.shape[-1]), x.dtype) for x in streamed]
    copies = indexed.copies_of_sums(math.prod(grid))

    @jax.custom_batching.sequential_vmap
    def run(inputs: PyTree) -> list[Array]:
        totals = [jax.new_ref(jnp.zeros((copies, *x.shape), jnp.float32)) for x in sums]

        def body(inputs: PyTree, *refs: Any) -> None:
            *outputs, (buffers, scratch) = refs
            index = lax.axis_index("block")
            own = [total.at[lax.rem(index, jnp.int32(copies))] for total in totals]
            kernel(Block(_unravel(index, grid), *buffers), inputs, *outputs, *own, *scratch)

        outputs = plgpu.kernel(
            body,
            out_type=list(results),
            scratch_types=[(buffers, scratch)],
            grid=(math.prod(grid),),  # only a grid's first axis may exceed 65535
            grid_names=("block",),
            kernel_name=name,
            compiler_params=warpgroup.compiler_params(),
        )(inputs)
        return warpgroup.varying_like([*outputs, *(indexed.in_order(jax.freeze(x).sum(0)) for x in totals)], inputs)

    return run(warpgroup.varying_like(inputs, inputs))


def _unravel(index: Index, grid: Sequence[int]) -> list[Index]:
    strides = [jnp.int32(math.prod(grid[axis + 1 :])) for axis in range(len(grid))]
    return [lax.rem(lax.div(index, stride), jnp.int32(size)) for stride, size in zip(strides, grid, strict=True)]


def run_of_rows(start: Index, stop: Index, stride: int = 1, plus: Index = 0) -> Rows:
    """`row * stride + plus` for the 64 rows from `start`, and no row from `stop` on."""
    rows = plgpu.broadcasted_iota(jnp.int32, (SIDE,), 0, layout=warpgroup.ROWS) + start
    return jnp.where(rows < stop, rows * stride + plus, -1)


def strip(index: Index, width: int = SIDE) -> pl.Slice:
    return pl.ds(pl.multiple_of(jnp.int32(index) * width, SIDE), width)


def load(x: Ref, layout: Any) -> Shaped[Array, "..."]:
    return plgpu.load(x, layout=layout, optimized=False)


def padded(x: Shaped[Array, "*rest size"], fill: float = 0, multiple: int = SIDE) -> Shaped[Array, "*rest padded"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)], constant_values=fill)


def as_table(x: Float[Array, "batch time ... dim"]) -> Float[Array, "batch rows dim"]:
    return x.reshape(len(x), -1, x.shape[-1])

"""The frame of the sparse kernels: a warpgroup holds 64 rows of some tables while rows of others stream past them.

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

from jaxattn.ops import hopper
from jaxattn.ops.hopper import Ref
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Rows

SIDE = 64
SQUARE = SIDE, SIDE
Square = Float[Array, "64 64"]

_SHARED_BYTES = 224 * 1024


@dataclasses.dataclass(frozen=True)
class Block:
    index: list[Index]
    held: list[Ref]
    stages: list[Ref]
    square: Ref

    def hold(self, tables: Sequence[Ref], rows: Rows) -> list[Ref]:
        """The rows have arrived by the first step of `sweep`."""
        for table, buffer in zip(tables, self.held, strict=True):
            indexed.fetch_rows(table, rows, buffer)
        return self.held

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

    def add_transposed(self, sums: Ref, rows: Rows, left: Square, right: Ref, part: Index = 0, parts: int = 1) -> None:
        """Adds `left.T @ right` to those rows of `sums`, or this block's `part` of the columns."""
        plgpu.commit_smem()  # no warp still multiplies by the last square
        self.square[...] = left.astype(self.square.dtype)
        plgpu.commit_smem()

        @pl.loop(0, pl.cdiv(right.shape[1] // SIDE - part, parts))
        def _(turn: Index) -> None:
            columns = strip(turn * parts + part)
            product = hopper.matmul(hopper.transposed(self.square), right.at[:, columns])
            indexed.add_rows(sums, rows, columns.start, product)


def launch(
    kernel: Callable[..., None],
    inputs: PyTree,
    *,
    name: str,
    grid: Sequence[int],
    held: Sequence[Array] = (),
    streamed: Sequence[Array] = (),
    results: Sequence[jax.ShapeDtypeStruct],
    sums: Sequence[Array] = (),
    scratch: Sequence[pl.MemoryRef] = (),
) -> list[Array]:
    """Runs `kernel(block, inputs, *results, *sums, *scratch)`, and gives the results and the sums.

    `held` and `streamed` only size the buffers. The sums are float32 zeros at first, with the shapes of `sums`.
    """
    dtype = held[0].dtype if held else jnp.bfloat16
    held_widths, streamed_widths = ([x.shape[-1] for x in tables] for tables in (held, streamed))
    stages = 2 if 2 * SIDE * (sum(held_widths) + 2 * sum(streamed_widths) + SIDE) <= _SHARED_BYTES else 1
    buffers = (
        [hopper.swizzled((SIDE, width), dtype) for width in held_widths],
        [hopper.swizzled((stages, SIDE, width), dtype) for width in streamed_widths],
        hopper.swizzled(SQUARE, dtype),
    )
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
            compiler_params=hopper.compiler_params(),
        )(inputs)
        return hopper.varying_like([*outputs, *(jax.freeze(total).sum(0) for total in totals)], inputs)

    return run(hopper.varying_like(inputs, inputs))


def _unravel(index: Index, grid: Sequence[int]) -> list[Index]:
    strides = [jnp.int32(math.prod(grid[axis + 1 :])) for axis in range(len(grid))]
    return [lax.rem(lax.div(index, stride), jnp.int32(size)) for stride, size in zip(strides, grid, strict=True)]


def run_of_rows(start: Index, stop: Index, stride: int = 1, plus: Index = 0) -> Rows:
    """`row * stride + plus` for the 64 rows from `start`, and no row from `stop` on."""
    rows = plgpu.broadcasted_iota(jnp.int32, (SIDE,), 0, layout=hopper.ROWS) + start
    return jnp.where(rows < stop, rows * stride + plus, -1)


def strip(index: Index, width: int = SIDE) -> pl.Slice:
    return pl.ds(pl.multiple_of(jnp.int32(index) * width, SIDE), width)


def load(x: Ref, layout: Any) -> Shaped[Array, "..."]:
    return plgpu.load(x, layout=layout, optimized=False)


def padded(x: Shaped[Array, "*rest size"], fill: float = 0, multiple: int = SIDE) -> Shaped[Array, "*rest padded"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)], constant_values=fill)


def as_table(x: Float[Array, "batch time ... dim"]) -> Float[Array, "batch rows dim"]:
    return x.reshape(len(x), -1, x.shape[-1])

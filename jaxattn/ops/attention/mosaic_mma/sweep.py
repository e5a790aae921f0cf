"""The frame of all three kernels: a block of one warpgroup holds some rows while tiles of columns stream past them.

Each streamed array has a single buffer, which is refilled while the block works on another. That leaves room for a
second block on the multiprocessor, whose matmuls run during this one's softmax.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops import ampere, warpgroup
from jaxattn.ops.ampere import Copy
from jaxattn.ops.attention.gpu.schedule import Mask, plan
from jaxattn.ops.attention.gpu.scores import Matrix, Statistic, Tile
from jaxattn.ops.attention.gpu.walk import Walk, cohort_size, load_rows
from jaxattn.ops.warpgroup import WORD, Index, Ref

# The fewest numbers that a copy moves. A tile's statistics come with those that follow them.
_STATISTICS = 128


class TileShape(NamedTuple):
    rows: int
    columns: int


class Block(NamedTuple):
    """What a block has to work with."""

    buffers: Mapping[str, Ref]  # by name, the held rows, and a tile of each streamed array
    statistics: list[Float[Array, " rows"]]
    steps: Index
    mask: Callable[[Tile, Index], Tile]  # puts `-inf` where the rows can't see a step's tile
    # Given a step and names, is a context during which those streamed arrays' tiles arrive.
    fetching: Callable[..., contextlib.AbstractContextManager[None]]


def sweep(
    work: Callable[[Block], Sequence[Float[Array, "..."]]],
    mask: Mask,
    *,
    name: str,
    held: Mapping[str, Matrix],
    statistics: Sequence[Statistic] = (),
    streamed: Mapping[str, Matrix | Statistic],
    needed_first: Sequence[str],
    results: Sequence[Matrix | jax.ShapeDtypeStruct],
    tile: TileShape,
    rows_are_queries: bool,
) -> Sequence[Array]:
    """Runs `work` on every block of rows of every head of `held`.

    `work` finds the first step's tiles of `needed_first` in their buffers. It returns its rows of `results`: matrices
    with the rows and heads of `held`, or statistics.
    """
    batch_size, _, heads, _ = next(iter(held.values())).shape
    matrices = [x for x in streamed.values() if x.ndim == 4]
    streamed = {name: x if x.ndim == 4 else _with_room_to_overrun(x) for name, x in streamed.items()}
    schedule = plan(mask, *tile)
    cohort = cohort_size(batch_size * heads, matrices)

    def kernel(inputs: Any, *results: Ref, buffers: dict[str, Ref]) -> None:
        schedule, held, statistics, streamed = inputs
        walk = Walk(schedule, heads, matrices[0].shape[2], cohort, rows_are_queries)
        row_padding, column_padding = schedule.mask.padding or (None, None)
        rows = pl.ds(walk.block * tile.rows, tile.rows)

        def matrix_copy(name: str, array: Ref, head: Index, number: Index, padding: Ref | None) -> Copy:
            size = buffers[name].shape[0]
            if padding is not None:
                padding = padding.at[walk.batch, pl.ds(number * (size // WORD), size // WORD)]
            return Copy(array.at[walk.batch, pl.ds(number * size, size), head], buffers[name], padding)

        def streamed_copy(name: str, step: Index) -> Copy:
            step = jnp.maximum(jnp.minimum(step, walk.steps - 1), 0)  # the last step fetches its own tile again
            array = streamed[name]
            head = walk.streamed_head(step)
            number = walk.tile(step)
            if len(array.shape) == 3:
                return Copy(array.at[walk.batch, head, pl.ds(number * tile.columns, _STATISTICS)], buffers[name])
            return matrix_copy(name, array, head, number, column_padding)

        def fetching(step: Index, *names: str) -> contextlib.AbstractContextManager[None]:
            return ampere.fetching(*(streamed_copy(name, step) for name in names))

        held_copies = [matrix_copy(name, x, walk.head, walk.block, row_padding) for name, x in held.items()]
        with ampere.fetching(*held_copies, *(streamed_copy(name, 0) for name in needed_first)):
            row_statistics = [load_rows(x.at[walk.batch, walk.head, rows]) for x in statistics]
            masker = walk.masker(rows)

        values = work(Block(buffers, row_statistics, walk.steps, masker, fetching))

        # The held rows are dead by now, so the results leave through the widest's buffer.
        leaving = max((buffers[name] for name in held), key=lambda buffer: buffer.shape[1])
        for value, result in zip(values, results, strict=True):
            if value.ndim == 1:
                result[walk.batch, walk.head, rows] = value
            else:
                ampere.send(value, result.at[walk.batch, rows, walk.head], through=leaving.at[:, : value.shape[1]])

    buffers = {name: _buffer(x, tile.rows) for name, x in held.items()}
    buffers |= {name: _buffer(x, tile.columns) for name, x in streamed.items()}
    launch = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        scratch_types={"buffers": buffers},
        # Only a grid's first axis may exceed 65535.
        grid=(batch_size * heads * schedule.visited.start.shape[1],),
        grid_names=("block",),
        kernel_name=f"attention_mma_{name}",
        compiler_params=warpgroup.compiler_params(reduction_scratch_bytes=0),  # a row lies within one warp
    )
    return warpgroup.varying_like(launch((schedule, held, statistics, streamed)), held)


def _with_room_to_overrun(statistic: Statistic) -> Statistic:
    return jnp.pad(statistic, [(0, 0), (0, 0), (0, _STATISTICS)])


def _buffer(x: Array, times: int) -> pl.MemoryRef:
    if x.ndim == 3:
        return plgpu.SMEM((_STATISTICS,), x.dtype)
    return warpgroup.swizzled((times, x.shape[3]), x.dtype)

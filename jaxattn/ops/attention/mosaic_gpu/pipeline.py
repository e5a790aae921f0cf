"""The frame of all three kernels: a block holds some rows while tiles of columns stream past them.

A block has three warpgroups. One only copies tiles into rings of shared memory; the others compute 64 rows each.
Arrays are either matrices, `[batch, time, heads, dim]`, or statistics, `[batch, heads, time]` padded to whole blocks.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from jaxattn.ops import hopper
from jaxattn.ops.attention.mosaic_gpu.schedule import WORD, Mask, Schedule, Tiles, plan
from jaxattn.ops.hopper import Ref

Index = Int[Array, ""] | int
Matrix = Float[Array, "batch time heads dim"]
Statistic = Float[Array, "batch heads padded"]
Tile = Float[Array, "rows columns"]

WORKERS, WORKER_ROWS = 2, 64
BLOCK_ROWS = WORKERS * WORKER_ROWS
# A block starts with 168 registers a thread. The workers wait for ever if they claim more than the copier gives up.
_REGISTERS = (WORKERS + 1) * 168
_SHARED_BYTES, _MOST_STAGES = 224 * 1024, 4
# How much of the 50 MB L2 cache the tiles that concurrent blocks stream may take.
_CACHE_BYTES = 16 * 2**20


def _divmod(index: Index, size: int) -> tuple[Index, Index]:
    """Truncating division, which is cheaper than Python's kind."""
    index, divisor = jnp.int32(index), jnp.int32(size)
    return lax.div(index, divisor), lax.rem(index, divisor)


class Ring(NamedTuple):
    """Stages of shared memory for arrays that arrive together. Every worker takes and releases every step, in order."""

    buffers: list[Ref]
    full: Ref
    free: Ref

    def _stage(self, step: Index) -> Index:
        return _divmod(step, self.buffers[0].shape[0])[1]

    def fill(self, step: Index, sources: Sequence[Ref]) -> None:
        stage = self._stage(step)
        pl.when(step >= self.buffers[0].shape[0])(lambda: plgpu.barrier_wait(self.free.at[stage]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.full.at[stage])

    def take(self, step: Index) -> list[Ref]:
        stage = self._stage(step)
        plgpu.barrier_wait(self.full.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: Index) -> None:
        """Only once the matmuls that read the stage have been awaited."""
        plgpu.barrier_arrive(self.free.at[self._stage(step)])


@dataclasses.dataclass(frozen=True)
class Worker:
    """What one computing warpgroup has to work with."""

    held_buffers: list[Ref]  # of all workers
    statistics: list[Float[Array, " rows"]]
    rings: list[Ring]
    steps: Index
    mask: Callable[[Tile, Index], Tile]  # puts `-inf` where the rows can't see a step's tile
    index: Index
    turns: Ref

    def held(self, step: Index) -> list[Ref]:
        """This worker's rows. They only seem to depend on the step, or every matmul's address would get a register."""
        return [buffer.at[self.index + (step >> 30)] for buffer in self.held_buffers]

    def await_turn(self) -> None:
        """Workers that issue their matmuls in turn stay out of step, so one's softmax overlaps the other's matmuls."""
        plgpu.barrier_wait(self.turns.at[self.index])

    def pass_turn(self) -> None:
        plgpu.barrier_arrive(self.turns.at[_divmod(self.index + 1, WORKERS)[1]])


def sweep(
    work: Callable[[Worker], Sequence[Float[Array, "..."]]],
    mask: Mask,
    *,
    name: str,
    held: Sequence[Matrix],
    statistics: Sequence[Statistic] = (),
    streamed: Sequence[Sequence[Matrix | Statistic]],
    results: Sequence[Matrix | jax.ShapeDtypeStruct],
    tile_columns: int,
    rows_are_queries: bool,
    least_steps: int = 0,
) -> Sequence[Array]:
    """Runs `work` on every 64 rows of every head of `held`, with a ring for each group of arrays in `streamed`.

    `work` returns its rows of `results`: matrices with the rows and heads of `held`, or statistics.
    """
    batch_size, _, heads, _ = held[0].shape
    streamed_heads = streamed[0][0].shape[2]
    # A key head meets each tile of queries once for every head in its group.
    repeats = max(streamed_heads // heads, 1)
    schedule = plan(mask, BLOCK_ROWS, tile_columns)
    blocks = schedule.visited.start.shape[1]
    # The held rows are dead by the end, so a result leaves through their buffer if that has its shape.
    reuses = [index < len(held) and x.shape == held[index].shape for index, x in enumerate(results)]
    cohort = _cohort(batch_size * heads, sum(x.nbytes for group in streamed for x in group))
    # Workers with narrow tiles and sums can spare some, which the copier needs for its many small copies.
    worker_registers = 232 if tile_columns <= 32 and sum(x.shape[-1] for x in results) <= 192 else 240

    def kernel(inputs: Any, *refs: Any) -> None:
        schedule, held, statistics, streamed = inputs
        *results, (held_buffers, result_buffers, rings, held_ready, turns) = refs
        # Blocks start in the order of their index. Late queries and early keys have the most tiles, so they go first.
        rest, member = _divmod(lax.axis_index("block"), cohort)
        cohort_index, rank = _divmod(rest, blocks)
        block = blocks - 1 - rank if rows_are_queries else rank
        batch, head = _divmod(cohort_index * cohort + member, heads)
        start, stop = _bounds(schedule.visited, batch, block)
        sink_start, sink_stop = _bounds(schedule.sinks, batch, block) if schedule.sinks else (0, 0)
        sink_tiles = sink_stop - sink_start
        steps = jnp.maximum(sink_tiles + stop - start, least_steps) * repeats
        warpgroup = lax.axis_index("warpgroup")

        def tile_of(step: Index) -> Index:
            turn = _divmod(step, repeats)[0]
            return turn + (jnp.where(turn < sink_tiles, sink_start, start - sink_tiles) if schedule.sinks else start)

        def copy() -> None:
            plgpu.set_max_registers(_REGISTERS - WORKERS * worker_registers, action="decrease")
            first_head = _divmod(head, max(heads // streamed_heads, 1))[0] * repeats

            @pl.loop(0, steps)
            def _(step: Index) -> None:
                columns = pl.ds(tile_of(step) * tile_columns, tile_columns)
                streamed_head = first_head + _divmod(step, repeats)[1]
                for ring, group in zip(rings, streamed, strict=True):
                    ring.fill(step, [_part(x, batch, streamed_head, columns) for x in group])

        def compute() -> None:
            plgpu.set_max_registers(worker_registers, action="increase")
            rows = pl.ds(block * BLOCK_ROWS + warpgroup * WORKER_ROWS, WORKER_ROWS)
            mine = [buffer.at[warpgroup] for buffer in held_buffers]
            for x, buffer in zip(held, mine, strict=True):
                plgpu.copy_gmem_to_smem(_part(x, batch, head, rows), buffer, held_ready.at[warpgroup])
            pl.when(warpgroup == WORKERS - 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            mask = _masker(schedule, batch, block, rows, tile_of)
            row_statistics = [_load_rows(_part(x, batch, head, rows)) for x in statistics]
            plgpu.barrier_wait(held_ready.at[warpgroup])

            values = work(Worker(held_buffers, row_statistics, rings, steps, mask, warpgroup, turns))

            exits = [mine[i] if buffer is None else buffer.at[warpgroup] for i, buffer in enumerate(result_buffers)]
            for value, buffer in zip(values, exits, strict=True):
                buffer[...] = value.astype(buffer.dtype)
            plgpu.commit_smem()
            for result, buffer in zip(results, exits, strict=True):
                plgpu.copy_smem_to_gmem(buffer, _part(result, batch, head, rows))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup < WORKERS, compute, copy)

    own_buffers = [None if reused else x for x, reused in zip(results, reuses, strict=True)]
    room = _SHARED_BYTES - sum(_bytes(x, BLOCK_ROWS) for x in jax.tree.leaves((held, own_buffers)))
    stages = min(room // sum(_bytes(x, tile_columns) for group in streamed for x in group), _MOST_STAGES)
    scratch = (
        [_buffer(x, WORKERS, WORKER_ROWS, tile_columns) for x in held],
        jax.tree.map(lambda x: _buffer(x, WORKERS, WORKER_ROWS, tile_columns), own_buffers),
        [_ring(group, stages, tile_columns) for group in streamed],
        plgpu.Barrier(num_arrivals=len(held), num_barriers=WORKERS),
        plgpu.Barrier(num_barriers=WORKERS),
    )
    launch = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        scratch_types=[scratch],
        # Only a grid's first axis may exceed 65535.
        grid=(batch_size * heads * blocks,),
        grid_names=("block",),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=hopper.compiler_params(reduction_scratch_bytes=0),  # a row lies within one warp
    )
    return hopper.varying_like(launch((schedule, held, statistics, streamed)), held)


def _cohort(heads: int, streamed_bytes: int) -> int:
    """How many heads run side by side: as many as share the cache, so that no long block is left to start last."""
    most = min(max(_CACHE_BYTES * heads // streamed_bytes, 1), heads)
    return next(size for size in range(most, 0, -1) if heads % size == 0)


def _masker(
    schedule: Schedule, batch: Index, block: Index, rows: pl.Slice, tile_of: Callable[[Index], Index]
) -> Callable[[Tile, Index], Tile]:
    if (bits := schedule.mask.bits) is not None:
        return lambda x, step: _mask_by_bits(x, bits.at[batch, :, rows], tile_of(step))
    runs = [[_load_rows(x.at[batch, rows]) for x in spans] for spans in schedule.mask[:2] if spans is not None]
    whole_start, whole_stop = _bounds(schedule.whole, batch, block)

    def mask(x: Tile, step: Index) -> Tile:
        tile = tile_of(step)

        def masked() -> Tile:
            # Strips of 8 columns compare with constants. An index for every column would spill registers.
            column = hopper.iota((WORKER_ROWS, 8), 1) + tile * x.shape[1]
            bounds = [[hopper.per_row(bound, column.shape) - column for bound in run] for run in runs]
            strips = []
            for at in range(0, x.shape[1], 8):
                seen = functools.reduce(operator.or_, [(low <= at) & (high >= at) for low, high in bounds])
                strips.append(jnp.where(seen, x[:, at : at + 8], -jnp.inf))
            return jnp.concatenate(strips, axis=1)

        return lax.cond((whole_start <= tile) & (tile < whole_stop), lambda: x, masked)

    return mask


def _mask_by_bits(x: Tile, bits: Ref, tile: Index) -> Tile:
    words, column, strips = x.shape[1] // WORD, hopper.iota((WORKER_ROWS, 8), 1), []
    for word in range(words):
        own = hopper.per_row(_load_rows(bits.at[tile * words + word]), column.shape) >> column
        for bit in range(0, WORD, 8):
            at = word * WORD + bit
            strips.append(jnp.where(own & (1 << bit) != 0, x[:, at : at + 8], -jnp.inf))
    return jnp.concatenate(strips, axis=1)


def _bounds(tiles: Tiles, batch: Index, block: Index) -> tuple[Index, Index]:
    return tiles.start[batch, block], tiles.stop[batch, block]


def _load_rows(x: Ref) -> Shaped[Array, " rows"]:
    return plgpu.load(x, layout=hopper.ROWS, optimized=False)


def _part(x: Ref, batch: Index, head: Index, times: pl.Slice) -> Ref:
    """Copies read zeros beyond a matrix's end, and write nothing there."""
    return x.at[batch, times, head] if len(x.shape) == 4 else x.at[batch, head, times]


def _bytes(x: Array, times: int) -> int:
    return times * math.prod(x.shape[3:]) * x.dtype.itemsize


def _buffer(x: Array | jax.ShapeDtypeStruct, count: int, times: int, tile_columns: int) -> pl.MemoryRef:
    if x.ndim == 3:
        return plgpu.SMEM((count, times), x.dtype)
    return hopper.swizzled((count, times, x.shape[3]), x.dtype, inner=tile_columns)


def _ring(group: Sequence[Array], stages: int, times: int) -> Ring:
    full, free = (plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages) for arrivals in (len(group), WORKERS))
    return Ring([_buffer(x, stages, times, times) for x in group], full, free)

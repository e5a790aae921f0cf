"""The frame of all three kernels: a block holds some rows while tiles of columns stream past them.

A block has three warpgroups. One only copies tiles into rings of shared memory; the others compute 64 rows each.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxattn.ops import warpgroup
from jaxattn.ops.attention.gpu.schedule import Mask, plan
from jaxattn.ops.attention.gpu.scores import Matrix, Statistic, Tile
from jaxattn.ops.attention.gpu.walk import Walk, cohort_size, load_rows, quotient_and_rest
from jaxattn.ops.warpgroup import Index, Ref


class TileColumns(NamedTuple):
    forward: int
    dq: int
    dk_dv: int


WIDEST_TILE = 128
# By the sizes of keys and values: the widest tiles that fit in registers beside the sums, and twice in shared memory.
TILES = {
    (64, 64): TileColumns(128, 128, 128),
    (128, 128): TileColumns(128, 128, 64),
    (192, 128): TileColumns(96, 64, 32),
    (256, 256): TileColumns(64, 32, 32),
}

WORKERS, WORKER_ROWS = 2, 64
BLOCK_ROWS = WORKERS * WORKER_ROWS
# A block starts with 168 registers a thread. The workers wait for ever if they claim more than the copier gives up.
_REGISTERS = (WORKERS + 1) * 168
_SHARED_BYTES, _MOST_STAGES = 224 * 1024, 4


class Ring(NamedTuple):
    """Stages of shared memory for arrays that arrive together. Every worker takes and releases every step, in order."""

    buffers: list[Ref]
    full: Ref
    free: Ref

    def _stage(self, step: Index) -> Index:
        return quotient_and_rest(step, self.buffers[0].shape[0])[1]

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
        plgpu.barrier_arrive(self.turns.at[quotient_and_rest(self.index + 1, WORKERS)[1]])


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
    schedule = plan(mask, BLOCK_ROWS, tile_columns)
    blocks = schedule.visited.start.shape[1]
    # The held rows are dead by the end, so a result leaves through their buffer if that has its shape.
    reuses = [index < len(held) and x.shape == held[index].shape for index, x in enumerate(results)]
    cohort = cohort_size(batch_size * heads, jax.tree.leaves(streamed))
    # Workers with narrow tiles and sums can spare some, which the copier needs for its many small copies.
    worker_registers = 232 if tile_columns <= 32 and sum(x.shape[-1] for x in results) <= 192 else 240

    def kernel(inputs: Any, *refs: Any) -> None:
        schedule, held, statistics, streamed = inputs
        *results, (held_buffers, result_buffers, rings, held_ready, turns) = refs
        walk = Walk(schedule, heads, streamed_heads, cohort, rows_are_queries, least_steps)
        batch, head = walk.batch, walk.head
        worker = lax.axis_index("warpgroup")

        def copy() -> None:
            plgpu.set_max_registers(_REGISTERS - WORKERS * worker_registers, action="decrease")

            @pl.loop(0, walk.steps)
            def _(step: Index) -> None:
                columns = pl.ds(walk.tile(step) * tile_columns, tile_columns)
                streamed_head = walk.streamed_head(step)
                for ring, group in zip(rings, streamed, strict=True):
                    ring.fill(step, [_part(x, batch, streamed_head, columns) for x in group])

        def compute() -> None:
            plgpu.set_max_registers(worker_registers, action="increase")
            rows = pl.ds(walk.block * BLOCK_ROWS + worker * WORKER_ROWS, WORKER_ROWS)
            mine = [buffer.at[worker] for buffer in held_buffers]
            for x, buffer in zip(held, mine, strict=True):
                plgpu.copy_gmem_to_smem(_part(x, batch, head, rows), buffer, held_ready.at[worker])
            pl.when(worker == WORKERS - 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            mask = walk.masker(rows)
            row_statistics = [load_rows(_part(x, batch, head, rows)) for x in statistics]
            plgpu.barrier_wait(held_ready.at[worker])

            values = work(Worker(held_buffers, row_statistics, rings, walk.steps, mask, worker, turns))

            exits = [mine[i] if buffer is None else buffer.at[worker] for i, buffer in enumerate(result_buffers)]
            for value, buffer in zip(values, exits, strict=True):
                buffer[...] = value.astype(buffer.dtype)
            plgpu.commit_smem()
            for result, buffer in zip(results, exits, strict=True):
                plgpu.copy_smem_to_gmem(buffer, _part(result, batch, head, rows))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(worker < WORKERS, compute, copy)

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
        compiler_params=warpgroup.compiler_params(reduction_scratch_bytes=0),  # a row lies within one warp
    )
    return warpgroup.varying_like(launch((schedule, held, statistics, streamed)), held)


def _part(x: Ref, batch: Index, head: Index, times: pl.Slice) -> Ref:
    """Copies read zeros beyond a matrix's end, and write nothing there."""
    return x.at[batch, times, head] if len(x.shape) == 4 else x.at[batch, head, times]


def _bytes(x: Array, times: int) -> int:
    return times * math.prod(x.shape[3:]) * x.dtype.itemsize


def _buffer(x: Array | jax.ShapeDtypeStruct, count: int, times: int, tile_columns: int) -> pl.MemoryRef:
    if x.ndim == 3:
        return plgpu.SMEM((count, times), x.dtype)
    return warpgroup.swizzled((count, times, x.shape[3]), x.dtype, inner=tile_columns)


def _ring(group: Sequence[Array], stages: int, times: int) -> Ring:
    full, free = (plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages) for arrivals in (len(group), WORKERS))
    return Ring([_buffer(x, stages, times, times) for x in group], full, free)

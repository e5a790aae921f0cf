"""Inside a kernel: which rows a block holds, which tiles of columns it visits, and how it masks them."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Shaped

from jaxattn.ops.attention.gpu.schedule import Schedule, Tiles
from jaxattn.ops.attention.gpu.scores import Tile
from jaxattn.ops.warpgroup import ROWS, WORD, Index, Ref, iota, per_row

# How much of the L2 cache, which has 40 MB or more, the tiles that concurrent blocks stream may take.
_CACHE_BYTES = 16 * 2**20


def quotient_and_rest(index: Index, size: int) -> tuple[Index, Index]:
    """Divides with truncation, which is cheaper than Python's way."""
    index = jnp.int32(index)
    divisor = jnp.int32(size)
    return lax.div(index, divisor), lax.rem(index, divisor)


def cohort_size(heads: int, streamed: Sequence[Array]) -> int:
    """Returns how many heads run side by side: as many as share the cache, so that no long block starts last."""
    most = min(max(_CACHE_BYTES * heads // sum(x.nbytes for x in streamed), 1), heads)
    return next(size for size in range(most, 0, -1) if heads % size == 0)


def load_rows(x: Ref) -> Shaped[Array, " rows"]:
    return plgpu.load(x, layout=ROWS, optimized=False)


class Walk:
    """The steps of the block that this is traced in. The grid has one axis, `block`.

    Args:
        schedule: In global memory.
        heads: Of the rows.
        streamed_heads: Of the columns.
        cohort: As `cohort_size` gives it.
        least_steps: A block whose rows see nothing takes this many all the same.
    """

    def __init__(
        self,
        schedule: Schedule,
        heads: int,
        streamed_heads: int,
        cohort: int,
        rows_are_queries: bool,
        least_steps: int = 0,
    ) -> None:
        self._schedule = schedule
        self._group = max(heads // streamed_heads, 1)
        # A key head meets each tile of queries once for every head in its group.
        self._repeats = max(streamed_heads // heads, 1)

        # Blocks start in the order of their index. Late queries and early keys have the most tiles, so they go first.
        blocks = schedule.visited.start.shape[1]
        rest, member = quotient_and_rest(lax.axis_index("block"), cohort)
        cohort_index, rank = quotient_and_rest(rest, blocks)
        self.block = blocks - 1 - rank if rows_are_queries else rank
        self.batch, self.head = quotient_and_rest(cohort_index * cohort + member, heads)

        self._start, stop = self._bounds(schedule.visited)
        self._sink_start, sink_stop = self._bounds(schedule.sinks) if schedule.sinks else (0, 0)
        self._sink_tiles = sink_stop - self._sink_start
        self.steps = jnp.maximum(self._sink_tiles + stop - self._start, least_steps) * self._repeats

    def tile(self, step: Index) -> Index:
        """Returns the number of the tile of columns that the step takes."""
        turn, _ = quotient_and_rest(step, self._repeats)
        if not self._schedule.sinks:
            return turn + self._start
        return turn + jnp.where(turn < self._sink_tiles, self._sink_start, self._start - self._sink_tiles)

    def streamed_head(self, step: Index) -> Index:
        first_head = quotient_and_rest(self.head, self._group)[0] * self._repeats
        return first_head + quotient_and_rest(step, self._repeats)[1]

    def masker(self, rows: pl.Slice) -> Callable[[Tile, Index], Tile]:
        """Returns a function of a tile and its step, which puts `-inf` where these rows can't see a column."""
        mask = self._schedule.mask
        bits = mask.bits
        if bits is not None:
            return lambda x, step: _mask_by_bits(x, bits.at[self.batch, :, rows], self.tile(step))
        runs = [[load_rows(x.at[self.batch, rows]) for x in spans] for spans in (mask.spans, mask.sinks) if spans]
        whole_start, whole_stop = self._bounds(self._schedule.whole)

        def mask_tile(x: Tile, step: Index) -> Tile:
            tile = self.tile(step)
            is_whole = (whole_start <= tile) & (tile < whole_stop)
            return lax.cond(is_whole, lambda: x, lambda: _mask_by_runs(x, runs, tile))

        return mask_tile

    def _bounds(self, tiles: Tiles) -> tuple[Index, Index]:
        return tiles.start[self.batch, self.block], tiles.stop[self.batch, self.block]


def _mask_by_runs(x: Tile, runs: list[list[Array]], tile: Index) -> Tile:
    # Strips of 8 columns compare with constants. An index for every column would spill registers.
    column = iota((x.shape[0], 8), 1) + tile * x.shape[1]
    bounds = [[per_row(bound, column.shape) - column for bound in run] for run in runs]
    strips = []
    for at in range(0, x.shape[1], 8):
        seen = functools.reduce(operator.or_, [(low <= at) & (high >= at) for low, high in bounds])
        strips.append(jnp.where(seen, x[:, at : at + 8], -jnp.inf))
    return jnp.concatenate(strips, axis=1)


def _mask_by_bits(x: Tile, bits: Ref, tile: Index) -> Tile:
    words = x.shape[1] // WORD
    column = iota((x.shape[0], 8), 1)
    strips = []
    for word in range(words):
        own = per_row(load_rows(bits.at[tile * words + word]), column.shape) >> column
        for bit in range(0, WORD, 8):
            at = word * WORD + bit
            strips.append(jnp.where(own & (1 << bit) != 0, x[:, at : at + 8], -jnp.inf))
    return jnp.concatenate(strips, axis=1)

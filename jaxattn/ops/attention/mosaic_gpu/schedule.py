"""Which tiles of the score matrix a kernel visits, and which of those need masking.

A kernel's rows are queries and its columns keys, or the other way round. Either way each row sees one run of columns.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxattn.ops.blocks import pad_time


class Spans(NamedTuple):
    """Each row sees the columns `first` to `last`, or none if `first > last`. Neither falls among rows that see any."""

    first: Int[Array, "batch rows"]
    last: Int[Array, "batch rows"]

    def transposed(self, columns: int) -> "Spans":
        """The rows that see each column."""
        real = self.first <= self.last
        # Empty rows borrow from a neighbour, which sorts the bounds and is never the end of a search.
        lasts = lax.cummax(jnp.where(real, self.last, -1), axis=1)
        firsts = lax.cummin(jnp.where(real, self.first, columns), axis=1, reverse=True)
        find = functools.partial(jnp.searchsorted, v=jnp.arange(columns, dtype=jnp.int32), method="scan_unrolled")
        return Spans(jax.vmap(find)(lasts), jax.vmap(functools.partial(find, side="right"))(firsts) - 1)


class Schedule(NamedTuple):
    """A block of rows visits the column tiles `[start, stop)`, and sees all of those in `[whole_start, whole_stop)`."""

    spans: Spans
    start: Int[Array, "batch blocks"]
    stop: Int[Array, "batch blocks"]
    whole_start: Int[Array, "batch blocks"]
    whole_stop: Int[Array, "batch blocks"]


def plan(spans: Spans, block_rows: int, tile_columns: int) -> Schedule:
    spans = Spans(pad_time(spans.first, block_rows, fill=1), pad_time(spans.last, block_rows))
    first, last = (x.reshape(len(x), -1, block_rows) for x in spans)
    real = first <= last
    stop = jnp.where(real, last // tile_columns + 1, 0).max(-1)
    start = jnp.where(real, first // tile_columns, stop[..., None]).min(-1)
    return Schedule(spans, start, stop, -(-first.max(-1) // tile_columns), (last.min(-1) + 1) // tile_columns)

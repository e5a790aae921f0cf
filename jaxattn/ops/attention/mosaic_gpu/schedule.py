"""Which tiles of the score matrix a kernel visits, and which of those need masking.

A kernel's rows are queries and its columns keys, or the other way round. Either way each row sees one run of columns.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxattn.ops.blocks import pad_time


class Spans(NamedTuple):
    """Each row sees the columns `first` to `last`, or none if `first > last`.

    Among the rows that see any, neither bound decreases, and two that share a column have no empty row between them.
    """

    first: Int[Array, "batch rows"]
    last: Int[Array, "batch rows"]

    def transposed(self, columns: int) -> "Spans":
        """The rows that see each column."""
        batch, rows = self.first.shape
        example, row = jnp.indices((batch, rows), jnp.int32)
        first, last = (jnp.where(self.first <= self.last, bound, columns) for bound in self)
        # A column is seen from the first row that ends at or after it to the last row that starts at or before it.
        ending = jnp.full((batch, columns), rows, jnp.int32).at[example, last].min(row, mode="drop")
        starting = jnp.full((batch, columns), -1, jnp.int32).at[example, first].max(row, mode="drop")
        return Spans(lax.cummin(ending, axis=1, reverse=True), lax.cummax(starting, axis=1))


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

"""Which tiles of the score matrix a kernel visits, and which of those need masking.

A kernel's rows are queries and its columns keys, or the other way round. Either way each row sees one run of columns,
and a query may see a second: its document's sink tokens. Or a bit for each pair says what is seen.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.blocks import pad_time, to_blocks
from jaxattn.ops.documents import Past
from jaxattn.ops.warpgroup import WORD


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


class Padding(NamedTuple):
    """A bit for each row and each column that is padding, whose inputs a kernel is to read as zeros."""

    rows: Int[Array, "batch words"]
    columns: Int[Array, "batch words"]


class Mask(NamedTuple):
    """A row sees the columns that `spans` or `sinks` give it. With `bits`, those decide, and `spans` enclose them."""

    spans: Spans
    sinks: Spans | None = None
    bits: Int[Array, "batch words rows"] | None = None
    padding: Padding | None = None

    @classmethod
    def of_slots(cls, slots: Int[Array, "batch rows top_k"], columns: int) -> "Mask":
        """Each row sees its distinct `slots`, where -1 is none."""
        (batch, rows, _), (example, row, _) = slots.shape, jnp.indices(slots.shape, jnp.int32, sparse=True)
        bits = jnp.zeros((batch, -(-columns // WORD), rows), jnp.int32)
        return cls._of_bits(bits.at[example, slots // WORD, row].add(jnp.where(slots >= 0, 1 << slots % WORD, 0)))

    @classmethod
    def _of_bits(cls, bits: Int[Array, "batch words rows"]) -> "Mask":
        starts = WORD * jnp.arange(bits.shape[1], dtype=jnp.int32)[:, None]
        first, last = jnp.where(bits != 0, starts, starts[-1]).min(1), jnp.where(bits != 0, starts, -WORD).max(1)
        return cls(Spans(first, last + WORD - 1), None, bits)

    @classmethod
    def of(cls, pattern: Pattern, past: Past) -> "Mask":
        sinks = Spans(past.first, jnp.minimum(past.first + pattern.sink_tokens - 1, past.last))
        return cls(Spans(pattern.window_start(past), past.last), sinks if pattern.sink_tokens else None)

    def transposed(self, columns: int) -> "Mask":
        """A sink token is seen by the rest of its document, which is one run again."""
        if self.bits is not None:
            place = jnp.arange(WORD, dtype=jnp.int32)
            rows = to_blocks(self.bits.swapaxes(1, 2), WORD)  # [row words, batch, row bit, column words]
            turned = ((rows[..., None] >> place & 1) << place[:, None, None]).sum(2)
            return self._of_bits(turned.reshape(*turned.shape[:2], -1)[..., :columns].swapaxes(0, 1))
        spans = self.spans.transposed(columns)
        if self.sinks is not None:
            sinks = self.sinks.transposed(columns)
            is_sink = sinks.first <= sinks.last
            spans = Spans(*(jnp.where(is_sink, *bounds) for bounds in zip(sinks, spans, strict=True)))
        return Mask(spans, padding=self.padding and Padding(self.padding.columns, self.padding.rows))


class Tiles(NamedTuple):
    """For each block of rows, the column tiles from `start` up to `stop`."""

    start: Int[Array, "batch blocks"]
    stop: Int[Array, "batch blocks"]


class Schedule(NamedTuple):
    mask: Mask
    visited: Tiles
    whole: Tiles  # those that need no masking
    sinks: Tiles | None  # visited too, and all before `visited`


def plan(mask: Mask, block_rows: int, tile_columns: int) -> Schedule:
    def padded(spans: Spans) -> Spans:
        return Spans(pad_time(spans.first, block_rows, fill=1), pad_time(spans.last, block_rows))

    def by_block(spans: Spans) -> list[Int[Array, "batch blocks rows"]]:
        return [x.reshape(len(x), -1, block_rows) for x in spans]

    def touched(first: Int[Array, "batch blocks rows"], last: Int[Array, "batch blocks rows"]) -> Tiles:
        stop = jnp.where(first <= last, last // tile_columns + 1, 0).max(-1)
        return Tiles(jnp.where(first <= last, first // tile_columns, stop[..., None]).min(-1), stop)

    mask = mask._replace(spans=padded(mask.spans), sinks=mask.sinks and padded(mask.sinks))
    if (bits := mask.bits) is not None:
        beyond = [(0, 0), (0, -bits.shape[1] % (tile_columns // WORD)), (0, -bits.shape[2] % block_rows)]
        mask = mask._replace(bits=jnp.pad(bits, beyond))
    first, last = by_block(mask.spans)
    visited, whole = touched(first, last), Tiles(-(-first.max(-1) // tile_columns), (last.min(-1) + 1) // tile_columns)
    if mask.sinks is None:
        return Schedule(mask, visited, whole, None)
    # Only the block's first document can begin before the tiles that it visits anyway.
    first, last = by_block(mask.sinks)
    return Schedule(
        mask, visited, whole, touched(first, jnp.minimum(last, visited.start[..., None] * tile_columns - 1))
    )

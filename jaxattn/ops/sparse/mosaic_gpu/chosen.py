"""Work on the keys that one query chose. A block holds up to 64 heads of the query that share a key head."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops import warpgroup
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import SIDE, SQUARE, load, padded, run_of_rows, strip
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Rows

Statistic = Float[Array, "batch time key_heads padded_group"]


class Chosen(NamedTuple):
    slots: Int[Array, "batch time padded_top_k"]
    steps: Int[Array, "batch time"]  # tiles of slots, up to the last that holds a token

    @classmethod
    def of(cls, indices: Int[Array, "batch time top_k"]) -> "Chosen":
        steps = jnp.arange(indices.shape[-1], dtype=jnp.int32) // SIDE + 1
        return cls(padded(indices, -1), jnp.where(indices >= 0, steps, 0).max(-1))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Heads:
    key_heads: int
    group: int

    @classmethod
    def of(cls, q: Float[Array, "batch time heads dim"], k: Float[Array, "batch keys key_heads _"]) -> "Heads":
        return cls(k.shape[2], q.shape[2] // k.shape[2])

    @property
    def tile(self) -> int:
        """The room for a block's heads in the backward pass. Under 64, they are the matmuls' columns."""
        return min(max(pl.next_power_of_2(self.group), 16), SIDE)

    def grid(self, q: Array) -> tuple[int, ...]:
        return *q.shape[:2], self.key_heads, pl.cdiv(self.group, SIDE)

    def spread(self, x: Float[Array, "batch time heads"]) -> Statistic:
        return padded(x.reshape(*x.shape[:2], self.key_heads, -1).astype(jnp.float32))

    def statistic(self, q: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.grid(q)[:3], self.grid(q)[3] * SIDE), jnp.float32)

    def collect(self, x: Statistic) -> Float[Array, "batch time heads"]:
        return x[..., : self.group].reshape(*x.shape[:2], -1)


class Query(NamedTuple):
    """A block's place in `Heads.grid`."""

    chosen: Chosen
    heads: Heads
    batch: Index
    time: Index
    key_head: Index
    head_tile: Index

    @property
    def steps(self) -> Index:
        return self.chosen.steps[self.batch, self.time]

    def head_rows(self) -> Rows:
        return run_of_rows(self.head_tile * SIDE, self.heads.group, plus=self.key_head * self.heads.group)

    def key_rows(self, step: Index) -> Rows:
        slots = load(self.own(self.chosen.slots).at[strip(step)], warpgroup.ROWS)
        return jnp.where(slots >= 0, slots * self.heads.key_heads + self.key_head, -1)

    def sees(self, step: Index) -> Bool[Array, "heads keys"]:
        return self.by_key(self.chosen.slots, step) >= 0

    def own(self, x: warpgroup.Ref) -> warpgroup.Ref:
        return x.at[self.batch, self.time]

    def by_key(self, x: warpgroup.Ref, step: Index) -> Array:
        return warpgroup.per_column(load(self.own(x).at[strip(step)], warpgroup.COLUMNS), SQUARE)

    def per_head(self, x: warpgroup.Ref, count: int) -> Float[Array, "keys heads"]:
        return warpgroup.per_column(load(self.by_head(x, count), warpgroup.COLUMNS), (SIDE, count))

    def put_heads(self, x: warpgroup.Ref, channel: Index, values: Float[Array, "64 heads"]) -> None:
        """Writes 64 channels of each head."""
        first = self.key_head * self.heads.group
        indexed.put_transposed(self.own(x), first + self.head_tile * SIDE, first + self.heads.group, channel, values)

    def by_head(self, x: warpgroup.Ref, count: int = SIDE) -> warpgroup.Ref:
        return x.at[self.batch, self.time, self.key_head, pl.ds(strip(self.head_tile).start, count)]

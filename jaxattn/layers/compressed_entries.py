"""The entries of `CompressedAttention`: how they are made and chosen, what they cost, and how all of them are read."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxattn import ops
from jaxattn.layers.indexer import Indexer, Projections
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import Channels, PerHead, RMSNorm, on_every_device, projection, split_heads
from jaxattn.layers.pooling import SoftmaxPooling
from jaxattn.layers.rope import Rope
from jaxattn.layers.segments import Positions
from jaxattn.ops.documents import Past, past_of_queries, run_starts, zero_unless
from jaxattn.ops.sharding import on_each_shard
from jaxattn.ops.softmax import Partial
from jaxattn.ops.sparse.key_blocks import block_rows, block_starts, rows_in_past


class Compressor(nnx.Module):
    """Projects each token to the values and the gates from which its `pooling` makes entries."""

    def __init__(
        self,
        width: int,
        dim: int,
        *,
        block: int,
        overlap: bool,
        rope: Rope,
        norm_eps: float,
        dtype: jnp.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        self.pooling = SoftmaxPooling(block, dim, overlap, RMSNorm(dim, norm_eps, dtype), rope)
        self.values = projection(width, self.pooling.channels // 2, dtype=dtype, rngs=rngs)
        self.gates = projection(width, self.pooling.channels // 2, dtype=dtype, rngs=rngs)

    def __call__(self, x: Activations) -> Channels:
        return on_every_device(jnp.concatenate([self.values(x), self.gates(x)], axis=-1))


class CompressedIndexer(Indexer):
    """DeepSeek-V4's indexer, whose keys come from a small compressor of its own."""

    norm = None

    def __init__(
        self,
        width: int,
        heads: int,
        dim: int,
        query_rank: int,
        *,
        block: int,
        rope: Rope,
        norm_eps: float,
        dtype: jnp.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(projection, dtype=dtype, rngs=rngs)
        self.heads = heads
        self.dim = dim
        self.query_rank = query_rank
        self.rope = dataclasses.replace(rope, channels=min(rope.channels, dim))
        self.q = linear(query_rank, heads * dim)
        self.w = linear(width, heads)
        self.pooling = SoftmaxPooling(block, dim, overlap=True, norm=RMSNorm(dim, norm_eps, dtype), rope=self.rope)
        self.values = linear(width, 2 * dim)
        self.gates = linear(width, 2 * dim)

    def project(self, x: Activations, query_input: Channels, positions: Positions) -> Projections:
        q = self.rope(split_heads(self.q(query_input), self.dim), positions)
        w = self.w(x).astype(jnp.float32) * (self.heads * self.dim) ** -0.5
        return q, on_every_device(jnp.concatenate([self.values(x), self.gates(x)], axis=-1)), w


@dataclasses.dataclass(frozen=True)
class CompressedMask(Mask):
    """A query reads its window, and all or `top_k` of the entries. An entry has a token's size, and counts as one."""

    window: int
    _: dataclasses.KW_ONLY
    block: int  # 0 is no entries
    top_k: int | None
    index_flops: int  # for the indexer to score one entry for one query
    index_dim: int
    tail_entries: int  # the numbers that are cached of the tokens that a later entry needs

    def entries(self, lengths: Any) -> Any:
        """Returns how many complete blocks a query has in its past."""
        return lengths // self.block if self.block else 0 * lengths

    def entries_read(self, lengths: Any) -> Any:
        return np.minimum(self.entries(lengths), self.top_k or np.inf)

    def read(self, lengths: Any) -> Any:
        return self.visible(lengths) + self.entries_read(lengths)

    def cached(self, length: int) -> int:
        return super().cached(length) + self._rows(length)

    def selection_flops(self, lengths: Any) -> Any:
        return self.index_flops * self.entries(lengths)

    def selection_entries(self, length: int) -> int:
        return self._rows(length) * self.index_dim + self.tail_entries

    def _rows(self, length: int) -> int:
        return block_rows(length, self.block) if self.block else 0

    def picture(self, length: int) -> Float[np.ndarray, "length length"]:
        """A token that is read only through its block's entry is at half strength."""
        lengths = np.arange(1, length + 1)[:, None]
        is_compressed = np.arange(length) < self.entries(lengths) * self.block
        chance = self.entries_read(lengths) / np.maximum(self.entries(lengths), 1)
        return np.maximum(Mask(self.window).picture(length), is_compressed * chance / 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _EntriesCall:
    """The arrays of `attend_to_all_entries`, as `on_each_shard` takes them."""

    head_axes: ClassVar = {"q": 2}
    result_head_axes: ClassVar = 2, 2

    q: PerHead
    entries: Float[Array, "batch blocks 1 dim"]
    past: Past  # in the entries' rows
    documents: Int[Array, "batch blocks"] | None


def attend_to_all_entries(
    q: PerHead,
    entries: Float[Array, "batch blocks 1 dim"],
    block: int,
    segment_ids: Int[Array, "batch keys"] | None = None,
    q_offset: int | Int[Array, "*#batch"] | None = None,
    **keywords: Any,
) -> Partial:
    """Attends to the entries of all the complete blocks in each query's past."""
    batch, length, _, _ = q.shape
    keys = (entries.shape[1] + 1) * block - 1 if segment_ids is None else segment_ids.shape[1]
    past = rows_in_past(past_of_queries(batch, length, keys, segment_ids, 0 if q_offset is None else q_offset), block)
    call = _EntriesCall(q, entries, past, _documents_of_entries(segment_ids, block))
    attend = functools.partial(_attend_as_heads, block=block, has_offset=q_offset is not None, **keywords)
    return on_each_shard(attend, call)


def _attend_as_heads(call: _EntriesCall, block: int, has_offset: bool, **keywords: Any) -> Partial:
    """Takes the queries that have the same last entry, up to `block` in a row, as further heads of one query.

    That makes it plain causal attention over the entries, which every backend of `ops.attention` can run.
    """
    _, length, heads, dim = call.q.shape
    entry_rows = call.entries.shape[1]
    past = call.past
    has_entries = past.first <= past.last

    first_row = None
    query_rows = entry_rows
    rows = past.last
    if has_offset:
        # These queries end in only a few of the rows. A new document can skip one.
        query_rows = min(-(-(length - 1) // block) + 1 + (call.documents is not None), entry_rows)
        first_row = past.last.min(1, where=has_entries, initial=entry_rows)
        rows = past.last - first_row[:, None]
    queries_in_a_row = min(block, length)
    places = rows * queries_in_a_row + jnp.arange(length) % queries_in_a_row
    places = jnp.where(has_entries, places, query_rows * queries_in_a_row)

    def spread(q: Array, places: Array) -> Array:
        empty = jnp.zeros((query_rows * queries_in_a_row, heads, dim), q.dtype)
        return empty.at[places].set(q, mode="drop").reshape(query_rows, -1, dim)

    def collect(by_row: Array, places: Array) -> Array:
        return by_row.reshape(-1, heads, *by_row.shape[2:]).at[places].get(mode="clip")

    keywords |= {"segment_ids": call.documents, "q_offset": first_row}
    out, lse = ops.attention(jax.vmap(spread)(call.q, places), call.entries, call.entries, return_lse=True, **keywords)
    out = zero_unless(has_entries, jax.vmap(collect)(out, places))
    return out, jnp.where(has_entries[..., None], jax.vmap(collect)(lse, places), -jnp.inf)


def _documents_of_entries(
    segment_ids: Int[Array, "batch keys"] | None, block: int
) -> Int[Array, "batch blocks"] | None:
    """Returns each entry's document, by the slot at which it starts. Two with one id may have no entry between them."""
    if segment_ids is None:
        return None
    segment_ids = jnp.asarray(segment_ids)
    batch, keys = segment_ids.shape
    starts = block_starts(batch, keys, block, segment_ids)
    return jnp.where(starts >= 0, jnp.take_along_axis(run_starts(segment_ids), starts, axis=1), -1)

"""Checked calls of the sparse ops, as every backend receives them."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxattn.ops.checks import describe_heads
from jaxattn.ops.documents import Past
from jaxattn.ops.sharding import MeshAxes
from jaxattn.ops.softmax import capped
from jaxattn.ops.sparse.key_blocks import Selection, Starts


class Indexer(NamedTuple):
    q: Float[Array, "batch time index_heads index_dim"]
    k: Float[Array, "batch keys index_dim"]
    w: Float[Array, "batch time index_heads"]

    def describe(self) -> dict[str, Any]:
        batch, length, heads, dim = self.q.shape
        sizes = {"batch": batch, "length": length, "keys": self.k.shape[1], "index_heads": heads, "index_dim": dim}
        return sizes | {"dtype": self.q.dtype.name}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Reach:
    """What is known of a `Past` while the call is traced. Without an offset, query t sees no slot after t."""

    packed: bool
    offset: bool
    window: int | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Scoring:
    """From the attention's dot products to its logits."""

    scale: float
    softcap: float | None

    def __call__(self, products: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return capped(self.scale * products, self.softcap)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SelectionCall:
    """With blocks, the indexer's keys, the past and the result are all in the rows of `key_blocks`."""

    # An indexer's heads add up to one score for each pair of tokens. Its queries are far less to send than such sums.
    head_axes: ClassVar[dict[str, int]] = {}
    result_head_axes: ClassVar = None

    indexer: Indexer
    past: Past
    reach: Reach
    top_k: int = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(default=1, metadata={"static": True})

    def describe(self) -> dict[str, Any]:
        blocks = _describe_blocks(self.indexer, self.block, self.reach.offset)
        return self.indexer.describe() | dataclasses.asdict(self.reach) | {"top_k": self.top_k} | blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseAttentionCall:
    head_axes: ClassVar = {"q": 2, "entries": 2, "selection": 2}
    result_head_axes: ClassVar = 2, 2

    q: Float[Array, "batch time heads dim"]
    entries: tuple[Float[Array, "batch keys key_heads _"], ...]  # the keys and the values, or one array that is both
    selection: Selection
    scoring: Scoring

    @property
    def k(self) -> Float[Array, "batch keys key_heads dim"]:
        return self.entries[0]

    def describe(self) -> dict[str, Any]:
        top_k = self.selection.starts.shape[-1]
        own = {"top_k": top_k, "latent": len(self.entries) == 1, "softcap": self.scoring.softcap}
        if self.selection.block > 1:
            own |= {"block": self.selection.block, "offset": True}
        if self.selection.is_per_head:
            own["per_head"] = True
        return describe_heads(self.q, self.k, self.entries[-1]) | own


class WholePast(NamedTuple):
    """The tokens of dense attention, and where the blocks are among them."""

    past: Past
    starts: Starts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexerLossCall:
    head_axes: ClassVar = {"q": 2, "k": 2, "lse": 2}
    result_head_axes: ClassVar = None

    indexer: Indexer
    q: Float[Array, "batch time heads dim"]
    k: Float[Array, "batch keys key_heads dim"]
    support: Int[Array, "batch time top_k"] | Past  # the indexer's keys that the KL runs over
    reach: Reach | None  # of a `Past`
    lse: Float[Array, "batch time heads"] | None
    scoring: Scoring
    # What attention reads, if its keys are tokens while the indexer's are blocks. Otherwise it reads the support.
    tokens: Selection | WholePast | None = None
    block: int = dataclasses.field(default=1, metadata={"static": True})
    # The mesh axes along which other devices have the other heads, which the target averages over too.
    head_devices: MeshAxes = dataclasses.field(default=None, metadata={"static": True})

    def describe(self) -> dict[str, Any]:
        own = {"lse": self.lse is not None, "softcap": self.scoring.softcap}
        if isinstance(self.support, Past):
            assert self.reach is not None
            own |= dataclasses.asdict(self.reach)
        else:
            own["top_k"] = self.support.shape[-1]
        if self.block > 1:
            offset = self.reach is None or self.reach.offset
            own |= _describe_blocks(self.indexer, self.block, offset)
            own |= {"offset": offset, "compressed": self.tokens is None}
        return self.indexer.describe() | describe_heads(self.q, self.k, self.k) | own


def _describe_blocks(indexer: Indexer, block: int, offset: bool) -> dict[str, Any]:
    """A description counts the `keys` in tokens, even where the call has only their blocks."""
    if block == 1:
        return {}
    length = indexer.q.shape[1]
    return {"block": block, "keys": max(indexer.k.shape[1] * block, length) if offset else length}

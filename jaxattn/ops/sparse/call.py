"""Checked calls of the sparse ops, as every backend receives them."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxattn.ops.documents import Past
from jaxattn.ops.softmax import capped


class Indexer(NamedTuple):
    q: Float[Array, "batch time index_heads index_dim"]
    k: Float[Array, "batch keys index_dim"]
    w: Float[Array, "batch time index_heads"]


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
    indexer: Indexer
    past: Past
    top_k: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseAttentionCall:
    q: Float[Array, "batch time heads dim"]
    entries: tuple[Float[Array, "batch keys key_heads _"], ...]  # the keys and the values, or one array that is both
    indices: Int[Array, "batch time top_k"]  # a key slot, or -1
    scoring: Scoring

    @property
    def k(self) -> Float[Array, "batch keys key_heads dim"]:
        return self.entries[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexerLossCall:
    indexer: Indexer
    q: Float[Array, "batch time heads dim"]
    k: Float[Array, "batch keys key_heads dim"]
    support: Int[Array, "batch time top_k"] | Past  # the keys that the KL runs over
    lse: Float[Array, "batch time heads"] | None
    scoring: Scoring

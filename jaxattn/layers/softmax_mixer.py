"""What the layers with a softmax have in common: their KV cache, their cost, and probes of their weights."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxattn import ops
from jaxattn.layers.kv_cache import KeysValues, KVCache, write
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations, Flops, Lengths, Mixer, SegmentIds, SeqLengths
from jaxattn.layers.parts import PerHead, projection_flops
from jaxattn.layers.segments import Positions, cache_for, positions
from jaxattn.ops.backends import Backend
from jaxattn.ops.blocks import contract, from_blocks, to_blocks
from jaxattn.ops.checks import check_count
from jaxattn.ops.documents import Past, past_of_queries
from jaxattn.ops.softmax import capped, masked_softmax

Queries = Int[Array, " queries"]
# From some queries to their rows of a `[batch, time, time]` matrix, which is too large to hold whole.
MatrixRows = Callable[[Queries], Shaped[Array, "batch queries ..."]]

_ENDLESS = 1 << 40
_QUERIES_IN_A_BLOCK = 128


class Variant(NamedTuple):
    """The layers of one family have the same attention weights, so a trained model can swap one for another.

    Attributes:
        family: The kind of the family's dense layer.
        mask: What this layer reads. A `dense` one reads the whole past. A `windowed` one has the keywords `window`,
            `sink_tokens` and `global_every`. An `indexed` one has `top_k` and `within`. Any other name is allowed.
    """

    family: str
    mask: str


class SoftmaxMixer(Mixer):
    """A subclass says how tokens become queries, keys and values (`project`), and what follows attention (`output`).

    One that doesn't read the whole past also sets a `mask`, from which its costs follow, and overrides `extend`.
    """

    splits_time = True
    # It counts only in the class that sets it, since a swap would drop whatever a subclass adds.
    variant: ClassVar[Variant]

    dtype: jnp.dtype
    backend: Backend
    scale: float
    softcap: float | None = None
    mask = Mask()

    kv_shapes: tuple[tuple[int, int], ...]  # the heads and channels of each array in the KV cache
    # For one query and one token, over all heads: to score it, and to add its value.
    score_flops: int
    value_flops: int

    @abc.abstractmethod
    def project(self, x: Activations, positions: Positions) -> tuple[PerHead, KeysValues]:
        """Returns each token's query, and its keys and values as they are cached."""

    @abc.abstractmethod
    def output(self, attended: PerHead, x: Activations) -> Activations:
        """Returns the layer's output, given each head's weighted mean of the values."""

    def sinks(self) -> Float[Array, " heads"] | None:
        """Returns each head's sink logit, if the layer has them."""
        return None

    def attend(self, q: PerHead, kv: KeysValues, **keywords: Any) -> Any:
        """Runs `ops.attention` with this layer's scale, soft cap and sink logits."""
        keywords |= {"scale": self.scale, "softcap": self.softcap, "sink_logits": self.sinks()}
        return ops.attention(q, kv[0], kv[-1], **keywords)

    # Decoding.

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        limit = self.cache_limit(batch, max_length)
        kv = self.empty_kv(batch, self.mask.cached(max_length))
        return KVCache(kv, (), jnp.zeros(batch, jnp.int32), limit)

    def cache_limit(self, batch: int, max_length: int) -> int | None:
        """Checks the arguments of `init_cache`, and returns `max_length`, or None if the cache has stopped growing."""
        check_count("batch", batch)
        check_count("max_length", max_length)
        still_grows = self.mask.cached(max_length) < self.mask.cached(_ENDLESS)
        return max_length if still_grows else None

    def empty_kv(self, batch: int, slots: int) -> KeysValues:
        return tuple(jnp.zeros((batch, slots, *shape), self.dtype) for shape in self.kv_shapes)

    def extend(self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None) -> tuple[Activations, KVCache]:
        cache = cache_for(x, cache)
        token_positions, real = cache.place(x, seq_lengths)
        q, new_kv = self.project(x, token_positions)
        kv = write(cache.kv, new_kv, token_positions, real)
        attended = self.attend(q, kv, q_offset=cache.lengths)
        return cache.advance(self.output(attended, x), real, kv)

    # Costs.

    def forward_flops(self, lengths: Lengths) -> Flops:
        attention = (self.score_flops + self.value_flops) * self.mask.read(lengths)
        return projection_flops(self) + attention + self.mask.selection_flops(lengths)

    def decode_score_flops(self, length: int) -> float:
        return self.score_flops * float(self.mask.read(length)) + float(self.mask.selection_flops(length))

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        kv_entries = self.mask.cached(length) * self._kv_entries_per_token
        return (kv_entries + self.mask.selection_entries(length)) * entry_bytes

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        kv_entries = int(self.mask.read(length)) * self._kv_entries_per_token
        return (kv_entries + self.mask.selection_entries(length)) * entry_bytes

    @property
    def _kv_entries_per_token(self) -> int:
        return sum(math.prod(shape) for shape in self.kv_shapes)

    # Probes.

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        return self.mask.picture(length)

    def first_token_mass(self, x: Activations, segment_ids: SegmentIds) -> Float[Array, "batch time heads"]:
        weights = self.head_rows(x, segment_ids, with_sinks=True)
        is_first = positions(segment_ids, x) == 0

        def on_first_token(queries: Queries) -> Float[Array, "batch queries heads"]:
            return weights(queries).sum(-1, where=is_first[:, None, None])

        return map_queries(on_first_token, jnp.arange(x.shape[1]))

    def attention_share(
        self, masked: "SoftmaxMixer", x: Activations, segment_ids: SegmentIds, queries: Queries
    ) -> Float[Array, "batch queries"]:
        weights = self.attention_rows(x, segment_ids)
        is_read = masked.mask_rows(x, segment_ids)
        return map_queries(lambda block: weights(block).sum(-1, where=is_read(block)), queries)

    def mask_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        """Returns a function that says which tokens some queries read."""
        batch, length, _ = x.shape
        past = past_of_queries(batch, length, length, segment_ids, None)

        def rows(queries: Queries) -> Bool[Array, "batch queries time"]:
            their_past = Past(past.first[:, queries], past.last[:, queries])
            return self.mask.pattern.visible(their_past, jnp.arange(length))

        return rows

    def attention_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        """Returns a function that gives some queries' attention weights, as a mean over heads."""
        weights = self.head_rows(x, segment_ids)
        return lambda queries: weights(queries).mean(2)

    def head_rows(self, x: Activations, segment_ids: SegmentIds, with_sinks: bool = False) -> MatrixRows:
        """Returns a function that gives each head's weights. `with_sinks` lets the sink logits take their share."""
        scores = self.score_rows(x, positions(segment_ids, x))
        is_read = self.mask_rows(x, segment_ids)

        def rows(queries: Queries) -> Float[Array, "batch queries heads time"]:
            weights, lse = masked_softmax(scores(queries), is_read(queries)[:, :, None])
            sinks = self.sinks() if with_sinks else None
            if sinks is not None:
                weights *= jax.nn.sigmoid(lse - sinks)[..., None]
            return weights

        return rows

    def score_rows(self, x: Activations, positions: Positions) -> MatrixRows:
        """Returns a function that gives some queries' scores for every token, before the mask and the softmax."""
        q, kv = self.project(x, positions)
        return lambda queries: self.scores(q[:, queries], kv[0])

    def scores(self, q: PerHead, k: PerHead) -> Float[Array, "batch time heads keys"]:
        batch, length, heads, dim = q.shape
        by_kv_head = q.reshape(batch, length, k.shape[2], -1, dim)
        products = contract("btngd,bsnd->btngs", by_kv_head, k)
        return capped(self.scale * products, self.softcap).reshape(batch, length, heads, -1)


def map_queries(rows: MatrixRows, queries: Queries) -> Shaped[Array, "batch queries ..."]:
    """Returns the rows of all these queries, computed a block at a time."""
    blocks = to_blocks(queries[None], min(len(queries), _QUERIES_IN_A_BLOCK))
    return from_blocks(jax.lax.map(lambda block: rows(block[0]), blocks), len(queries))

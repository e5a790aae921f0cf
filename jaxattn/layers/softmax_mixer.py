"""What the six layers with a softmax have in common: their KV cache, their cost, and probes of their weights."""

import abc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxattn import ops
from jaxattn.layers.kv_cache import KeysValues, KVCache, write
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations, Flops, Lengths, Mixer, SegmentIds, SeqLengths
from jaxattn.layers.parts import PerHead, projection_flops
from jaxattn.layers.segments import Positions, cache_for, positions
from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.backends import Backend
from jaxattn.ops.blocks import contract, from_blocks, to_blocks
from jaxattn.ops.checks import check_count
from jaxattn.ops.documents import Past, past_of_queries
from jaxattn.ops.softmax import capped, masked_softmax

Queries = Int[Array, " queries"]
# From some queries to their rows of a `[batch, time, time]` matrix, which is too large to hold whole.
MatrixRows = Callable[[Queries], Shaped[Array, "batch queries ..."]]

_ENDLESS = 1 << 40


class SoftmaxMixer(Mixer):
    """A subclass says how tokens become queries, keys and values (`project`), and what follows attention (`output`)."""

    splits_time = True

    dtype: jnp.dtype
    backend: Backend
    scale: float
    softcap: float | None = None
    mask = Mask()
    # With `cache_positions`, a query sees the tokens beyond its window as if it stood no later than this.
    last_position: int | None = None

    kv_shapes: tuple[tuple[int, int], ...]  # the heads and channels of each array in the KV cache
    # For one query and one token, over all heads: to score it, to add its value, and for an indexer to score it.
    score_flops: int
    value_flops: int
    index_flops = 0
    index_dim = 0

    @abc.abstractmethod
    def project(self, x: Activations, positions: Positions) -> tuple[PerHead, KeysValues]:
        """Each token's query, and its keys and values as they are cached."""

    @abc.abstractmethod
    def output(self, attended: PerHead, x: Activations) -> Activations: ...

    def low_rank_query(self, x: Activations) -> Float[Array, "batch time rank"] | None:
        """What the queries are projected from, if not from `x`."""
        return None

    def sinks(self) -> Float[Array, " heads"] | None:
        return None

    def attend(self, q: PerHead, kv: KeysValues, **keywords: Any) -> Any:
        """`ops.attention`, with this layer's scale, soft cap and sink logits."""
        keywords |= {"scale": self.scale, "softcap": self.softcap, "sink_logits": self.sinks()}
        return ops.attention(q, kv[0], kv[-1], **keywords)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        check_count("batch", batch)
        check_count("max_length", max_length)

        def zeros(slots: int) -> KeysValues:
            return tuple(jnp.zeros((batch, slots, *shape), self.dtype) for shape in self.kv_shapes)

        lengths, slots = jnp.zeros(batch, jnp.int32), self.mask.cached(max_length)
        limit = max_length if slots < self.mask.cached(_ENDLESS) else None
        if self.index_dim:
            return KVCache(zeros(slots), (jnp.zeros((batch, slots, self.index_dim), self.dtype),), lengths, limit)
        ring = min(slots, self.mask.window or slots)
        return KVCache(zeros(ring), zeros(slots - ring) if slots > ring else (), lengths, limit)

    def extend(self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None) -> tuple[Activations, KVCache]:
        cache = cache_for(x, cache)
        places, real = cache.place(x, seq_lengths)
        q, new = self.project(x, places)
        kv = write(cache.kv, new, places, real)
        return cache.advance(self.output(self.attend(q, kv, q_offset=cache.lengths), x), real, kv)

    def forward_flops(self, lengths: Lengths) -> Flops:
        attention = (self.score_flops + self.value_flops) * self.mask.read(lengths)
        return projection_flops(self) + attention + self.index_flops * self.mask.visible(lengths)

    def decode_score_flops(self, length: int) -> float:
        return self.score_flops * float(self.mask.read(length)) + self.index_flops * float(self.mask.visible(length))

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        return self.mask.cached(length) * (sum(map(math.prod, self.kv_shapes)) + self.index_dim) * entry_bytes

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        keys_and_values = int(self.mask.read(length)) * sum(map(math.prod, self.kv_shapes))
        return (keys_and_values + length * self.index_dim) * entry_bytes

    def kept_bytes(self, length: int) -> int:
        """The index of each token that a top-k chose, and the indexer's target for it."""
        return 8 * min(self.mask.top_k or 0, length)

    def scratch_bytes(self, tokens: int) -> int:
        """A top-k gathers the keys or values of a block of queries, and has their gradients in float32."""
        return 6 * min(tokens * (self.mask.top_k or 0) * math.prod(self.kv_shapes[0]), 1 << 28)

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        return self.mask.picture(length)

    def first_token_mass(self, x: Activations, segment_ids: SegmentIds) -> Float[Array, "batch time heads"]:
        weights, is_first = self.head_rows(x, segment_ids, with_sinks=True), positions(segment_ids, x) == 0
        return map_queries(lambda some: weights(some).sum(-1, where=is_first[:, None, None]), jnp.arange(x.shape[1]))

    def attention_share(
        self, masked: "SoftmaxMixer", x: Activations, segment_ids: SegmentIds, queries: Queries
    ) -> Float[Array, "batch queries"]:
        weights, kept = self.attention_rows(x, segment_ids), masked.mask_rows(x, segment_ids)
        return map_queries(lambda some: weights(some).sum(-1, where=kept(some)), queries)

    def mask_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        """Which tokens some of the queries read."""
        batch, length, _ = x.shape
        past = past_of_queries(batch, length, length, segment_ids, None)
        pattern = Pattern(self.mask.window, self.mask.sink_tokens, self.mask.global_every)
        return lambda some: pattern.visible(Past(past.first[:, some], past.last[:, some]), jnp.arange(length))

    def attention_rows(self, x: Activations, segment_ids: SegmentIds) -> MatrixRows:
        """Their weights on those tokens, as a mean over heads."""
        weights = self.head_rows(x, segment_ids)
        return lambda some: weights(some).mean(2)

    def head_rows(self, x: Activations, segment_ids: SegmentIds, with_sinks: bool = False) -> MatrixRows:
        """The same for each head. `with_sinks` lets the sink logits take their share."""
        places, visible = positions(segment_ids, x), self.mask_rows(x, segment_ids)
        q, (k, *_) = self.project(x, places)
        far_q = self.far_query(q, x, places)

        def rows(some: Queries) -> Float[Array, "batch queries heads time"]:
            scores = self.scores(q[:, some], k)
            if self.last_position and self.mask.window:
                is_far = some[:, None] - jnp.arange(x.shape[1]) >= self.mask.window
                scores = jnp.where(is_far[:, None], self.scores(far_q[:, some], k), scores)
            weights, lse = masked_softmax(scores, visible(some)[:, :, None])
            if with_sinks and (sinks := self.sinks()) is not None:
                weights *= jax.nn.sigmoid(lse - sinks)[..., None]
            return weights

        return rows

    def far_query(self, q: PerHead, x: Activations, positions: Positions) -> PerHead:
        """The query for the tokens beyond the window."""
        return q if self.last_position is None else self.project(x, jnp.minimum(positions, self.last_position))[0]

    def scores(self, q: PerHead, k: PerHead) -> Float[Array, "batch time heads keys"]:
        products = contract("btngd,bsnd->btngs", q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]), k)
        return capped(self.scale * products, self.softcap).reshape(*q.shape[:3], -1)


def map_queries(rows: MatrixRows, queries: Queries) -> Shaped[Array, "batch queries ..."]:
    """A block of them at a time."""
    blocks = to_blocks(queries[None], min(len(queries), 128))
    return from_blocks(jax.lax.map(lambda block: rows(block[0]), blocks), len(queries))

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
from jaxattn.layers.cache import Real, cache_for
from jaxattn.layers.capturing import AttentionWeights, captured_types
from jaxattn.layers.kv_cache import CacheUpdate, KeysValues, KVCache, write
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations, AuxLosses, Flops, Lengths, Mixer, Phase, SegmentIds, SeqLengths
from jaxattn.layers.parts import PerHead, projection_flops
from jaxattn.layers.segments import Positions, padding, positions
from jaxattn.layers.sequence_parallel import SequenceShard, keys_in_reach
from jaxattn.layers.sharing import Shared, SharedPart, follow
from jaxattn.ops.backends import Backend
from jaxattn.ops.blocks import from_blocks, to_blocks
from jaxattn.ops.checks import check_count
from jaxattn.ops.documents import Past, past_of_queries
from jaxattn.ops.heads import contract_by_key_head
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
            `sink_tokens` and `global_every`. An `indexed` or `block-indexed` one has `top_k` and `within`. Any other
            name is allowed.
    """

    family: str
    mask: str


class SoftmaxMixer(Mixer):
    """A subclass says how tokens become queries, keys and values (`project`), and what follows attention (`output`).

    One that doesn't read the whole past also sets a `mask`, from which its costs follow, and says how it attends to
    whole sequences and to its cache.
    """

    splits_time = True
    # It counts only in the class that sets it, since a swap would drop whatever a subclass adds.
    variant: ClassVar[Variant]

    dtype: jnp.dtype
    backend: Backend
    scale: float
    softcap: float | None = None
    mask = Mask()
    shared_kv = False  # whether it follows another layer's keys and values

    kv_shapes: tuple[tuple[int, int], ...]  # the heads and channels of each array in the KV cache
    # For one query and one token, over all heads: to score it, and to add its value.
    score_flops: int
    value_flops: int

    @abc.abstractmethod
    def project(self, x: Activations, positions: Positions) -> tuple[PerHead, KeysValues]:
        """Returns each token's query, and its keys and values as they are cached. A follower has none."""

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

    # Whole sequences.

    def __call__(
        self,
        x: Activations,
        segment_ids: SegmentIds = None,
        shard: SequenceShard | None = None,
        shared: Shared | None = None,
    ) -> Activations:
        y, _, _ = self.call_and_share(x, segment_ids, "inference", shard, shared)
        return y

    def call_and_share(
        self,
        x: Activations,
        segment_ids: SegmentIds = None,
        phase: Phase = "train",
        shard: SequenceShard | None = None,
        shared: Shared | None = None,
    ) -> tuple[Activations, AuxLosses, Shared]:
        """Returns what `with_losses` does, and what a later layer can follow. That layer takes it as `shared`."""
        self.show_attention(x, segment_ids, shard, shared)
        q, kv = self.project_or_follow(x, positions(segment_ids, x, shard), shared)
        attended = self.attend_to_sequences(q, kv, x, segment_ids, shard)
        return self.output(attended, x), {}, self.kv_to_share(kv)

    def attend_to_sequences(
        self, q: PerHead, kv: KeysValues, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None
    ) -> PerHead:
        """Returns each head's attention over the tokens that the mask lets it read."""
        kv, layout = keys_in_reach(kv, segment_ids, shard)
        return self.attend(q, kv, backend=self.backend, **layout)

    # Sharing.

    def layout_of(self, part: str) -> str:
        """Describes the "kv" or the "choice" that it shares or follows. An owner's must be its followers'."""
        heads, dim = self.kv_shapes[0]
        return f"{heads} key/value heads of {dim}"

    def project_or_follow(
        self, x: Activations, positions: Positions, shared: Shared | None
    ) -> tuple[PerHead, KeysValues]:
        """Returns its queries, and the keys and values that they read: its own, or its owner's."""
        q, kv = self.project(x, positions)
        return q, follow(shared, "kv", self._kv_layout(decoding=False)) if self.shared_kv else kv

    def kv_to_share(self, kv: KeysValues | CacheUpdate) -> Shared:
        return {"kv": SharedPart(kv, self._kv_layout(decoding=isinstance(kv, CacheUpdate)))}

    def _kv_layout(self, decoding: bool) -> str:
        return f"{self.layout_of('kv')}, from {'decoding' if decoding else 'a whole pass'}"

    # Decoding.

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        limit = self.cache_limit(batch, max_length)
        kv = self.empty_kv(batch, self.mask.cached(max_length))
        return KVCache.empty(batch, limit, can_truncate=True, kv=kv, extra=())

    def cache_limit(self, batch: int, max_length: int) -> int | None:
        """Checks the arguments of `init_cache`, and returns `max_length`, or None if the cache has stopped growing."""
        check_count("batch", batch)
        check_count("max_length", max_length)
        still_grows = self.mask.cached(max_length) < self.mask.cached(_ENDLESS)
        return max_length if still_grows else None

    def empty_kv(self, batch: int, slots: int) -> KeysValues:
        if self.shared_kv:
            return ()
        return tuple(jnp.zeros((batch, slots, *shape), self.dtype) for shape in self.kv_shapes)

    def extend(
        self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None, shared: Shared | None = None
    ) -> tuple[Activations, KVCache]:
        y, cache, _ = self.extend_and_share(x, cache, seq_lengths, shared)
        return y, cache

    def extend_and_share(
        self, x: Activations, cache: KVCache, seq_lengths: SeqLengths = None, shared: Shared | None = None
    ) -> tuple[Activations, KVCache, Shared]:
        """Returns what `extend` does, and what a later layer's `extend` can follow for the same tokens."""
        q, update, cache = self.write_or_follow(x, cache, seq_lengths, shared)
        attended = self.attend_to_cache(q, update, x)
        y, cache = cache.advance(self.output(attended, x), seq_lengths)
        return y, cache, self.kv_to_share(update)

    def write_or_follow(
        self, x: Activations, cache: KVCache, seq_lengths: SeqLengths, shared: Shared | None
    ) -> tuple[PerHead, CacheUpdate, KVCache]:
        """Returns the next tokens' queries, the update of the cache that they read, and this layer's own cache."""
        cache = cache_for(x, cache)
        token_positions = cache.lengths[:, None] + jnp.arange(x.shape[1])
        real = padding(x, seq_lengths) >= 0
        q, new_kv = self.project(x, token_positions)
        if self.shared_kv:
            return q, follow(shared, "kv", self._kv_layout(decoding=True)), cache
        written = self.write(cache, new_kv, token_positions, real)
        return q, CacheUpdate(cache, written, new_kv, token_positions, real), written

    def write(self, cache: KVCache, new_kv: KeysValues, positions: Positions, real: Real) -> KVCache:
        """Returns the cache with the real tokens' keys and values in it."""
        return cache.replace(kv=write(cache.kv, new_kv, positions, real))

    def attend_to_cache(self, q: PerHead, update: CacheUpdate, x: Activations) -> PerHead:
        return self.attend(q, update.after.kv, q_offset=update.before.lengths)

    # Costs.

    def forward_flops(self, lengths: Lengths) -> Flops:
        attention = (self.score_flops + self.value_flops) * self.mask.read(lengths)
        return projection_flops(self) + attention + self.mask.selection_flops(lengths)

    def decode_score_flops(self, length: int) -> float:
        return self.score_flops * float(self.mask.read(length)) + float(self.mask.selection_flops(length))

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        kv_entries = 0 if self.shared_kv else self.mask.cached(length) * self._kv_entries_per_token
        return (kv_entries + self.mask.selection_entries(length)) * entry_bytes

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        kv_entries = int(self.mask.read(length)) * self._kv_entries_per_token
        return (kv_entries + self.mask.selection_entries(length)) * entry_bytes

    @property
    def _kv_entries_per_token(self) -> int:
        return sum(math.prod(shape) for shape in self.kv_shapes)

    # Probes.

    def show_attention(
        self, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None, shared: Shared | None
    ) -> None:
        """Computes each head's attention and sows it, if `nnx.capture` asks for `AttentionWeights`."""
        if AttentionWeights not in captured_types(self) or shard is not None:
            return
        rows = self.head_rows(x, segment_ids, shared, with_sinks=True)
        self.sow(AttentionWeights, "attention_weights", rows(jnp.arange(x.shape[1])).swapaxes(1, 2))

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        return self.mask.picture(length)

    def first_token_mass(
        self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None
    ) -> Float[Array, "batch time heads"]:
        weights = self.head_rows(x, segment_ids, shared, with_sinks=True)
        is_first = positions(segment_ids, x) == 0

        def on_first_token(queries: Queries) -> Float[Array, "batch queries heads"]:
            return weights(queries).sum(-1, where=is_first[:, None, None])

        return map_queries(on_first_token, jnp.arange(x.shape[1]))

    def attention_share(
        self,
        is_read: MatrixRows,
        x: Activations,
        segment_ids: SegmentIds,
        queries: Queries,
        shared: Shared | None = None,
    ) -> Float[Array, "batch queries"]:
        """Returns the share of the queries' attention on the tokens in another layer's `mask_rows`."""
        weights = self.attention_rows(x, segment_ids, shared)
        return map_queries(lambda block: weights(block).sum(-1, where=is_read(block)), queries)

    def mask_rows(self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None) -> MatrixRows:
        """Returns a function that says which tokens some queries read."""
        batch, length, _ = x.shape
        past = past_of_queries(batch, length, length, segment_ids, None)

        def rows(queries: Queries) -> Bool[Array, "batch queries time"]:
            their_past = Past(past.first[:, queries], past.last[:, queries])
            return self.mask.pattern.visible(their_past, jnp.arange(length))

        return rows

    def attention_rows(self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None) -> MatrixRows:
        """Returns a function that gives some queries' attention weights, as a mean over heads."""
        weights = self.head_rows(x, segment_ids, shared)
        return lambda queries: weights(queries).mean(2)

    def head_rows(
        self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None, with_sinks: bool = False
    ) -> MatrixRows:
        """Returns a function that gives each head's weights. `with_sinks` lets the sink logits take their share."""
        scores = self.score_rows(x, positions(segment_ids, x), shared)
        is_read = self.mask_rows(x, segment_ids, shared)

        def rows(queries: Queries) -> Float[Array, "batch queries heads time"]:
            weights, lse = masked_softmax(scores(queries), is_read(queries)[:, :, None])
            sinks = self.sinks() if with_sinks else None
            if sinks is not None:
                weights *= jax.nn.sigmoid(lse - sinks)[..., None]
            return weights

        return rows

    def score_rows(self, x: Activations, positions: Positions, shared: Shared | None) -> MatrixRows:
        """Returns a function that gives some queries' scores for every token, before the mask and the softmax."""
        q, kv = self.project_or_follow(x, positions, shared)
        return lambda queries: self.scores(q[:, queries], kv[0])

    def scores(self, q: PerHead, k: PerHead) -> Float[Array, "batch time heads keys"]:
        products = contract_by_key_head("btngd,bsnd->btngs", q, k)
        return capped(self.scale * products, self.softcap)


def map_queries(rows: MatrixRows, queries: Queries) -> Shaped[Array, "batch queries ..."]:
    """Returns the rows of all these queries, computed a block at a time."""
    blocks = to_blocks(queries[None], min(len(queries), _QUERIES_IN_A_BLOCK))
    return from_blocks(jax.lax.map(lambda block: rows(block[0]), blocks), len(queries))

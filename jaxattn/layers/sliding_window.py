"""Attention over a sliding window, and the few earlier tokens that stay visible: sinks, and one in so many."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field, PositiveInt

from jaxattn import ops
from jaxattn.errors import InputError
from jaxattn.layers.attention import Attention
from jaxattn.layers.cache import Real
from jaxattn.layers.kv_cache import CacheUpdate, KeysValues, KVCache, write
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import Activations, Flops, Lengths, SegmentIds
from jaxattn.layers.mla import LatentAttention
from jaxattn.layers.parts import PerHead, validated
from jaxattn.layers.segments import PositionCount, Positions, positions
from jaxattn.layers.sequence_parallel import SequenceShard, keys_in_reach
from jaxattn.layers.sharing import Shared
from jaxattn.layers.softmax_mixer import MatrixRows, Queries, SoftmaxMixer, Variant
from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.heads import contract_by_key_head
from jaxattn.ops.sharding import sharded_like
from jaxattn.ops.softmax import Partial, masked_softmax, merged

# It is compared with positions, which are int32.
SinkTokens = Annotated[int, Field(ge=0, lt=2**31)]


@dataclasses.dataclass(frozen=True)
class WindowMask(Mask):
    """A query reads its window, and the lasting tokens before it: the sinks, and one in `global_every`."""

    window: int
    sink_tokens: int = 0
    global_every: int | None = None

    @property
    def pattern(self) -> Pattern:
        return Pattern(self.window, self.sink_tokens, self.global_every)

    def lasting(self, count: Any) -> Any:
        """Returns how many of a document's first `count` tokens stay visible beyond the window."""
        sinks = count.clip(0, self.sink_tokens)
        if not self.global_every:
            return sinks
        global_tokens = -(-count // self.global_every)
        global_among_sinks = -(-self.sink_tokens // self.global_every)
        return sinks + (global_tokens - global_among_sinks).clip(0)

    def visible(self, lengths: Any) -> Any:
        return super().visible(lengths) + self.lasting(np.asarray(lengths) - self.window)

    def picture(self, length: int) -> Float[np.ndarray, "length length"]:
        is_lasting = np.diff(self.lasting(np.arange(length + 1))) > 0
        return np.where(is_lasting, np.tri(length), super().picture(length))


class SlidingWindowAttention(Attention):
    """Attention over the last `window` tokens, as in Longformer and Mistral.

    Its work for a token and its KV cache stop growing at the window's size. A stack of them still sees further: `L`
    layers with a window of `W` reach `L * (W - 1) + 1` tokens.

        visible(t) = {s <= t: t - s < window,  or s < sink_tokens,  or s % global_every == 0}
        a_ts = softmax over s in visible(t) of (scale * q_t . k_s)
        y_t  = W_out sum_s a_ts v_s

    Papers: Longformer, <https://arxiv.org/abs/2004.05150>; for sinks, StreamingLLM, <https://arxiv.org/abs/2309.17453>.

    Example:
        >>> from flax import nnx
        >>> layer = SlidingWindowAttention(64, heads=4, kv_heads=2, window=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)
        >>> layer.cache_bytes(4, entry_bytes=2) == layer.cache_bytes(1_000_000, entry_bytes=2)
        True

    Args:
        width: The size of the input and the output.
        window: How many tokens a query sees, itself included.
        sink_tokens: How many of a document's first tokens stay visible beyond the window.
        global_every: The stride of other tokens that stay visible beyond the window.
        cache_positions: For RoPE, the sinks seem to stand just before the window, as in StreamingLLM.
        **keywords: Those of `Attention`, such as `heads` and `rngs`.
    """

    kind = "window"
    variant = Variant(family="attention", mask="windowed")
    span_key = "window"
    mask: WindowMask

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        window: PositiveInt = 4096,
        sink_tokens: SinkTokens = 0,
        global_every: PositionCount | None = None,
        cache_positions: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(width, **keywords)
        self.mask = WindowMask(window, sink_tokens, global_every)
        self.last_position = _last_position(self) if cache_positions else None

    def layout_of(self, part: str) -> str:
        return f"{super().layout_of(part)}, cached for {self.mask}"

    def attend_to_sequences(
        self, q: PerHead, kv: KeysValues, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None
    ) -> PerHead:
        return attend_in_window(self, q, kv, x, segment_ids, shard)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        return init_ring(self, batch, max_length)

    def write(self, cache: KVCache, new_kv: KeysValues, positions: Positions, real: Real) -> KVCache:
        return _write_ring_and_lasting(self.mask, cache, new_kv, positions, real)

    def attend_to_cache(self, q: PerHead, update: CacheUpdate, x: Activations) -> PerHead:
        return _attend_to_ring_and_lasting(self, q, update, x)

    def score_rows(self, x: Activations, positions: Positions, shared: Shared | None) -> MatrixRows:
        return _score_rows(self, x, positions, shared)


class LatentWindowAttention(LatentAttention):
    """Multi-head latent attention over a sliding window.

    It has `LatentAttention`'s weights under `SlidingWindowAttention`'s mask, so it caches one latent for each token
    of the window. It always works in the absorbed form.

        a_ts = softmax over s in visible(t) of (scale * ((W_k_up^T q_t) . c_s + RoPE(q_rope_t) . RoPE(k_rope_s)))
        y_t  = W_out W_v_up sum_s a_ts c_s

    Papers: DeepSeek-V2, <https://arxiv.org/abs/2405.04434>; Longformer, <https://arxiv.org/abs/2004.05150>.

    Example:
        >>> from flax import nnx
        >>> layer = LatentWindowAttention(64, heads=4, window=4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 10, 64))).shape
        (1, 10, 64)

    It takes the window's keywords from `SlidingWindowAttention`, and the others from `LatentAttention`.
    """

    kind = "mla-window"
    variant = Variant(family="mla", mask="windowed")
    span_key = "window"
    mask: WindowMask

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        window: PositiveInt = 4096,
        sink_tokens: SinkTokens = 0,
        global_every: PositionCount | None = None,
        cache_positions: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(width, **keywords)
        self.mask = WindowMask(window, sink_tokens, global_every)
        self.last_position = _last_position(self) if cache_positions else None

    __call__ = SoftmaxMixer.__call__  # the absorbed form, and not `LatentAttention`'s own

    def attend_to_sequences(
        self, q: PerHead, kv: KeysValues, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None
    ) -> PerHead:
        return attend_in_window(self, q, kv, x, segment_ids, shard)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        return init_ring(self, batch, max_length)

    def write(self, cache: KVCache, new_kv: KeysValues, positions: Positions, real: Real) -> KVCache:
        return _write_ring_and_lasting(self.mask, cache, new_kv, positions, real)

    def attend_to_cache(self, q: PerHead, update: CacheUpdate, x: Activations) -> PerHead:
        return _attend_to_ring_and_lasting(self, q, update, x)

    def score_rows(self, x: Activations, positions: Positions, shared: Shared | None) -> MatrixRows:
        return _score_rows(self, x, positions, shared)

    def forward_flops(self, lengths: Lengths) -> Flops:
        return self.absorbed_flops(lengths)


WindowLayer = SlidingWindowAttention | LatentWindowAttention


def attend_in_window(
    layer: WindowLayer,
    q: PerHead,
    kv: KeysValues,
    x: Activations,
    segment_ids: SegmentIds,
    shard: SequenceShard | None,
) -> PerHead:
    """Returns each head's attention over the window and the lasting tokens, for whole sequences."""
    mask = layer.mask
    reach = None if mask.sink_tokens or mask.global_every else mask.window
    kv, layout = keys_in_reach(kv, segment_ids, shard, reach)
    keywords = {"window": mask.window, "backend": layer.backend, **layout}
    if layer.last_position is None:
        return layer.attend(q, kv, sink_tokens=mask.sink_tokens, global_every=mask.global_every, **keywords)

    # With `cache_positions` the sinks are read with another query, so they get a softmax of their own.
    token_positions = positions(segment_ids, x, shard)
    sinks = jnp.arange(mask.sink_tokens)
    document_starts = layout.get("q_offset", 0) + jnp.arange(x.shape[1]) - token_positions
    beyond_window = sinks <= token_positions[..., None] - mask.window
    if segment_ids is not None:
        beyond_window &= segment_ids[..., None] >= 0
    sink_indices = jnp.where(beyond_window, document_starts[..., None] + sinks, -1)
    sink_indices = jnp.broadcast_to(sink_indices, (*x.shape[:2], mask.sink_tokens))
    far_q = _far_query(layer, q, x, token_positions)
    far = ops.sparse_attention(far_q, kv[0], kv[-1], sink_indices, scale=layer.scale, return_lse=True)
    near = layer.attend(q, kv, return_lse=True, **keywords)
    return _merged(near, far)


def init_ring(layer: WindowLayer, batch: int, max_length: int) -> KVCache:
    """Returns an empty cache. The window is in a ring buffer, and the lasting tokens are in `extra`, in order."""
    limit = layer.cache_limit(batch, max_length)
    slots = layer.mask.cached(max_length)
    ring_slots = min(slots, layer.mask.window)
    ring = layer.empty_kv(batch, ring_slots)
    lasting = layer.empty_kv(batch, slots - ring_slots) if slots > ring_slots else ()
    return KVCache.empty(batch, limit, kv=ring, extra=lasting)


def write_ring(cache: KVCache, new_kv: KeysValues, positions: Positions, real: Real) -> KVCache:
    """Returns the cache with the latest tokens in its ring."""
    slots = cache.kv[0].shape[1]
    new_lengths = cache.lengths[:, None] + real.sum(1, keepdims=True)
    stays_in_ring = positions >= new_lengths - slots
    return cache.replace(kv=write(cache.kv, new_kv, positions % slots, real & stays_in_ring))


def _write_ring_and_lasting(
    mask: WindowMask, cache: KVCache, new_kv: KeysValues, positions: Positions, real: Real
) -> KVCache:
    cache = write_ring(cache, new_kv, positions, real)
    if not cache.extra:
        return cache
    lasting_slots = mask.lasting(positions)
    is_lasting = mask.lasting(positions + 1) > lasting_slots
    return cache.replace(extra=write(cache.extra, new_kv, lasting_slots, real & is_lasting))


def _attend_to_ring_and_lasting(layer: WindowLayer, q: PerHead, update: CacheUpdate, x: Activations) -> PerHead:
    near = attend_to_ring(layer, q, update, layer.mask.window)
    if not update.after.extra:
        return near[0]
    far_q = _far_query(layer, q, x, update.positions)
    return _merged(near, _attend_to_lasting(layer, far_q, update.after.extra, update.positions))


def attend_to_ring(layer: SoftmaxMixer, q: PerHead, update: CacheUpdate, window: int) -> Partial:
    """Attends to the window of each of the next tokens."""
    cache = update.before
    slots = cache.kv[0].shape[1]
    if q.shape[1] == 1:
        # The query sees every slot that is filled, and their order doesn't matter.
        return layer.attend(q, update.after.kv, q_offset=jnp.minimum(cache.lengths, slots - 1), return_lse=True)

    # A piece of several tokens may overwrite slots that it needs, so it reads the ring as it was, oldest first.
    ring_positions = cache.lengths[:, None] - slots + jnp.arange(slots)
    kv = []
    for ring, new in zip(cache.kv, update.new_kv, strict=True):
        oldest_first = jax.vmap(lambda tokens, order: tokens[order])(sharded_like(ring, new), ring_positions % slots)
        kv.append(jnp.concatenate([oldest_first, new], axis=1))
    is_filled = jnp.concatenate([ring_positions >= 0, update.real], axis=1)
    segment_ids = jnp.where(is_filled, 0, -1)
    return layer.attend(q, tuple(kv), window=window, segment_ids=segment_ids, q_offset=slots, return_lse=True)


def _attend_to_lasting(layer: WindowLayer, q: PerHead, lasting: KeysValues, positions: Positions) -> Partial:
    """Attends to the lasting tokens that have left each query's window."""
    k = lasting[0]
    v = lasting[-1]
    slots = v.shape[1]
    counts = layer.mask.lasting(positions + 1 - layer.mask.window)
    if q.shape[1] == 1:  # the op skips the empty slots, but can't give several queries each a count of its own
        last_slot = counts[:, 0] - 1
        return ops.attention(q, k, v, q_offset=last_slot, scale=layer.scale, softcap=layer.softcap, return_lse=True)
    beyond_window = jnp.arange(slots) < counts[..., None]
    weights, lse = masked_softmax(layer.scores(q, k), beyond_window[:, :, None])
    return contract_by_key_head("btngs,bsnd->btngd", weights.astype(v.dtype), v), lse


def _merged(near: Partial, far: Partial) -> PerHead:
    """Returns what one softmax over both parts' keys would give."""
    out, _ = merged(near, far)
    return out.astype(near[0].dtype)


# With `cache_positions`, a query sees the tokens beyond its window as if it stood no later than `last_position`.


def _last_position(layer: WindowLayer) -> int | None:
    """Returns the last position in a full cache of the sinks and the window, or None if there are no sinks."""
    if layer.mask.global_every or layer.softcap:
        raise InputError("cache_positions can't be combined with global_every or softcap")
    if not layer.mask.sink_tokens:
        return None
    return layer.mask.sink_tokens + layer.mask.window - 1


def _far_query(layer: WindowLayer, q: PerHead, x: Activations, positions: Positions) -> PerHead:
    """Returns the query for the tokens beyond the window."""
    if layer.last_position is None:
        return q
    far_q, _ = layer.project(x, jnp.minimum(positions, layer.last_position))
    return far_q


def _score_rows(layer: WindowLayer, x: Activations, positions: Positions, shared: Shared | None) -> MatrixRows:
    q, kv = layer.project_or_follow(x, positions, shared)
    far_q = _far_query(layer, q, x, positions)

    def rows(queries: Queries) -> Float[Array, "batch queries heads time"]:
        scores = layer.scores(q[:, queries], kv[0])
        if layer.last_position is None:
            return scores
        is_far = queries[:, None] - jnp.arange(x.shape[1]) >= layer.mask.window
        return jnp.where(is_far[:, None], layer.scores(far_q[:, queries], kv[0]), scores)

    return rows

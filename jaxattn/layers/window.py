"""Attention over a sliding window, and the few earlier tokens that stay visible: sinks, and one in so many."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxattn import ops
from jaxattn.errors import InputError
from jaxattn.layers.attention import Attention, AttentionConfig
from jaxattn.layers.latent import Absorbed, LatentConfig
from jaxattn.layers.mixer import Activations, Context, MixerConfig
from jaxattn.layers.softmax import Entries, PerHead, Rows, SoftmaxMixer, past_of, store
from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.blocks import contract
from jaxattn.ops.softmax import masked_softmax

# Attention over some of the keys, and its log-sum-exp.
Part = tuple[PerHead, Float[Array, "batch time heads"]]


class ReachConfig(MixerConfig):
    window: PositiveInt
    window_scale: PositiveFloat = 1.0  # multiplies `model.window`, but not the mixer's own
    sink_tokens: NonNegativeInt = 0
    global_every: PositiveInt | None = None
    cache_positions: bool = False  # the sinks seem to stand just before the window, as in StreamingLLM

    @model_validator(mode="after")
    def _positions_are_defined(self) -> Self:
        if self.cache_positions and (self.global_every or getattr(self, "softcap", None)):
            raise ValueError("cache_positions can't be combined with global_every or softcap")
        return self

    def rescaled(self, inherited: set[str]) -> Self:
        return self.replace(window=max(1, round(self.window * self.window_scale))) if "window" in inherited else self

    def indexed(self, top_k: int, **selection: Any) -> MixerConfig | None:
        worthwhile = top_k < self.window and not (self.sink_tokens or self.global_every)
        return self.dense().indexed(top_k, within=self.window, **selection) if worthwhile else None

    @property
    def span(self) -> tuple[str, int]:
        return "window", self.window

    def lasting(self, count: Any) -> Any:
        """How many of a document's first `count` tokens stay visible beyond the window. Takes any kind of array."""
        sinks = count.clip(0, self.sink_tokens)
        if not self.global_every:
            return sinks
        return sinks + (-(-count // self.global_every) + (-self.sink_tokens // self.global_every)).clip(0)


class WindowConfig(ReachConfig, AttentionConfig):
    def dense(self) -> MixerConfig:
        return self.as_kind("attention")


class WindowLatentConfig(ReachConfig, LatentConfig):
    def dense(self) -> MixerConfig:
        return self.as_kind("mla")


class WindowCache(NamedTuple):
    ring: Entries  # position p is in slot p % slots
    lasting: Entries  # in order


class Windowed(SoftmaxMixer):
    """Turns any softmax mixer's attention into attention over a window."""

    def read(self, q: PerHead, entries: Entries, x: Activations, context: Context) -> PerHead:
        config = self.config
        entries, places = context.keys(entries, None if config.sink_tokens or config.global_every else config.window)
        keywords = {"window": config.window, "backend": config.backend} | places
        if not (config.cache_positions and config.sink_tokens):
            return self.attend(q, entries, sink_tokens=config.sink_tokens, global_every=config.global_every, **keywords)
        positions, sinks = context.positions[..., None], jnp.arange(config.sink_tokens)
        visible = (sinks <= positions - config.window) & context.real[..., None]
        slots = jnp.where(visible, places.get("q_offset", 0) + jnp.arange(x.shape[1])[:, None] - positions + sinks, -1)
        slots = jnp.broadcast_to(slots, (*x.shape[:2], len(sinks)))
        k, v = entries[0], entries[-1]
        far = ops.sparse_attention(self._far_query(q, x, context), k, v, slots, scale=self.scale, return_lse=True)
        return _joined(self.attend(q, entries, return_lse=True, **keywords), far)

    def mask_rows(self, x: Activations, context: Context) -> Rows:
        pattern = Pattern(self.config.window, self.config.sink_tokens, self.config.global_every)
        return lambda queries: pattern.visible(past_of(queries, x, context), jnp.arange(x.shape[1]))

    def attention_rows(self, x: Activations, context: Context) -> Rows:
        if self.config.cache_positions:
            raise InputError("the attention weights of a mixer with cache_positions can't be listed")
        return super().attention_rows(x, context)

    def init_cache(self, batch: int, max_length: int) -> WindowCache:
        ring = min(max_length, self.config.window)
        return WindowCache(self.empty(batch, ring), self.empty(batch, int(self.tokens_read(max_length)) - ring))

    def extend(self, x: Activations, context: Context, cache: WindowCache) -> tuple[Activations, WindowCache]:
        config, (q, entries) = self.config, self.project(x, context)
        positions, real, slots = context.positions, context.real, cache.ring[0].shape[1]
        start = positions[:, :1]
        recent = positions >= start + real.sum(1, keepdims=True) - slots
        ring = store(cache.ring, entries, positions % slots, real & recent)
        if x.shape[1] == 1:
            # The query sees every slot that is filled, and their order doesn't matter.
            near = self.attend(q, ring, q_offset=jnp.minimum(start[:, 0], slots - 1), return_lse=True)
        else:
            # The piece may overwrite slots that it needs, so it reads the ring as it was, oldest first.
            before, rows = start - slots + jnp.arange(slots), jnp.arange(len(x))[:, None]
            both = zip(cache.ring, entries, strict=True)
            keys = tuple(jnp.concatenate([old[rows, before % slots], new], axis=1) for old, new in both)
            segment_ids = jnp.where(jnp.concatenate([before >= 0, real], axis=1), 0, -1)
            near = self.attend(q, keys, window=config.window, segment_ids=segment_ids, q_offset=slots, return_lse=True)
        if not cache.lasting[0].shape[1]:
            return self.finish(near[0], x), cache._replace(ring=ring)

        order = config.lasting(positions)
        lasting = store(cache.lasting, entries, order, real & (config.lasting(positions + 1) > order))
        far = self._read_first(self._far_query(q, x, context), lasting, config.lasting(positions + 1 - config.window))
        return self.finish(_joined(near, far), x), WindowCache(ring, lasting)

    def _far_query(self, q: PerHead, x: Activations, context: Context) -> PerHead:
        if not self.config.cache_positions:
            return q
        last = self.config.sink_tokens + self.config.window - 1
        return self.project(x, context._replace(positions=jnp.minimum(context.positions, last)))[0]

    def _read_first(self, q: PerHead, entries: Entries, counts: Int[Array, "batch time"]) -> Part:
        """Each query attends to so many of the first entries."""
        k, v = entries[0], entries[-1]
        weights, lse = self.weigh(q, k, jnp.arange(k.shape[1]) < counts[..., None])
        return contract("btngs,bsnd->btngd", weights.astype(v.dtype), v).reshape(q.shape), lse.reshape(q.shape[:-1])

    def tokens_read(self, lengths: Any) -> Any:
        return np.minimum(lengths, self.config.window) + self.config.lasting(np.asarray(lengths) - self.config.window)

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        lasting = np.diff(self.config.lasting(np.arange(length + 1))) > 0
        return np.tri(length) * (lasting | ~np.tri(length, k=-self.config.window, dtype=bool))


class WindowAttention(Windowed, Attention):
    kind = "window"
    Config = WindowConfig


class WindowLatentAttention(Windowed, Absorbed):
    kind = "mla-window"
    Config = WindowLatentConfig


def _joined(near: Part, far: Part) -> PerHead:
    """One softmax over both parts' keys."""
    lse = jnp.stack([near[1], far[1]], axis=-1)
    shares, _ = masked_softmax(lse, lse > -jnp.inf)
    return (near[0] * shares[..., :1] + far[0] * shares[..., 1:]).astype(near[0].dtype)

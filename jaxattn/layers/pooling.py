"""Turns each complete block of a document's tokens into one key, in a whole pass and in decoding."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxattn import ops
from jaxattn.layers.cache import Real
from jaxattn.layers.kv_cache import write
from jaxattn.layers.mixer import SegmentIds
from jaxattn.layers.parts import Channels, RMSNorm
from jaxattn.layers.roles import ParamRole
from jaxattn.layers.rope import Rope
from jaxattn.layers.segments import positions
from jaxattn.ops.sharding import gathered_for
from jaxattn.ops.sparse.key_blocks import block_rows

# The features of the tokens that each key is made from, and the position in its document at which its block starts.
Spans = Float[Array, "batch blocks span channels"]
BlockPositions = Int[Array, "#batch blocks"]
BlockKeys = Float[Array, "batch blocks dim"]


class PoolingCache(NamedTuple):
    keys: BlockKeys
    tail: Float[Array, "batch span-1 channels"]  # the features of the last tokens, which a later key may need


class Pooling(nnx.Module, abc.ABC):
    """A subclass says how the features of a block's tokens become its key.

    Attributes:
        block: The tokens of a block.
        span: The tokens that a key is made from: its block, or that and the block before.
        channels: The size of a token's features.
        dim: The size of a key.
    """

    block: int
    span: int
    channels: int
    dim: int

    @abc.abstractmethod
    def pool(self, spans: Spans, block_positions: BlockPositions) -> BlockKeys:
        """Returns the keys. The half of a span that lies before its document's start may hold anything."""

    def __call__(self, features: Channels, segment_ids: SegmentIds) -> BlockKeys:
        """Returns the keys of whole sequences, in the rows of `ops.split_blocks`."""
        spans, starts = ops.split_blocks(features, self.block, segment_ids)
        if self.span > self.block:
            spans = jnp.concatenate([jnp.roll(spans, 1, axis=1), spans], axis=2)
        if segment_ids is None:
            return self.pool(spans, starts)
        return self.pool(spans, jnp.take_along_axis(positions(segment_ids), starts, axis=1))

    def init_cache(self, batch: int, max_length: int, dtype: jnp.dtype) -> PoolingCache:
        keys = jnp.zeros((batch, block_rows(max_length, self.block), self.dim), dtype)
        return PoolingCache(keys, jnp.zeros((batch, self.span - 1, self.channels), dtype))

    def extend(
        self, features: Channels, cache: PoolingCache, lengths: Int[Array, " batch"], real: Real
    ) -> PoolingCache:
        """Returns the cache with the keys of the blocks that these tokens complete. `lengths` is that before them."""
        joined = jnp.concatenate([cache.tail, features], axis=1)
        tokens_at = jax.vmap(lambda tokens, indices: tokens.at[indices].get(mode="clip"))
        new_tokens = real.sum(1, keepdims=True)
        most_blocks = -(-features.shape[1] // self.block)
        rows = lengths[:, None] // self.block + jnp.arange(most_blocks)
        # A span that ends at new token `i` starts at `i` in `joined`.
        last_tokens = (rows + 1) * self.block - 1 - lengths[:, None]
        spans = tokens_at(joined, last_tokens[..., None] + jnp.arange(self.span))
        (keys,) = write((cache.keys,), (self.pool(spans, rows * self.block),), rows, last_tokens < new_tokens)
        return PoolingCache(keys, tokens_at(joined, new_tokens + jnp.arange(self.span - 1)))

    @property
    def tail_entries(self) -> int:
        """How many numbers the cache holds beside the keys."""
        return (self.span - 1) * self.channels


class NoPooling(Pooling):
    """Each token's features are its key."""

    block = 1
    span = 1

    def __init__(self, dim: int) -> None:
        self.channels = dim
        self.dim = dim

    def pool(self, spans: Spans, block_positions: BlockPositions) -> BlockKeys:
        return spans[:, :, 0]

    def __call__(self, features: Channels, segment_ids: SegmentIds) -> BlockKeys:
        return features


class MeanPooling(Pooling):
    """Qwen4's: `key = RoPE(RMSNorm(mean of the block's features))`, at the block's first position."""

    def __init__(self, block: int, dim: int, norm: RMSNorm, rope: Rope) -> None:
        self.block = block
        self.span = block
        self.channels = dim
        self.dim = dim
        self.norm = norm
        self.rope = rope

    def pool(self, spans: Spans, block_positions: BlockPositions) -> BlockKeys:
        return self.rope.of_one_head(self.norm(spans.mean(2)), block_positions)


class SoftmaxPooling(Pooling):
    """DeepSeek-V4's and GLM-5.3's: `key = RoPE(norm(sum_i softmax_i(gate_i + bias_i) * value_i))`, channel by channel.

    A token's features are its values, and then its gates. With `overlap`, the sum also covers the block before. A token
    then has two of each: the first for the next block's key, and the second for its own block's.
    """

    def __init__(self, block: int, dim: int, overlap: bool, norm: RMSNorm | None, rope: Rope) -> None:
        blocks_in_span = 2 if overlap else 1
        self.block = block
        self.span = blocks_in_span * block
        self.channels = 2 * blocks_in_span * dim
        self.dim = dim
        self.bias = nnx.Param(jnp.zeros((block, blocks_in_span * dim), jnp.float32), role=ParamRole.NO_DECAY)
        self.norm = norm
        self.rope = rope

    def pool(self, spans: Spans, block_positions: BlockPositions) -> BlockKeys:
        values, gates = jnp.split(spans, 2, axis=-1)
        bias = gathered_for(self.bias[...], spans)
        gates = gates + jnp.tile(bias, (self.span // self.block, 1))
        if self.span > self.block:
            has_block_before = block_positions[..., None, None] > 0
            values = self._overlapped(values, has_block_before, missing=0)
            gates = self._overlapped(gates, has_block_before, missing=-jnp.inf)
        keys = (jax.nn.softmax(gates, axis=2) * values).sum(2).astype(spans.dtype)
        if self.norm is not None:
            keys = self.norm(keys)
        return self.rope.of_one_head(keys, block_positions)

    def _overlapped(self, spans: Spans, has_block_before: Array, missing: float) -> Spans:
        """Keeps the first half of the channels for the block before, and the second half for the block itself."""
        before = jnp.where(has_block_before, spans[:, :, : self.block, : self.dim], missing)
        return jnp.concatenate([before, spans[:, :, self.block :, self.dim :]], axis=2)

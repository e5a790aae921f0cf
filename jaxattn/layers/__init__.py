"""Flax NNX layers that mix information over time, all with one interface.

| Call | Gives |
|---|---|
| `layer(x, segment_ids=None)` | the output for whole sequences, `[batch, time, width]` like `x` |
| `layer.init_cache(batch, max_length)` | an empty cache for decoding |
| `layer.extend(x, cache, seq_lengths=None)` | the output for the next tokens, and the new cache |
"""

from jaxattn.layers.attention import Attention
from jaxattn.layers.block_sparse import BlockSparseAttention
from jaxattn.layers.capturing import AttentionWeights
from jaxattn.layers.compressed import CompressedAttention
from jaxattn.layers.dsa import DeepSeekSparseAttention, LatentSparseAttention
from jaxattn.layers.gated_convolution import GatedConvolution
from jaxattn.layers.gated_deltanet import DeltaNet, GatedDeltaNet, KimiDeltaAttention
from jaxattn.layers.linear_attention import LightningAttention, LinearAttention
from jaxattn.layers.mamba import Mamba, Mamba2
from jaxattn.layers.mixer import Mixer
from jaxattn.layers.mla import LatentAttention
from jaxattn.layers.segments import padding, positions
from jaxattn.layers.sliding_window import LatentWindowAttention, SlidingWindowAttention
from jaxattn.layers.tensor_parallel import shard_heads

__all__ = [
    "Attention",
    "AttentionWeights",
    "BlockSparseAttention",
    "CompressedAttention",
    "DeepSeekSparseAttention",
    "DeltaNet",
    "GatedConvolution",
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "LatentAttention",
    "LatentSparseAttention",
    "LatentWindowAttention",
    "LightningAttention",
    "LinearAttention",
    "Mamba",
    "Mamba2",
    "Mixer",
    "SlidingWindowAttention",
    "padding",
    "positions",
    "shard_heads",
]

"""Causal sequence mixing on `[batch, time, heads, dim]` arrays: no parameters, no config."""

from jaxattn.ops.attention.api import attention
from jaxattn.ops.attention.for_flax import flax_attention
from jaxattn.ops.recurrence.api import delta_rule, linear_attention
from jaxattn.ops.sparse.api import indexer_loss, select_tokens, sparse_attention
from jaxattn.ops.sparse.key_blocks import split_blocks

__all__ = [
    "attention",
    "delta_rule",
    "flax_attention",
    "indexer_loss",
    "linear_attention",
    "select_tokens",
    "sparse_attention",
    "split_blocks",
]

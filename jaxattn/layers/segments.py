"""Where each token stands in its document. A layer works this out itself, so that a caller can't get it wrong."""

from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array, Int
from pydantic import Field

from jaxattn.layers.mixer import Activations, SegmentIds, SeqLengths
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.ops import documents
from jaxattn.ops.checks import check_integers, check_shapes
from jaxattn.ops.sharding import sharding_on_mesh_of, spec_of

Positions = Int[Array, "#batch time"]
# A number of tokens that positions, which are int32, are divided by.
PositionCount = Annotated[int, Field(ge=1, lt=2**31)]


def positions(segment_ids: SegmentIds, x: Activations | None = None, shard: SequenceShard | None = None) -> Positions:
    """Returns each token's position in its document, from 0.

    Args:
        segment_ids: The documents. If it may be None, pass `x` too, which then gives the length.
        x: The layer's input.
        shard: Under sequence parallelism, this device's part of the sequences.

    Example:
        >>> positions(jnp.array([[7, 7, 7, 2, 2]])).tolist()
        [[0, 1, 2, 0, 1]]
    """
    check_shapes(x=(x, "batch time width"), segment_ids=(segment_ids, "batch time"))
    if shard:
        return shard.own(documents.positions(shard.segment_ids))
    if segment_ids is not None:
        return documents.positions(jnp.asarray(segment_ids))
    if x is None:
        raise ValueError("without segment_ids, positions needs the layer's input: call positions(segment_ids, x)")
    return jnp.arange(x.shape[1])[None]


def padding(x: Activations, seq_lengths: SeqLengths = None) -> Int[Array, "batch time"]:
    """Returns the `segment_ids` of a call of `extend`: 0 for each sequence's real tokens, and -1 after them.

    Example:
        >>> padding(jnp.ones((2, 3, 8)), jnp.array([3, 1])).tolist()
        [[0, 0, 0], [0, -1, -1]]
    """
    check_shapes(x=(x, "batch time width"), seq_lengths=(seq_lengths, "batch"))
    segment_ids = jnp.zeros(x.shape[:2], jnp.int32, out_sharding=sharding_on_mesh_of(x, *spec_of(x)[:2]))
    if seq_lengths is None:
        return segment_ids
    check_integers("seq_lengths", jnp.asarray(seq_lengths))
    is_real = jnp.arange(x.shape[1]) < jnp.asarray(seq_lengths)[:, None]
    return jnp.where(is_real, segment_ids, -1)

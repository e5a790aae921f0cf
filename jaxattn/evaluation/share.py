"""How much of a model's real attention a mask or an indexer keeps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.evaluation.subset import EvalSubset
from jaxattn.layers.mixer import SegmentIds
from jaxattn.layers.softmax_mixer import Queries, SoftmaxMixer
from jaxattn.model.block import Block, MixerInput, SharedByName
from jaxattn.model.decoder import Model


@jax.jit
def _layer_share(
    real: SoftmaxMixer,
    masked: Block,
    inputs: MixerInput,
    shared: SharedByName,
    segment_ids: SegmentIds,
    queries: Queries,
) -> tuple[Float[Array, "batch queries"], SharedByName]:
    """Returns the queries' shares, and what the masked layers have shared so far, each from the real model's input."""
    assert isinstance(masked.mixer, SoftmaxMixer)
    is_read = masked.mixer.mask_rows(inputs.x, segment_ids, masked.followed(shared))
    if masked.shares_as:
        shared = masked.mix(inputs.x, shared, segment_ids, "inference", None).shared
    return real.attention_share(is_read, inputs.x, segment_ids, queries, inputs.shared), shared


def attention_share(model: Model, real: Model, subset: EvalSubset, batch: int) -> list[float | None]:
    """Returns each layer's share of `real`'s attention on the tokens that `model` would read from the same input.

    It is a mean over heads and the scored queries, and None for a layer without a softmax.
    """
    sums: dict[int, float] = {}
    count = 0
    queries = jnp.arange(subset.first_column, subset.sequences.length)
    for passage in subset.passages(batch):
        scored = passage.batch.scored[:, subset.first_column :]
        count += scored.sum()
        segment_ids = passage.batch.segment_ids
        shared: SharedByName = {}
        for layer, (inputs,) in enumerate(real.mixer_inputs([passage.batch])):
            mixer = real.mixers[layer]
            if isinstance(mixer, SoftmaxMixer):
                shares, shared = _layer_share(mixer, model.blocks[layer], inputs, shared, segment_ids, queries)
                sums[layer] = sums.get(layer, 0) + np.asarray(shares, float)[scored].sum()
    return [float(sums[layer] / count) if layer in sums else None for layer in range(len(model.blocks))]

"""How much of a model's real attention a mask or an indexer keeps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.evaluation.subset import EvalSubset
from jaxattn.layers.mixer import Activations, Mixer, SegmentIds
from jaxattn.model.decoder import Model


@jax.jit
def _layer_share(
    real: Mixer, masked: Mixer, x: Activations, segment_ids: SegmentIds, queries: Int[Array, " queries"]
) -> Float[Array, "batch queries"] | None:
    return real.attention_share(masked, x, segment_ids, queries)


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
        for layer, (x,) in enumerate(real.mixer_inputs([passage.batch])):
            shares = _layer_share(real.mixers[layer], model.mixers[layer], x, passage.batch.segment_ids, queries)
            if shares is not None:
                sums[layer] = sums.get(layer, 0) + np.asarray(shares, float)[scored].sum()
    return [float(sums[layer] / count) if layer in sums else None for layer in range(len(model.blocks))]

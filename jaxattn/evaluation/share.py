"""How much of a model's real attention a mask or an indexer keeps."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.decoder import Model

_share = jax.jit(lambda real, *arguments: real.attention_share(*arguments))


def attention_share(model: Model, real: Model, subset: EvalSubset, batch: int) -> list[float | None]:
    """For each layer, the share of `real`'s attention on the tokens that `model` would read from the same input.

    It is a mean over heads and the scored queries, and None for a layer without a softmax.
    """
    sums, count = dict[int, float](), 0
    queries = jnp.arange(subset.first_column, subset.sequences.length)
    for each, *_ in subset.passages(batch):
        scored = each.scored[:, subset.first_column :]
        count += scored.sum()
        for layer, (x,) in enumerate(real.mixer_inputs([each])):
            shares = _share(real.mixers[layer], model.mixers[layer], x, each.segment_ids, queries)
            if shares is not None:
                sums[layer] = sums.get(layer, 0) + np.asarray(shares, float)[scored].sum()
    return [float(sums[layer] / count) if layer in sums else None for layer in range(len(model.blocks))]

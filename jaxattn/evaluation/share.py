"""How much of a model's real attention a mask or an indexer keeps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.evaluation.excerpt import Excerpt
from jaxattn.evaluation.layers import context_of, mixer_inputs
from jaxattn.layers.mixer import Activations
from jaxattn.layers.softmax import SoftmaxMixer, map_queries
from jaxattn.model import Model


def attention_share(model: Model, real: Model, excerpt: Excerpt, batch: int) -> list[float | None]:
    """For each layer, the share of `real`'s attention on the tokens that `model` would read from the same input.

    It is a mean over heads and the scored queries, and None for a layer without a softmax.
    """
    sums, count = np.zeros(len(model.blocks)), 0
    softmax = [isinstance(mixer, SoftmaxMixer) for mixer in real.mixers]
    queries = jnp.arange(excerpt.first_column, excerpt.rows.length)
    for rows, *_ in excerpt.passages(batch):
        scored = rows.scored[:, excerpt.first_column :]
        count += scored.sum()
        for layer, (x,) in enumerate(mixer_inputs(real, [rows])):
            if softmax[layer]:
                shares = _shares(model.mixers[layer], real.mixers[layer], x, rows.segment_ids, queries)
                sums[layer] += np.asarray(shares, float)[scored].sum()
    return [float(total / count) if applies else None for total, applies in zip(sums, softmax, strict=True)]


@jax.jit
def _shares(
    mixer: SoftmaxMixer,
    real: SoftmaxMixer,
    x: Activations,
    segment_ids: Int[Array, "batch time"],
    queries: Int[Array, " queries"],
) -> Float[Array, "batch queries"]:
    context = context_of(segment_ids)
    attention, kept = real.attention_rows(x, context), mixer.mask_rows(x, context)
    return map_queries(lambda some: attention(some).sum(-1, where=kept(some)), queries)

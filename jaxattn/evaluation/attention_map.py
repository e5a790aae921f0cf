"""One layer's attention on the start of a text."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.layers.softmax_mixer import SoftmaxMixer
from jaxattn.model.decoder import Model

_MOST_TOKENS = 512  # more than a figure can show


def attention_map(model: Model, subset: EvalSubset, layer: int) -> dict[str, Any]:
    """The `weights`, as a mean over heads, and the `mask`: a row for each query of the first sequence."""
    choices = [index for index, mixer in enumerate(model.mixers) if isinstance(mixer, SoftmaxMixer)]
    if layer not in choices:
        raise InputError(f"--attention-map needs a layer with softmax attention; the choices: {choices or 'none'}")
    first = next(subset.passages(1)).batch
    batch = jax.tree.map(lambda x: x[:, : min(first.tokens, _MOST_TOKENS)], first)
    (x,) = next(itertools.islice(model.mixer_inputs([batch]), layer, None))

    @jax.jit
    def matrices(mixer: Any, x: jax.Array, segment_ids: jax.Array) -> list[jax.Array]:
        return [rows(x, segment_ids)(jnp.arange(x.shape[1]))[0] for rows in (mixer.attention_rows, mixer.mask_rows)]

    weights, mask = (np.asarray(each, float).tolist() for each in matrices(model.mixers[layer], x, batch.segment_ids))
    return {"layer": layer, "weights": weights, "mask": mask}

"""Chooses the layers that most need their full attention, by what they do to the model's predictions."""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import RMSNorm
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Head, Model, through_block
from jaxattn.runtime.terminal import Progress

_MOST_SCORED = 256  # of each sequence's last tokens, where the far past matters most


def choose_full_layers(original: Model, converted: Model, layers: Sequence[int], count: int, batch: Batch) -> list[int]:
    """Starts with all of `layers` converted, and each time restores the one that lowers the KL to the original most.

    Every round measures every layer anew. One that does harm alone may be the best once the layers that make its
    attention sink are back.
    """
    ids, scored = jnp.asarray(batch.segment_ids), min(_MOST_SCORED, batch.inputs.shape[1] // 2)

    def streams(kept: Collection[int], first: int, x: Activations) -> list[Activations]:
        """The input of each layer from `first` on, and the output of the last."""
        found = [x]
        for layer in range(first, len(original.blocks)):
            found.append(through_block((original if layer in kept else converted).blocks[layer], found[-1], ids))
        return found

    def divergence(x: Activations) -> float:
        return float(
            _divergence(wanted, _predictions(original.norm, original.head, x[:, -scored:]), ids[:, -scored:] >= 0)
        )

    start = original.embed(jnp.asarray(batch.inputs), ids)
    wanted = _predictions(original.norm, original.head, streams(layers, 0, start)[-1][:, -scored:])
    kept, inputs = list[int](), streams((), 0, start)
    with Progress("choosing full layers") as progress:
        while len(kept) < count:
            found = {at: divergence(streams([*kept, at], at, inputs[at])[-1]) for at in layers if at not in kept}
            kept.append(best := min(found, key=found.__getitem__))
            inputs[best:] = streams(kept, best, inputs[best])
            progress.update(len(kept), count, f"layer {best} brings the KL to {found[best]:.4f}")
    return sorted(kept)


@jax.jit
def _predictions(norm: RMSNorm, head: Head, x: Activations) -> Float[Array, "batch time vocab"]:
    return jax.nn.log_softmax(head(norm(x)))


@jax.jit
def _divergence(wanted: Array, found: Array, is_real: Bool[Array, "batch time"]) -> Float[Array, ""]:
    return (jnp.exp(wanted) * (wanted - found)).sum(-1).sum(where=is_real) / jnp.maximum(is_real.sum(), 1)

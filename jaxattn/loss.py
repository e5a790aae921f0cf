"""The losses of a batch, summed over its real tokens."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxattn.data.batches import Batch
from jaxattn.layers.mixer import Activations, Phase
from jaxattn.model import Model
from jaxattn.ops.blocks import from_blocks, to_blocks

_LEAST_BLOCKS, _MOST_TOKENS = 4, 4096


def token_losses(model: Model, hidden: Activations, targets: Int[Array, "batch time"]) -> Float[Array, "batch time"]:
    """Cross-entropy in nats. Logits exist for one block of tokens at a time, in the backward pass too."""
    size = min(-(-targets.size // _LEAST_BLOCKS), _MOST_TOKENS)

    @jax.checkpoint
    def block_losses(block: tuple[Array, Array]) -> Float[Array, "1 size"]:
        return optax.softmax_cross_entropy_with_integer_labels(model.logits(block[0]), block[1])

    blocks = to_blocks(hidden.reshape(1, targets.size, -1), size), to_blocks(targets.reshape(1, -1), size)
    return from_blocks(jax.lax.map(block_losses, blocks), targets.size).reshape(targets.shape)


def summed_losses(
    model: Model, batch: Batch, *, phase: Phase, packed: bool, remat: bool = False
) -> dict[str, Float[Array, " batch"]]:
    """For each row, the language `loss` and each auxiliary one. Sums, unlike means, don't depend on the batching."""
    hidden, aux_losses = model.hidden(batch.inputs, batch.segment_ids if packed else None, phase=phase, remat=remat)
    language = jnp.where(batch.scored, token_losses(model, hidden, jnp.maximum(batch.targets, 0)), 0).sum(1)
    real = batch.segment_ids >= 0
    return {"loss": language} | {name: jnp.where(real, loss, 0).sum(1) for name, loss in aux_losses.items()}

"""The losses of a batch, summed over its real tokens."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.data.batches import Batch
from jaxattn.layers.mixer import Activations, Phase
from jaxattn.layers.shard import TimeShard
from jaxattn.model import Model
from jaxattn.ops.blocks import from_blocks, to_blocks

_LEAST_BLOCKS, _MOST_TOKENS = 4, 4096


def logit_block(tokens: int) -> int:
    """How many of a batch's tokens have their logits at once."""
    return min(-(-tokens // _LEAST_BLOCKS), _MOST_TOKENS)


def token_scores(
    model: Model, hidden: Activations, targets: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
    """Cross-entropy in nats, and whether the target is the likeliest token.

    Logits exist for one block of tokens at a time, in the backward pass too.
    """
    size = logit_block(targets.size)

    @jax.checkpoint
    def block_scores(block: tuple[Array, Array]) -> tuple[Float[Array, "1 size"], Bool[Array, "1 size"]]:
        logits = model.logits(block[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, block[1]), logits.argmax(-1) == block[1]

    blocks = to_blocks(hidden.reshape(1, targets.size, -1), size), to_blocks(targets.reshape(1, -1), size)
    losses, hits = (from_blocks(x, targets.size).reshape(targets.shape) for x in jax.lax.map(block_scores, blocks))
    return losses, hits


def token_losses(model: Model, hidden: Activations, targets: Int[Array, "batch time"]) -> Float[Array, "batch time"]:
    return token_scores(model, hidden, targets)[0]


def summed_losses(
    model: Model, batch: Batch, *, phase: Phase, packed: bool, remat: bool = False, shard: TimeShard | None = None
) -> dict[str, Float[Array, " batch"]]:
    """For each row, the language `loss` and each auxiliary one. Sums, unlike means, don't depend on the batching."""
    segment_ids = batch.segment_ids if packed else None
    hidden, aux_losses = model.hidden(batch.inputs, segment_ids, phase=phase, remat=remat, shard=shard)
    batch = shard.own(batch) if shard else batch
    language = jnp.where(batch.scored, token_losses(model, hidden, jnp.maximum(batch.targets, 0)), 0).sum(1)
    real = batch.segment_ids >= 0
    return {"loss": language} | {name: jnp.where(real, loss, 0).sum(1) for name, loss in aux_losses.items()}

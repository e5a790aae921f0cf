"""The losses of a batch, summed over its real tokens. Logits exist for one block of tokens at a time."""

import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxattn.layers.mixer import Activations, Phase
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Head, Model
from jaxattn.ops.blocks import from_blocks, to_blocks

_LEAST_BLOCKS = 4
_MOST_TOKENS = 4096
# What a step's log already holds. A layer's loss of such a name would take its place.
_OF_THE_TRAINER = {"loss", "step", "tokens", "flops", "seconds", "learning_rate", "phase", "stage"}
_OF_THE_TRAINER |= {"gradient_norm", "aux_gradient_norm", "weight_norm"}
# The start of the log's names for what layers sow, which is no part of the objective.
SOWN = "sown/"
Tokens = Int[Array, "batch time"]
Flags = Bool[Array, "batch time"]
Scalar = Float[Array, ""]


def logit_block(tokens: int) -> int:
    """Returns how many of a batch's tokens have their logits at once."""
    return min(math.ceil(tokens / _LEAST_BLOCKS), _MOST_TOKENS)


def token_scores(model: Model, hidden: Activations, targets: Tokens) -> tuple[Float[Array, "batch time"], Flags]:
    """Returns each token's cross-entropy in nats, and whether its target is the likeliest token."""

    def block_scores(block: tuple[Activations, Tokens]) -> tuple[Float[Array, "1 size"], Flags]:
        hidden, targets = block
        logits = model.logits(hidden)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets), logits.argmax(-1) == targets

    losses, hits = jax.lax.map(block_scores, _in_blocks(hidden, targets))
    return _in_sequences(losses, targets), _in_sequences(hits, targets)


def summed_losses(
    model: Model, batch: Batch, *, phase: Phase, packed: bool, remat: bool = False, shard: SequenceShard | None = None
) -> dict[str, Scalar]:
    """Returns the language `loss` and each auxiliary one. Sums, unlike means, don't depend on the batching.

    Each scalar that a layer has sown is there too, as `sown/NAME/LAYER`, and counts once for every real token.
    """
    segment_ids = batch.segment_ids if packed else None
    hidden, aux_losses, sown_by_layer = model.forward(batch.inputs, segment_ids, phase=phase, remat=remat, shard=shard)
    if shard:
        batch = shard.own(batch)
    sums = {"loss": _language_loss(model.head, hidden, batch.targets, batch.scored)}
    is_real = batch.segment_ids >= 0
    for name, losses in aux_losses.items():
        key = _name_in_log(name)
        sums[key] = sums.get(key, 0) + jnp.where(is_real, losses, 0).sum()
    for layer, scalars in enumerate(sown_by_layer):
        for name, scalar in scalars.items():
            sums[f"{SOWN}{name}/{layer}"] = jnp.where(is_real.any(), scalar * is_real.sum(), 0)
    return sums


def _name_in_log(aux_loss: str) -> str:
    is_taken = aux_loss in _OF_THE_TRAINER or aux_loss.startswith(("validation_", SOWN))
    return f"mixer_{aux_loss}" if is_taken else aux_loss


def _with_gradients(
    head: Head, hidden: Activations, targets: Tokens, scored: Flags
) -> tuple[Scalar, tuple[Head, Activations]]:
    """Returns the summed loss, and its gradients for the head and for `hidden`.

    A sum's gradient is known up to a factor while a block's logits are at hand, so they are computed only once.
    """
    narrow_head = optax.tree.cast(head, hidden.dtype)

    def block_loss(head: Head, hidden: Activations, targets: Tokens, scored: Flags) -> Scalar:
        logits = head(hidden)
        # Indexing would put a scatter between the softmax and its gradient's rounding, and keep them from fusing.
        is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
        target_logit = jnp.where(is_target, logits, 0).sum(-1)
        return jnp.where(scored, jax.nn.logsumexp(logits, axis=-1) - target_logit, 0).sum()

    def add_block(total: Head, block: tuple) -> tuple[Head, PyTree]:
        loss, (d_head, d_hidden) = jax.value_and_grad(block_loss, (0, 1))(narrow_head, *block)
        return optax.tree.add(total, d_head), (loss, d_hidden)

    blocks = _in_blocks(hidden, targets, scored)
    d_head, (losses, d_hidden) = jax.lax.scan(add_block, optax.tree.zeros_like(head), blocks)
    return losses.sum(), (d_head, _in_sequences(d_hidden, targets))


@jax.custom_vjp
def _language_loss(head: Head, hidden: Activations, targets: Tokens, scored: Flags) -> Scalar:
    loss, _ = _with_gradients(head, hidden, targets, scored)
    return loss


def _scaled(gradients: tuple[Head, Activations], factor: Scalar) -> tuple[Head, Activations, None, None]:
    d_head, d_hidden = jax.tree.map(lambda x: (factor * x).astype(x.dtype), gradients)
    return d_head, d_hidden, None, None


_language_loss.defvjp(_with_gradients, _scaled)


def _in_blocks(*arrays: Shaped[Array, "batch time ..."]) -> PyTree:
    tokens = arrays[0].shape[0] * arrays[0].shape[1]
    return tuple(to_blocks(x.reshape(1, tokens, *x.shape[2:]), logit_block(tokens)) for x in arrays)


def _in_sequences(blocks: Shaped[Array, "blocks 1 size ..."], targets: Tokens) -> Shaped[Array, "batch time ..."]:
    return from_blocks(blocks, targets.size).reshape(*targets.shape, *blocks.shape[3:])

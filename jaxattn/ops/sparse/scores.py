"""The indexer's scores and its KL, for any set of queries and keys."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.softmax import masked_softmax


def index_scores(
    q: Float[Array, "*batch time heads dim"], k: Float[Array, "*batch keys dim"], w: Float[Array, "*batch time heads"]
) -> Float[Array, "*batch time keys"]:
    return without_negative_zero((w[..., None] * jax.nn.relu(contract("...thd,...sd->...ths", q, k))).sum(-2))


def without_negative_zero(scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A sort would rank it below zero, and break a tie wrongly."""
    return jnp.where(scores == 0, jnp.abs(scores), scores)


def divergence(
    scores: Float[Array, "*rows keys"],
    logits: Float[Array, "*rows heads keys"],
    lse: Float[Array, "*rows heads"] | None,
    visible: Bool[Array, "*rows keys"],
) -> Float[Array, " *rows"]:
    """The KL from the heads' mean attention to the softmax of the indexer's `scores`."""
    if lse is None:
        weights, _ = masked_softmax(logits, visible[..., None, :])
    else:
        weights = jnp.where(visible[..., None, :], jnp.exp(logits - lse[..., None]), 0)
    return divergence_from(jax.lax.stop_gradient(weights.mean(-2)), scores, visible)


def divergence_from(
    target: Float[Array, "*rows keys"], scores: Float[Array, "*rows keys"], visible: Bool[Array, "*rows keys"]
) -> Float[Array, " *rows"]:
    _, total = masked_softmax(scores, visible)
    return (xlogy(target, target) - target * jnp.where(visible, scores - total[..., None], 0)).sum(-1)

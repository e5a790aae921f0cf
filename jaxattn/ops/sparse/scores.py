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
    scores = (w[..., None] * jax.nn.relu(contract("...thd,...sd->...ths", q, k))).sum(-2)
    return jnp.where(scores == 0, jnp.abs(scores), scores)  # a sort would rank -0 below 0, and break a tie wrongly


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
    target = jax.lax.stop_gradient(weights.mean(-2))
    _, total = masked_softmax(scores, visible)
    return (xlogy(target, target) - target * jnp.where(visible, scores - total[..., None], 0)).sum(-1)

"""The indexer's scores and its KL, for any set of queries and keys."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.blocks import contract
from jaxattn.ops.hardware import platform_of
from jaxattn.ops.sharding import MeshAxes
from jaxattn.ops.softmax import masked_softmax


def index_scores(
    q: Float[Array, "*batch time heads dim"], k: Float[Array, "*batch keys dim"], w: Float[Array, "*batch time heads"]
) -> Float[Array, "*batch time keys"]:
    products = contract("...thd,...sd->...ths", q, k)
    return without_negative_zero(sum_over_heads(w[..., None] * jax.nn.relu(products)))


def sum_over_heads(terms: Float[Array, "*rows heads keys"], *, unfused: bool = False) -> Float[Array, "*rows keys"]:
    """XLA's CPU reduces an axis that is not the last several times slower than it adds.

    It also stops vectorising an exponential, or a gradient's own sum, that is fused with this one, unless `unfused`.
    """
    if unfused and platform_of(terms) == "cpu":
        terms = jax.lax.optimization_barrier(terms)
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=-2)) if terms.shape[-2] <= 8 else terms.sum(-2)


def without_negative_zero(scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A sort would rank it below zero, and break a tie wrongly."""
    return jnp.where(scores == 0, jnp.abs(scores), scores)


def mean_attention(
    logits: Float[Array, "*rows heads keys"],
    lse: Float[Array, "*rows heads"] | None,
    visible: Bool[Array, "*rows keys"],
) -> Float[Array, "*rows keys"]:
    weights = masked_softmax(logits, visible[..., None, :])[0] if lse is None else jnp.exp(logits - lse[..., None])
    return jnp.where(visible, sum_over_heads(weights, unfused=True) / logits.shape[-2], 0)


def mean_over_devices(weights: Float[Array, "*shape"], head_devices: MeshAxes) -> Float[Array, "*shape"]:
    """Turns a mean over this device's heads into the mean over all heads."""
    return weights if head_devices is None else jax.lax.pmean(weights, head_devices)


def largest_in_runs(weights: Float[Array, "*rows tokens"], runs: int) -> Float[Array, "*rows runs"]:
    """Returns each block's largest weight, where the tokens are listed block by block."""
    return weights.reshape(*weights.shape[:-1], runs, -1).max(-1)


def largest_in_blocks(
    weights: Float[Array, "batch time keys"], starts: Int[Array, "batch blocks"], block: int
) -> Float[Array, "batch time blocks"]:
    """Returns each block's largest weight, where the tokens are in their slots."""
    slots = (starts[..., None] + jnp.arange(block)).reshape(len(starts), 1, -1)
    return largest_in_runs(jnp.take_along_axis(weights, slots, axis=-1, mode="clip"), starts.shape[1])


def normalised(target: Float[Array, "*rows keys"], visible: Bool[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
    """Scales the visible targets to sum to 1, unless all of them are zero."""
    target = jnp.where(visible, target, 0)
    total = target.sum(-1, keepdims=True)
    return target / jnp.where(total > 0, total, 1)


def divergence_from(
    target: Float[Array, "*rows keys"], scores: Float[Array, "*rows keys"], visible: Bool[Array, "*rows keys"]
) -> Float[Array, " *rows"]:
    """Returns the KL from the target to the softmax of the indexer's scores."""
    _, total = masked_softmax(scores, visible)
    return (xlogy(target, target) - target * jnp.where(visible, scores - total[..., None], 0)).sum(-1)

"""The indexer's KL. Kernels sum the heads of both distributions, and XLA compares them."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.attention.gpu.scores import LOG2_E, Scoring
from jaxattn.ops.documents import Past
from jaxattn.ops.sparse.call import Indexer
from jaxattn.ops.sparse.mosaic_gpu import head_sums, index_gradients
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen
from jaxattn.ops.sparse.scores import divergence_from

Loss = Float[Array, "batch time"]
# The attention's queries, keys and log-sum-exp.
Attention = tuple[head_sums.Queries, head_sums.Keys, head_sums.PerHead]


def index_term(products: Array, weights: Array) -> Array:
    return weights * jnp.maximum(products, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def divergence(indexer: Indexer, attention: Attention, support: Chosen | Past, scoring: Scoring) -> Loss:
    """The indexer's keys come in float32, so that their gradients from many blocks of queries are summed in it."""
    return _loss_and_slopes(indexer, attention, support, scoring)[0]


def _narrow(indexer: Indexer) -> Indexer:
    return indexer._replace(k=indexer.k.astype(indexer.q.dtype))


def _loss_and_slopes(
    indexer: Indexer, attention: Attention, support: Chosen | Past, scoring: Scoring
) -> tuple[Loss, Float[Array, "batch time seen"]]:
    def weight(products: Array, lse: Array) -> Array:
        return jnp.exp2(scoring.squash(products) * scoring.to_exponent - lse)

    (q, k, lse), index_k = attention, _narrow(indexer).k[:, :, None]
    of_indexer = "index_scores", index_term, indexer.q, index_k, indexer.w
    of_attention = "target", weight, q, k, lse * LOG2_E
    if isinstance(support, Past):
        scores, target = head_sums.over_past(*of_indexer, support), head_sums.over_past(*of_attention, support)
        visible = support.holds(jnp.arange(scores.shape[-1]))
    else:
        scores = head_sums.over_chosen(*of_indexer, support)
        target = head_sums.over_chosen(*of_attention, support)
        visible = support.slots >= 0
    target = jnp.where(visible, target / q.shape[2], 0)
    loss, pull_back = jax.vjp(lambda scores: divergence_from(target, scores, visible), jnp.where(visible, scores, 0))
    return loss, pull_back(jnp.ones_like(loss))[0]


def _forward(indexer: Indexer, attention: Attention, support: Chosen | Past, scoring: Scoring) -> tuple[Loss, tuple]:
    loss, slopes = _loss_and_slopes(indexer, attention, support, scoring)
    # Over the whole past, the slopes of all queries would take length x length.
    return loss, (indexer, support, attention if isinstance(support, Past) else slopes)


def _backward(scoring: Scoring, saved: tuple, d_loss: Loss) -> tuple[Indexer, None, None]:
    indexer, support, kept = saved
    if isinstance(support, Past):
        _, slopes = _loss_and_slopes(indexer, kept, support, scoring)
        gradients = index_gradients.over_past(_narrow(indexer), support, slopes * d_loss[..., None])
    else:
        gradients = index_gradients.over_chosen(_narrow(indexer), support, kept * d_loss[..., None])
    return gradients._replace(w=gradients.w.astype(indexer.w.dtype)), None, None


divergence.defvjp(_forward, _backward)

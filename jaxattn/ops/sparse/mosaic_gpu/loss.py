"""The indexer's KL. Kernels sum the heads of both distributions, and XLA compares them."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxattn.ops.attention.gpu.scores import LOG2_E, Scoring
from jaxattn.ops.documents import Past
from jaxattn.ops.sharding import MeshAxes
from jaxattn.ops.sparse.call import Indexer
from jaxattn.ops.sparse.key_blocks import Starts
from jaxattn.ops.sparse.mosaic_gpu import head_sums, index_gradients
from jaxattn.ops.sparse.mosaic_gpu.block import padded
from jaxattn.ops.sparse.mosaic_gpu.chosen import Chosen
from jaxattn.ops.sparse.scores import divergence_from, largest_in_blocks, largest_in_runs, mean_over_devices, normalised

Loss = Float[Array, "batch time"]
Sums = Float[Array, "batch time seen"]
Seen = Bool[Array, "batch time seen"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """The attention that the indexer imitates.

    If it reads tokens while the indexer scores blocks, it has the `starts` of the blocks in a `Past`, or the number
    and the length of the `runs` in which `Chosen` lists them.
    """

    q: head_sums.Queries
    k: head_sums.Keys
    lse: head_sums.PerHead
    attended: Chosen | Past
    scoring: Scoring = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(metadata={"static": True})
    head_devices: MeshAxes = dataclasses.field(metadata={"static": True})
    starts: Starts | None = None
    runs: tuple[int, int] | None = dataclasses.field(default=None, metadata={"static": True})

    def target(self, visible: Seen) -> Sums:
        """Returns the target for each of the indexer's keys, of which the KL runs over the `visible` ones."""

        def weight(products: Array, lse: Array) -> Array:
            return jnp.exp2(self.scoring.squash(products) * self.scoring.to_exponent - lse)

        sums, is_attended = _head_sums("target", weight, self.q, self.k, self.lse * LOG2_E, self.attended)
        target = mean_over_devices(jnp.where(is_attended, sums / self.q.shape[2], 0), self.head_devices)
        if self.starts is not None:
            target = padded(largest_in_blocks(target, self.starts, self.block))
        if self.runs is not None:
            count, length = self.runs
            target = padded(largest_in_runs(target[..., : count * length], count))
        return normalised(target, visible) if self.block > 1 else target


def index_term(products: Array, weights: Array) -> Array:
    return weights * jnp.maximum(products, 0)


@jax.custom_vjp
def divergence(indexer: Indexer, teacher: Teacher, support: Chosen | Past) -> Loss:
    """The indexer's keys come in float32, so that their gradients from many blocks of queries are summed in it."""
    return _loss_and_slopes(indexer, teacher, support)[0]


def _narrow(indexer: Indexer) -> Indexer:
    return indexer._replace(k=indexer.k.astype(indexer.q.dtype))


def _head_sums(
    name: str, term: head_sums.Term, q: Array, k: Array, statistic: Array, support: Chosen | Past
) -> tuple[Sums, Seen]:
    """Returns the sums, and says which of them are in the support. The others hold anything."""
    if isinstance(support, Past):
        sums = head_sums.over_past(name, term, q, k, statistic, support)
        return sums, support.holds(jnp.arange(sums.shape[-1]))
    return head_sums.over_chosen(name, term, q, k, statistic, support), support.slots >= 0


def _loss_and_slopes(indexer: Indexer, teacher: Teacher, support: Chosen | Past) -> tuple[Loss, Sums]:
    index_k = _narrow(indexer).k[:, :, None]
    scores, visible = _head_sums("index_scores", index_term, indexer.q, index_k, indexer.w, support)
    target = teacher.target(visible)
    loss, pull_back = jax.vjp(lambda scores: divergence_from(target, scores, visible), jnp.where(visible, scores, 0))
    return loss, pull_back(jnp.ones_like(loss))[0]


def _forward(indexer: Indexer, teacher: Teacher, support: Chosen | Past) -> tuple[Loss, tuple]:
    loss, slopes = _loss_and_slopes(indexer, teacher, support)
    # Over the whole past, the slopes of all queries would take length x length.
    return loss, (indexer, support, teacher if isinstance(support, Past) else slopes)


def _backward(saved: tuple, d_loss: Loss) -> tuple[Indexer, None, None]:
    indexer, support, kept = saved
    if isinstance(support, Past):
        _, slopes = _loss_and_slopes(indexer, kept, support)
        gradients = index_gradients.over_past(_narrow(indexer), support, slopes * d_loss[..., None])
    else:
        gradients = index_gradients.over_chosen(_narrow(indexer), support, kept * d_loss[..., None])
    return gradients._replace(w=gradients.w.astype(indexer.w.dtype)), None, None


divergence.defvjp(_forward, _backward)

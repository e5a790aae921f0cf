"""Teaches one layer's indexer to imitate its attention. The model is frozen, so the targets are computed once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.evaluation.layers import context_of
from jaxattn.layers.indexer import Indexer
from jaxattn.layers.mixer import Activations
from jaxattn.layers.softmax import SoftmaxMixer, map_queries
from jaxattn.layers.sparse import Selective
from jaxattn.ops.sparse.scores import divergence_from, index_scores
from jaxattn.schema import Section

_MOST_TARGETS = 1 << 28  # 1 GiB. Beyond it, only a sample of each row's queries is taught.


class WarmUp(Section):
    sequences: PositiveInt = 6
    steps: NonNegativeInt = 400  # for each layer
    queries: PositiveInt = 256  # of one row, in a step
    learning_rate: PositiveFloat = 1e-3
    seed: int = Field(default=0, ge=0, lt=2**32)


class _Lesson(NamedTuple):
    """Of one row, with a batch axis of one."""

    x: Activations
    low_rank: Float[Array, "1 time rank"] | None
    positions: Int[Array, "1 time"]
    queries: Int[Array, " queries"]
    visible: Bool[Array, "1 queries time"]
    targets: Float[Array, "1 queries time"]


@functools.partial(jax.jit, static_argnames="settings")
def teach(
    mixer: Selective,
    real: SoftmaxMixer,
    x: Float[Array, "rows 1 time width"],
    segment_ids: Int[Array, "rows 1 time"],
    key: PRNGKeyArray,
    settings: WarmUp,
) -> tuple[Indexer, Float[Array, " 2"]]:
    """`mixer`'s indexer, trained on what `real` attends to, and its KL on the first rows before and after."""
    rows, _, length = segment_ids.shape
    pool = min(max(_MOST_TARGETS // (rows * length), settings.queries), length)

    def lesson(row: tuple[Activations, Array, PRNGKeyArray]) -> _Lesson:
        x, context, queries = row[0], context_of(row[1]), jax.random.permutation(row[2], length)[:pool]
        visible, targets = (map_queries(f(x, context), queries) for f in (real.mask_rows, real.attention_rows))
        return _Lesson(x, mixer.low_rank_query(x), context.positions, queries, visible, targets)

    lessons = jax.lax.map(lesson, (x, segment_ids, jax.random.split(jax.random.fold_in(key, 0), rows)))

    def loss(indexer: Indexer, step: Int[Array, ""]) -> Float[Array, ""]:
        row = jax.lax.rem(step, rows)
        some = jax.random.permutation(jax.random.fold_in(key, step + 1), pool)[: settings.queries]
        inputs = jax.tree.map(lambda x: x[row], lessons[:3])
        q, w = indexer.queries(*jax.tree.map(lambda x: x[:, lessons.queries[row, some]], inputs))
        scores = index_scores(q, indexer.keys(inputs[0], inputs[2]), w)[0]
        return divergence_from(lessons.targets[row, 0, some], scores, lessons.visible[row, 0, some]).mean()

    adam = optax.adam(settings.learning_rate)

    def update(step: Int[Array, ""], carry: tuple[Indexer, optax.OptState]) -> tuple[Indexer, optax.OptState]:
        updates, moments = adam.update(jax.grad(loss)(carry[0], step), carry[1])
        return optax.apply_updates(carry[0], updates), moments

    def mean_loss(indexer: Indexer) -> Float[Array, ""]:
        return jax.lax.map(functools.partial(loss, indexer), jnp.arange(min(rows, 8))).mean()

    trained, _ = jax.lax.fori_loop(0, settings.steps, update, (mixer.indexer, adam.init(mixer.indexer)))
    return trained, jnp.stack([mean_loss(mixer.indexer), mean_loss(trained)])

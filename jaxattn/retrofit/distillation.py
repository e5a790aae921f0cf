"""Distils one layer's attention (the teacher) into a new indexer or mixer (the student). The teacher is run once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.layers.dsa import SparseLayer
from jaxattn.layers.indexer import Indexer
from jaxattn.layers.mixer import Activations, Mixer
from jaxattn.layers.segments import positions
from jaxattn.layers.softmax_mixer import SoftmaxMixer, map_queries
from jaxattn.ops.sparse.scores import divergence_from, index_scores
from jaxattn.runtime.schema import Section

_MOST_TARGETS = 1 << 28  # 1 GiB. Beyond it, only a sample of each sequence's queries is used.
INDEXER_LEARNING_RATE = 1e-3
# A new mixer's, as a share of the size of its teacher's weights, which differs tenfold between published models.
_RELATIVE_LEARNING_RATE = 0.025


class WarmUp(Section):
    sequences: PositiveInt | None = None
    steps: NonNegativeInt = 400  # for each layer
    queries: PositiveInt = 256  # of one sequence, in a step of an indexer
    learning_rate: PositiveFloat | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)


class _Example(NamedTuple):
    """Of one sequence, with a batch axis of one."""

    x: Activations
    low_rank: Float[Array, "1 time rank"] | None
    positions: Int[Array, "1 time"]
    queries: Int[Array, " queries"]
    visible: Bool[Array, "1 queries time"]
    targets: Float[Array, "1 queries time"]


@functools.partial(jax.jit, static_argnames="settings")
def distil_indexer(
    student: SparseLayer,
    teacher: SoftmaxMixer,
    x: Float[Array, "sequences 1 time width"],
    segment_ids: Int[Array, "sequences 1 time"],
    key: PRNGKeyArray,
    settings: WarmUp,
) -> tuple[Indexer, Float[Array, " 2"]]:
    """The student's trained indexer, and its KL on the first sequences before and after."""
    count, _, length = segment_ids.shape
    pool = min(max(_MOST_TARGETS // (count * length), settings.queries), length)

    def example(sequence: tuple[Activations, Array, PRNGKeyArray]) -> _Example:
        x, ids, key = sequence
        queries = jax.random.permutation(key, length)[:pool]
        visible, targets = (map_queries(rows(x, ids), queries) for rows in (teacher.mask_rows, teacher.attention_rows))
        return _Example(x, student.low_rank_query(x), positions(ids), queries, visible, targets)

    examples = jax.lax.map(example, (x, segment_ids, jax.random.split(jax.random.fold_in(key, 0), count)))

    def loss(indexer: Indexer, step: Int[Array, ""]) -> Float[Array, ""]:
        which = jax.lax.rem(step, count)
        some = jax.random.permutation(jax.random.fold_in(key, step + 1), pool)[: settings.queries]
        inputs = jax.tree.map(lambda x: x[which], examples[:3])
        q, _, w = indexer(*jax.tree.map(lambda x: x[:, examples.queries[which, some]], inputs))
        scores = index_scores(q, indexer(*inputs)[1], w)[0]
        return divergence_from(examples.targets[which, 0, some], scores, examples.visible[which, 0, some]).mean()

    optimizer = optax.adam(settings.learning_rate or INDEXER_LEARNING_RATE)
    return _fitted(student.indexer, loss, optimizer, settings.steps, count)


@functools.partial(jax.jit, static_argnames="settings")
def distil_mixer(
    student: Mixer,
    teacher: SoftmaxMixer,
    x: Float[Array, "sequences 1 time width"],
    segment_ids: Int[Array, "sequences 1 time"],
    settings: WarmUp,
) -> tuple[Mixer, Float[Array, " 2"]]:
    """The trained student, and its squared error as a share of the teacher's output, before and after."""
    targets = jax.lax.map(lambda each: teacher(*each).astype(jnp.float32), (x, segment_ids))

    def loss(mixer: Mixer, step: Int[Array, ""]) -> Float[Array, ""]:
        inputs, ids, wanted = (each[jax.lax.rem(step, len(x))] for each in (x, segment_ids, targets))
        is_real = (ids >= 0)[..., None]
        return jnp.square(mixer(inputs, ids) - wanted).sum(where=is_real) / jnp.square(wanted).sum(where=is_real)

    peak = settings.learning_rate or _RELATIVE_LEARNING_RATE * _size_of_weights(teacher)
    decay = optax.cosine_decay_schedule(1, max(settings.steps, 1), 0.05)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(lambda step: peak * decay(step)))
    return _fitted(student, loss, optimizer, settings.steps, len(x))


def _size_of_weights(layer: Mixer) -> Float[Array, ""]:
    """The root mean square of its matrices."""
    matrices = [weight for weight in jax.tree.leaves(layer) if weight.ndim > 1]
    return optax.tree.norm(matrices) / optax.tree.size(matrices) ** 0.5


def _fitted[Student](
    student: Student,
    loss: Callable[[Student, Int[Array, ""]], Float[Array, ""]],
    optimizer: optax.GradientTransformation,
    steps: int,
    sequences: int,
) -> tuple[Student, Float[Array, " 2"]]:
    def update(step: Int[Array, ""], carry: tuple[Student, optax.OptState]) -> tuple[Student, optax.OptState]:
        updates, moments = optimizer.update(jax.grad(loss)(carry[0], step), carry[1])
        return optax.apply_updates(carry[0], updates), moments

    def mean_loss(each: Student) -> Float[Array, ""]:
        return jax.lax.map(functools.partial(loss, each), jnp.arange(min(sequences, 8))).mean()

    trained, _ = jax.lax.fori_loop(0, steps, update, (student, optimizer.init(student)))
    return trained, jnp.stack([mean_loss(student), mean_loss(trained)])

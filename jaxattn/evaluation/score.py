"""How well a model predicts held-out text."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jaxattn.errors import InputError
from jaxattn.evaluation.subset import EvalSubset, Passage
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Model, Weights
from jaxattn.model.devices import Devices
from jaxattn.model.loss import token_scores

TokenScores = tuple[Float[np.ndarray, "batch time"], Bool[np.ndarray, "batch time"]]


class Score(NamedTuple):
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float
    accuracy: float  # the share of targets that are the likeliest token
    tokens: int  # those scored
    bytes: int


class MetricSums(NamedTuple):
    """Holds sums over the scored tokens at each position."""

    nats: Float[np.ndarray, " positions"]
    hits: Float[np.ndarray, " positions"]
    tokens: Float[np.ndarray, " positions"]
    bytes: Float[np.ndarray, " positions"]

    def score(self, begin: int = 0, end: int | None = None) -> Score:
        """Returns the score of the positions from `begin` up to `end`."""
        nats, hits, tokens, text_bytes = (float(sums[begin:end].sum()) for sums in self)
        loss = nats / tokens
        return Score(
            loss=loss,
            perplexity=float(np.exp(loss)),
            # A token that only completes a character has no bytes of its own.
            bits_per_byte=nats / math.log(2) / max(text_bytes, 1),
            accuracy=hits / tokens,
            tokens=int(tokens),
            bytes=int(text_bytes),
        )


class Scorer:
    """Scores batches of tokens. It is compiled once, and serves any weights of one model.

    Args:
        batch: Sequences at once. It is rounded up to fill the devices.
        packed: Whether the documents of a sequence are kept from reading each other.
    """

    def __init__(self, model: Model, devices: Devices, batch: int, *, packed: bool) -> None:
        def scores(weights: Weights, batch: Batch) -> tuple[Float[Array, "batch last"], Bool[Array, "batch last"]]:
            trained = model.with_weights(weights)
            shard = devices.sequence_shard(batch)
            segment_ids = batch.segment_ids if packed else None
            hidden = trained.forward(batch.inputs, segment_ids, phase="inference", shard=shard).hidden
            if shard:
                hidden = shard.whole(hidden)
            scored_columns = batch.targets.shape[1]
            return token_scores(trained, hidden[:, -scored_columns:], jnp.maximum(batch.targets, 0))

        self._scores = jax.jit(devices.on_shares(scores))
        self._vocab_size = model.settings.vocab_size
        self._devices = devices
        self.batch = devices.padded_batch(batch)
        self.packed = packed

    def placed(self, weights: Weights) -> Weights:
        """Returns the weights with a copy on every device."""
        return jax.device_put(weights, self._devices.everywhere)

    def lower(self, weights: Weights, length: int) -> jax.stages.Lowered:
        """Returns the program that `metric_sums` will run on weights of these shapes, to be compiled ahead of it."""
        everywhere = self._devices.everywhere
        weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), weights)
        tokens: Any = jax.ShapeDtypeStruct((self.batch, length), jnp.int32, sharding=self._devices.by_sequence)
        return self._scores.lower(weights, Batch(tokens, tokens, tokens))

    def metric_sums(self, weights: Weights, subset: EvalSubset) -> MetricSums:
        """Scores all of the subset."""
        positions = subset.sequences.length + 1
        sums = MetricSums(*np.zeros((len(MetricSums._fields), positions)))
        for passage, (losses, hits) in self._scored_passages(self.placed(weights), subset):
            scored = passage.batch.scored
            for total, values in zip(sums, (losses, hits, scored, passage.sizes), strict=True):
                total += np.bincount(passage.positions[scored], weights=values[scored], minlength=positions)
        return sums

    def tokens(self, weights: Weights, batch: Batch, first_column: int = 0) -> TokenScores:
        """Returns each target's loss, and whether it is the likeliest token. Both are 0 before `first_column`."""
        wait_for_scores = self._dispatch(weights, batch, first_column)
        return wait_for_scores()

    def _scored_passages(self, weights: Weights, subset: EvalSubset) -> Iterator[tuple[Passage, TokenScores]]:
        """Yields each passage with its scores, once the devices have the next one to work on."""
        running: collections.deque[tuple[Passage, Callable[[], TokenScores]]] = collections.deque()

        def finish_oldest() -> tuple[Passage, TokenScores]:
            passage, wait_for_scores = running.popleft()
            return passage, wait_for_scores()

        for passage in subset.passages(self.batch):
            running.append((passage, self._dispatch(weights, passage.batch, subset.first_column)))
            if len(running) > 1:
                yield finish_oldest()
        if running:
            yield finish_oldest()

    def _dispatch(self, weights: Weights, batch: Batch, first_column: int) -> Callable[[], TokenScores]:
        """Starts scoring a batch from `first_column` on, and returns a function that waits for the result."""
        largest_token = max(batch.inputs.max(), batch.targets.max())
        if largest_token >= self._vocab_size:
            raise InputError(f"the tokenizer gave token {largest_token}, but the model has only {self._vocab_size:,}")
        with_fewer_targets = batch._replace(targets=batch.targets[:, first_column:])
        losses, hits = self._scores(weights, self._devices.shard(with_fewer_targets, self.batch))

        def in_shape_of_batch(scores: Shaped[Array, "padded last"]) -> Shaped[np.ndarray, "batch time"]:
            real_rows = np.asarray(scores)[: len(batch.inputs)]
            return np.pad(real_rows, [(0, 0), (first_column, 0)])

        return lambda: (in_shape_of_batch(losses), in_shape_of_batch(hits))

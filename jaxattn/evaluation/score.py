"""How well a model predicts held-out text."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxattn.errors import InputError
from jaxattn.evaluation.subset import EvalSubset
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
    """Sums over the scored tokens at each position."""

    nats: Float[np.ndarray, " positions"]
    hits: Float[np.ndarray, " positions"]
    tokens: Float[np.ndarray, " positions"]
    bytes: Float[np.ndarray, " positions"]

    def score(self, begin: int = 0, end: int | None = None) -> Score:
        nats, hits, tokens, size = (float(sums[begin:end].sum()) for sums in self)
        # A token that only completes a character has no bytes of its own.
        bits_per_byte = nats / math.log(2) / max(size, 1)
        return Score(nats / tokens, float(np.exp(nats / tokens)), bits_per_byte, hits / tokens, int(tokens), int(size))


class Scorer:
    """Compiled once, for any weights of one model."""

    def __init__(self, model: Model, devices: Devices, batch: int, *, packed: bool) -> None:
        def scores(weights: Weights, batch: Batch) -> tuple[Float[Array, "batch last"], Bool[Array, "batch last"]]:
            trained, shard = model.with_weights(weights), devices.sequence_shard(batch)
            hidden, _ = trained.hidden(
                batch.inputs, batch.segment_ids if packed else None, phase="inference", shard=shard
            )
            hidden = shard.whole(hidden) if shard else hidden
            return token_scores(trained, hidden[:, -batch.targets.shape[1] :], jnp.maximum(batch.targets, 0))

        self._scores, self._vocab_size = jax.jit(devices.on_shares(scores)), model.settings.vocab_size
        self._devices, self.batch = devices, devices.padded_batch(batch)
        self.packed = packed

    def placed(self, weights: Weights) -> Weights:
        return jax.device_put(weights, self._devices.everywhere)

    def lower(self, weights: Weights, length: int) -> jax.stages.Lowered:
        """What `metric_sums` will run, for weights of these shapes. Compiling it now saves `metric_sums` doing so."""
        everywhere, by_sequence = self._devices.everywhere, self._devices.by_sequence
        weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), weights)
        part: Any = jax.ShapeDtypeStruct((self.batch, length), jnp.int32, sharding=by_sequence)
        return self._scores.lower(weights, Batch(part, part, part))

    def metric_sums(self, weights: Weights, subset: EvalSubset) -> MetricSums:
        weights, sums = self.placed(weights), np.zeros((4, subset.sequences.length + 1))
        begun = ((each, self._begin(weights, each.batch, subset.first_column)) for each in subset.passages(self.batch))
        # The devices work on the next batch while this one is added up.
        for ((batch, positions, sizes), finish), _ in itertools.pairwise(itertools.chain(begun, [None])):  # type: ignore[misc]
            scored = batch.scored
            for total, values in zip(sums, (*finish(), scored, sizes), strict=True):
                total += np.bincount(positions[scored], values[scored], len(total))
        return MetricSums(*sums)

    def tokens(self, weights: Weights, batch: Batch, first_column: int = 0) -> TokenScores:
        """Each target's loss, and whether it is the likeliest token. No logits are made before `first_column`."""
        return self._begin(weights, batch, first_column)()

    def _begin(self, weights: Weights, batch: Batch, first_column: int) -> Callable[[], TokenScores]:
        """Gives what waits for the result."""
        if (largest := max(batch.inputs.max(), batch.targets.max())) >= self._vocab_size:
            raise InputError(f"the tokenizer gave token {largest}, but the model has only {self._vocab_size:,}")
        shares = self._devices.shard(batch._replace(targets=batch.targets[:, first_column:]), self.batch)
        scores, widths = self._scores(weights, shares), [(0, 0), (first_column, 0)]
        return lambda: jax.tree.map(lambda x: np.pad(np.asarray(x)[: len(batch.inputs)], widths), scores)

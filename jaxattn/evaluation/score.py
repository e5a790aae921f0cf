"""How well a model predicts held-out text."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.data.batches import Batch, Rows
from jaxattn.devices import Devices
from jaxattn.loss import token_scores
from jaxattn.model import Model, Weights


class Score(NamedTuple):
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float
    accuracy: float  # the share of targets that are the likeliest token
    tokens: int  # those scored
    bytes: int


class Scorer:
    """Compiled once, for any weights of one model."""

    def __init__(self, model: Model, devices: Devices, batch: int, *, packed: bool) -> None:
        def row_sums(weights: Weights, batch: Batch) -> Float[Array, "batch 2"]:
            trained = model.with_weights(weights)
            hidden, _ = trained.hidden(batch.inputs, batch.segment_ids if packed else None, phase="inference")
            scores = token_scores(trained, hidden, jnp.maximum(batch.targets, 0))
            return jnp.stack([jnp.where(batch.scored, score, 0.0).sum(1) for score in scores], axis=1)

        self._row_sums = jax.jit(devices.on_shares(row_sums, summed=False))
        self._devices, self._batch = devices, devices.rows_to_hold(batch)

    def __call__(self, weights: Weights, rows: Rows, most_tokens: int | None = None) -> Score:
        weights, sample = jax.device_put(weights, self._devices.everywhere), rows.sample(most_tokens)
        sums, tokens, text_bytes = np.zeros(2), 0, 0
        for chosen in np.split(sample, range(self._batch, len(sample), self._batch)):
            batch = rows.read(chosen)
            sums += np.asarray(self._row_sums(weights, self._devices.shard(batch, self._batch))).sum(0, dtype=float)
            tokens += int(batch.scored.sum())
            text_bytes += rows.text_bytes(chosen)
        nats, hits = map(float, sums)
        loss = nats / tokens
        return Score(loss, float(np.exp(loss)), nats / math.log(2) / text_bytes, hits / tokens, tokens, text_bytes)

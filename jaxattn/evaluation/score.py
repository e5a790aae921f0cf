"""How well a model predicts held-out text."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxattn.data.batches import Batch, Rows
from jaxattn.devices import Devices
from jaxattn.loss import summed_losses
from jaxattn.model import Model, Weights


class Score(NamedTuple):
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


class Scorer:
    """Compiled once, for any weights of one model."""

    def __init__(self, model: Model, devices: Devices, batch: int, *, packed: bool) -> None:
        def row_losses(weights: Weights, batch: Batch) -> Float[Array, " batch"]:
            return summed_losses(model.with_weights(weights), batch, phase="inference", packed=packed)["loss"]

        self._row_losses = jax.jit(devices.on_shares(row_losses, summed=False))
        self._devices, self._batch = devices, devices.rows_to_hold(batch)

    def __call__(self, weights: Weights, rows: Rows, most_tokens: int | None = None) -> Score:
        weights, sample = jax.device_put(weights, self._devices.everywhere), rows.sample(most_tokens)
        nats, tokens, text_bytes = 0.0, 0, 0
        for chosen in np.split(sample, range(self._batch, len(sample), self._batch)):
            batch = rows.read(chosen)
            nats += float(
                np.asarray(self._row_losses(weights, self._devices.shard(batch, self._batch))).sum(dtype=float)
            )
            tokens += batch.tokens
            text_bytes += rows.text_bytes(chosen)
        return Score(nats / tokens, float(np.exp(nats / tokens)), nats / math.log(2) / text_bytes, tokens, text_bytes)

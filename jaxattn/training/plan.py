"""Turns a budget into steps, by counting FLOPs on the documents that each step will see."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float, Int

from jaxattn.cost import train_flops
from jaxattn.data.batches import Batch, Rows
from jaxattn.errors import InputError
from jaxattn.layers.mixer import Phase
from jaxattn.model import Model
from jaxattn.training.config import TrainConfig

_MOST_STEPS = 10**7
_TOLERANCE = 0.004


@dataclasses.dataclass(frozen=True)
class Plan:
    """Steps count from 0."""

    rows: Rows
    config: TrainConfig
    steps: int
    dense_steps: int
    flops_by_position: dict[Phase, Float[np.ndarray, " length"]]
    last_tokens: int | None = None  # in a run too short for whole steps to meet its budget

    def phase(self, step: int) -> Phase:
        return "dense" if step < self.dense_steps else "train"

    def batch(self, step: int) -> tuple[Batch, float]:
        """The step's batch and its FLOPs."""
        batch, flops = self.rows.read(self.rows_of(step)), self.token_flops(step)
        if step == self.steps - 1 and self.last_tokens:
            batch, flops = batch.first_tokens(self.last_tokens), flops[: self.last_tokens]
        return batch, float(flops.sum())

    def rows_of(self, step: int) -> Int[np.ndarray, " batch"]:
        return self.rows.training_rows(self.config.seed, step, self.config.batch)

    def token_flops(self, step: int) -> Float[np.ndarray, " tokens"]:
        return self.flops_by_position[self.phase(step)][self.rows.positions(self.rows_of(step))]

    @functools.cached_property
    def passes(self) -> float:
        """Over the training text."""
        return self.steps * self.config.batch / len(self.rows)


def make_plan(model: Model, rows: Rows, config: TrainConfig) -> Plan:
    if len(rows) < config.batch:
        raise InputError(
            f"the training text has {len(rows.stream.tokens):,} tokens, too few for one batch of {config.batch} x "
            f"{config.length}; add text, or lower train.batch or train.length"
        )
    lengths = np.arange(1.0, config.length + 1)
    flops = {phase: train_flops(model, lengths, phase) for phase in model.phases}
    fraction = config.dense_fraction if "dense" in flops else 0

    def plan_of(steps: int) -> Plan:
        return Plan(rows, config, steps, round(fraction * steps), flops)

    if config.flops is None:
        assert config.steps
        return plan_of(config.steps)
    if config.flops > _MOST_STEPS * config.batch * flops["train"].sum():
        raise InputError(
            f"train.flops={config.flops:g} takes over {_MOST_STEPS:,} steps; lower it, or use a larger size"
        )

    # What the first n steps cost, if all were in the first phase, and if all were in the last.
    early, late = [0.0], [0.0]
    while True:
        plan = plan_of(len(late))
        counts = rows.position_counts(plan.rows_of(plan.steps - 1))
        early.append(early[-1] + counts @ flops[model.phases[0]])
        late.append(late[-1] + counts @ flops["train"])
        excess = early[plan.dense_steps] + late[-1] - late[plan.dense_steps] - config.flops
        if 0 <= excess <= _TOLERANCE * config.flops:
            return plan
        if excess > 0:
            running = plan.token_flops(plan.steps - 1).cumsum()
            return dataclasses.replace(plan, last_tokens=int(running.searchsorted(running[-1] - excess)) + 1)

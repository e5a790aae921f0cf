"""Turns a budget into steps, by counting FLOPs on the documents that each step will see.

A plan is a list of stages, each of which goes on from where something earlier stopped: nothing, the stage before it, or
the run that this one continues. The plan says for every step which model, phase and sequences it has.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxattn.config.run import RunConfig, TrainConfig
from jaxattn.data.batches import Sequences, apportion
from jaxattn.data.corpus import Corpus
from jaxattn.errors import InputError
from jaxattn.layers.mixer import Phase
from jaxattn.model.batch import Batch
from jaxattn.model.cost import train_flops
from jaxattn.model.decoder import Model
from jaxattn.training.metrics import NOTHING_SPENT, Line
from jaxattn.training.optimizers import schedule_for

_MOST_STEPS = 10**7
_TOLERANCE = 0.004
_MOST_COUNTED = 1 << 15  # sequences, in a plan that need not be exact

Prices = dict[Phase, Float[np.ndarray, " length"]]  # of a token, by its position

_RATES_AT_ONCE = 1024


class ResumePoint(NamedTuple):
    """Where the run that this one continues has got to."""

    spent: Line = NOTHING_SPENT
    dense_steps: int | None = None
    drawn: Mapping[str, int] = MappingProxyType({})  # the sequences that it has taken from each source

    @classmethod
    def of(cls, decisions: dict[str, Any], spent: Line) -> Self:
        stage = next(stage for stage in decisions["stages"] if spent["step"] <= stage["end"])
        return cls(spent, decisions["dense_steps"], _drawn_until(spent["step"], stage))


@dataclasses.dataclass(frozen=True)
class Stage:
    """The steps from `begin` up to `end`. They count from 0 at the start of the whole run."""

    config: RunConfig
    share: float
    sequences: Sequences
    flops_by_position: Prices
    begin: int
    end: int
    dense_steps: int = 0  # the steps before this one are in the dense phase
    last_tokens: int | None = None  # in a stage too short for whole steps to meet its budget

    @property
    def decisions(self) -> dict[str, Any]:
        own = {
            "begin": self.begin,
            "end": self.end,
            "last_tokens": self.last_tokens,
            "drawn": dict(self.sequences.drawn),
        }
        return own | {"batch": self.config.train.batch, "shares": self.sequences.shares}

    def phase(self, step: int) -> Phase:
        return "dense" if step < self.dense_steps and "dense" in self.flops_by_position else "train"

    def phases_from(self, step: int) -> list[Phase]:
        return sorted({self.phase(max(step, self.begin)), self.phase(self.end - 1)}) if step < self.end else []

    def sequences_of(self, step: int) -> Int[np.ndarray, " batch"]:
        return self.sequences.of_step(self.config.train.seed, step - self.begin, self.config.train.batch)

    def batch(self, step: int, part: slice = slice(None)) -> Batch:
        """Only `part` of the step's sequences are read."""
        numbers = self.sequences_of(step)
        if not len(numbers[part]):
            return Batch(*np.zeros((3, 0, self.sequences.length), np.int32))
        batch = self.sequences.read(numbers[part])
        if step == self.end - 1 and self.last_tokens:
            return batch.first_tokens(self.last_tokens - len(self.sequences.positions(numbers[: part.start or 0])))
        return batch

    def token_flops(self, step: int) -> Float[np.ndarray, " tokens"]:
        flops = self.flops_by_position[self.phase(step)][self.sequences.positions(self.sequences_of(step))]
        return flops[: self.last_tokens] if step == self.end - 1 else flops

    @property
    def tokens(self) -> int:
        whole = self.config.train.batch * self.sequences.length
        return (self.end - self.begin - 1) * whole + (self.last_tokens or whole)

    @property
    def expected_flops(self) -> float:
        means, dense = _mean_prices(self, self.flops_by_position), self.dense_share
        return self.tokens * ((1 - dense) * means["train"] + dense * means.get("dense", 0))

    @property
    def dense_share(self) -> float:
        return float(np.clip((self.dense_steps - self.begin) / (self.end - self.begin), 0, 1))


@dataclasses.dataclass(frozen=True)
class Plan:
    config: TrainConfig
    stages: list[Stage]

    @property
    def steps(self) -> int:
        return self.stages[-1].end

    @property
    def decisions(self) -> dict[str, Any]:
        """What a run stores, so that it resumes with the plan that it began with."""
        stages = [stage.decisions for stage in self.stages]
        return {"steps": self.steps, "dense_steps": self.stages[0].dense_steps, "stages": stages}

    def number(self, step: int) -> int:
        """Of the stage that has that step."""
        return sum(stage.end <= step for stage in self.stages[:-1])

    def stage(self, step: int) -> Stage:
        return self.stages[self.number(step)]

    def validates_after(self, steps_done: int) -> bool:
        return steps_done in self.evaluated_steps or self._ends_a_stage(steps_done)

    def saves_after(self, steps_done: int) -> bool:
        return steps_done % self.config.checkpoint_every == 0 or self._ends_a_stage(steps_done)

    def _ends_a_stage(self, steps_done: int) -> bool:
        return any(stage.end == steps_done for stage in self.stages)

    @functools.cached_property
    def evaluated_steps(self) -> set[int]:
        """Returns the evenly spaced steps of `train.evaluations`."""
        count = self.config.evaluations
        return {math.ceil(self.steps * part / count) for part in range(1, count + 1)}

    def learning_rate(self, step: int) -> float:
        """Returns an argument of the step, so that one compiled step serves every schedule."""
        block, index = divmod(step, _RATES_AT_ONCE)
        return float(self._learning_rates(block)[index])

    @functools.cached_property
    def _learning_rates(self) -> Callable[[int], Float[np.ndarray, " steps"]]:
        """Returns what computes a block of rates. Reading one at each step would wait for the step that is running."""
        schedule = jax.jit(functools.partial(jax.lax.map, schedule_for(self.config, self.steps)))

        @functools.lru_cache(maxsize=2)
        def of_block(block: int) -> Float[np.ndarray, " steps"]:
            steps = range(block * _RATES_AT_ONCE, (block + 1) * _RATES_AT_ONCE)
            return np.asarray(schedule(np.array([self._place_in_schedule(step) for step in steps])))

        return of_block

    def _place_in_schedule(self, step: int) -> float:
        """Spreads one schedule over the stages, so that each takes its share of it however many steps it has."""
        stage = self.stage(step)
        first = self.stages[0].begin
        share_before = sum(earlier.share for earlier in self.stages[: self.number(step)])
        pace = stage.share * (self.steps - first) / (stage.end - stage.begin)
        return first + share_before * (self.steps - first) + pace * (step - stage.begin)

    @property
    def passes_by_source(self) -> dict[str, float]:
        drawn, passes = _drawn_until(self.steps, self.stages[-1].decisions), dict[str, float]()
        for part in {part.key: part for stage in self.stages for part in stage.sequences.parts}.values():
            passes[part.stream.name] = passes.get(part.stream.name, 0) + drawn.get(part.key, 0) / len(part)
        return passes

    @property
    def passes(self) -> float:
        """Over the source that is repeated most."""
        return max(self.passes_by_source.values())


def make_plan(
    config: RunConfig,
    model: Model,
    corpus: Corpus,
    earlier: ResumePoint = ResumePoint(),  # noqa: B008
    seconds: Sequence[dict[Phase, float]] = (),
    exact: bool = True,
) -> Plan:
    """A budget of seconds gives each stage one step, until `seconds` says what a step of each of its phases takes.

    Unless it is `exact`, a long stage is priced from a sample of its sequences, which takes no time.
    """
    key, budget = config.train.budget
    if budget <= (spent := earlier.spent["step" if key == "steps" else key]):
        raise InputError(f"train.{key}={budget:g} must be more than the {spent:g} that train.continue_from has spent")
    stages, begin, dense_steps, drawn = list[Stage](), earlier.spent["step"], earlier.dense_steps, earlier.drawn
    for number, stage in enumerate(_blank_stages(config, model, corpus)):
        stage = dataclasses.replace(stage, begin=begin, sequences=dataclasses.replace(stage.sequences, drawn=drawn))
        # The first stage has the dense phase.
        dense_share = config.train.dense_fraction if dense_steps is None and "dense" in model.phases else 0
        fitting = _Fitting(dataclasses.replace(stage, dense_steps=dense_steps or 0), dense_share)
        amount = stage.share * (budget - spent)
        if key == "steps":
            until = spent + round((sum(each.share for each in stages) + stage.share) * (budget - spent))
            if until <= begin:
                raise InputError(f"train.steps={budget} leaves stages.{number} no step")
            stage = fitting.with_steps(until - begin)
        elif key == "seconds":
            stage = fitting.by_mean(amount, seconds[number]) if seconds else fitting.with_steps(1)
        else:
            tokens = dict.fromkeys(model.phases, np.ones(stage.sequences.length))
            stage = fitting.by_count(amount, stage.flops_by_position if key == "flops" else tokens, exact)
        stages.append(stage)
        begin, dense_steps, drawn = stage.end, stage.dense_steps, _drawn_until(stage.end, stage.decisions)
    return Plan(config.train, stages)


def stored_plan(config: RunConfig, model: Model, corpus: Corpus, decisions: dict[str, Any]) -> Plan:
    stages = [
        dataclasses.replace(
            stage,
            sequences=dataclasses.replace(stage.sequences, drawn=own["drawn"]),
            dense_steps=decisions["dense_steps"],
            **{key: own[key] for key in ("begin", "end", "last_tokens")},
        )
        for stage, own in zip(_blank_stages(config, model, corpus), decisions["stages"], strict=True)
    ]
    return Plan(config.train, stages)


def _blank_stages(config: RunConfig, model: Model, corpus: Corpus) -> list[Stage]:
    stages = []
    for own, share in zip(config.stage_configs, config.shares, strict=True):
        train, sequences = own.train, corpus.of_stage(own.data).sequences("train", own.train)
        if len(sequences) < train.batch:
            raise InputError(
                f"the training text has {sum(len(part.stream.tokens) for part in sequences.parts):,} tokens, too few "
                f"for one batch of {train.batch} x {train.length}; add text, or lower train.batch or train.length"
            )
        flops = {phase: train_flops(model, np.arange(1.0, train.length + 1), phase) for phase in model.phases}
        stages.append(Stage(own, share / sum(config.shares), sequences, flops, 0, 1))
    return stages


def _drawn_until(step: int, stage: dict[str, Any]) -> dict[str, int]:
    return dict(Counter(stage["drawn"]) + Counter(apportion(stage["shares"], (step - stage["begin"]) * stage["batch"])))


def _mean_prices(stage: Stage, prices: Prices) -> dict[Phase, float]:
    counts = stage.sequences.position_counts(stage.sequences.sample(1024 * stage.sequences.length))
    return {phase: float(counts @ own / counts.sum()) for phase, own in prices.items()}


class _Fitting(NamedTuple):
    """Finds how many steps spend a stage's part of the budget."""

    stage: Stage
    dense_share: float  # of its steps; with 0, it keeps the `dense_steps` that it has

    def with_steps(self, steps: int) -> Stage:
        dense_steps = round(self.dense_share * steps) or self.stage.dense_steps
        return dataclasses.replace(self.stage, end=self.stage.begin + steps, dense_steps=dense_steps)

    def by_mean(self, amount: float, of_a_step: dict[Phase, float]) -> Stage:
        mean = (1 - self.dense_share) * of_a_step["train"] + self.dense_share * of_a_step.get("dense", 0)
        return self.with_steps(max(round(amount / mean), 1))

    def by_count(self, amount: float, prices: Prices, exact: bool) -> Stage:
        """The fewest steps that spend it, if a token's price depends on its phase and its position."""
        train, sequences = self.stage.config.train, self.stage.sequences
        means = _mean_prices(self.stage, prices)
        stage = self.by_mean(amount, {phase: train.batch * train.length * mean for phase, mean in means.items()})
        if (steps := stage.end - stage.begin) > _MOST_STEPS:
            key, budget = train.budget
            raise InputError(f"train.{key}={budget:g} takes over {_MOST_STEPS:,} steps; lower it, or raise train.batch")
        if not exact and steps * (train.batch + 16) > _MOST_COUNTED:
            return stage

        # What the first n steps cost, if all were in the first phase, and if all were in the last.
        early, late = [0.0], [0.0]
        while True:
            stage = self.with_steps(len(late))
            last_sequences = stage.sequences_of(stage.end - 1)
            counts = sequences.position_counts(last_sequences)
            early.append(early[-1] + counts @ prices.get("dense", prices["train"]))
            late.append(late[-1] + counts @ prices["train"])
            dense = min(max(stage.dense_steps - stage.begin, 0), len(late) - 1)
            excess = early[dense] + late[-1] - late[dense] - amount
            if 0 <= excess <= _TOLERANCE * amount:
                return stage
            if excess > 0:
                running = prices[stage.phase(stage.end - 1)][sequences.positions(last_sequences)].cumsum()
                return self._with_a_target(stage, int(running.searchsorted(running[-1] - excess)) + 1)

    def _with_a_target(self, stage: Stage, last_tokens: int) -> Stage:
        """A last step that is cut short before its first target would learn nothing, and log a loss of zero."""
        cut = dataclasses.replace(stage, last_tokens=last_tokens)
        if cut.batch(stage.end - 1).scored.any():
            return cut
        if stage.end > stage.begin + 1:
            return self.with_steps(stage.end - stage.begin - 1)
        return dataclasses.replace(stage, last_tokens=stage.sequences.length)

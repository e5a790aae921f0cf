"""What can be foretold of a run: its size, and for each stage the memory on a chip and the hours."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

from jaxattn.config.run import RunConfig
from jaxattn.config.train import MEMORY_KEYS
from jaxattn.errors import InputError
from jaxattn.layers.parts import projection_flops
from jaxattn.model.cost import other_flops, parameters
from jaxattn.model.decoder import Model
from jaxattn.model.devices import Devices
from jaxattn.ops import record
from jaxattn.runtime.chips import Chip, chip_called, read_chip
from jaxattn.runtime.user_cache import user_cache
from jaxattn.training import memory
from jaxattn.training.custom_optimizer import Optimizer
from jaxattn.training.plan import Plan, Stage
from jaxattn.training.preflight import check_hardware, op_calls

SHARE_OF_PEAK = 0.35  # what well-tuned runs of dense models of this size reach
# These two are guesses, which only decide whether a run is long enough to repay checking its kernels.
_UNTUNED_SHARE_OF_PEAK = 0.05
_USUAL_PEAK = 100e12


class Work(NamedTuple):
    """The runs that are about to train, fitted to memory, and about how long they would take without tuning."""

    configs: list[RunConfig]
    seconds: float


def untuned_seconds(flops: float, config: RunConfig) -> float:
    """Estimates how long this machine's devices would take over that many FLOPs of a run, on untuned backends."""
    chip = chip_called(jax.local_devices()[0].device_kind)
    peak = chip.peak_in(config.model.compute_dtype.name) if chip else None
    return flops / (_UNTUNED_SHARE_OF_PEAK * (peak or _USUAL_PEAK) * jax.device_count())


def seconds_left(plan: Plan, steps_done: int = 0) -> float:
    """Estimates how long the rest of a run would take here, on untuned backends."""
    total = 0.0
    for stage in plan.stages:
        share_left = min(max((stage.end - steps_done) / (stage.end - stage.begin), 0), 1)
        if plan.config.seconds:
            total += share_left * stage.share * plan.config.seconds
        else:
            total += share_left * untuned_seconds(stage.expected_flops, stage.config)
    return total


class Machine(NamedTuple):
    """The chips that one run has."""

    chip: Chip | None  # None for one whose peak isn't known
    chips: int
    capacity: float  # of each
    is_here: bool

    @classmethod
    def of(cls, chip: str | None, count: int | None) -> Self:
        if count is not None and count < 1:
            raise InputError(f"--chips can't be {count}; it must be at least 1")
        if chip is not None:
            named = read_chip(chip)
            return cls(named, count or 1, named.training_memory, is_here=False)
        known = chip_called(jax.local_devices()[0].device_kind)
        return cls(known, count or jax.device_count(), memory.capacity(Devices()), is_here=True)

    @property
    def label(self) -> str:
        return f"{self.chips} x {self.chip.name if self.chip else jax.local_devices()[0].device_kind}"

    @property
    def tuning_record(self) -> Path | None:
        """Returns this chip's record, or for one that isn't here, the newest that is in the user's cache."""
        if self.is_here:
            folder = record.folder_of(record.setting())
            return folder if folder.exists() else None
        folders = [each for each in user_cache().glob("tuning/*") if self.chip and self.chip.is_called(each.name)]
        return max(folders, key=lambda folder: folder.stat().st_mtime, default=None)


def forecast(
    config: RunConfig, model: Model, plan: Plan, machine: Machine, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Returns the run's sizes and hours, which are None where they can't be told, and the trainer's `refusal`."""
    if machine.chip and config.model.dtype == "auto":
        config = config.with_dtype(machine.chip.dtype)
    estimator_for = memory.estimator_here if machine.is_here else memory.MemoryEstimator
    estimator = estimator_for(config, optimizer)
    config = estimator.fitted(config, machine.chips, machine.capacity)
    stages = []
    refusal = None
    for stage, stage_config in zip(plan.stages, config.stage_configs, strict=True):
        train = stage_config.train
        needed = estimator.estimate(train, machine.chips)
        try:
            if machine.is_here:
                check_hardware(stage_config)
            memory.check(needed, train, machine.chips, machine.capacity, is_certain=not machine.is_here)
        except InputError as error:
            refusal = refusal or str(error)
        sizes = {key: getattr(train, key) for key in ("length", "batch", *MEMORY_KEYS)}
        sizes |= {"memory_bytes": sum(needed), "fits": sum(needed) <= machine.capacity}
        stages.append(sizes | _spending(stage, stage_config, model, machine))

    totals: dict[str, Any] = {"parameters": parameters(model)}
    for key in ("steps", "tokens", "flops", "seconds"):
        if key in stages[0]:
            totals[key] = sum(stage[key] for stage in stages)
    if not config.train.seconds:
        totals["passes"] = plan.passes
    hours = [stage["hours"] for stage in stages]
    return totals | {"hours": None if None in hours else sum(hours), "stages": stages, "refusal": refusal}


def _spending(stage: Stage, config: RunConfig, model: Model, machine: Machine) -> dict[str, Any]:
    train = config.train
    if train.seconds:  # the rest depends on how fast a step turns out to be
        return {
            "seconds": stage.share * train.seconds,
            "hours": stage.share * train.seconds / 3600,
            "hours_from": "budget",
        }
    flops = stage.share * train.flops if train.flops and not train.continue_from else stage.expected_flops
    spent = {"steps": stage.end - stage.begin, "tokens": stage.tokens, "flops": flops}
    peak = machine.chip.peak_in(config.model.dtype) if machine.chip else None
    if peak is None:
        return spent | {"hours": None, "hours_from": None}
    speed = SHARE_OF_PEAK * peak
    seconds = flops / speed
    origin = "peak"
    seconds_in_ops = _seconds_in_ops(config, model, machine.tuning_record)
    if seconds_in_ops is not None:
        products = other_flops(model) + sum(map(projection_flops, model.mixers))
        seconds = stage.tokens * (seconds_in_ops + 3 * products / speed)
        origin = "tune"
    busy = min(machine.chips, train.batch * train.sequence_shards)
    return spent | {"hours": seconds * (4 / 3 if train.remat else 1) / busy / 3600, "hours_from": origin}


def _seconds_in_ops(config: RunConfig, model: Model, folder: Path | None) -> float | None:
    """Returns the ops' time for one token, as `tune` has measured it, or None unless it has timed them all."""
    if folder is None:
        return None
    model = model if model.settings.dtype == config.model.dtype else Model.abstract(config)
    total = 0.0
    for name, choices in op_calls(config.on_any_device(), model, 1, ["train"]).items():
        for choice in choices:
            seconds = record.seconds_a_token(folder, choice.call)
            if seconds is None:
                return None
            total += config.layers.count(name) * seconds
    return total

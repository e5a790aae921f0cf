"""Counts the CPU time that a first run spends on checking kernels, with real builds for a GPU that isn't here.

Each job of the run's own plan is taken as far as its turn on the chip, in a new process, and is then counted as passed.
cuDNN builds its plans only on a card, so a stand-in takes its place in those programs. Needs the `h100` group.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any
from unittest import mock

import jax
import typer
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from benchmarks.gpus import GPUS, absent_devices, kernels_for
from jaxattn.ops import hardware, record
from jaxattn.ops.record import Candidate
from jaxattn.tuning import trials
from jaxattn.tuning.examples import Example
from jaxattn.tuning.isolation import Chip, Row, in_turn
from jaxattn.tuning.tuner import Entrant, Tuner


@contextlib.contextmanager
def as_on(card: str) -> Iterator[None]:
    """Makes the ops choose, and the trials compile, as they would on that card."""
    major, minor = GPUS[card].capability

    def compiled(function: Callable[[Example], Any], example: Example) -> jax.stages.Compiled:
        sharding = NamedSharding(Mesh(absent_devices(card), ("device",)), PartitionSpec())
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), example)
        return jax.jit(function).lower(shapes).compile()

    with (
        mock.patch.object(hardware, "compute_capability", lambda: major + minor / 10),
        kernels_for(card),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(fused, "dot_product_attention", _in_place_of_cudnn),
        mock.patch.object(trials, "compiled", compiled),
    ):
        yield


def _in_place_of_cudnn(q: Array, k: Array, v: Array, **keywords: Any) -> Array:
    """Reads every array, so that XLA builds all that leads up to the call."""
    arrays = [x for x in (q, k, v, *keywords.values()) if isinstance(x, jax.Array)]
    q, *others = jax.lax.optimization_barrier(arrays)
    return q[..., : v.shape[-1]] * sum(x[(0,) * x.ndim].astype(q.dtype) for x in others)


def build(card: str, trial: Callable[..., Iterator[Row]], entrant: Entrant) -> Iterator[Row]:
    """A job that gives the CPU time of its whole process, ptxas included, until the trial would wait for its turn."""
    with as_on(card):
        next(message for message in trial(*entrant, Chip.here()) if "doing" not in message)
    yield {"cpu_seconds": sum(os.times()[:4])}


def calls_of(config: str, overrides: list[str], card: str) -> list[tuple[record.Description, list[Candidate]]]:
    # Imported here, since a trial's process imports this module, and would otherwise be charged for Flax.
    from jaxattn.ablation.config import read_ablation
    from jaxattn.cli.arguments import parse_overrides
    from jaxattn.runtime.chips import CHIPS
    from jaxattn.training.memory import MemoryEstimator
    from jaxattn.tuning.session import calls_to_tune

    ablation = read_ablation(config, parse_overrides(overrides))
    with as_on(card):
        configs = [each.with_vocab_size(256) for each in ablation.run_configs]
        fitted = [MemoryEstimator(each).fitted(each, 1, CHIPS[card].training_memory) for each in configs]
        return [(choice.call, choice.candidates) for choice in calls_to_tune(fitted)]


def plan_of(calls: list[tuple[record.Description, list[Candidate]]]) -> tuple[list[Entrant], list[Entrant]]:
    """Returns the checks of a first run, and the timings that follow if they all pass."""
    tuner = Tuner(Chip.here(), calls)
    checks = tuner.due_checks()
    for entrant in checks:
        tuner.note(entrant, {})
    return checks, tuner.due_timings()


def main(
    config: Annotated[str, typer.Argument(help="An ablation on bytes.")] = "catalogue",
    overrides: Annotated[list[str] | None, typer.Argument(show_default="size=25m")] = None,
    cards: Annotated[str, typer.Option(help="With commas.")] = "h100,a100",
) -> None:
    """A timing is charged a whole build, though it would find that of its check on disk."""
    for card in cards.split(","):
        calls = calls_of(config, overrides or ["size=25m"], card)
        checks, timings = plan_of(calls)
        plan = [(trials.check, entrant) for entrant in checks] + [(trials.timing, entrant) for entrant in timings]
        rows = in_turn([functools.partial(build, card, *each) for each in plan], Chip.here().jobs_at_once(), 900, 60)
        total = 0.0
        for (trial, (call, candidate)), row in zip(plan, rows, strict=True):
            if "problem" in row:
                raise SystemExit(f"{record.label_of(call)} on {candidate.label}: {row['problem']}")
            total += row["cpu_seconds"]
            print(f"{row['cpu_seconds']:4.0f} s  {trial.__name__} of {candidate.label}, {record.label_of(call)}")
        with_kernels = len({record.key_of(call) for call, _ in checks})
        print(f"{card}: {with_kernels} of {len(calls)} calls have a kernel")
        print(f"{card}: {len(checks)} checks and {len(timings)} timings take {total / 60:.1f} CPU minutes", flush=True)


if __name__ == "__main__":
    typer.run(main)

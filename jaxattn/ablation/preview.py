"""What a dry run of a study gives, and its tables."""

import functools
from pathlib import Path
from typing import Any

from jaxattn.ablation.arms import PlannedArm
from jaxattn.ablation.folder import StudyFolder, changed_keys, outcome_as_asked
from jaxattn.ablation.study import Run
from jaxattn.ablation.summary import Table
from jaxattn.config.train import MEMORY_KEYS
from jaxattn.runtime.units import binary_bytes, count
from jaxattn.training.forecast import SHARE_OF_PEAK, Machine, forecast

# What `forecast` gives for one run, with its `arm`, `learning_rate`, `seed`, `state` and `refusal`.
PlannedRun = dict[str, Any]


def preview(arms: list[PlannedArm], folder: StudyFolder, places: dict[str, Path], machine: Machine) -> list[PlannedRun]:
    """Lists the runs. Their sizes are for the first seed's order of the data; other seeds' hardly differ."""

    @functools.cache
    def outcome_of(run: Run) -> dict[str, Any] | None:
        return outcome_as_asked(places[run.folder], run) if run.folder in places else None

    def state_of(run: Run, refusal: str | None) -> str:
        outcome = outcome_of(run)
        if outcome:
            return "diverged" if "error" in outcome else "done"
        if refusal:
            return f"refused: {refusal}"
        if run.folder in places:
            return "started"
        changes = folder.changes(run)
        return f"redo: {changed_keys(changes)} changed" if changes else "to do"

    planned = []
    for arm in arms:
        sizes = forecast(arm.config, arm.model, arm.plan, machine)
        for run in arm.runs_so_far(outcome_of):
            names = {"arm": arm.label, "learning_rate": run.learning_rate, "seed": run.seed}
            refusal = None if outcome_of(run) else sizes["refusal"]
            planned.append(names | sizes | {"state": state_of(run, refusal), "refusal": refusal})
        if not all(map(outcome_of, arm.sweep)):
            for seed in arm.seeds:  # at the learning rate that the sweep will choose
                names = {"arm": arm.label, "learning_rate": None, "seed": seed}
                planned.append(names | sizes | {"state": "to do", "refusal": None})
    return planned


def runs_table(runs: list[PlannedRun]) -> tuple[Table, str]:
    """Returns a row for each run, and the sum of what is left to do."""

    def cells(run: PlannedRun) -> list[str]:
        sizes = ["?"] * 4
        if "steps" in run:
            sizes = [f"{run['steps']:,}", count(run["tokens"]), f"{run['flops']:.2e}", f"{run['passes']:.2f}"]
        learning_rate = f"{run['learning_rate']:g}" if run["learning_rate"] else "best"
        state = "refused" if run["refusal"] else run["state"]
        return [run["arm"], learning_rate, str(run["seed"]), f"{run['parameters']:,}", *sizes, state]

    left = [run for run in runs if run["state"] not in ("done", "diverged")]
    seconds = sum(run.get("seconds", 0) for run in left)
    flops = sum(run.get("flops", 0) for run in left)
    total = f"{seconds:,.0f} seconds of training" if seconds else f"{flops:.2e} FLOPs"
    if left and not seconds and all(run["hours"] is not None for run in left):
        total += f" and about {sum(run['hours'] for run in left):,.1f} hours"
    header = ["arm", "learning rate", "seed", "parameters", "steps", "tokens", "FLOPs", "passes", "state"]
    return (header, [cells(run) for run in runs]), f"{len(left)} of {len(runs)} runs to do, {total} in all."


def stages_table(runs: list[PlannedRun], machine: str) -> tuple[Table, str]:
    """Returns a row for each stage of each arm, and a note on where its figures come from."""

    def cells(arm: str, number: int, stage: dict[str, Any]) -> list[str]:
        memory = binary_bytes(stage["memory_bytes"])
        if not stage["fits"]:
            memory += " (too much)"
        hours = "?" if stage["hours"] is None else f"{stage['hours']:,.2f}"
        if stage["hours_from"] == "tune":
            hours += "*"
        steps = f"{stage['steps']:,}" if "steps" in stage else "?"
        ways = [str(stage[key]).lower() for key in MEMORY_KEYS]
        return [arm, str(number), f"{stage['batch']:,} x {stage['length']:,}", steps, memory, *ways, hours]

    stages_by_arm = {run["arm"]: run["stages"] for run in runs}
    header = ["arm", "stage", "batch x length", "steps", "memory/chip", *MEMORY_KEYS, "hours"]
    rows = [cells(arm, *numbered) for arm, stages in stages_by_arm.items() for numbered in enumerate(stages)]
    origins = {stage["hours_from"] for stages in stages_by_arm.values() for stage in stages}
    notes = [f"For one run on {machine}. Memory is an estimate."]
    if machine.endswith(" x cpu"):
        notes.append("It is the whole process's peak.")
    if origins & {"peak", "tune"}:
        notes.append(f"Hours are an estimate, at {SHARE_OF_PEAK:.0%} of the chip's peak.")
    if "tune" in origins:
        notes.append("Those with * take the ops' times from jaxattn tune.")
    if None in origins:
        notes.append("For hours, name a --chip.")
    return (header, rows), " ".join(notes)

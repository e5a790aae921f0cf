"""`report`: compares the runs that some folders hold. It reads no corpus and no checkpoint."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.ablation.arm_info import ArmInfo
from jaxattn.ablation.folder import ARM_INFO, AblationFolder, outcome_in
from jaxattn.ablation.outputs import write_outputs
from jaxattn.ablation.results import Attempt, Results
from jaxattn.checkpoints.run_folder import OF_SCORING, RunFolder, is_free_to_change
from jaxattn.config.run import RunConfig
from jaxattn.config.stages import without_stage
from jaxattn.errors import InputError, RunError, missing_path
from jaxattn.model.cost import block_parameters
from jaxattn.model.decoder import Model
from jaxattn.runtime import terminal
from jaxattn.runtime.files import read_json
from jaxattn.runtime.units import listed
from jaxattn.training.metrics import read_metrics

log = logging.getLogger(__name__)

_MOST_GAP = 0.02  # between the parameters in two arms' blocks
_OF_A_RUN = ("train.seed", "train.learning_rate", "train.evaluations")
_NOT_OF_THE_SCORE = ("train.needle", "train.first_token", "train.probes")


class _Found(NamedTuple):
    path: Path
    info: ArmInfo
    config: RunConfig
    terms: dict[str, Any]  # all that must be equal for two runs to be ranked together
    model: dict[str, Any]  # all that must be equal for them to be one arm
    outcome: dict[str, Any] | None
    progress: str


@terminal.logs_shown()
def report(folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> Results:
    """Builds the results, the report, and the figures and tables as files, from folders alone.

    Runs with the same data, budget, stages, recipe and scoring are ranked together, and any others apart from them.

    Args:
        folders: Those of ablations or of single runs, finished or not. They may have been copied from anywhere.
        out: The folder for `results.json`, `report.html` and `figures/`.

    Returns:
        What `results.json` holds. Its `warnings` say what could not be compared.
    """
    warnings: list[str] = []
    found = list(_runs([folders] if isinstance(folders, str | os.PathLike) else folders, warnings))
    if not found:
        raise InputError(warnings[0] if warnings else "name at least one folder")
    groups = _grouped(found, lambda run: run.terms)
    texts, recalls = ([group for group in groups if group[0].info.is_recall == kind] for kind in (False, True))
    ordered = []
    for number, group in enumerate(texts, 1):
        if differing := number > 1 and not group[0].info.setting and _differing(texts[0][0], group[0]):
            names = listed(list(dict.fromkeys(run.info.name for run in group)))
            warnings.append(f"{names} can't be ranked with {texts[0][0].info.name}: {differing}.")
        # A recall run belongs to the text run of its arm that lies beside it.
        own = {(run.path.parent, run.info.name, repr(run.info.setting)) for run in group}
        beside = [
            [run for run in each if (run.path.parent, run.info.name, repr(run.info.setting)) in own] for each in recalls
        ]
        ordered += [group, *filter(None, [max(beside, key=len, default=None)])]
    if not ordered:
        raise InputError("the folders hold only recall runs, and none on text")

    infos, attempts = [], list[Attempt]()
    for group in ordered:
        arms = _arms(group)
        infos.append([info for info, _ in arms])
        attempts += [
            Attempt(info, run.path, run.config.train.seed, run.config.train.learning_rate, run.outcome)
            for info, runs in arms
            for run in runs
            if run.outcome
        ]
    infos[0][0].warnings.extend(warnings)
    return write_outputs(infos, attempts, AblationFolder(Path(out).expanduser(), {}), as_files=True)


def _runs(folders: Sequence[str | os.PathLike[str]], warnings: list[str]) -> Iterator[_Found]:
    for folder in dict.fromkeys(Path(each).expanduser() for each in folders):
        if not folder.exists():
            raise missing_path("folder", folder)
        files = [folder / "run.json"] if (folder / "run.json").exists() else sorted(folder.glob("*/run.json"))
        if not files:
            warnings.append(f"{folder} holds no run.")
        for file in files:
            try:
                yield _read(file.parent)
            except (InputError, RunError) as error:
                warnings.append(f"{file.parent.name} is left out: {error}")


def _read(path: Path) -> _Found:
    folder = RunFolder(path)
    record, config = folder.record(), folder.config()
    if not record["plan"]["steps"]:
        raise InputError("it has not been trained")
    outcome, flat = outcome_in(path), config.flat()
    info = (
        ArmInfo.from_json(read_json(path / ARM_INFO)["arm"])
        if (path / ARM_INFO).exists()
        else _own_info(path, config, outcome)
    )
    terms = {f"the {split} data": digest for split, digest in record["data"].items()} | {
        "the scoring": record.get("scoring", "")
    }
    terms |= {f"train.{key}": flat[f"train.{key}"] for key in OF_SCORING if f"train.{key}" not in _NOT_OF_THE_SCORE}
    model, fixed = (
        dict[str, Any](),
        {key: flat[key] for key in flat if not is_free_to_change(key) and key not in _OF_A_RUN},
    )
    for key, value in fixed.items():
        (terms if without_stage(key).startswith(("train.", "stages.")) else model)[key] = value
    terms |= {"the grid's point": repr(info.setting), "the kind of run": info.is_recall}
    model |= {"the learning rates": info.learning_rates, "its name": info.name if (path / ARM_INFO).exists() else None}
    done = 0 if outcome else len(read_metrics(path))
    return _Found(path, info, config, terms, model, outcome, f"it is at step {done:,} of {record['plan']['steps']:,}")


def _own_info(path: Path, config: RunConfig, outcome: dict[str, Any] | None) -> ArmInfo:
    """For a run that `train` made. Its paths are absolute, so only their ends are shown."""
    metric = next((key for key in ("accuracy", "bits_per_byte", "loss") if key in (outcome or {})), None)
    metric = metric or ("accuracy" if config.data.task else "bits_per_byte")
    typed, train = RunFolder(path).record().get("typed_paths", {}), config.train
    shown = config.with_paths(lambda source: typed.get(source, Path(source).name))
    return ArmInfo(path.resolve().name, shown, metric, [train.seed], [train.learning_rate])


def _grouped(runs: list[_Found], key: Any) -> list[list[_Found]]:
    """The largest group first."""
    groups: dict[str, list[_Found]] = {}
    for run in runs:
        groups.setdefault(repr(sorted(key(run).items())), []).append(run)
    return sorted(groups.values(), key=len, reverse=True)


def _differing(one: _Found, other: _Found) -> str:
    keys = [key for key in one.terms | other.terms if one.terms.get(key) != other.terms.get(key)]
    return "; ".join(
        f"{key} differs" if key.startswith("the ") else f"{key} is {other.terms.get(key)}, not {one.terms.get(key)}"
        for key in keys
    )


def _arms(group: list[_Found]) -> list[tuple[ArmInfo, list[_Found]]]:
    """Each arm's info and its runs, of which no two are the same."""
    by_arm = [_distinct(runs) for runs in _grouped(group, lambda run: run.model)]
    wanted = [{seed for run in runs for seed in run.info.seeds} for runs in by_arm]
    finished = [
        {run.config.train.seed for run in runs if run.outcome} & seeds
        for runs, seeds in zip(by_arm, wanted, strict=True)
    ]
    # Arms are ranked on the same seeds: those that all have finished, or if there are none, those of the first.
    started = [seeds for seeds in finished if seeds] or wanted
    seeds = sorted(set.intersection(*started) or started[0])
    counts = [block_parameters(Model.abstract(runs[0].config)) for runs in by_arm]
    usual, arms, names = sorted(counts)[len(counts) // 2], [], [runs[0].info.name for runs in by_arm]
    for number, (runs, count, own_seeds) in enumerate(zip(by_arm, counts, wanted, strict=True)):
        info, unfair = runs[0].info, None
        if abs(count / usual - 1) > _MOST_GAP and not info.is_recall:
            unfair = f"its blocks have {count / usual - 1:+.1%} parameters over the others'"
        elif finished[number] and not finished[number] >= set(seeds):
            unfair = f"it has the seeds {sorted(finished[number])}, and the others have {seeds}"
        name = f"{info.name} #{names[: number + 1].count(info.name)}" if names.count(info.name) > 1 else info.name
        progress = next((run.progress for run in runs if not run.outcome), None)
        notes = [f"Only the seeds that every arm has finished count: {seeds}."] * bool(
            own_seeds - set(seeds) and finished[number]
        )
        info = dataclasses.replace(
            info, name=name, seeds=seeds, unfair=unfair, progress=progress, notes=info.notes + notes
        )
        arms.append(
            (info, [run for run in runs if run.config.train.seed in seeds or run.config.train.seed not in own_seeds])
        )
    return arms


def _distinct(runs: list[_Found]) -> list[_Found]:
    """A run that is in two folders counts once, and finished if it is in either."""
    ordered = sorted(runs, key=lambda run: bool(run.outcome))
    return list({(run.config.train.seed, run.config.train.learning_rate): run for run in ordered}.values())

"""What `results.json` and `results.csv` hold."""

import csv
import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxattn.ablation.arm_info import ArmInfo
from jaxattn.ablation.arms import too_many_passes
from jaxattn.ablation.differences import differences
from jaxattn.ablation.folder import FORMAT_VERSION
from jaxattn.ablation.recipe import ratio
from jaxattn.ablation.statistics import interval, rank
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config import presets
from jaxattn.config.run import RunConfig
from jaxattn.config.stages import OF_MEMORY
from jaxattn.model.cost import block_parameters, cost
from jaxattn.model.decoder import Model
from jaxattn.runtime.units import listed
from jaxattn.training.metrics import read_metrics

Results = dict[str, Any]
Entry = dict[str, Any]

_AVERAGED = ("tokens", "flops", "seconds", "tokens_per_second")
_OF_SPEED = tuple(f".{key}" for key in ("backend", *OF_MEMORY))


class Attempt(NamedTuple):
    arm: ArmInfo
    path: Path
    seed: int
    learning_rate: float
    outcome: Entry  # its result, or its `error`


def gather(comparisons: list[list[ArmInfo]], attempts: list[Attempt]) -> Results:
    infos = [arm for arms in comparisons for arm in arms]
    results: Results = {"format_version": FORMAT_VERSION, "seeds": len(infos[0].seeds), "faithful": infos[0].faithful}
    results |= {
        "serving_length": infos[0].serving_length,
        "warnings": [text for arm in infos for text in arm.warnings],
    }
    results |= {"comparisons": [], "runs": [], "failed": []}
    for index, arms in enumerate(comparisons):
        entries = []
        for arm in arms:
            own = [attempt for attempt in attempts if attempt.arm is arm]
            costs = _costs(arm) if own else {}
            for _, path, seed, learning_rate, outcome in own:
                entry = {"name": arm.name, "comparison": index, "stage": "final" if seed in arm.seeds else "sweep"}
                entry |= {"folder": path.name, "seed": seed, "learning_rate": learning_rate} | outcome
                entries.append(entry if "error" in entry else entry | costs | _stored(path, arm))
        runs = [entry for entry in entries if "error" not in entry]
        results["comparisons"].append(comparison := _comparison(arms, runs, entries))
        if arms[0].is_recall:
            _add_recall(results["comparisons"][-2], comparison)
        places = {arm["name"]: place for place, arm in enumerate(comparison["ranking"])}
        results["runs"] += sorted(runs, key=lambda run: (run["stage"] == "sweep", places.get(run["name"], len(arms))))
        results["failed"] += [entry for entry in entries if "error" in entry]
    return results


def _costs(arm: ArmInfo) -> Entry:
    model, train = Model.abstract(arm.config), arm.config.last_stage.train
    serving, scored = (
        cost(model, length, train.dense_fraction) for length in (arm.serving_length, train.scored_length)
    )
    return {
        "block_parameters": block_parameters(model),
        "cache_bytes": serving.cache_bytes,
        "decode_bytes_per_token": serving.decode_bytes_per_token,
        "scored_cache_bytes": scored.cache_bytes,  # at the length at which quality was measured
        "scored_decode_bytes_per_token": scored.decode_bytes_per_token,
    }


def _stored(path: Path, arm: ArmInfo) -> Entry:
    folder = RunFolder(path)
    record = folder.record()
    curve = [
        {key: value for key, value in line.items() if key.startswith(("step", "flops", "seconds", "validation_"))}
        for line in read_metrics(path)
        if "validation_loss" in line
    ]
    facts = {key: record[key] for key in ("devices", "backends", "versions")}
    if record.get("probes"):
        facts["probe_versions"] = record["probes"]
    # The stored paths are absolute, and results get shared.
    config, typed = folder.config(), arm.config
    stages = [own.replace(data=other.data) for own, other in zip(config.stages, typed.stages, strict=True)]
    return {"curve": curve, "config": config.replace(data=typed.data, stages=stages).model_dump()} | facts


def _comparison(arms: list[ArmInfo], runs: list[Entry], attempts: list[Entry]) -> Entry:
    first, metric, stages = arms[0], arms[0].metric, arms[0].config.stage_configs
    finals = {arm.name: [run for run in runs if (run["name"], run["stage"]) == (arm.name, "final")] for arm in arms}
    unranked = {arm.name: reason for arm in arms if (reason := _why_unranked(arm, finals[arm.name], attempts))}
    scores = {
        name: {run["seed"]: run[metric] for run in own} for name, own in finals.items() if own and name not in unranked
    }
    apart, by_name = differences({arm.name: arm.config for arm in arms}), {arm.name: arm for arm in arms}
    ranking = [
        standing._asdict()
        | _details(by_name[standing.name], finals[standing.name], attempts)
        | {"differences": apart[standing.name]}
        for standing in rank(scores, higher_is_better=metric == "accuracy")
    ]
    notes = [note for arm in arms for note in arm.notes + _other_settings(arm, finals[arm.name])]
    changed_probes = _probes_of_several_versions([run for own in finals.values() for run in own])
    if changed_probes:
        notes.append(f"No probe is shown, since the code of {listed(changed_probes)} differs between the runs.")
    elif any("probes" in run for run in runs):
        for entry in ranking:
            entry["probes"] = _probe_means(finals[str(entry["name"])])
    return {
        "setting": first.setting,
        "is_recall": first.is_recall,
        "data": ", then ".join(dict.fromkeys(each.data.label for each in stages)),
        "length": stages[-1].train.length,
        "stages": [
            {"share": share, "length": each.train.length}
            for share, each in zip(first.config.shares, stages, strict=True)
        ],
        "context": first.context,
        "scored_length": stages[-1].train.scored_length,
        "far_context": first.config.train.far_context if metric != "accuracy" else None,
        "budget": dict([first.config.train.budget]),
        "metric": metric,
        "unigram_bits_per_byte": first.unigram_bits_per_byte,
        "ranking": ranking,
        "unranked": [{"name": name, "reason": reason} for name, reason in unranked.items()],
        "unscored_share": first.unscored_share,
        "notes": list(dict.fromkeys(notes)),
    }


def _details(arm: ArmInfo, finals: list[Entry], attempts: list[Entry]) -> Entry:
    first, swept = finals[0], [run for run in attempts if (run["name"], run["stage"]) == (arm.name, "sweep")]
    details = {
        "seeds": [run["seed"] for run in finals],
        "learning_rate": first["learning_rate"],
        "rate_on_edge": bool(swept) and first["learning_rate"] in (arm.learning_rates[0], arm.learning_rates[-1]),
        "sweep": [
            {"learning_rate": run["learning_rate"], "validation": run.get(f"validation_{arm.metric}")} for run in swept
        ],
        **{key: first[key] for key in first if key.endswith(("parameters", "cache_bytes", "decode_bytes_per_token"))},
        **{key: float(np.mean([run[key] for run in finals])) for key in _AVERAGED},
        "devices": list(dict.fromkeys(run["devices"] for run in finals)),
        "backends": list(dict.fromkeys(choice["backend"] for run in finals for choice in run["backends"])),
        "depth": arm.config.model.depth,
        "ratio": ratio(arm.config),
        "passes": _passes(arm, first),
        "spans": arm.spans,
    }
    if "sources" in first:
        details["sources"] = {
            name: float(np.mean([run["sources"][name][arm.metric] for run in finals])) for name in first["sources"]
        }
    if all("far_context_gain" in run for run in finals):
        gains = [run["far_context_gain"] for run in finals]
        # Seeds share the test text, so the error of sampling that doesn't shrink with their number.
        error = 2 * float(np.mean([run["far_context_gain_error"] for run in finals]))
        details |= {"far_context_gain": float(np.mean(gains)), "far_context_interval": max(interval(gains) or 0, error)}
    return details


def _probe_means(finals: list[Entry]) -> dict[str, float]:
    """Returns the mean over the seeds of each probe's number that all of them have."""
    means = {}
    for name in finals[0].get("probes", {}):
        values = [run.get("probes", {}).get(name) for run in finals]
        if None not in values:
            means[name] = float(np.mean(values))
    return means


def _probes_of_several_versions(runs: list[Entry]) -> list[str]:
    """Lists the probes whose code was not the same for all the runs, as can happen when folders are joined."""
    versions: dict[str, set[str]] = {}
    for run in runs:
        for name, version in run.get("probe_versions", {}).items():
            versions.setdefault(name, set()).add(version)
    return [name for name in versions if len(versions[name]) > 1]


def _passes(arm: ArmInfo, run: Entry) -> float | None:
    return arm.steps_a_pass and run["steps"] / arm.steps_a_pass


def _add_recall(text: Entry, recall: Entry) -> None:
    found = {arm["name"]: arm for arm in recall["ranking"]}
    for arm in text["ranking"]:
        own = found.get(arm["name"], {})
        arm |= {"recall": own.get("mean"), "recall_interval": own.get("interval"), "recall_ties": own.get("ties", [])}


def _why_unranked(arm: ArmInfo, finals: list[Entry], attempts: list[Entry]) -> str | None:
    if arm.unfair or not finals:
        has_failed = any(run["name"] == arm.name and "error" in run for run in attempts)  # which is told of apart
        return arm.unfair or (None if has_failed else arm.progress or "it has not finished here")
    if len(finals) < len(arm.seeds):  # its mean would leave out the seeds that went worst
        return f"only {len(finals)} of its {len(arm.seeds)} seeds finished, and arms are ranked on the same seeds"
    problem = too_many_passes(_passes(arm, finals[0]) or 0, arm.max_passes)  # unknown before, for a budget of seconds
    return problem and f"it made {problem}"


def _other_settings(arm: ArmInfo, finals: list[Entry]) -> list[str]:
    """A finished run is kept when only a key that bears on its speed changes."""
    wanted, notes = arm.config.flat(), []
    for run in finals:
        used = [(key, value) for key, value in RunConfig.parse(run["config"]).flat().items() if key.endswith(_OF_SPEED)]
        if other := [f"{key}={value}" for key, value in used if value != wanted.get(key)]:
            notes.append(f"The speed of {arm.name} was measured with {' and '.join(other)}.")
    return notes


def as_csv(results: Results) -> str:
    """A row for each run, failed ones too, with a column for each key of its comparison's setting."""
    rows = []
    for run in results["runs"] + results["failed"]:
        setting = results["comparisons"][run["comparison"]]["setting"]
        cells = {"name": run["name"]} | dict(presets.dotted(setting)) | run
        cells |= {f"probes.{name}": value for name, value in run.get("probes", {}).items()}
        rows.append({key: _as_text(value) for key, value in cells.items() if not isinstance(value, dict | list)})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _as_text(value: object) -> object:
    """A spreadsheet would take some text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value

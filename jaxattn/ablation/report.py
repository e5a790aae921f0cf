"""`report.html`: one file that needs no network."""

import re
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from jaxattn.ablation import grid, summary
from jaxattn.ablation.arm_info import ArmInfo
from jaxattn.ablation.results import Entry, Results
from jaxattn.ablation.statistics import interval
from jaxattn.ablation.verdict import verdict
from jaxattn.config import presets
from jaxattn.evaluation import plots
from jaxattn.evaluation.plots import Series
from jaxattn.model.decoder import Model
from jaxattn.runtime.units import binary_bytes, count

Looks = dict[str, plots.Style]

# The keys of a setting that say how large the model is.
_OF_SIZE = ("size", "model.")
_LONGEST_DRAWN = 4096
_MIXER_COLOURS = ("#004488", "#994455", "#666666")  # dark enough for white letters, and apart from the arms' own


class Picture(NamedTuple):
    caption: str
    figure: Figure


def render_report(results: Results, planned: list[list[ArmInfo]]) -> tuple[str, dict[str, Figure]]:
    """The page, and its figures by names for their files."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxattn.ablation", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    comparisons = summary.shown(results)
    looks = plots.styles(list(dict.fromkeys(arm["name"] for each in comparisons for arm in each["ranking"])))
    sections = [_section(results, index, arms, looks) for index, arms in enumerate(planned) if not arms[0].is_recall]
    overview = _overview([each for each in comparisons if each["ranking"]], looks)
    page = environment.get_template("report.html.jinja").render(
        sections=sections,
        overview=overview,
        address=plots.address,
        notes=summary.notes(results),
        problems=summary.problems(results),
        faithful=results["faithful"],
        score=summary.score,
        to_yaml=presets.to_yaml,
    )
    named = [(picture.caption, picture.figure) for picture in overview] + [
        (f"{number} " * (len(sections) > 1) + re.split("[,;]", picture.caption)[0], picture.figure)
        for number, section in enumerate(sections, 1)
        for part in ("choices", "training", "context", "serving")
        for picture in section[part]
    ]
    return page, {re.sub(r"\W+", "-", name.lower().replace("'", ""))[:100]: figure for name, figure in named}


def _section(results: Results, index: int, planned: list[ArmInfo], looks: Looks) -> dict[str, Any]:
    comparison = results["comparisons"][index]
    finals = [run for run in results["runs"] if (run["comparison"], run["stage"]) == (index, "final")]
    arms = [arm | {"runs": [run for run in finals if run["name"] == arm["name"]]} for arm in comparison["ranking"]]
    for arm in arms:
        arm |= _architecture(next(each for each in planned if each.name == arm["name"]), arm["differences"])
        arm["backends"] = {repr(choice): choice for run in arm["runs"] for choice in run["backends"]}.values()
    return {
        "label": grid.label(comparison["setting"]),
        "title": summary.title(comparison),
        "verdict": verdict(comparison),
        "table": summary.ranking(comparison),
        "metric": comparison["metric"],
        "arms": arms,
        "choices": _gaps(arms, comparison["metric"], looks) + _sweeps(arms, comparison["metric"], looks),
        "training": _training(arms, comparison["metric"], looks) if arms else [],
        "context": _by_position(arms, looks) + _first_token(arms, looks) if arms else [],
        "needles": _needles(arms),
        "serving": _serving(arms, comparison["metric"], looks, comparison["scored_length"]) if arms else [],
    }


def _architecture(arm: ArmInfo, differences: list[str]) -> dict[str, Any]:
    """A colour, a letter and a picture for each mixer, and for each layer. `differences` lists the mixers first."""
    layers, length = arm.config.layers, min(arm.config.last_stage.train.length, _LONGEST_DRAWN)
    mixers, model = {}, Model.abstract(arm.config)
    for index, (name, text) in enumerate(zip(dict.fromkeys(layers), differences, strict=False)):
        colour = _MIXER_COLOURS[index % len(_MIXER_COLOURS)]
        picture = plots.mask(model.mixers[layers.index(name)].reads(length), colour)
        mixers[name] = {"letter": chr(ord("A") + index), "colour": colour, "text": text, "picture": picture}
    return {
        "mixers": mixers.values(),
        "layers": [mixers[name] for name in layers],
        "other_differences": differences[len(mixers) :],
        "drawn_length": length,
    }


def _axis(metric: str) -> tuple[str, float]:
    """What a plot calls the metric, and what it multiplies it by."""
    return {"accuracy": ("accuracy (%)", 100), "bits_per_byte": ("bits per byte", 1), "loss": ("loss (nats)", 1)}[
        metric
    ]


def _quality(name: str, x: list[Any], arms: list[Entry], metric: str) -> Series:
    scale = _axis(metric)[1]
    return Series(name, x, [scale * arm["mean"] for arm in arms], [scale * (arm["interval"] or 0) for arm in arms])


def _gaps(arms: list[Entry], metric: str, looks: Looks) -> list[Picture]:
    if not any(arm["gap_interval"] is not None for arm in arms[1:]):
        return []
    name, scale = _axis(metric)
    rows = [
        (arm["name"], scale * arm["gap"], scale * (arm["gap_interval"] or 0)) for arm in arms if arm["gap"] is not None
    ]
    return [Picture("Each arm's gap to the first, with its 95% interval", plots.gaps(rows, looks, f"Gap in {name}"))]


def _sweeps(arms: list[Entry], metric: str, looks: Looks) -> list[Picture]:
    (name, scale), series = _axis(metric), []
    for arm in arms:
        if tried := [run for run in arm["sweep"] if run["validation"] is not None]:
            scores = [scale * run["validation"] for run in tried]
            series.append(Series(arm["name"], [run["learning_rate"] for run in tried], scores))
    if not series:
        return []
    picture = plots.lines(series, looks, "Learning rate", f"Validation {name}", log_x="{:.2g}".format)
    return [Picture("The sweep of learning rates, without those that diverged", picture)]


def _training(arms: list[Entry], metric: str, looks: Looks) -> list[Picture]:
    key, y = (
        ("validation_loss", "loss (nats)") if metric != "bits_per_byte" else (f"validation_{metric}", "bits per byte")
    )

    def curve(arm: Entry, x: str) -> Series:
        """The mean over seeds, at each evaluation."""
        evaluations = list(zip(*(run["curve"] for run in arm["runs"]), strict=False))
        xs, ys = ([[point[each] for point in same] for same in evaluations] for each in (x, key))
        return Series(arm["name"], np.mean(xs, 1).tolist(), np.mean(ys, 1).tolist(), list(map(interval, ys)))

    return [
        Picture(caption, plots.lines([curve(arm, x) for arm in arms], looks, axis, f"Validation {y}"))
        for x, axis, caption in (
            ("flops", "Training FLOPs", "Loss against FLOPs"),
            ("seconds", "Seconds in training steps", "Loss against time"),
        )
    ]


def _over_seeds(arm: Entry, key: str, field: str) -> list[float]:
    return np.mean(_by_seed(arm, key, field), axis=1).tolist()


def _by_seed(arm: Entry, key: str, field: str) -> list[list[float]]:
    return [[entry[field] for entry in same] for same in zip(*(run[key] for run in arm["runs"]), strict=True)]


def _by_position(arms: list[Entry], looks: Looks) -> list[Picture]:
    series = [
        Series(
            arm["name"],
            [last + 1 for last in _over_seeds(arm, "loss_by_position", "last")],
            _over_seeds(arm, "loss_by_position", "loss"),
            list(map(interval, _by_seed(arm, "loss_by_position", "loss"))),
        )
        for arm in arms
    ]
    if all(len(each.x) < 2 for each in series):  # as when a task's answers all come at its end
        return []
    picture = plots.lines(series, looks, "Tokens so far in the document", "Test loss (nats)", log_x="{:,.0f}".format)
    return [Picture("Loss by position; a point is the mean since the one before", picture)]


def _first_token(arms: list[Entry], looks: Looks) -> list[Picture]:
    series = []
    for arm in arms:
        masses = np.mean([np.array(run.get("first_token_mass", []), float) for run in arm["runs"]], axis=0)
        if len(layers := np.flatnonzero(~np.isnan(masses))):
            series.append(Series(arm["name"], layers.tolist(), masses[layers].tolist()))
    caption = "Attention to a document's first token"
    return [Picture(caption, plots.lines(series, looks, "Layer", "Share of attention"))] if series else []


def _needles(arms: list[Entry]) -> list[dict[str, Any]]:
    """For each arm, a row of cells for each length. All arms share one scale of shades."""
    grids = {
        arm["name"]: [
            cell | {"gain": gain, "exact_match": exact}
            for cell, gain, exact in zip(
                arm["runs"][0]["needle"],
                *(_over_seeds(arm, "needle", key) for key in ("gain", "exact_match")),
                strict=True,
            )
        ]
        for arm in arms
        if arm["runs"][0].get("needle")
    }
    most = max([1.0, *(cell["gain"] for cells in grids.values() for cell in cells)])
    return [
        {"name": name, "cells": [cell | {"shade": max(cell["gain"], 0) / most} for cell in cells]}
        for name, cells in grids.items()
    ]


def _serving(arms: list[Entry], metric: str, looks: Looks, length: int) -> list[Picture]:
    """At the length at which quality was measured, since nothing is known of it at another."""
    name = _axis(metric)[0]
    return [
        Picture(
            f"{name.partition(' (')[0].capitalize()} against {what}",
            plots.lines(
                [_quality(arm["name"], [arm[f"scored_{key}"]], [arm], metric) for arm in arms],
                looks,
                f"{what.capitalize()} at {summary.tokens(length)}",
                f"Test {name}",
                log_x=lambda size: binary_bytes(int(size)).replace(".0 ", " "),
            ),
        )
        for key, what in (("cache_bytes", "cache bytes"), ("decode_bytes_per_token", "bytes read per decoded token"))
    ]


def _overview(comparisons: list[Entry], looks: Looks) -> list[Picture]:
    """Quality against size, where that varies, and against each other key that does, with the rest held fixed."""
    keys = list(dict.fromkeys(key for each in comparisons for key in each["setting"]))
    sizes = [key for key in keys if key.startswith(_OF_SIZE)]
    pictures = []
    for varied in filter(None, [sizes, *([key] for key in keys if key not in sizes)]):
        groups: dict[tuple[str, str], list[Entry]] = {}
        for each in comparisons:
            fixed = grid.label({key: value for key, value in each["setting"].items() if key not in varied})
            groups.setdefault((fixed, each["metric"]), []).append(each)
        for (fixed, _), group in groups.items():
            if len(group) > 1:
                x = "parameters" if varied is sizes else varied[0]
                caption = "IsoFLOP: quality against size" if varied is sizes and "flops" in group[0]["budget"] else ""
                caption = (caption or f"Quality against {x}") + (f", at {fixed}" if fixed else "")
                pictures.append(Picture(caption, _across(group, x, looks)))
    return pictures


def _across(comparisons: list[Entry], x: str, looks: Looks) -> Figure:
    points: dict[str, list[tuple[Any, Entry]]] = {}
    for each in comparisons:
        for arm in each["ranking"]:
            points.setdefault(arm["name"], []).append((arm[x] if x == "parameters" else each["setting"].get(x), arm))
    logarithmic = all(type(value) in (int, float) and value > 0 for own in points.values() for value, _ in own)
    metric, series = comparisons[0]["metric"], []
    for name, own in points.items():
        own = sorted(own, key=lambda point: point[0]) if logarithmic else [(str(value), arm) for value, arm in own]
        series.append(_quality(name, [value for value, _ in own], [arm for _, arm in own], metric))
    ticks = count if x == "parameters" else "{:.4g}".format
    return plots.lines(series, looks, x, f"Test {_axis(metric)[0]}", log_x=ticks if logarithmic else None)

"""The words and numbers of a comparison, which the terminal and the report both show."""

from typing import Any

from jaxattn.ablation import grid
from jaxattn.ablation.results import Entry, Results
from jaxattn.config.stages import OF_MEMORY
from jaxattn.runtime.units import binary_bytes, count, listed
from jaxattn.training.forecast import SHARE_OF_PEAK

Table = tuple[list[str], list[list[str]]]
_HEADINGS = {"accuracy": "accuracy %", "bits_per_byte": "bits/byte", "loss": "nats/token"}


def title(comparison: Entry) -> str:
    ((unit, amount),) = comparison["budget"].items()
    spent = f"{amount:.3g} FLOPs an arm" if unit == "flops" else f"{amount:,.10g} {unit} an arm (so not equal FLOPs)"
    stages = comparison["stages"]
    lengths = (f"{each['length']:,} tokens" + f" for {each['share']:.0%}" * (len(stages) > 1) for each in stages)
    text = f"{comparison['data']}, {spent}, sequences of {', then '.join(lengths)}"
    if comparison["scored_length"] != comparison["length"]:
        text += f", tested at {comparison['scored_length']:,}"
    return f"{grid.label(comparison['setting'])}: {text}" if comparison["setting"] else text


def score(value: float, metric: str, interval: float | None = None, sign: str = "") -> str:
    scale, digits = (100, 1) if metric == "accuracy" else (1, 3)
    return f"{scale * value:{sign}.{digits}f}" + ("" if interval is None else f" ± {scale * interval:.{digits}f}")


def of_a_run(result: Entry, metric: str) -> str:
    """What is shown as soon as one finishes."""
    gain = f", far gain {result['far_context_gain']:z.3f}" if "far_context_gain" in result else ""
    return f"{score(result[metric], metric)} {_HEADINGS[metric]}{gain}, {result['tokens_per_second']:,.0f} tokens/s"


def ranking(comparison: Entry) -> Table:
    """Best first. Intervals, ties, learning rates and kernels get columns only where there are some."""
    arms, metric = comparison["ranking"], comparison["metric"]
    places = {arm["name"]: str(place) for place, arm in enumerate(arms, 1)}
    seeded = any(arm["interval"] is not None for arm in arms)
    varied = any(arm["sweep"] or arm["learning_rate"] != arms[0]["learning_rate"] for arm in arms)
    has_kernels = any(set(arm["backends"]) - {"xla"} for arm in arms)

    def cells(arm: Entry) -> dict[str, Any]:
        behind = arm is not arms[0] and arm["gap"] is not None
        return {
            "arm": f"{places[arm['name']]}. {arm['name']}" if seeded else arm["name"],
            "ratio": any(each["ratio"] for each in arms) and arm["ratio"],
            _HEADINGS[metric]: score(arm["mean"], metric, arm["interval"]),
            **{f"on {name}": score(value, metric) for name, value in arm.get("sources", {}).items()},
            "gap to 1": seeded and (score(arm["gap"], metric, arm["gap_interval"], "+") if behind else ""),
            "tied with": seeded and ", ".join(places[name] for name in arm["ties"]),
            "far gain": "far_context_gain" in arms[0] and f"{arm.get('far_context_gain', 0):z.3f}",
            "recall %": "recall" in arm
            and ("-" if arm["recall"] is None else score(arm["recall"], "accuracy", arm["recall_interval"])),
            "learning rate": varied and f"{arm['learning_rate']:g}{' (edge)' * arm['rate_on_edge']}",
            "parameters": f"{arm['parameters']:,}",
            "tokens": count(arm["tokens"]),
            "FLOPs": "flops" not in comparison["budget"] and f"{arm['flops']:.2e}",
            "tokens/s": f"{arm['tokens_per_second']:,.0f}",
            "backend": has_kernels and (" + ".join(arm["backends"]) or "-"),
            "cached": binary_bytes(arm["cache_bytes"]),
            "read/token": binary_bytes(arm["decode_bytes_per_token"]),
        }

    shown_cells = [{key: text for key, text in cells(arm).items() if text is not False} for arm in arms]
    header = list(shown_cells[0]) if arms else []
    rows = [list(row.values()) for row in shown_cells]
    for name in dict.fromkeys(name for arm in arms for name in arm.get("probes", {})):
        header.append(name)
        for arm, row in zip(arms, rows, strict=True):
            row.append(f"{arm['probes'][name]:z.4g}" if name in arm["probes"] else "-")
    return header, rows


def plan(runs: list[Entry]) -> tuple[Table, str]:
    """A row for each run of a dry run, and the sum of what is left to do."""

    def cells(run: Entry) -> list[str]:
        sizes = [*"????"]
        if "steps" in run:
            sizes = [f"{run['steps']:,}", count(run["tokens"]), f"{run['flops']:.2e}", f"{run['passes']:.2f}"]
        learning_rate = f"{run['learning_rate']:g}" if run["learning_rate"] else "best"
        return [
            run["arm"],
            learning_rate,
            str(run["seed"]),
            f"{run['parameters']:,}",
            *sizes,
            "refused" if run["state"].startswith("refused") else run["state"],
        ]

    left = [run for run in runs if run["state"] not in ("done", "diverged")]
    seconds, flops = (sum(run.get(key, 0) for run in left) for key in ("seconds", "flops"))
    total = f"{seconds:,.0f} seconds of training" if seconds else f"{flops:.2e} FLOPs"
    if left and not seconds and all(run["hours"] is not None for run in left):
        total += f" and about {sum(run['hours'] for run in left):,.1f} hours"
    header = ["arm", "learning rate", "seed", "parameters", "steps", "tokens", "FLOPs", "passes", "state"]
    return (header, list(map(cells, runs))), f"{len(left)} of {len(runs)} runs to do, {total} in all."


def stages(runs: list[Entry], machine: str) -> tuple[Table, str]:
    """A row for each stage of each arm of a dry run, and where its figures come from."""

    def cells(name: str, number: int, stage: Entry) -> dict[str, str]:
        return {
            "arm": name,
            "stage": str(number),
            "batch x length": f"{stage['batch']:,} x {stage['length']:,}",
            "steps": f"{stage['steps']:,}" if "steps" in stage else "?",
            "memory/chip": binary_bytes(stage["memory_bytes"]) + " (too much)" * (not stage["fits"]),
            **{key: str(stage[key]).lower() for key in OF_MEMORY},
            "hours": "?"
            if stage["hours"] is None
            else f"{stage['hours']:,.2f}" + "*" * (stage["hours_from"] == "tune"),
        }

    arms = {run["arm"]: run["stages"] for run in runs}
    rows = [cells(name, number, stage) for name, own in arms.items() for number, stage in enumerate(own)]
    origins = {stage["hours_from"] for own in arms.values() for stage in own}
    note = f"For one run on {machine}. Memory is an estimate."
    note += f" Hours are an estimate, at {SHARE_OF_PEAK:.0%} of the chip's peak." * bool(origins & {"peak", "tune"})
    note += " Those with * take the ops' times from jaxattn tune." * ("tune" in origins)
    note += " For hours, name a --chip." * (None in origins)
    return (list(rows[0]), [list(row.values()) for row in rows]), note


def notes(results: Results) -> list[str]:
    comparisons, seeds, length = results["comparisons"], results["seeds"], results["serving_length"]
    swept = any(arm["sweep"] for comparison in comparisons for arm in comparison["ranking"])
    if seeds == 1:
        lines = [f"One seed{'' if swept else ' and one learning rate'} an arm: a small gap may be noise."]
    else:
        lines = [
            f"Means of {seeds} seeds{'' if swept else ' at one learning rate an arm'}, with 95% t-intervals.",
            "Gaps are paired by seed, and two arms are tied if their gap's interval holds zero.",
        ]
    if swept:
        lines.append("Learning rates were chosen on validation data, with another seed.")
    entropies = dict.fromkeys(
        f"{bits:.2f}" for each in comparisons if (bits := each["unigram_bits_per_byte"]) is not None
    )
    if entropies:
        lines.append(f"Bits per byte are on held-out test text, whose unigram entropy is {' or '.join(entropies)}.")
    for size, share in dict.fromkeys(tuple(stage.values()) for each in comparisons for stage in each["context"]):
        lines.append(
            f"In sequences of {size:,}, {share:.0%} of tokens have {size // 2:,} of their document behind them."
        )
    for window in dict.fromkeys(each["far_context"] for each in comparisons if each["far_context"]):
        lines.append(f"Far gain is the nats that a token loses when the model reads only the last {window} tokens.")
    if any(comparison["is_recall"] for comparison in comparisons):
        lines.append(
            "Recall is of key-value pairs beyond a window's reach, in a small model with one layer of each mixer."
        )
    if any(comparison["metric"] == "accuracy" for comparison in shown(results)):
        lines.append("Accuracy is the share of right answers in held-out test examples.")
    lines += _speed_notes([arm for comparison in shown(results) for arm in comparison["ranking"]])
    lines += dict.fromkeys(note for comparison in comparisons for note in comparison["notes"])
    return [*lines, f"Bytes cached, and read per decoded token, are for one sequence of {tokens(length)}."]


def _speed_notes(arms: list[Entry]) -> list[str]:
    """Says where the tokens a second were measured, and which of them are not those of a layer's own kernel."""
    if not arms:
        return []
    devices = list(dict.fromkeys(name for arm in arms for name in arm["devices"]))
    backends = list(dict.fromkeys(name for arm in arms for name in arm["backends"]))
    with_ops = f", with the ops on {listed(backends)}" if backends else ""
    lines = [f"Tokens a second are from {listed(devices)}{with_ops}."]
    on_xla = list(dict.fromkeys(arm["name"] for arm in arms if "xla" in arm["backends"]))
    if on_xla and not all(name.endswith(" cpu") for name in devices):
        lines.append(f"Ops of {listed(on_xla)} ran on xla, so that speed is the backend's more than the layer's.")
    return lines


def shown(results: Results) -> list[Entry]:
    """The comparisons that get a table. Recall is a column of the one before it."""
    return [comparison for comparison in results["comparisons"] if not comparison["is_recall"]]


def tokens(length: int) -> str:
    return f"{length:,} tokens" if length % 1024 else f"{length >> 10}K tokens"


def problems(results: Results) -> list[str]:
    """A learning rate that diverges in a sweep is none: finding that out is what the sweep is for."""
    lines = list(results["warnings"])
    for index, comparison in enumerate(results["comparisons"]):
        where = f" at {grid.label(comparison['setting'])}" if comparison["setting"] else ""
        where += " in recall" * comparison["is_recall"]
        lines += [f"{arm['name']}{where} is not ranked: {arm['reason']}." for arm in comparison["unranked"]]
        for side, end in (("lower", 0), ("higher", -1)):
            edge = [arm for arm in comparison["ranking"] if arm["rate_on_edge"]]
            if names := [arm["name"] for arm in edge if arm["sweep"][end]["learning_rate"] == arm["learning_rate"]]:
                subject = listed(names) + where
                lines.append(f"The best learning rate for {subject} is on the sweep's edge; add a {side} one.")
        for run in failures(results):
            if run["comparison"] == index:
                which = f"learning rate {run['learning_rate']:g}, seed {run['seed']}"
                lines.append(f"{run['name']}{where} ({which}) {run['error']}")
    return lines


def failures(results: Results) -> list[Entry]:
    """The failed runs that cost an arm a seed, or its place in the ranking."""
    reached = {
        (run["comparison"], run["name"]) for run in results["runs"] + results["failed"] if run["stage"] == "final"
    }
    return [
        run for run in results["failed"] if run["stage"] == "final" or (run["comparison"], run["name"]) not in reached
    ]

"""Times a training step and a decoding step of each architecture over lengths: `python -m benchmarks.models`."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from benchmarks import baseline, steps, timing
from benchmarks.options import AtOnce, lengths_in
from jaxattn.cli.arguments import NoTune, parse_overrides
from jaxattn.cli.tune import CompileLimit, RunLimit
from jaxattn.config import presets
from jaxattn.config.run import RunConfig, read_run_config
from jaxattn.errors import InputError
from jaxattn.evaluation.plots import styles
from jaxattn.runtime import terminal
from jaxattn.tuning.api import survey
from jaxattn.tuning.first_run import prove_kernels
from jaxattn.tuning.isolation import Job, Row, find_chip, in_turn

# The baseline's shape.
_SHAPE = (
    "model={width: 768, depth: 12, heads: 12, kv_heads: 12, head_dim: 64, mlp_width: 2048, window: 512, top_k: 512}",
    *("model.vocab_size=32768", "model.tie_embeddings=true"),
)
_BASELINE, _TRAINING, _DECODING = "plain JAX", "Training step", "Decoding step"
# For each architecture, the seconds at each length that it could run.
Curves = dict[str, dict[int, float]]


def config_of(name: str, length: int, tokens: int, overrides: list[str]) -> RunConfig:
    rows = f"train.length={length}", f"train.batch={max(tokens // length, 1)}", f"train.remat={length > tokens}"
    return read_run_config(name, parse_overrides([*_SHAPE, *rows, "train.raise_to_fit=none", *overrides]))


def calls(configs: dict[str, RunConfig]) -> Iterator[tuple[str, str, Job]]:
    """Each one's step, its architecture and its job."""
    for name, config in configs.items():
        if name == "full":
            yield _TRAINING, _BASELINE, functools.partial(baseline.training, config)
        yield _TRAINING, name, functools.partial(steps.training, config)
        yield _DECODING, name, functools.partial(steps.decoding, config)


def overtakes_at(own: dict[int, float], full: dict[int, float]) -> int | None:
    """The shortest length from which it stays faster, among those at which full attention was timed."""
    lost = max((length for length in full if own.get(length, math.inf) >= full[length]), default=0)
    return min((length for length in full if length > lost), default=None)


def show(title: str, curves: Curves, lengths: list[int]) -> None:
    plain = curves.get(_BASELINE, {})

    def cell(own: dict[int, float], length: int) -> str:
        if length not in own:
            return "-"
        return f"{1e3 * own[length]:,.2f}" + (f" ({plain[length] / own[length]:.2f})" if length in plain else "")

    heading = f"{title}, ms" + f" ({_BASELINE} / this)" * bool(plain)
    cells = [
        [name, *(cell(own, length) for length in lengths), str(overtakes_at(own, curves["full"]) or "-")]
        for name, own in curves.items()
    ]
    terminal.show_table([heading, *map(str, lengths), "ahead of full from"], cells)
    print()


def plot(path: Path, results: dict[str, Curves], setting: dict[str, str]) -> None:
    figure, looks = Figure(figsize=(12, 6), layout="constrained"), styles(list(results[_TRAINING]))
    for axes, (title, curves) in zip(figure.subplots(1, 2), results.items(), strict=True):
        for name, own in curves.items():
            both = [length for length in own if length in curves["full"]]
            axes.plot(both, [curves["full"][length] / own[length] for length in both], label=name, **looks[name])
        axes.set(title=title, xlabel="Tokens of context", ylabel="Full attention's time over this one's")
        axes.set_xscale("log", base=2)
        axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(", ".join(f"{name} {value}" for name, value in setting.items()))
    figure.savefig(path)


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="As in model.backend=mosaic_gpu.")] = None,
    architectures: Annotated[str, typer.Option(help="With commas.", show_default="all")] = "",
    lengths: str = "2048,4096,8192,32768,131072",
    tokens: Annotated[int, typer.Option(min=1, help="In a training step, unless one row is longer.")] = 32768,
    out: Path = Path("runs/benchmarks/models.json"),
    jobs: AtOnce = None,
    compile_limit: CompileLimit = 900,
    run_limit: RunLimit = 300,
    no_tune: NoTune = False,
) -> None:
    others = architectures.split(",") if architectures else presets.preset_names("architecture")
    names, counts = dict.fromkeys(["full", *others]), lengths_in(lengths)
    try:
        configs = {
            length: {name: config_of(name, length, tokens, overrides or []) for name in names} for length in counts
        }
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    chip, rows = find_chip(), list[Row]()
    if not no_tune and chip.platform != "cpu":  # as `train` would, but at these very batches
        every_config = [config for of_length in configs.values() for config in of_length.values()]
        with terminal.logs_shown():
            prove_kernels(*survey(every_config))
    plan = [(length, *call) for length in counts for call in calls(configs[length])]
    results: dict[str, Curves] = {_TRAINING: {}, _DECODING: {}}
    found = in_turn([job for *_, job in plan], jobs or chip.jobs_at_once(), compile_limit, run_limit)
    for (length, title, name, _), row in zip(plan, found, strict=True):
        rows.append({"step": title, "architecture": name, "length": length} | row)
        timing.save(out, rows, timing.setting(chip))
        curve = results[title].setdefault(name, {})
        if "seconds" in row:
            curve[length] = row["seconds"]
        outcome = row.get("problem") or f"{1e3 * row['seconds']:,.2f} ms"
        terminal.tell(f"{title} of {name}, at {length} tokens: {outcome}", "dim")
    for title, curves in results.items():
        show(title, curves, counts)
    plot(out.with_suffix(".png"), results, timing.setting(chip))


if __name__ == "__main__":
    typer.run(main)

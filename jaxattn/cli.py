"""The `jaxattn` command. Each subcommand imports what it needs, so that `--help` doesn't wait for JAX."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxattn import terminal
from jaxattn.errors import InputError, RunError
from jaxattn.units import binary_bytes

if TYPE_CHECKING:
    from jaxattn.training.trainer import Trainer

app = typer.Typer(
    help="Train attention architectures, and compare them at equal compute.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="An architecture's name, or a YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in size=25m train.seed=1.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


@app.command()
def ablate(
    config: Annotated[str, typer.Argument(metavar="[CONFIG]", help="An ablation's name, or a YAML file.")] = "default",
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Where results and runs go.", show_default="runs/CONFIG")] = None,
) -> None:
    """Train several architectures at one FLOP budget and equal parameters, and rank them."""
    from jaxattn.ablation import summary
    from jaxattn.ablation.config import read_arms
    from jaxattn.ablation.run import Ablation

    overrides = overrides or []
    if "=" in config and not Path(config).is_file():
        config, overrides = "default", [config, *overrides]
    ablation = Ablation(read_arms(config, overrides), out or Path("runs", Path(config).stem))
    terminal.warn(ablation.warnings)
    with _progress(ablation.trainers) as on_step:
        results = ablation.run(on_step)
    print(summary.title(results), end="\n\n")
    terminal.show_table(*summary.ranking(results))
    print("", *summary.notes(results), *summary.problems(results), f"Report: {ablation.out / 'report.html'}", sep="\n")
    if results["failed"]:
        raise typer.Exit(1)


@app.command()
def train(
    config: Config, out: Annotated[Path, typer.Option(help="The run folder.")], overrides: Overrides = None
) -> None:
    """Train one model. The same command again resumes it."""
    from jaxattn.data.corpus import load_corpus
    from jaxattn.training.config import read_run_config
    from jaxattn.training.trainer import Trainer

    settings = read_run_config(config, overrides or [])
    trainer, name = Trainer(settings, load_corpus(settings.data), out), Path(config).stem
    terminal.warn(trainer.warnings)
    with _progress({name: trainer}) as on_step:
        result = trainer.run(functools.partial(on_step, name))
    _show(result, as_json=False)


@app.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run folder.")],
    data: Annotated[str | None, typer.Option(help="Text to score.", show_default="the run's test text")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Score an even sample of about this many tokens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's latest checkpoint."""
    from jaxattn.training.evaluate import evaluate

    _show(evaluate(model, data, tokens), as_json)


@app.command()
def cost(
    config: Config,
    overrides: Overrides = None,
    length: Annotated[
        int | None, typer.Option(min=1, max=1 << 24, help="Of one document.", show_default="train.length")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Count a model's parameters, FLOPs and cache bytes, without building it."""
    from jaxattn.cost import cost
    from jaxattn.data.tokenizer import load_tokenizer
    from jaxattn.model import Model
    from jaxattn.training.config import read_run_config

    settings = read_run_config(config, overrides or [])
    if settings.model.vocab_size is None:
        settings = settings.for_tokenizer(load_tokenizer(settings.data.tokenizer))
    length = length or settings.train.length
    _show({"length": length} | cost(Model.abstract(settings), length, settings.train.dense_fraction)._asdict(), as_json)


@contextlib.contextmanager
def _progress(trainers: dict[str, "Trainer"]) -> Iterator[Callable[[str, dict[str, Any]], None]]:
    with terminal.progress_bars() as bars:
        tasks = {}
        for name, trainer in trainers.items():
            steps, done = trainer.plan.steps, trainer.folder.result() is not None
            tasks[name] = bars.add_task(name, start=False, total=steps, completed=steps * done, status="done" * done)

        def on_step(name: str, line: dict[str, Any]) -> None:
            status = f"loss {line['loss']:.3f}"
            bars.start_task(tasks[name])
            bars.update(tasks[name], completed=line["step"], status=status)
            if "validation_loss" in line and not bars.console.is_terminal:  # a log file sees no bar
                terminal.tell(f"{name}: step {line['step']} of {trainers[name].plan.steps}, {status}")

        yield on_step


def _show(values: dict[str, Any], as_json: bool) -> None:
    def text(name: str, value: float) -> str:
        if isinstance(value, float):
            return f"{value:.5g}"
        return binary_bytes(value) if "bytes" in name else f"{value:,}"

    if as_json:
        print(json.dumps(values, indent=2))
    else:
        terminal.show_table(None, [[name, text(name, value)] for name, value in values.items()])


def main(arguments: Sequence[str] | None = None) -> None:
    terminal.show_logs()
    try:
        app(arguments, prog_name="jaxattn")
    except (InputError, RunError, OSError) as error:
        terminal.tell(f"error: {error}", "red")
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None

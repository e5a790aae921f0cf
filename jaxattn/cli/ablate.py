"""`jaxattn ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxattn.cli import terminal
from jaxattn.cli.shared import Overrides, progress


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
    with progress(ablation.trainers) as on_step:
        results = ablation.run(on_step)
    print(summary.title(results), end="\n\n")
    terminal.show_table(*summary.ranking(results))
    print("", *summary.notes(results), *summary.problems(results), f"Report: {ablation.out / 'report.html'}", sep="\n")
    if results["failed"]:
        raise typer.Exit(1)

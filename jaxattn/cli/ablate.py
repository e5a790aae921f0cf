"""`jaxattn ablate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxattn
from jaxattn.cli.arguments import (
    AsJson,
    ChipName,
    Chips,
    Coordinator,
    DryRun,
    Host,
    Hosts,
    NoTune,
    Overrides,
    config_or_default,
    show_json,
)
from jaxattn.cli.plugins import Plugins
from jaxattn.cli.report import show_results, show_stages
from jaxattn.errors import RunError
from jaxattn.runtime import terminal


def ablate(
    config: Annotated[str, typer.Argument(metavar="[CONFIG]", help="An ablation's name, or a YAML file.")] = "default",
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Where results and runs go.", show_default="runs/CONFIG")] = None,
    only: Annotated[str | None, typer.Option(metavar="ARM[,ARM]", help="Train these arms alone.")] = None,
    dry_run: DryRun = False,
    chip: ChipName = None,
    chips: Chips = None,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host: Host = None,
    as_json: AsJson = False,
    no_tune: NoTune = False,
    plugin: Plugins = None,
) -> None:
    """Train several architectures at one FLOP budget and equal parameters, and rank them.

    The same command again resumes, and several at once share the runs.
    """
    from jaxattn.ablation import summary
    from jaxattn.ablation.results import Results
    from jaxattn.ablation.study import STUDY
    from jaxattn.runtime.hosts import is_first

    config, changes = config_or_default(config, overrides)
    if out is None:
        out = Path(config).parent if Path(config).name == STUDY else Path("runs", Path(config).stem)
    out = out.expanduser()
    options: dict[str, Any] = {"only": only, "dry_run": dry_run, "chip": chip, "chips": chips, "tune": not no_tune}
    results = jaxattn.ablate(config, out, changes, coordinator=coordinator, hosts=hosts, host=host, **options)
    if is_first() and as_json:
        show_json(results)
    elif is_first() and dry_run:
        _show_plan(results)
    elif is_first():
        show_results(results, out)
    if dry_run:
        for run in results["runs"]:
            if run["refusal"]:
                raise RunError(f"{run['arm']} would be refused: {run['refusal']}")
    elif summary.failures(Results.model_validate(results)):
        raise typer.Exit(1)


def _show_plan(results: dict[str, Any]) -> None:
    from jaxattn.ablation.preview import runs_table

    show_stages(results["runs"], results["machine"])
    table, total = runs_table(results["runs"])
    terminal.show_table(*table)
    print(f"\n{total}", *(f"{arm['name']} is left out: {arm['reason']}" for arm in results["unranked"]), sep="\n")

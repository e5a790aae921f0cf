"""`jaxattn train`."""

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
    parse_overrides,
    show_json,
    show_numbers,
)
from jaxattn.cli.plugins import Plugins
from jaxattn.cli.report import show_stages
from jaxattn.errors import InputError, RunError


def train(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="An architecture's name, a YAML file, or a model to fine-tune.")
    ],
    overrides: Overrides = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The run folder, local or gs://.")] = None,
    data: Annotated[str | None, typer.Option(help="The text, as data.source names it.")] = None,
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
    """Train one model. The same command again resumes it."""
    from jaxattn.runtime.hosts import is_first

    if out is None and not dry_run:
        raise InputError("name the run folder with --out")
    options: dict[str, Any] = {"dry_run": dry_run, "chip": chip, "chips": chips, "tune": not no_tune}
    options |= {"coordinator": coordinator, "hosts": hosts, "host": host}
    changes = [{"data.source": data} if data else {}, *parse_overrides(overrides)]
    result = jaxattn.train(config, out or Path("runs", Path(config).stem), changes, **options)
    if is_first():
        if dry_run and not as_json:
            show_stages([result | {"arm": Path(config).stem}], result["machine"])
        show = show_json if as_json else show_numbers
        show(result)
    if result.get("refusal"):
        raise RunError(f"it would be refused: {result['refusal']}")

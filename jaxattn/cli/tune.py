"""`jaxattn tune`."""

import itertools
from typing import Annotated, Any

import typer

from jaxattn.cli.arguments import AsJson, Overrides, config_or_default, show_json
from jaxattn.cli.plugins import Plugins
from jaxattn.errors import RunError
from jaxattn.runtime import terminal

CompileLimit = Annotated[float, typer.Option(help="The seconds that one may take to compile.")]
RunLimit = Annotated[float, typer.Option(help="The seconds that one may take to run once, or to be timed.")]


def tune(
    config: Annotated[
        str, typer.Argument(metavar="[CONFIG]", help="An architecture's or an ablation's name, or a YAML file.")
    ] = "default",
    overrides: Overrides = None,
    again: Annotated[bool, typer.Option("--again", help="Also try the candidates that have a record.")] = False,
    compile_limit: CompileLimit = 300,
    run_limit: RunLimit = 60,
    as_json: AsJson = False,
    plugin: Plugins = None,
) -> None:
    """Check and time every backend and tile size for a model's ops on this chip. From then on, auto takes the best."""
    from jaxattn.tuning import tune

    rows = tune(*config_or_default(config, overrides), again=again, compile_limit=compile_limit, run_limit=run_limit)
    by_call = [(call, list(candidates)) for call, candidates in itertools.groupby(rows, lambda row: row["call"])]
    if as_json:
        show_json(rows)
    else:
        for call, candidates in by_call:
            _show_candidates(call, candidates)

    failed_ops = []
    for call, candidates in by_call:
        if not any(candidate["chosen"] for candidate in candidates):
            failed_ops.append(call["op"])
    if failed_ops:
        raise RunError(f"no candidate was proved right for {', '.join(failed_ops)}")


def _show_candidates(call: dict[str, Any], candidates: list[dict[str, Any]]) -> None:
    from jaxattn.ops.record import Candidate, label_of

    rows = []
    for candidate in candidates:
        label = Candidate(candidate["backend"], candidate["options"]).label
        time = f"{1e3 * candidate['seconds']:,.3f} ms" if candidate["seconds"] else "-"
        note = "chosen" if candidate["chosen"] else candidate["problem"]
        rows.append([label, time, note or ""])
    print(label_of(call))
    terminal.show_table(None, rows)
    print()

"""`jaxattn prepare`."""

from typing import Annotated, Any

import typer

import jaxattn
from jaxattn.cli.arguments import AsJson, Overrides, config_or_default, show_json
from jaxattn.cli.plugins import Plugins
from jaxattn.runtime import terminal
from jaxattn.runtime.units import count


def prepare(
    config: Annotated[
        str, typer.Argument(metavar="[CONFIG]", help="An architecture's or an ablation's name, or a YAML file.")
    ] = "default",
    overrides: Overrides = None,
    as_json: AsJson = False,
    plugin: Plugins = None,
) -> None:
    """Fill the token cache, and say what each source holds. It needs no accelerator."""
    result = jaxattn.prepare(*config_or_default(config, overrides))
    if as_json:
        show_json(result)
        return
    _show_sources(result["sources"])
    print("\nThe last columns count the tokens that have so much of their document before them.")
    print(f"To train elsewhere without the sources' files, copy {result['cache']} into that machine's cache.")


def _show_sources(sources: list[dict[str, Any]]) -> None:
    all_contexts = set()
    for source in sources:
        all_contexts.update(source["tokens_with_context"])
    contexts = sorted(all_contexts)

    rows = []
    for source in sources:
        sizes = [count(source[key]) for key in ("documents", "tokens", "longest")]
        passes = "?" if source["passes"] is None else f"{source['passes']:.2f}"
        with_context = [count(source["tokens_with_context"].get(context, 0)) for context in contexts]
        rows.append([source["name"], *sizes, passes, *with_context])
    context_names = [f"{context // 1024}K" for context in contexts]
    terminal.show_table(["source", "documents", "tokens", "longest", "passes", *context_names], rows)

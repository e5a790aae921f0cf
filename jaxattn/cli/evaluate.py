"""`jaxattn eval`."""

from typing import Annotated

import typer

from jaxattn.cli.plugins import Plugins
from jaxattn.cli.shared import AsJson, show


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run folder.")],
    data: Annotated[str | None, typer.Option(help="Text to score.", show_default="the run's test text")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Score an even sample of about this many tokens.")] = None,
    as_json: AsJson = False,
    plugin: Plugins = None,
) -> None:
    """Score a run's latest checkpoint."""
    from jaxattn.training.evaluate import evaluate

    show(evaluate(model, data, tokens), as_json)

"""`jaxattn retrofit`."""

from typing import Annotated

import typer

from jaxattn.cli.arguments import NoTune, StoredModel, parse_overrides, show_numbers
from jaxattn.cli.plugins import Plugins


def retrofit(
    model: StoredModel,
    out: Annotated[str, typer.Option(metavar="DIR", help="The new run folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="As in full_layers=8 model.window=512 train.steps=100."),
    ] = None,
    to: Annotated[str, typer.Option(metavar="ARCHITECTURE", help="What its attention becomes.")] = "dsa",
    data: Annotated[str | None, typer.Option(help="Text to learn from.", show_default="a run's own")] = None,
    no_tune: NoTune = False,
    plugin: Plugins = None,
) -> None:
    """Convert a model's attention to sparse attention, windows or recurrent layers, one layer at a time.

    A budget such as train.steps adds a phase that trains everything. The same command again resumes.
    """
    from jaxattn.retrofit import retrofit

    result = retrofit(model, out, data, parse_overrides(overrides), to=to, tune=not no_tune)
    show_numbers(result)
    if "full_layers" in result:
        print("The layers that keep their attention:", *result["full_layers"])

"""`jaxattn cost`."""

from typing import Annotated

import typer

from jaxattn.cli.shared import AsJson, Config, Overrides, show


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
    from jaxattn.data.tokenizer import tokenizer_for
    from jaxattn.model import Model
    from jaxattn.training.config import read_run_config

    settings = read_run_config(config, overrides or [])
    if settings.model.vocab_size is None:
        settings = settings.for_tokenizer(tokenizer_for(settings.data))
    length = length or settings.train.length
    show({"length": length} | cost(Model.abstract(settings), length, settings.train.dense_fraction)._asdict(), as_json)

"""`jaxattn train`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from jaxattn.cli import terminal
from jaxattn.cli.shared import Config, Overrides, progress, show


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
    with progress({name: trainer}) as on_step:
        result = trainer.run(functools.partial(on_step, name))
    show(result, as_json=False)

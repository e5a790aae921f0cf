"""Finds a model by what a user calls it: a run folder, a Hugging Face folder, or a name on the Hub."""

import os
from pathlib import Path

from jaxattn.model import Model
from jaxattn.pretrained.checkpoint import Pretrained
from jaxattn.training.folder import RunFolder

Source = RunFolder | Pretrained


def find_source(name: str | os.PathLike[str]) -> Source:
    is_run = (Path(name).expanduser() / "run.json").exists()
    return (None if is_run else Pretrained.find(name)) or RunFolder.open(name)


def load_model(source: Source) -> Model:
    return source.load_model() if isinstance(source, Pretrained) else source.load_model()[0]

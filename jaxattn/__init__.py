"""Attention and its efficient alternatives in JAX, compared at equal compute."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxattn.model import Model

__all__ = ["load"]


def load(path: str | os.PathLike[str]) -> "Model":
    """The model in a run folder, at its latest checkpoint."""
    from jaxattn.training.folder import RunFolder  # here, so that `jaxattn.ops` loads nothing but JAX

    return RunFolder.open(path).load_model()[0]

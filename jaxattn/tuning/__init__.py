"""Checks and times the ops' backends on this chip, so that `backend="auto"` takes the best that is right."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxattn.tuning.api import tune

__all__ = ["tune"]


def __getattr__(name: str) -> Any:
    """Each trial's process imports this package, and needs neither Flax nor a trainer."""
    if name != "tune":
        raise AttributeError(f"module 'jaxattn.tuning' has no attribute {name!r}")
    return importlib.import_module("jaxattn.tuning.api").tune

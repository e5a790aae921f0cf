"""Attention and its efficient alternatives in JAX, compared at equal compute."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxattn.ablation.joining import report
    from jaxattn.api import ablate, train
    from jaxattn.checkpoints.exporting import export
    from jaxattn.checkpoints.loading import LoadedModel, load
    from jaxattn.evaluation.api import evaluate
    from jaxattn.evaluation.costs import cost
    from jaxattn.evaluation.probes import Probe
    from jaxattn.evaluation.side_by_side import compare
    from jaxattn.preparing import prepare

__all__ = [
    "LoadedModel",
    "Probe",
    "ablate",
    "compare",
    "cost",
    "evaluate",
    "export",
    "load",
    "prepare",
    "report",
    "train",
]

# Each is imported when it is first used, so that `jaxattn.ops` loads nothing but JAX, and `load` no trainer.
_HOMES = {
    "ablate": "api",
    "train": "api",
    "LoadedModel": "checkpoints.loading",
    "load": "checkpoints.loading",
    "Probe": "evaluation.probes",
    "evaluate": "evaluation.api",
    "compare": "evaluation.side_by_side",
    "export": "checkpoints.exporting",
    "prepare": "preparing",
    "report": "ablation.joining",
    "cost": "evaluation.costs",
}
_PACKAGES = "errors", "layers", "ops", "retrofit", "tasks", "testing", "tuning"


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxattn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxattn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxattn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

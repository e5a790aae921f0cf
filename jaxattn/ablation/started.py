"""Finishes the started runs of a comparison that has no study, and a recipe that no preset describes now."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxattn.ablation.folder import DIVERGED, outcome_in
from jaxattn.ablation.joining import write_report
from jaxattn.ablation.runner import Ablation, naming_the_run
from jaxattn.checkpoints.loading import find_source
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config import migrate
from jaxattn.runtime import hosts
from jaxattn.runtime.files import write_json
from jaxattn.training.forecast import Machine, forecast
from jaxattn.training.loop import Diverged
from jaxattn.training.metrics import Callback
from jaxattn.training.trainer import Trainer

log = logging.getLogger(__name__)

_WARNING = (
    "This folder began under an earlier recipe, so only the runs that it had started are finished, each from its own "
    "config. For the rest, see CHANGELOG.md; a new --out gets today's recipe."
)


def is_from_another_recipe(ablation: Ablation) -> bool:
    """Says whether running the study would set aside such runs, and train them again."""
    folder = ablation.folder
    return any(
        migrate.has_the_first_recipe(folder.path / run.folder) and folder.changes(run) for run in ablation.possible_runs
    )


def finish_started_runs(ablation: Ablation, callbacks: Sequence[Callback]) -> dict[str, Any]:
    log.warning(_WARNING)
    for path in ablation.folder.run_folders():
        if hosts.run_on_process_zero(lambda path=path: outcome_in(path)):  # type: ignore[misc]
            continue
        try:
            _trainer(ablation, path).run(naming_the_run(callbacks, path.name, path.name))
        except Diverged as error:
            if hosts.is_first():
                write_json(path / DIVERGED, {"error": f"diverged: {error}"})
    folder = ablation.folder
    return hosts.run_on_process_zero(lambda: write_report([folder.path], folder, warnings=[_WARNING]))


def preview_started_runs(ablation: Ablation, machine: Machine) -> dict[str, Any]:
    log.warning(_WARNING)

    def runs() -> Iterator[dict[str, Any]]:
        for path in ablation.folder.run_folders():
            trainer = _trainer(ablation, path)
            train = trainer.config.train
            names = {"arm": path.name, "learning_rate": train.learning_rate, "seed": train.seed}
            state = "done" if outcome_in(path) else "started"
            yield names | forecast(trainer.config, trainer.model, trainer.plan, machine) | {"state": state}

    return {"machine": machine.label, "runs": list(runs()), "unranked": [], "warnings": [_WARNING]}


def _trainer(ablation: Ablation, path: Path) -> Trainer:
    _, corpus = find_source(path).own_corpus({"cache_dir": ablation.arms[0].config.data.cache_dir})
    return Trainer(RunFolder(path).config(), corpus, path)

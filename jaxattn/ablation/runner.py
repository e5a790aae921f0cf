"""Trains a study's runs: each arm's sweep, then its seeds at the best learning rate."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax

from jaxattn.ablation import grid, summary
from jaxattn.ablation.arms import PlannedArm
from jaxattn.ablation.folder import StudyFolder, outcome_as_asked
from jaxattn.ablation.joining import write_report
from jaxattn.ablation.preview import preview
from jaxattn.ablation.results import RunResult
from jaxattn.ablation.study import ArmInfo, Run, Study
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.run import RunConfig
from jaxattn.errors import InputError, is_out_of_memory, unknown
from jaxattn.model.devices import Devices
from jaxattn.ops.record import Verdicts
from jaxattn.runtime import hosts
from jaxattn.training import memory
from jaxattn.training.forecast import Machine, Work, seconds_left
from jaxattn.training.identity import check_hosts_agree, why_trained_again
from jaxattn.training.loop import Diverged
from jaxattn.training.metrics import Callback, Line
from jaxattn.training.trainer import Trainer

log = logging.getLogger(__name__)


class Ablation:
    """Trains a study in a folder.

    Args:
        study: One whose arms are `PlannedArm`s.
        only: The arms that this process trains, by default all.
    """

    def __init__(self, study: Study, out: Path, only: str | Sequence[str] | None = None) -> None:
        self.study = study
        self.arms = [cast(PlannedArm, arm) for arm in study.arms if not arm.unfair]
        self.unranked = [
            {"name": arm.name, "comparison": index, "reason": arm.unfair}
            for index, arms in enumerate(study.comparisons)
            for arm in arms
            if arm.unfair
        ]
        if not self.arms:
            raise InputError(f"no arm can be ranked; for {self.unranked[0]['name']}, {self.unranked[0]['reason']}")
        self.warnings = [text for arm in study.arms for text in arm.warnings]
        self._chosen_arms = self.arms if only is None else _chosen(self.arms, grid.as_list(only))
        self.possible_runs = [run for arm in self.arms for run in arm.possible_runs]
        self.folder = StudyFolder(out)
        self.folder.check_can_write(self.possible_runs)
        self.folder.check_presets_unchanged(study, self.possible_runs)
        self._outcomes: dict[str, dict[str, Any]] = {}
        # Why an arm can't train here. That stops no other process, or a later one, which may have more memory.
        self._failures: dict[ArmInfo, str] = {}
        self._checked: Verdicts = {}

    def preview(self, machine: Machine | None = None) -> dict[str, Any]:
        machine = machine or Machine.of(None, None)
        runs = preview(self._chosen_arms, self.folder, self.folder.places(self.possible_runs), machine)
        return {"machine": machine.label, "runs": runs, "unranked": self.unranked, "warnings": self.warnings}

    def run(
        self, check_kernels: Callable[[Callable[[], Work]], Verdicts] | None = None, callbacks: Sequence[Callback] = ()
    ) -> dict[str, Any]:
        """Shares the runs with any other process that has the same study and folder, and reports once all are done.

        Of many hosts, the first alone looks at the folder, and tells the others which run is next. The kernels
        are checked once for all arms, so that the work which is left of them all decides whether that pays.
        """
        for arm in self.unranked:
            log.info("%s is left out: %s", arm["name"], arm["reason"])
        runs = {run.folder: run for run in self.possible_runs}
        check_hosts_agree({name: run.spec for name, run in runs.items()})
        hosts.run_on_process_zero(self._open_folder)
        if check_kernels:
            self._checked = check_kernels(self._work_left)
        last_reported = None
        while pending := hosts.run_on_process_zero(self._pending):
            if not any(self._train_if_free(runs[name], callbacks) for name in pending):
                if pending != last_reported:
                    log.info("Waiting for other processes to finish %s", ", ".join(pending))
                    last_reported = pending
                time.sleep(1)
        return hosts.run_on_process_zero(self._report)

    def _open_folder(self) -> None:
        self.folder.arrange(self.possible_runs)
        self.folder.write_study(self.study)
        for run in self.possible_runs:
            if RunFolder(self.folder.path / run.folder).exists:
                self.folder.describe(run)

    def _report(self) -> dict[str, Any]:
        comparisons = [
            [dataclasses.replace(arm, failure=self._failures.get(arm)) for arm in arms]
            for arms in self.study.comparisons
        ]
        with self.folder.lock:  # another study that shares the folder may have written itself there meanwhile
            self.folder.write_study(Study(comparisons, self.study.request))
            return write_report([self.folder.path], self.folder)

    def _runs(self) -> list[Run]:
        """Lists sweeps first, since other runs wait for them. Then seed by seed, so that a part is a comparison."""
        runs = [run for arm in self._chosen_arms for run in arm.runs_so_far(self._outcome)]
        return sorted(runs, key=lambda run: run.arm.seeds.index(run.seed) if run.is_final else -1)

    def _pending(self) -> list[str]:
        return [run.folder for run in self._runs() if self._outcome(run) is None]

    def _outcome(self, run: Run) -> dict[str, Any] | None:
        if run.folder not in self._outcomes:
            path = self.folder.path / run.folder
            outcome = outcome_as_asked(path, run)
            if outcome and ("error" in outcome or not why_trained_again(RunFolder(path))):
                self.folder.check_unchanged(run)
                self._outcomes[run.folder] = outcome
        if run.folder not in self._outcomes and run.arm in self._failures:
            return {"error": self._failures[run.arm]}
        return self._outcomes.get(run.folder)

    def _work_left(self) -> Work:
        """Leaves out an arm that can't fit here, which is refused when its turn comes."""
        configs = []
        seconds = 0.0
        for arm in self._chosen_arms:
            runs = arm.runs_so_far(self._outcome)
            pending = [run for run in runs if self._outcome(run) is None]
            if not pending:
                continue
            with contextlib.suppress(InputError):
                config = self._fitted(pending[0], quiet=True)
                for stage in config.stage_configs:
                    memory.check_estimate(stage, Devices())
                configs.append(config)
                not_yet_listed = len(arm.sweep) + len(arm.seeds) - len(runs)
                seconds += (len(pending) + not_yet_listed) * seconds_left(arm.plan)
        return Work(configs, seconds)

    def _fitted(self, run: Run, *, quiet: bool = False) -> RunConfig:
        """Returns the config with which the run trains on this machine."""
        stored = RunFolder(self.folder.path / run.folder).config_if_readable()
        return memory.fitted_here(memory.with_stored_choices(run.config, stored, jax.device_count()), quiet=quiet)

    def _train_if_free(self, run: Run, callbacks: Sequence[Callback]) -> bool:
        with contextlib.ExitStack() as stack:
            is_free = hosts.run_on_process_zero(lambda: stack.enter_context(self.folder.claim(run.folder)))
            if is_free and hosts.run_on_process_zero(lambda: self._outcome(run) is None):
                self._train(run, callbacks)
                hosts.run_on_process_zero(lambda: self._log_outcome(run))
            return is_free

    def _start(self, run: Run) -> str:
        """Makes the run's folder, and returns the caption of its progress bar."""
        self.folder.describe(run)
        total = sum(len(arm.sweep) + len(arm.seeds) for arm in self._chosen_arms)
        done = sum(self._outcome(other) is not None for other in self._runs())
        return f"[{done + 1}/{total}] {run.folder}"

    def _train(self, run: Run, callbacks: Sequence[Callback]) -> None:
        hosts.run_on_process_zero(lambda: self.folder.check_unchanged(run))
        try:
            trainer = Trainer(self._fitted(run), cast(PlannedArm, run.arm).corpus, self.folder.path / run.folder)
            if self._checked:
                trainer.choose_backends(self._checked)
            on_line = naming_the_run(callbacks, run.folder, run.arm.name)
            trainer.run(on_line, caption=hosts.run_on_process_zero(lambda: self._start(run)))
        except Diverged as error:
            hosts.run_on_process_zero(functools.partial(self.folder.record_divergence, run, f"diverged: {error}"))
        except InputError as error:  # the config has been checked, so this is about the machine
            self._failures[run.arm] = f"was refused: {error}"
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._failures[run.arm] = "ran out of memory; raise train.micro_batches, or set train.remat=true"

    def _log_outcome(self, run: Run) -> None:
        outcome = self._outcome(run)
        if outcome:
            text = outcome.get("error") or summary.run_in_brief(RunResult.model_validate(outcome), run.arm.metric)
            log.info("%s: %s", run.folder, text)


def naming_the_run(callbacks: Sequence[Callback], run: str, arm: str) -> Callback:
    """Returns one callback that passes each line on to them all, with the names of its run and its arm."""

    def on_line(line: Line) -> None:
        for callback in callbacks:
            callback({"run": run, "arm": arm} | line)

    return on_line


def _chosen(arms: list[PlannedArm], names: Sequence[str]) -> list[PlannedArm]:
    """Returns the arms of those names. A name stands for all of that arm's points in a grid."""
    plain_names = {arm: arm.name.partition(" (")[0] for arm in arms}
    for name in names:
        if not any(name in (arm.name, plain_names[arm]) for arm in arms):
            raise unknown("arm", name, dict.fromkeys(plain_names.values()))
    return [arm for arm in arms if arm.name in names or plain_names[arm] in names]

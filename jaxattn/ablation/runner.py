"""Trains an ablation's runs: each arm's sweep, then its seeds at the best learning rate."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxattn.ablation import grid, results, summary
from jaxattn.ablation.arm_info import ArmInfo
from jaxattn.ablation.arms import PlannedArm, Run, plan_arms
from jaxattn.ablation.config import AblationConfig
from jaxattn.ablation.folder import AblationFolder
from jaxattn.ablation.preview import preview
from jaxattn.ablation.sweep import runs_so_far
from jaxattn.checkpoints.run_folder import OF_SCORING, RunFolder
from jaxattn.config.run import RunConfig
from jaxattn.errors import InputError, is_out_of_memory, unknown
from jaxattn.model.devices import Devices
from jaxattn.ops.record import Verdicts
from jaxattn.runtime import hosts
from jaxattn.training import memory
from jaxattn.training.forecast import Machine, Work, seconds_left
from jaxattn.training.loop import Diverged
from jaxattn.training.metrics import Callback, Line
from jaxattn.training.scores import probe_versions
from jaxattn.training.trainer import Trainer

log = logging.getLogger(__name__)


class Ablation:
    """Making one checks every arm, so that a mistake in the last doesn't wait for the first to train."""

    def __init__(self, config: AblationConfig, out: Path, only: str | Sequence[str] | None = None) -> None:
        self.protocol, self.comparisons = config.protocol, plan_arms(config)
        self.arms = [arm for arms in self.comparisons for arm in arms if not arm.unfair]
        self.unranked = [
            {"name": arm.name, "comparison": index, "reason": arm.unfair}
            for index, arms in enumerate(self.comparisons)
            for arm in arms
            if arm.unfair
        ]
        if not self.arms:
            raise InputError(f"no arm can be ranked; for {self.unranked[0]['name']}, {self.unranked[0]['reason']}")
        for arm in self.arms:
            probe_versions(arm.config)  # refuses an unknown name
        self._own = self.arms if only is None else _chosen(self.arms, grid.as_list(only))
        self.folder = AblationFolder(out, {run.folder: run.identity for arm in self.arms for run in arm.possible_runs})
        self._infos = {arm: ArmInfo.of(arm, config) for arms in self.comparisons for arm in arms}
        self.infos = [[self._infos[arm] for arm in arms] for arms in self.comparisons]
        self.warnings = [text for info in self._infos.values() for text in info.warnings]
        # All arms are scored alike, whatever a run that is resumed had stored.
        self._given, self._version = config.given | {f"train.{key}" for key in OF_SCORING}, config.version
        # Why an arm can't train here. It isn't stored: another process, or a later one, may have more memory.
        self._unfit: dict[PlannedArm, str] = {}
        self._checked: Verdicts = {}

    def preview(self, machine: Machine | None = None) -> results.Results:
        machine = machine or Machine.of(None, None)
        runs = preview(self._own, self.folder, self._given, machine)
        return {"machine": machine.label, "runs": runs, "unranked": self.unranked, "warnings": self.warnings}

    def run(
        self, check_kernels: Callable[[Callable[[], Work]], Verdicts] | None = None, callbacks: Sequence[Callback] = ()
    ) -> results.Results:
        """Shares the runs with any other process that has the same config and folder, and waits for theirs.

        Of many hosts, the first alone looks at the folder, and tells the others which run is next. The kernels
        are checked once for all arms, so that the work which is left of them all decides whether that pays.
        """
        for arm in self.unranked:
            log.info("%s is left out: %s", arm["name"], arm["reason"])
        runs = {run.folder: run for arm in self.arms for run in arm.possible_runs}
        hosts.check_agreed({f"{key} of {name}": value for name in runs for key, value in runs[name].identity.items()})
        hosts.run_on_process_zero(lambda: self._arrange(list(runs.values())))
        if check_kernels:
            self._checked = check_kernels(self._work_left)
        last_reported = None
        while pending := hosts.run_on_process_zero(self._pending):
            if not any(self._train_if_free(runs[name], callbacks) for name in pending):
                if pending != last_reported:
                    log.info("Waiting for other processes to finish %s", ", ".join(pending))
                    last_reported = pending
                time.sleep(1)
        return hosts.run_on_process_zero(self._write_results)

    def _arrange(self, runs: list[Run]) -> None:
        self.folder.arrange()
        for run in runs:
            self._describe(run)

    def _pending(self) -> list[str]:
        return [run.folder for run in self._runs() if run.arm in self._own and self._outcome(run) is None]

    def _work_left(self) -> Work:
        """Leaves out an arm that can't fit here, which is refused when its turn comes."""
        configs, seconds = [], 0.0
        for arm in self._own:
            runs = runs_so_far(arm, self._outcome)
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
        given = self._given | run.arm.own_keys
        config = RunFolder(self.folder.path / run.folder).resumed(run.config, given, jax.device_count())
        return memory.fitted_here(config, given, quiet=quiet)

    def _write_results(self) -> results.Results:
        from jaxattn.ablation.outputs import write_outputs  # its plots take a second to import

        attempts = [
            results.Attempt(self._infos[run.arm], self.folder.path / run.folder, run.seed, run.learning_rate, outcome)
            for run in self._runs()
            if (outcome := self._outcome(run))
        ]
        return write_outputs(self.infos, attempts, self.folder)

    def _runs(self) -> list[Run]:
        """Sweeps first, since other runs wait for them. Then seed by seed, so that a part is already a comparison."""
        runs = [run for arm in self.arms for run in runs_so_far(arm, self._outcome)]
        return sorted(runs, key=lambda run: -1 if run.stage == "sweep" else run.arm.seeds.index(run.seed))

    def _describe(self, run: Run) -> None:
        self.folder.describe(run.folder, self._version, self._infos[run.arm].as_json())

    def _outcome(self, run: Run) -> dict[str, Any] | None:
        error = self._unfit.get(run.arm)
        return self.folder.outcome(run.folder, run.config, run.arm.corpus) or ({"error": error} if error else None)

    def _train_if_free(self, run: Run, callbacks: Sequence[Callback]) -> bool:
        with contextlib.ExitStack() as stack:
            is_free = hosts.run_on_process_zero(lambda: stack.enter_context(self.folder.claim(run.folder)))
            if is_free and hosts.run_on_process_zero(lambda: self._outcome(run) is None):
                self._train(run, callbacks)
                hosts.run_on_process_zero(lambda: self._tell_of(run))
            return is_free

    def _start(self, run: Run) -> str:
        """Gives its caption."""
        self.folder.start(run.folder, run.arm.sources)
        self._describe(run)
        total = sum(len(arm.sweep) + len(arm.seeds) for arm in self._own)
        done = sum(self._outcome(other) is not None for other in self._runs() if other.arm in self._own)
        return f"[{done + 1}/{total}] {run.folder}"

    def _train(self, run: Run, callbacks: Sequence[Callback]) -> None:
        def on_line(line: Line) -> None:
            for callback in callbacks:
                callback({"run": run.folder, "arm": run.arm.name} | line)

        hosts.run_on_process_zero(lambda: self.folder.check_unchanged(run.folder))
        try:
            trainer = Trainer(self._fitted(run), run.arm.corpus, self.folder.path / run.folder)
            if self._checked:
                trainer.choose_backends(self._checked)
            trainer.run(on_line, caption=hosts.run_on_process_zero(lambda: self._start(run)))
        except Diverged as error:
            hosts.run_on_process_zero(
                functools.partial(self.folder.record_divergence, run.folder, f"diverged: {error}")
            )
        except InputError as error:  # the config has been checked, so this is about the machine
            self._unfit[run.arm] = f"was refused: {error}"
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._unfit[run.arm] = "ran out of memory; raise train.micro_batches, or set train.remat=true"

    def _tell_of(self, run: Run) -> None:
        if outcome := self._outcome(run):
            log.info("%s: %s", run.folder, outcome.get("error") or summary.of_a_run(outcome, run.arm.corpus.metric))


def _chosen(arms: list[PlannedArm], names: Sequence[str]) -> list[PlannedArm]:
    """A name stands for all of that arm's points in a grid."""
    by_name = {name: [arm for arm in arms if name in (arm.name, arm.name.partition(" (")[0])] for name in names}
    for name in (name for name in names if not by_name[name]):
        raise unknown("arm", name, dict.fromkeys(arm.name.partition(" (")[0] for arm in arms))
    return [arm for arm in arms if any(arm in own for own in by_name.values())]

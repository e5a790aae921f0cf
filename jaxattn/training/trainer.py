"""Trains one run, from its folder's latest checkpoint or from scratch."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import jax

from jaxattn.checkpoints.arrays import CheckpointWriter, Damaged
from jaxattn.checkpoints.loading import find_source
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.run import RunConfig
from jaxattn.config.stages import without_stage
from jaxattn.data.corpus import Corpus
from jaxattn.errors import InputError
from jaxattn.layers.mixer import Phase
from jaxattn.model.cost import parameters
from jaxattn.model.decoder import Model, Weights
from jaxattn.model.devices import Devices
from jaxattn.ops import record
from jaxattn.runtime import hosts
from jaxattn.runtime.compilation_cache import kept_on_disk
from jaxattn.runtime.files import write_json
from jaxattn.runtime.terminal import Progress
from jaxattn.training import memory, preflight
from jaxattn.training.custom_optimizer import Optimizer
from jaxattn.training.forecast import Work, seconds_left
from jaxattn.training.loop import Loop
from jaxattn.training.metrics import NOTHING_SPENT, Callback, Line, MetricsLog, metrics_until
from jaxattn.training.plan import Plan, ResumePoint, Stage, make_plan, stored_plan
from jaxattn.training.scores import final_scores, probe_versions, try_probes, why_unfinished
from jaxattn.training.step import State, shared_train_step

log = logging.getLogger(__name__)

# A budget of seconds is turned into steps by timing each phase for this share of it.
_TIMED_SHARE = 0.03


def earlier_run(config: RunConfig) -> ResumePoint:
    if config.train.continue_from is None:
        return ResumePoint()
    folder = RunFolder.open(config.train.continue_from)
    folder.check_continuable(config)
    if folder.result() and (problem := folder.checkpoints().problem(folder.plan()["steps"])):
        raise Damaged(f"train.continue_from: {problem}; train that run again first")
    return ResumePoint.of(folder.plan(), metrics_until(folder.path, folder.checkpoints().steps()[-1])[-1])


class Trainer:
    """Making one checks all that can be checked; nothing is compiled or written until `run`."""

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        out: str | os.PathLike[str],
        devices: Devices | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.config = config = config.with_vocab_size(corpus.tokenizer.vocab_size)
        self.corpus, self.folder, stages = corpus, RunFolder(out), config.stage_configs
        settings = {key: value for key, value in config.flat().items() if not without_stage(key).startswith("data.")}
        digests = {f"the digest of the {split} data": digest for split, digest in corpus.digests.items()}
        hosts.check_agreed(settings | digests | {"the scoring": corpus.scoring, "train.continue_from": None})
        meshes = [(devices or Devices()).with_sequence_shards(each.train.sequence_shards) for each in stages]
        self.folder.check_resumable(config, corpus)
        self._is_resumed = self.folder.holds(config, corpus)
        self._probe_versions = probe_versions(config)
        preflight.check_hardware(config)
        for stage, mesh in zip(stages, meshes, strict=True):
            memory.check_estimate(stage, mesh)
        self.model = Model.abstract(config)
        self._meshes = meshes
        self._optimizer = optimizer
        self.choose_backends({})
        self._earlier = ResumePoint() if self.folder.checkpoints().steps() else earlier_run(config)
        self.plan = self._stored_plan() or make_plan(config, self.model, corpus, self._earlier)
        corpus.sequences("test", stages[-1].train)  # a task refuses a length that doesn't suit it
        self.warnings = preflight.span_warnings(config, [stage.sequences for stage in self.plan.stages])

    def choose_backends(self, checked: record.Verdicts) -> None:
        """Settles what runs each op call, from the first host's record and from what has just been `checked`."""
        known = hosts.run_on_process_zero(self._known_verdicts) | checked
        with record.pinned(known):
            self.backends = preflight.backend_choices(self.config, self.model, self._meshes[0].mesh.size)
        keys = [record.key_of(choice["call"]) for choice in self.backends]
        self._verdicts = {key: known.get(key, []) for key in keys}
        stages = zip(self.config.stage_configs, self._meshes, strict=True)
        self._train_steps = [shared_train_step(stage, mesh, self._verdicts, self._optimizer) for stage, mesh in stages]

    def _known_verdicts(self) -> record.Verdicts:
        """Returns what tuning has found, now or when this run began."""
        stored = self.folder.record().get("tuning", {}) if self._is_resumed else {}
        kept = stored["verdicts"] if stored.get("setting") == record.setting() else {}
        # A CPU repeats its bits, and another tile size would round differently. Elsewhere the latest findings count.
        return record.read_all() | kept if jax.default_backend() == "cpu" else kept | record.read_all()

    def work_left(self) -> Work:
        steps_done = 0
        if self._is_resumed:
            steps_done = self.plan.steps if self.folder.result() else max(self.folder.checkpoints().steps(), default=0)
        return Work([self.config], seconds_left(self.plan, steps_done))

    def _stored_plan(self) -> Plan | None:
        if not self.folder.holds(self.config, self.corpus):
            return None
        return stored_plan(self.config, self.model, self.corpus, self.folder.plan())

    def run(
        self, *callbacks: Callback, initial: Callable[[], Weights] | None = None, caption: str | None = None
    ) -> dict[str, Any]:
        """Returns what `result.json` holds. A finished run is not done again.

        Args:
            callbacks: On the first host, each is called with every new line of the log.
            initial: Gives the first weights.
            caption: What the progress bar calls the run.
        """
        earlier_result = hosts.run_on_process_zero(self.folder.result)
        if earlier_result:
            reason = why_unfinished(self.folder, self.config, self.corpus)
            if not reason:
                log.info("%s has already finished", self.folder.path)
                return earlier_result
            log.info("%s had finished, but %s", self.folder.path, reason)
        self._announce()
        with contextlib.ExitStack() as stack:
            stack.enter_context(record.pinned(self._verdicts))
            if jax.process_count() == 1:  # hosts compile in step, and hang if only some find a program on their disk
                stack.enter_context(kept_on_disk())
            hosts.run_on_process_zero(lambda: stack.enter_context(self.folder.claimed(self.config, self.corpus)))
            progress = stack.enter_context(Progress(caption or self.folder.path.name))
            progress.update(0, None, "compiling", milestone=False)
            self._settle_plan()

            ends = [stage.end for stage in self.plan.stages]
            checkpoints = CheckpointWriter(self.folder.path / "checkpoints", self.config.train.keep_checkpoints, ends)
            stack.callback(checkpoints.close)
            state, lines = self._latest(checkpoints, initial, had_finished=bool(earlier_result))
            self._compile(state, steps_done=len(lines))
            self._prepare_folder(checkpoints, had_finished=bool(earlier_result))

            state, last_line = self._train(state, lines, checkpoints, progress, callbacks)
            scores = final_scores(self.plan.stages[-1].config, self.corpus, self._train_steps[-1], state.weights)
            result = self._spent(last_line) | scores
            hosts.run_on_process_zero(lambda: write_json(self.folder.path / "result.json", result))
        return result

    def _announce(self) -> None:
        for note in self.corpus.notes:
            log.info("%s", note)
        log.info("%s: on %s, in %s", self.folder.path.name, self._meshes[0], self.config.model.compute_dtype.name)
        for line in preflight.backend_summary(self.backends):
            log.info("%s: %s", self.folder.path.name, line)

    def _settle_plan(self) -> None:
        """Takes the plan that the folder has, or else turns a budget of seconds into steps by timing some."""
        if hosts.run_on_process_zero(lambda: self.folder.exists):
            self.plan = self._stored_plan() or self.plan
        elif self.config.train.seconds:
            seconds = [
                {phase: self._seconds_a_step(stage, phase) for phase in self.model.phases} for stage in self.plan.stages
            ]
            self.plan = make_plan(self.config, self.model, self.corpus, self._earlier, seconds)

    def _seconds_a_step(self, stage: Stage, phase: Phase) -> float:
        """Times the stage's first step, on a model that is then thrown away."""
        assert self.config.train.seconds
        train_step = self._train_steps[self.plan.number(stage.begin)]
        memory.check_compiled(train_step.compiled(phase), stage.config, train_step.devices)
        for_seconds = _TIMED_SHARE * stage.share * self.config.train.seconds
        with Loop(self.plan, self._train_steps, self.corpus) as loop:
            return loop.seconds_a_step(train_step.start(self.config.train.seed), stage.begin, phase, for_seconds)

    def _compile(self, state: State, steps_done: int) -> None:
        """Compiles all stages now, so that one that can't run is known before the others have trained."""
        for stage, train_step in zip(self.plan.stages, self._train_steps, strict=True):
            phases = stage.phases_from(steps_done)
            train_step.compile_side_by_side(phases)
            for phase in phases:
                memory.check_compiled(train_step.compiled(phase), stage.config, train_step.devices)
            try_probes(stage.config, self.corpus, train_step, state.weights)

    def _prepare_folder(self, checkpoints: CheckpointWriter, had_finished: bool) -> None:
        if had_finished:
            checkpoints.tidy()  # first, since only a finished run may start afresh from damaged checkpoints
            hosts.run_on_process_zero(lambda: self.folder.set_aside("result.json"))
        start = self.config.train.continue_from or self.config.train.start_from
        if start and not self.folder.has_saved:
            hosts.run_on_process_zero(lambda: self.folder.keep_text_files(find_source(start).text_files()))
        hosts.run_on_process_zero(lambda: self.folder.describe(self.config, self.corpus, self._facts()))
        checkpoints.tidy()

    def _facts(self) -> dict[str, Any]:
        return {
            "plan": self.plan.decisions,
            "devices": str(self._train_steps[0].devices),
            "backends": self.backends,
            "probes": self._probe_versions,
            "tuning": {"setting": record.setting(), "verdicts": self._verdicts},
            "versions": {name: version(name) for name in ("jaxattn", "jax", "flax", "optax", "orbax-checkpoint")},
        }

    def _latest(
        self, checkpoints: CheckpointWriter, initial: Callable[[], Weights] | None, had_finished: bool
    ) -> tuple[State, list[Line]]:
        """The state to go on from, and the log of the steps that led to it."""
        train_step = self._train_steps[0]
        shapes, folder = train_step.shapes._asdict(), self.folder
        try:
            found = checkpoints.restore_latest(**shapes)
        except Damaged as error:
            if not had_finished:
                raise Damaged(f"{error}; to start afresh, move that folder away") from None
            found = None
        if found is None and self.config.train.continue_from:
            folder = RunFolder.open(self.config.train.continue_from)
            found = folder.checkpoints().restore_latest(**shapes)
            if found and found[0] >= self.plan.steps:
                raise InputError(f"{folder.path} has already done the {self.plan.steps} steps of {self.folder.path}")
        if found is None and self.config.train.start_from:
            initial = find_source(self.config.train.start_from).load().weights
        if found is None:
            return train_step.start_from(initial()) if initial else train_step.start(self.config.train.seed), []
        log.info("Resuming %s after step %d of %d", folder.path, found[0], self.plan.steps)
        return State(**found[1]), metrics_until(folder.path, found[0])

    def _train(
        self,
        state: State,
        lines: list[Line],
        checkpoints: CheckpointWriter,
        progress: Progress,
        callbacks: Sequence[Callback],
    ) -> tuple[State, Line]:
        """Runs the steps that follow those `lines` of the log. Returns the last state, and the last line."""
        metrics_log = MetricsLog(self.folder.path, lines) if hosts.is_first() else None
        last_line = lines[-1] if lines else NOTHING_SPENT

        def on_line(line: Line) -> None:
            nonlocal last_line
            if self.config.stages:
                line = line | {"stage": self.plan.number(line["step"] - 1)}
            last_line = line
            status = f"step {line['step']} of {self.plan.steps}, loss {line['loss']:.3f}"
            progress.update(line["step"], self.plan.steps, status, milestone=line["step"] in self.plan.evaluated_steps)
            if metrics_log:
                metrics_log.write(line)
                for callback in callbacks:
                    callback(dict(line))  # a copy, which it may keep or change

        def save(steps_done: int, state: State) -> None:
            hosts.run_on_process_zero(lambda: metrics_log.sync() if metrics_log else None)
            checkpoints.save(steps_done, **state._asdict())

        with metrics_log or contextlib.nullcontext(), Loop(self.plan, self._train_steps, self.corpus) as loop:
            state = self._train_steps[self.plan.number(last_line["step"])].placed(state)
            state = loop.run(state, last_line, on_line, save, wait_for_saves=checkpoints.prune)
        return state, last_line

    def _spent(self, last: Line) -> dict[str, Any]:
        def by_stage() -> list[Line]:
            lines = [NOTHING_SPENT, *metrics_until(self.folder.path, last["step"])]
            return [
                {"length": stage.sequences.length, "steps": stage.end - stage.begin}
                | {key: lines[stage.end][key] - lines[stage.begin][key] for key in ("tokens", "flops", "seconds")}
                for stage in self.plan.stages
            ]

        return {
            "seed": self.config.train.seed,
            "learning_rate": self.config.train.learning_rate,
            "parameters": parameters(self.model),
            "steps": last["step"],
            **{key: last[key] for key in ("tokens", "flops", "seconds")},
            "tokens_per_second": last["tokens"] / last["seconds"],
            **({"stages": hosts.run_on_process_zero(by_stage)} if self.config.stages else {}),
        }

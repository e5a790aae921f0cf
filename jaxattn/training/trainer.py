"""Trains one run, from its folder's latest checkpoint or from scratch."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax

from jaxattn.checkpoints.arrays import CheckpointWriter, Damaged, check_can_hold_checkpoints
from jaxattn.checkpoints.loading import find_finished, find_source
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.run import RunConfig
from jaxattn.config.spec import RunSpec
from jaxattn.data.corpus import Corpus
from jaxattn.errors import InputError
from jaxattn.layers.mixer import Phase
from jaxattn.model.cost import parameters
from jaxattn.model.decoder import Model, Weights
from jaxattn.model.devices import Devices
from jaxattn.ops import record
from jaxattn.runtime import hosts
from jaxattn.runtime.compilation_cache import kept_on_disk
from jaxattn.runtime.cpu import release_freed_memory
from jaxattn.runtime.files import write_json
from jaxattn.runtime.terminal import Progress
from jaxattn.training import memory, preflight
from jaxattn.training.custom_optimizer import Optimizer, schedule_fingerprint
from jaxattn.training.forecast import Work, seconds_left
from jaxattn.training.identity import check_hosts_agree, digests_of, why_scored_again, why_trained_again
from jaxattn.training.loop import Loop
from jaxattn.training.metrics import NOTHING_SPENT, Callback, Line, MetricsLog, metrics_until
from jaxattn.training.plan import Plan, ResumePoint, Stage, make_plan, stored_plan
from jaxattn.training.scores import final_scores, try_probes
from jaxattn.training.starting_points import resume_point
from jaxattn.training.step import State, shared_train_step

log = logging.getLogger(__name__)

# A budget of seconds is turned into steps by timing each phase for this share of it.
_TIMED_SHARE = 0.03
# On a CPU, a save and a step would take their memory from the same place, so a larger state is saved between steps.
_MOST_BYTES_SAVED_BESIDE_A_STEP = 32 << 20


class Trainer:
    """Trains one run. Making one checks all that can be checked; nothing is compiled or written until `run`.

    Args:
        optimizer: One that was given in Python. The config's `train.optimizer` is then its `name_for`.
        start: The digest of the weights that the run starts from, as `start_digests` gives it.
        start_length: The longest context that those weights were made for, if the config doesn't name their model.
    """

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        out: str | os.PathLike[str],
        devices: Devices | None = None,
        optimizer: Optimizer | None = None,
        start: Mapping[str, str | None] | None = None,
        start_length: int | None = None,
    ) -> None:
        config = config.with_vocab_size(corpus.tokenizer.vocab_size)
        stages = config.stage_configs
        self.config = config
        self.corpus = corpus
        self.folder = RunFolder(out)
        self._optimizer = optimizer
        self._start_length = start_length
        schedule = None if optimizer is None else schedule_fingerprint(optimizer, Model.abstract(config))
        self.spec = RunSpec(config, digests_of(config, corpus, start, schedule))
        check_hosts_agree({"run": self.spec})
        self._meshes = [(devices or Devices()).with_sequence_shards(stage.train.sequence_shards) for stage in stages]
        self.folder.check_resumable(self.spec)
        self._is_resumed = self.folder.holds(self.spec)

        preflight.check_hardware(config)
        for stage, mesh in zip(stages, self._meshes, strict=True):
            memory.check_estimate(stage, mesh, optimizer)
        self.model = Model.abstract(config)
        self.choose_backends({})
        self._resume_point = ResumePoint()
        if config.train.continue_from and not self.folder.checkpoints().steps():
            self._resume_point = resume_point(config)
            _check_is_sound(RunFolder(config.train.continue_from))
        self.plan = self._stored_plan() or make_plan(config, self.model, corpus, self._resume_point)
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
        stored = self.folder.record().tuning if self._is_resumed else {}
        kept = stored["verdicts"] if stored.get("setting") == record.setting() else {}
        # A CPU repeats its bits, and another tile size would round differently. Elsewhere the latest findings count.
        return record.read_all() | kept if jax.default_backend() == "cpu" else kept | record.read_all()

    def work_left(self) -> Work:
        steps_done = self.folder.latest_step() if self._is_resumed else 0
        return Work([self.config], seconds_left(self.plan, steps_done))

    def _stored_plan(self) -> Plan | None:
        if not self.folder.holds(self.spec):
            return None
        return stored_plan(self.config, self.model, self.corpus, self.folder.record().plan)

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
            reason = why_trained_again(self.folder) or why_scored_again(self.folder, self.spec)
            if not reason:
                log.info("%s has already finished", self.folder.path)
                return earlier_result
            log.info("%s had finished, but %s", self.folder.path, reason)
        self._announce()
        with contextlib.ExitStack() as stack:
            stack.enter_context(record.pinned(self._verdicts))
            if jax.process_count() == 1:  # hosts compile in step, and hang if only some find a program on their disk
                stack.enter_context(kept_on_disk())
            hosts.run_on_process_zero(lambda: stack.enter_context(self.folder.claimed(self.spec)))
            check_can_hold_checkpoints(self.folder.path)
            progress = stack.enter_context(Progress(caption or self.folder.path.name))
            progress.update(0, None, "compiling", milestone=False)
            self._settle_plan()

            ends = [stage.end for stage in self.plan.stages]
            checkpoints = CheckpointWriter(self.folder.path / "checkpoints", self.config.train.keep_checkpoints, ends)
            stack.callback(checkpoints.close)
            state, lines = self._latest(checkpoints, initial, had_finished=bool(earlier_result))
            jax.block_until_ready(state)  # until then, the weights that it is copied from are alive
            release_freed_memory()
            self._compile(state, steps_done=len(lines))
            release_freed_memory()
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
            self.plan = make_plan(self.config, self.model, self.corpus, self._resume_point, seconds)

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

        def take_over_from_start() -> None:
            if self.folder.has_saved:
                self._start_length = self.folder.record().start_length
            elif start:
                source = find_source(start)
                self.folder.keep_text_files(source.text_files())
                self._start_length = source.max_length

        hosts.run_on_process_zero(take_over_from_start)
        hosts.run_on_process_zero(lambda: self.folder.describe(self.spec, self.corpus.tokenizer, **self._facts()))
        checkpoints.tidy()

    def _facts(self) -> dict[str, Any]:
        return {
            "plan": self.plan.decisions,
            "start_length": self._start_length,
            "devices": str(self._train_steps[0].devices),
            "backends": self.backends,
            "tuning": {"setting": record.setting(), "verdicts": self._verdicts},
            "versions": {name: version(name) for name in ("jaxattn", "jax", "flax", "optax", "orbax-checkpoint")},
        }

    def _latest(
        self, checkpoints: CheckpointWriter, initial: Callable[[], Weights] | None, had_finished: bool
    ) -> tuple[State, list[Line]]:
        """Returns the state to go on from, and the log of the steps that led to it."""
        train = self.config.train
        train_step = self._train_steps[0]
        shapes = train_step.shapes._asdict()
        folder = self.folder
        try:
            latest = checkpoints.restore_latest(**shapes)
        except Damaged as error:
            if not had_finished:
                raise Damaged(f"{error}; to start afresh, move that folder away") from None
            latest = None
        if latest is None and train.continue_from:
            folder = RunFolder.open(train.continue_from)
            latest = folder.checkpoints().restore_latest(**shapes)
            if latest and latest[0] >= self.plan.steps:
                raise InputError(f"{folder.path} has already done the {self.plan.steps} steps of {self.folder.path}")
        if latest:
            step, state = latest
            log.info("Resuming %s after step %d of %d", folder.path, step, self.plan.steps)
            return State(**state), metrics_until(folder.path, step)
        if train.start_from:
            return train_step.start_from(find_finished(train.start_from).load().weights()), []
        if initial:
            return train_step.start_from(initial()), []
        return train_step.start(train.seed), []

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
            state_bytes = sum(array.nbytes for array in jax.tree.leaves(state))
            if jax.default_backend() == "cpu" and state_bytes > _MOST_BYTES_SAVED_BESIDE_A_STEP:
                checkpoints.wait()
                release_freed_memory()

        with metrics_log or contextlib.nullcontext(), Loop(self.plan, self._train_steps, self.corpus) as loop:
            state = self._train_steps[self.plan.number(last_line["step"])].placed(state)
            state = loop.run(state, last_line, on_line, save, wait_for_saves=checkpoints.prune)
        return state, last_line

    def _spent(self, last: Line) -> dict[str, Any]:
        spent = {
            "seed": self.config.train.seed,
            "learning_rate": self.config.train.learning_rate,
            "parameters": parameters(self.model),
            "steps": last["step"],
            "tokens": last["tokens"],
            "flops": last["flops"],
            "seconds": last["seconds"],
            "tokens_per_second": last["tokens"] / last["seconds"],
        }
        if self.config.stages:
            spent["stages"] = hosts.run_on_process_zero(lambda: self._spent_by_stage(last["step"]))
        return spent

    def _spent_by_stage(self, last_step: int) -> list[Line]:
        lines = [NOTHING_SPENT, *metrics_until(self.folder.path, last_step)]
        stages = []
        for stage in self.plan.stages:
            end = min(stage.end, last_step)
            spent = {key: lines[end][key] - lines[stage.begin][key] for key in ("tokens", "flops", "seconds")}
            stages.append({"length": stage.sequences.length, "steps": end - stage.begin} | spent)
        return stages


def _check_is_sound(earlier: RunFolder) -> None:
    """Refuses to continue a finished run from any checkpoint but its last."""
    problem = earlier.checkpoints().problem(earlier.latest_step()) if earlier.result() else None
    if problem:
        raise Damaged(f"train.continue_from: {problem}; train that run again first")

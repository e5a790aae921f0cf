"""The training loop. It starts each step before it waits for the one before, so the devices don't wait for Python."""

import concurrent.futures
import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import jax
import numpy as np

from jaxattn.data.corpus import Corpus
from jaxattn.errors import RunError
from jaxattn.layers.mixer import Phase
from jaxattn.model.batch import Batch
from jaxattn.model.loss import SOWN
from jaxattn.runtime import hosts, signals
from jaxattn.training.metrics import Line
from jaxattn.training.plan import Plan
from jaxattn.training.scores import probe_scores, progress_scores, validation_scores
from jaxattn.training.step import Metrics, State, TrainStep

log = logging.getLogger(__name__)

_FEWEST_TIMED_STEPS = 3
_MOST_TIMED_STEPS = 100


class Diverged(RunError):
    """A loss or an update is not finite."""


class Loop(contextlib.AbstractContextManager):
    """Takes a run through the steps of its plan.

    Args:
        train_steps: One for each stage of the plan.
    """

    def __init__(self, plan: Plan, train_steps: Sequence[TrainStep], corpus: Corpus) -> None:
        self._plan = plan
        self._train_steps = train_steps
        self._corpus = corpus
        self._prefetched: dict[int, Batch] = {}
        # A thread notes when each step ends, so that a slow callback doesn't count as training time.
        self._waiter = concurrent.futures.ThreadPoolExecutor(max_workers=1)
        self._last_step_ended = -math.inf

    def __exit__(self, *exception: object) -> None:
        self._waiter.shutdown(wait=False)

    def run(
        self,
        state: State,
        line: Line,
        on_line: Callable[[Line], None],
        save: Callable[[int, State], None],
        wait_for_saves: Callable[[], None],
    ) -> State:
        """Trains on from the step whose log `line` is given, and returns the last state."""
        if self._plan.stops_early_at(line):
            return state
        running = None
        with signals.defer_signals() as received_signal:
            for step in range(line["step"], self._plan.steps):
                previous = running
                state, running = self._dispatch(state, step, self._plan.stage(step).phase(step))
                if previous:
                    line = self._next_line(line, previous.result())
                    on_line(line)

                # The next step would reuse the state's memory, so whatever reads the state must come before it.
                is_stopping = hosts.all_reduce_max(received_signal())
                if is_stopping or self._plan.validates_after(step + 1) or self._plan.saves_after(step + 1):
                    line = self._next_line(line, running.result(), state)
                    on_line(line)
                    running = None
                    is_stopping = hosts.all_reduce_max(received_signal()) or self._plan.stops_early_at(line)
                    if is_stopping or self._plan.saves_after(step + 1):
                        save(step + 1, state)
                if is_stopping:
                    break

            wait_for_saves()
            signal_number = hosts.all_reduce_max(received_signal())
            if signal_number:
                log.warning(
                    "Stopped, and saved step %d of %d; the same command resumes", line["step"], self._plan.steps
                )
                raise signals.stop(signal_number)
        return state

    def seconds_a_step(self, state: State, step: int, phase: Phase, for_seconds: float) -> float:
        """Repeats one step for about so long, and returns its mean time. The state is used up."""
        state, warm_up = self._dispatch(state, step, phase)
        warm_up.result()
        state, running = self._dispatch(state, step, phase)
        seconds: list[float] = []
        while len(seconds) < _MOST_TIMED_STEPS:
            previous = running
            state, running = self._dispatch(state, step, phase)
            seconds.append(previous.result()["seconds"])
            if hosts.all_reduce_max(len(seconds) >= _FEWEST_TIMED_STEPS and sum(seconds) >= for_seconds):
                break
        running.result()
        return hosts.run_on_process_zero(lambda: statistics.fmean(seconds))

    def _dispatch(self, state: State, step: int, phase: Phase) -> tuple[State, Future[Line]]:
        """Starts a step. Returns the state after it, and what it will have measured, with its `seconds`."""
        train_step = self._train_steps[self._plan.number(step)]
        if step == self._plan.stage(step).begin:
            state = train_step.placed(state)
        batch = self._prefetched.get(step) or self._batch(step)
        learning_rate = np.float32(self._plan.learning_rate(step))
        dispatched = time.perf_counter()
        state, metrics = train_step.compiled(phase)(state, batch, learning_rate)
        measured = self._waiter.submit(self._wait_for, metrics, dispatched)
        self._prefetched = {step: batch, step + 1: self._prefetched.get(step + 1) or self._batch(step + 1)}
        return state, measured

    def _batch(self, step: int) -> Batch:
        train_step = self._train_steps[self._plan.number(step)]
        own_sequences = train_step.devices.own_sequences(train_step.batch)
        return train_step.devices.assemble(self._plan.stage(step).batch(step, own_sequences), train_step.batch)

    def _wait_for(self, metrics: Metrics, dispatched: float) -> Line:
        measured = {name: float(value) for name, value in jax.device_get(metrics).items()}
        began = max(dispatched, self._last_step_ended)
        self._last_step_ended = time.perf_counter()
        return measured | {"seconds": self._last_step_ended - began}

    def _next_line(self, last: Line, measured: Line, state: State | None = None) -> Line:
        """Returns the log's line for the step after `last`. A step that is validated needs the `state` after it."""
        step = last["step"]
        stage = self._plan.stage(step)
        token_flops = stage.token_flops(step)
        line = {
            "step": step + 1,
            "tokens": last["tokens"] + len(token_flops),
            "flops": last["flops"] + float(token_flops.sum()),
            "seconds": last["seconds"] + measured.pop("seconds"),
            **measured,
            "learning_rate": self._plan.learning_rate(step),
        }
        # What a layer sows says nothing of divergence, and JSON has no NaN.
        line = {name: value for name, value in line.items() if not name.startswith(SOWN) or math.isfinite(value)}
        _check_finite(line)
        if state and self._plan.validates_after(step + 1):
            train_step = self._train_steps[self._plan.number(step)]
            line |= validation_scores(stage.config, self._corpus, train_step, state.weights)
            _check_finite(line)
            line |= progress_scores(stage.config, self._corpus, train_step, state.weights)
            probed = probe_scores("validation", stage.config, self._corpus, train_step, state.weights)
            line |= {f"validation_{name}": value for name, value in probed.items()}
        line["phase"] = stage.phase(step)
        return line


def _check_finite(line: Line) -> None:
    if not all(math.isfinite(value) for value in line.values()):
        raise Diverged(f"the loss or the update is not finite at step {line['step']}; lower train.learning_rate")

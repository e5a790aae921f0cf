"""Trains one run, from its folder's latest checkpoint or from scratch."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxattn.cost import parameters
from jaxattn.data.corpus import Corpus
from jaxattn.devices import Devices
from jaxattn.errors import RunError
from jaxattn.evaluation.score import Scorer
from jaxattn.model import Model
from jaxattn.training.checkpoints import Checkpoints
from jaxattn.training.config import RunConfig
from jaxattn.training.folder import RunFolder, write_json
from jaxattn.training.metrics import Line, MetricsLog
from jaxattn.training.plan import make_plan
from jaxattn.training.preflight import backend_choices, span_warnings
from jaxattn.training.step import State, Stepper

log = logging.getLogger(__name__)

_CHOICE_FIELDS = ("layers", "op", "backend", "reason")


class Diverged(RunError):
    pass


class Trainer:
    """Making one checks all that can be checked; nothing is compiled or written until `run`."""

    def __init__(self, config: RunConfig, corpus: Corpus, out: Path, devices: Devices | None = None) -> None:
        self.config = config = config.for_tokenizer(corpus.tokenizer)
        self.corpus, self.folder, self.devices = corpus, RunFolder(out), devices or Devices()
        self.folder.check_resumable(config, corpus)
        self.model = Model.abstract(config)
        self.backends = backend_choices(config, self.model)
        self.plan = make_plan(self.model, config.rows(corpus.train, corpus.tokenizer), config.train)
        self.warnings = span_warnings(config, self.plan.rows)
        self._stepper = Stepper(self.model, config.train, self.plan.steps, self.devices)
        self._scorer = Scorer(self.model, self.devices, config.train.micro_batch, packed=config.train.packed)

    def run(self, on_step: Callable[[Line], None] = lambda line: None) -> dict[str, Any]:
        """Returns what `result.json` holds. A finished run is not done again."""
        if result := self.folder.result():
            return result
        for choice in self.backends:
            log.info("%s: layers %s run %s on %s (%s)", self.folder.path, *map(choice.get, _CHOICE_FIELDS))
        facts = {
            "steps": self.plan.steps,
            "dense_steps": self.plan.dense_steps,
            "devices": str(self.devices),
            "backends": self.backends,
            "versions": {name: version(name) for name in ("jaxattn", "jax", "flax", "optax", "orbax-checkpoint")},
        }
        with self.folder.claimed(self.config, self.corpus, facts):
            with contextlib.ExitStack() as stack:
                checkpoints = Checkpoints(self.folder.path / "checkpoints", self.config.train.keep_checkpoints)
                stack.callback(checkpoints.close)
                done = checkpoints.latest() or 0
                state = self._state_after(done, checkpoints)
                metrics = stack.enter_context(contextlib.closing(MetricsLog(self.folder.path, done)))
                state = self._train(state, done, checkpoints, metrics, on_step)
            result = self._result(state, metrics.last)
            write_json(self.folder.path / "result.json", result)
        return result

    def _state_after(self, step: int, checkpoints: Checkpoints) -> State:
        if step:
            log.info("Resuming %s after step %d of %d", self.folder.path, step, self.plan.steps)
            return State(**checkpoints.restore(step, **self._stepper.abstract_state()._asdict()))
        weights = Model(self.config, rngs=nnx.Rngs(self.config.train.seed)).weights()
        return jax.device_put(self._stepper.start(weights), self.devices.everywhere)

    def _train(
        self, state: State, done: int, checkpoints: Checkpoints, metrics: MetricsLog, on_step: Callable[[Line], None]
    ) -> State:
        plan, config = self.plan, self.config.train
        steps = range(done, plan.steps)
        compiled = {phase: self._stepper.lower(phase).compile() for phase in set(map(plan.phase, steps))}
        validation = self.config.rows(self.corpus.validation, self.corpus.tokenizer)
        evaluated = {math.ceil(plan.steps * part / config.evaluations) for part in range(1, config.evaluations + 1)}
        batches = map(plan.batch, steps)
        upcoming = next(batches, None)

        for step in steps:
            assert upcoming
            (batch, flops), began = upcoming, time.perf_counter()
            state, measured = compiled[plan.phase(step)](state, self.devices.shard(batch, self._stepper.rows))
            upcoming = next(batches, None)  # read while the device works
            measured = {name: float(value) for name, value in jax.device_get(measured).items()}
            if not all(map(math.isfinite, measured.values())):
                raise Diverged(f"the loss or its gradient is not finite at step {step + 1}; lower train.learning_rate")

            spent = {"step": 1, "tokens": batch.tokens, "flops": flops, "seconds": time.perf_counter() - began}
            line = {name: metrics.last[name] + amount for name, amount in spent.items()} | measured
            line["phase"] = plan.phase(step)
            if line["step"] in evaluated:
                score = self._scorer(state.weights, validation, config.eval_tokens)
                line |= {"validation_loss": score.loss, "validation_bits_per_byte": score.bits_per_byte}
            metrics.write(line)
            if line["step"] % config.checkpoint_every == 0 or line["step"] == plan.steps:
                metrics.sync()
                checkpoints.save(line["step"], **state._asdict())
            on_step(line)
        return state

    def _result(self, state: State, last: Line) -> dict[str, Any]:
        test = self.config.rows(self.corpus.test, self.corpus.tokenizer)
        score = self._scorer(state.weights, test, self.config.train.eval_tokens)
        return {
            "seed": self.config.train.seed,
            "learning_rate": self.config.train.learning_rate,
            "parameters": parameters(self.model),
            "steps": last["step"],
            "tokens": last["tokens"],
            "flops": last["flops"],
            "seconds": last["seconds"],
            "tokens_per_second": last["tokens"] / last["seconds"],
            "loss": score.loss,
            "bits_per_byte": score.bits_per_byte,
            "validation_bits_per_byte": last["validation_bits_per_byte"],
        }

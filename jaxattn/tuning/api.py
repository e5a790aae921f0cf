"""The wide search of `jaxattn tune`: every backend and option, for the op calls of whole models."""

import functools
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from jaxattn.ablation.config import is_ablation, read_ablation
from jaxattn.config.presets import Config, Overrides
from jaxattn.config.run import RunConfig, read_run_config
from jaxattn.errors import InputError, RunError
from jaxattn.layers.mixer import MIXERS
from jaxattn.ops import record
from jaxattn.ops.backends import Choice
from jaxattn.ops.record import Candidate
from jaxattn.runtime import hosts, terminal
from jaxattn.runtime.schema import Section
from jaxattn.training import memory
from jaxattn.tuning.isolation import Chip, Row, in_turn
from jaxattn.tuning.session import calls_to_tune, recording_tuner

log = logging.getLogger(__name__)

_USUAL_VOCABULARY = 32_000
_SHOWN = "backend", "options", "seconds", "problem", "wrong"


class _Limits(Section):
    compile_limit: float = Field(ge=1)
    run_limit: float = Field(ge=1)


@terminal.logs_shown()
def tune(
    config: Config = "default",
    overrides: Overrides = None,
    *,
    again: bool = False,
    compile_limit: float = 300,
    run_limit: float = 60,
) -> list[dict[str, Any]]:
    """Checks and times every backend and tile size for a model's ops on this chip. From then on, `auto` takes the best.

    Each candidate runs in a process of its own, unless this one holds the device and has left no room on it.

    Args:
        config: The name of an architecture or an ablation, the path of a YAML file, or a dict.
        overrides: Laid over the config. Nested, or with dotted keys, as in `{"train.length": 8192}`.
        again: Also try the candidates that have a record.
        compile_limit: The seconds that a candidate may take to compile.
        run_limit: The seconds that it may take to run once, or to be timed.

    Returns:
        For each candidate: its `op`, `call`, `backend`, `options`, `ok`, `problem`, `wrong`, `seconds` and `chosen`.

    Raises:
        RunError: A candidate that ran in this process has left the device unusable.
    """
    limits = _Limits.parse({"compile_limit": compile_limit, "run_limit": run_limit}).model_dump()
    if is_ablation(config):
        configs = read_ablation(config, overrides).run_configs
    else:
        configs = [read_run_config(config, overrides)]
    chip, choices = survey([each.on_any_device() for each in configs])
    with recording_tuner(chip, choices, again=again, **limits) as tuner:
        tuner.search()
    log.info("The record for %s is in %s", chip.setting["chip"], record.folder_of(chip.setting))

    rows = []
    for choice, candidates in zip(choices, tuner.candidates, strict=True):
        best = record.best(candidates, untuned=Candidate(choice.backend, choice.options).label)
        for candidate in candidates:
            row = {"op": choice.op, "call": choice.call} | {name: getattr(candidate, name) for name in _SHOWN}
            rows.append(row | {"ok": bool(candidate.ok), "chosen": bool(candidate.ok) and candidate is best})
    return rows


def survey(configs: Sequence[RunConfig]) -> tuple[Chip, list[Choice]]:
    """Finds the chip and the calls to tune. If the devices are still free, another process looks, and they stay so."""
    if hosts.devices_are_open():
        row = next(_trace(configs, set()))
    else:
        configs = [part for part in map(_importable_part, configs) if part]
        modules = {MIXERS[config.mixer(name).kind].__module__ for config in configs for name in config.mixers}
        (row,) = in_turn([functools.partial(_trace, configs, modules)], 1, 600, 600)
    if "refused" in row:
        raise InputError(row["refused"])
    if "problem" in row:
        raise RunError(f"the model's op calls could not be found: {row['problem']}")
    return row["chip"], row["choices"]


def _importable_part(config: RunConfig) -> RunConfig | None:
    """Leaves out the mixers that a script, a notebook or a function defines, which another process can't import."""
    mixers = {}
    for name, values in config.mixers.items():
        mixer = MIXERS[values["kind"]]
        has_file = mixer.__module__ != "__main__" and hasattr(sys.modules.get(mixer.__module__), "__file__")
        if has_file and "<locals>" not in mixer.__qualname__:
            mixers[name] = values
        else:
            log.info("The ops of %s are not tuned, since it is not in a module that can be imported", mixer.__name__)
    pattern = [name for name in config.pattern if name in mixers]
    return config.replace(mixers=mixers, pattern=pattern) if pattern else None


def _trace(configs: Sequence[RunConfig], modules: set[str]) -> Iterator[Row]:
    for module in modules:  # a plugin's mixers
        importlib.import_module(module)
    try:
        choices = calls_to_tune([_as_it_would_train(config) for config in configs])
    except InputError as error:
        yield {"refused": str(error)}
    else:
        yield {"chip": Chip.here(), "choices": choices}


def _as_it_would_train(config: RunConfig) -> RunConfig:
    """Fits the run to this machine's memory, which decides its micro-batch."""
    if config.model.vocab_size is None:
        # Asking the tokenizer could mean training it, on text that needn't be here.
        config = config.with_vocab_size(256 if config.data.tokenizer == "bytes" else _USUAL_VOCABULARY)
    return memory.fitted_here(config, quiet=True)

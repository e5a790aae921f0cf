"""Before a run on a GPU or a TPU, proves one good kernel for each of its op calls."""

import logging
import math
from collections.abc import Callable, Sequence

import jax

from jaxattn.errors import InputError
from jaxattn.ops import record
from jaxattn.ops.backends import Choice
from jaxattn.ops.record import Verdicts
from jaxattn.runtime import hosts
from jaxattn.training.forecast import Work
from jaxattn.tuning.isolation import Chip, threads_at_once
from jaxattn.tuning.session import calls_to_tune, recorded_candidates, recording_tuner
from jaxattn.tuning.tuner import Tuner

log = logging.getLogger(__name__)

# About what `benchmarks.first_run` measures for the builds of one check, on one CPU.
SECONDS_A_CHECK = 40


def check_kernels(work_left: Callable[[], Work]) -> Verdicts:
    """Returns what is then known of the run's calls. All hosts call it; the first checks, and the others wait."""
    if not _is_on_an_accelerator():
        return {}
    return hosts.run_on_process_zero(lambda: _check_kernels(work_left()))


def _is_on_an_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _check_kernels(work: Work) -> Verdicts:
    try:
        return prove_kernels(Chip.here(), calls_to_tune(work.configs), work.seconds)
    except (InputError, OSError) as error:  # without checked kernels a run is only slower
        log.warning("the kernels were not checked: %s", error)
        return {}


def prove_kernels(chip: Chip, choices: Sequence[Choice], run_seconds: float = math.inf) -> Verdicts:
    """Checks what is due, unless the run would end sooner. It never goes on for longer than the run would."""
    plan = Tuner(chip, recorded_candidates(chip, choices))
    due = plan.due_checks() or plan.due_timings()
    if not due:
        return {}
    seconds = SECONDS_A_CHECK * math.ceil(len(due) / (chip.jobs_at_once() or threads_at_once()))
    if run_seconds < seconds:
        log.info("The kernels are not checked, since this run would end sooner; jaxattn tune checks them")
        return {}

    log.info("Checking the kernels on this %s, once, in about %d s; --no-tune skips it", chip.setting["chip"], seconds)
    with recording_tuner(chip, choices, seconds=run_seconds) as tuner:
        tuner.prove_likeliest()
    verdicts: Verdicts = {}
    for choice, candidates in zip(choices, tuner.candidates, strict=True):
        verdicts.setdefault(record.key_of(choice.call), []).extend(each._asdict() for each in candidates)
        for candidate in candidates:
            if candidate.ok is False:
                log.warning("%s on %s won't be used: %s", choice.op, candidate.label, candidate.problem)
            elif candidate.ok is None and candidate.problem:
                log.warning("%s on %s is left for the next start: %s", choice.op, candidate.label, candidate.problem)
    return verdicts

"""Joins a tuner to the user's cache: it starts from this chip's record, and adds each outcome to that as it comes."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from filelock import FileLock

from jaxattn.config.run import RunConfig
from jaxattn.model.decoder import Model
from jaxattn.ops import record
from jaxattn.ops.backends import Choice
from jaxattn.ops.record import Candidate, Description
from jaxattn.runtime import terminal
from jaxattn.runtime.compilation_cache import kept_on_disk
from jaxattn.training.preflight import op_calls, sequences_on_a_device
from jaxattn.tuning.isolation import Chip
from jaxattn.tuning.tuner import Tuner

log = logging.getLogger(__name__)


def calls_to_tune(configs: Sequence[RunConfig]) -> list[Choice]:
    """Traces the calls that these runs leave to `auto`, on one device's share of a micro-batch, as if none was tuned.

    One call stands for all that have its verdict and its candidates.
    """
    calls: dict[tuple[str, ...], Choice] = {}
    for config in configs:
        for stage in config.stage_configs:
            with record.pinned({}):
                by_mixer = op_calls(stage, Model.abstract(stage), sequences_on_a_device(stage, jax.device_count()))
            for choice in itertools.chain(*by_mixer.values()):
                if choice.candidates:
                    calls[record.key_of(choice.call), *(each.label for each in choice.candidates)] = choice
    return list(calls.values())


def recorded_candidates(chip: Chip, choices: Sequence[Choice]) -> list[tuple[Description, list[Candidate]]]:
    """Pairs each call with its candidates, as the record knows them."""
    folder = record.folder_of(chip.setting)
    return [
        (choice.call, record.with_outcomes(choice.candidates, record.read(folder, record.key_of(choice.call)) or []))
        for choice in choices
    ]


@contextlib.contextmanager
def recording_tuner(chip: Chip, choices: Sequence[Choice], *, again: bool = False, **limits: Any) -> Iterator[Tuner]:
    """Gives a tuner once no other is at work, since two would spoil each other's timings.

    With `again`, it starts as if there were no record. If the record can't be written, the tuner still has it all.
    """
    folder = record.folder_of(chip.setting)
    done = 0

    def on_outcome(call: Description, candidate: Candidate) -> None:
        nonlocal done
        done += 1
        progress.update(done, None, f"{call['op']} on {candidate.label}: {candidate.outcome}")
        if candidate.ok is None:  # nothing was learned, so an earlier verdict stands
            return
        others = [each for each in record.read(folder, record.key_of(call)) or [] if each.label != candidate.label]
        try:
            record.write(folder, call, [*others, candidate])
        except OSError as error:
            log.warning("the verdict on %s was not kept: %s", call["op"], error)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(folder / ".lock"))
        stack.enter_context(kept_on_disk())
        progress = stack.enter_context(terminal.Progress("tuning"))
        calls = [(each.call, each.candidates) for each in choices] if again else recorded_candidates(chip, choices)
        yield Tuner(chip, calls, on_outcome=on_outcome, **limits)

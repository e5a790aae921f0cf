"""Checks and times the candidates for some op calls. A first run proves one kernel a call, and a search tries all."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxattn.errors import RunError
from jaxattn.ops import record
from jaxattn.ops.record import Candidate, Description
from jaxattn.runtime import hosts
from jaxattn.tuning import trials
from jaxattn.tuning.isolation import Chip, Job, Row, as_compiled, in_turn, threads_at_once


class Entrant(NamedTuple):
    """One candidate for one call."""

    call: Description
    candidate: Candidate


class DeviceLost(RunError):
    """A kernel that was checked in this process has left the device unusable."""


class Tuner:
    """Holds what is known of each call's candidates, which come likeliest winner first, and adds to it.

    Args:
        calls: Each call with its candidates. A candidate is tried once for all the calls that share a verdict.
        compile_limit: The seconds that a build may take, or a run of the reference.
        run_limit: The seconds after which a candidate counts as hanging.
        seconds: After this long, nothing more is tried.
        on_outcome: Is told of each check and each timing as it ends.
    """

    def __init__(
        self,
        chip: Chip,
        calls: Sequence[tuple[Description, Sequence[Candidate]]],
        *,
        compile_limit: float = 300,
        run_limit: float = 60,
        seconds: float = math.inf,
        on_outcome: Callable[[Description, Candidate], None] = lambda call, candidate: None,
    ) -> None:
        self._chip = chip
        self._limits = compile_limit, run_limit, time.monotonic() + seconds
        self._on_outcome = on_outcome
        self._calls = [call for call, _ in calls]
        self.candidates = [list(candidates) for _, candidates in calls]

    def prove_likeliest(self) -> None:
        """Checks each backend's likeliest kernel, and the next if that fails. Times them only where several pass."""
        while self.due_checks():
            self._check(self.due_checks())
        self._time(self.due_timings())

    def due_checks(self) -> list[Entrant]:
        """Lists what a first run has still to check. Every call gets its first kernel before any gets a rival."""
        return self._by_rank(lambda candidates: _untried(_contenders(candidates)))

    def due_timings(self) -> list[Entrant]:
        """Lists the kernels that have passed and have a rival, unless all those of their call have been timed."""
        return self._by_rank(_rivals_to_time)

    def search(self) -> None:
        """Checks and times every candidate that hasn't been.

        The kernels that a first run would take come first, so that a search which is cut short has their times.
        """
        self._check(self.due_checks())
        self._time(self._by_rank(_untimed))
        self._check(self._by_rank(_untried))
        self._time(self._by_rank(_untimed))

    def _by_rank(self, select: Callable[[list[Candidate]], list[Candidate]]) -> list[Entrant]:
        """Lists the first that `select` gives for each call, then the second of each, and so on."""
        entrants_by_rank = defaultdict(list)
        for call, candidates in zip(self._calls, self.candidates, strict=True):
            for rank, candidate in enumerate(select(candidates)):
                entrants_by_rank[rank].append(Entrant(call, candidate))
        distinct: dict[tuple[str, str], Entrant] = {}
        for rank in sorted(entrants_by_rank):
            for entrant in entrants_by_rank[rank]:
                distinct.setdefault((record.key_of(entrant.call), entrant.candidate.label), entrant)
        return list(distinct.values())

    def _check(self, entrants: list[Entrant]) -> None:
        self._run(trials.check, as_compiled, entrants)

    def _time(self, entrants: list[Entrant]) -> None:
        def numbered(*arguments: Any, **keywords: Any) -> Iterator[tuple[int, Row]]:
            return enumerate(in_turn(*arguments, **keywords))

        self._run(trials.timing, numbered, entrants)

    def _run(self, trial: Callable[..., Iterator[Row]], schedule: Callable, entrants: list[Entrant]) -> None:
        """Runs the trials in other processes. Those that find no room on the device then run in this one."""

        def jobs(entrants: list[Entrant]) -> list[Job]:
            return [functools.partial(trial, call, candidate, self._chip) for call, candidate in entrants]

        children = self._chip.jobs_at_once()
        if children:
            for_this_process = []
            for number, row in schedule(jobs(entrants), children, *self._limits):
                if "no_room" in row and hosts.devices_are_open():
                    for_this_process.append(entrants[number])
                else:
                    self.note(entrants[number], row)
        else:
            for_this_process = entrants
        for number, row in schedule(jobs(for_this_process), threads_at_once(), *self._limits, in_threads=True):
            self.note(for_this_process[number], row)
            if "hung" in row or ("problem" in row and not _device_works()):
                call, candidate = for_this_process[number]
                raise DeviceLost(
                    f"{call['op']} on {candidate.label} has left the device unusable ({row['problem']}); "
                    "start again in a new process, which won't use that kernel"
                )

    def note(self, entrant: Entrant, row: Row) -> None:
        """Takes in the outcome of a trial."""
        candidate = _with_outcome(entrant, row)
        for number, call in enumerate(self._calls):
            if record.key_of(call) == record.key_of(entrant.call):
                self.candidates[number] = record.with_outcomes(self.candidates[number], [candidate])
        self._on_outcome(entrant.call, candidate)


def _contenders(candidates: list[Candidate]) -> list[Candidate]:
    """Returns the likeliest option of each backend that hasn't failed. `xla` is no rival to a kernel that is right."""
    by_backend: dict[str, Candidate] = {}
    for candidate in candidates:
        if candidate.backend != "xla" and candidate.ok is not False:
            by_backend.setdefault(candidate.backend, candidate)
    return list(by_backend.values())


def _untried(candidates: list[Candidate]) -> list[Candidate]:
    # An attempt that said nothing of the kernel leaves only a problem, which the record doesn't keep.
    return [candidate for candidate in candidates if candidate.ok is None and candidate.problem is None]


def _untimed(candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.ok and not candidate.seconds]


def _rivals_to_time(candidates: list[Candidate]) -> list[Candidate]:
    passed = [candidate for candidate in _contenders(candidates) if candidate.ok]
    if len(passed) > 1 and _untimed(passed):
        return passed
    return []


def _with_outcome(entrant: Entrant, row: Row) -> Candidate:
    call, candidate = entrant
    if "inconclusive" in row:
        return candidate._replace(problem=row["problem"])
    if "problem" in row:
        return candidate._replace(ok=False, seconds=None, problem=row["problem"], wrong="wrong" in row)
    return candidate._replace(ok=True, problem=None, seconds=row.get("seconds"), timed_size=record.size_of(call))


def _device_works() -> bool:
    """Says whether the device still computes. After a fault on a GPU it doesn't, and others would be blamed."""
    try:
        return int(jax.device_put(1) + 1) == 2
    except jax.errors.JaxRuntimeError:
        return False

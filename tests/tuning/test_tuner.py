"""What a tuner tries, and what becomes of real candidates. No time is asserted, but for one that sleeps."""

import signal
import threading

import pytest

from jaxattn.ops import record
from jaxattn.ops.record import Candidate
from jaxattn.tuning import trials, tuner
from jaxattn.tuning.isolation import Chip
from jaxattn.tuning.tuner import DeviceLost, Tuner
from tests.tuning import planted
from tests.tuning.calls import ATTENTION, CALLS

KERNEL, OTHER_TILE = Candidate("mosaic_gpu", {"tile": 128}), Candidate("mosaic_gpu", {"tile": 64})
CUDNN, XLA = Candidate("cudnn", {}), Candidate("xla", {})


def proved(candidates, **limits):
    one = Tuner(Chip.here(), [(ATTENTION, candidates)], **limits)
    one.prove_likeliest()
    return one.candidates[0]


def test_a_kernel_without_a_rival_is_checked_and_nothing_is_timed(pretended):
    assert [each.ok for each in proved([KERNEL, OTHER_TILE, XLA])] == [True, None, None]
    assert pretended.checked == [("attention", KERNEL.label)] and not pretended.timed


def test_rivals_are_timed_once_and_the_faster_is_best(pretended):
    pretended.seconds["cudnn"] = 0.5
    found = proved([KERNEL, OTHER_TILE, CUDNN, XLA])
    assert record.best(found, "xla").backend == "cudnn" and proved(found) == found
    assert sorted(pretended.checked) == sorted(pretended.timed) == [("attention", "cudnn"), ("attention", KERNEL.label)]


def test_every_call_gets_a_kernel_before_any_gets_a_rival():
    calls = [(ATTENTION, [KERNEL, CUDNN, XLA]), (CALLS["delta"], [KERNEL, XLA]), (CALLS["linear"], [XLA])]
    due = [(call["op"], candidate.backend) for call, candidate in Tuner(Chip.here(), calls).due_checks()]
    assert due == [("attention", "mosaic_gpu"), ("delta_rule", "mosaic_gpu"), ("attention", "cudnn")]


def test_a_record_of_xla_leaves_the_kernel_due(pretended):
    found = proved([KERNEL, XLA._replace(ok=True, seconds=1.0)])
    assert record.best(found, "xla").backend == "mosaic_gpu"


def test_the_next_option_is_tried_after_a_failure_but_not_after_a_lack_of_memory(pretended):
    pretended.failures[KERNEL.label] = RuntimeError("no such layout")
    assert [each.ok for each in proved([KERNEL, OTHER_TILE, XLA])] == [False, True, None]
    pretended.failures[KERNEL.label] = MemoryError()
    assert [each.ok for each in proved([KERNEL, OTHER_TILE, XLA])] == [None, None, None]


def test_what_the_deadline_cuts_off_has_not_failed():
    kernel, _ = proved([KERNEL, XLA], seconds=0.01)
    assert (kernel.ok, kernel.problem) == (None, "the time ran out")


def test_a_kernel_that_hangs_in_this_process_is_recorded_and_stops_it(pretended, monkeypatch):
    released, outcomes = threading.Event(), []

    def hang(*_):
        yield {}
        released.wait()

    monkeypatch.setattr(trials, "check", hang)
    with pytest.raises(DeviceLost, match="attention on mosaic_gpu tile=128 has left the device unusable"):
        proved([KERNEL, XLA], run_limit=0.1, on_outcome=lambda call, candidate: outcomes.append(candidate))
    released.set()
    assert outcomes == [KERNEL._replace(ok=False, problem="stopped after 0.1 s of running")]


def test_a_fault_of_the_device_is_blamed_on_one_kernel_alone(pretended, monkeypatch):
    monkeypatch.setattr(tuner, "_device_works", lambda: False)
    pretended.failures = dict.fromkeys([KERNEL.label, "cudnn"], RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS"))
    outcomes = []
    with pytest.raises(DeviceLost):
        proved([KERNEL, CUDNN, XLA], on_outcome=lambda call, candidate: outcomes.append(candidate.ok))
    assert outcomes == [False]


@pytest.mark.slow
def test_only_a_candidates_own_fault_is_held_against_it(monkeypatch):
    planted.plant(monkeypatch.setattr)
    monkeypatch.setattr(trials, "check", planted.check_with_faults)
    monkeypatch.setattr(trials, "timing", planted.timing_with_faults)
    call = ATTENTION | {"batch": 1, "length": 700, "keys": 700, "window": 8}
    search = Tuner(Chip.here(), [(call, [Candidate("xla", each) for each in planted.FAULTS])], run_limit=6)
    search.search()
    (found,) = search.candidates
    wrong, wrong_when_long, slow, crashing, hanging, killed, full_disk, no_memory, in_this_process = found

    assert wrong.problem == "at 608 tokens, its gradient for k differs by 0.01" and wrong.wrong
    assert wrong_when_long.problem.startswith("at 700 tokens, its") and wrong_when_long.wrong
    assert crashing.problem == f"crashed while running: {signal.strsignal(signal.SIGSEGV)}"
    assert hanging.problem == "stopped after 6 s of running"
    assert {(each.ok, each.seconds) for each in (wrong, wrong_when_long, crashing, hanging)} == {(False, None)}
    assert [each.ok for each in (killed, full_disk, no_memory)] == [None] * 3
    assert slow.ok and slow.seconds > 0.3 and record.best(found, "xla") == in_this_process

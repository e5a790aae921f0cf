"""Jobs in processes or threads of their own, and whose fault it is when one fails."""

import errno
import functools
import os
import subprocess
import sys
import time

import jax
import psutil
import pytest

from jaxattn.runtime import hosts
from jaxattn.tuning.isolation import RUNNING, Chip, as_compiled, in_turn
from tests.training.tiny import ROOT, wait_until


def meet_then_die(folder, name, other):
    (folder / name).write_text(str(os.getpid()))
    while not (folder / other).exists():
        time.sleep(0.05)
    yield {}
    for event in ("begins", "ends"):
        with (folder / "log").open("a") as log:
            print(name, event, file=log)
        time.sleep(0.2)
    yield {"found": name}
    os._exit(3)


@pytest.mark.slow
def test_jobs_compile_together_run_alone_and_keep_what_they_found(tmp_path):
    jobs = [functools.partial(meet_then_die, tmp_path, *names) for names in ("ab", "ba")]
    rows = list(in_turn(jobs, 2, 200, 60))
    assert rows == [{"found": name, "problem": "crashed while running: status 3"} for name in "ab"]
    assert (tmp_path / "log").read_text().splitlines() == ["a begins", "a ends", "b begins", "b ends"]


def compile_until(path):
    while not path.exists():
        time.sleep(0.01)
    yield {}


def touch_in_turn(path):
    yield {}
    path.touch()


def test_a_job_runs_as_soon_as_it_has_compiled_and_frees_its_place(tmp_path):
    """The first can't finish compiling until the third has run, which has to wait for the second's place."""
    jobs = [functools.partial(compile_until, tmp_path / "c")]
    jobs += [functools.partial(touch_in_turn, tmp_path / name) for name in "bc"]
    assert list(as_compiled(jobs, 2, 200, 60, in_threads=True)) == [(1, {}), (2, {}), (0, {})]


def test_a_slow_build_and_the_deadline_say_nothing_of_a_kernel(tmp_path):
    jobs = [functools.partial(compile_until, tmp_path / "late")] * 2
    slow = {"problem": "stopped after 1 s of compiling", "inconclusive": True}
    assert list(as_compiled(jobs[:1], 1, 1, 60, in_threads=True)) == [(0, slow)]
    late = {"problem": "the time ran out", "inconclusive": True}
    assert list(as_compiled(jobs, 1, 200, 60, time.monotonic() + 0.1)) == [(0, late), (1, late)]
    (tmp_path / "late").touch()


def fail(doing, error):
    yield {}
    yield {"doing": doing}
    raise error


@pytest.mark.parametrize(
    ("doing", "error", "marks"),
    [
        (RUNNING, RuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS"), set()),
        (RUNNING, RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"), set()),
        (RUNNING, RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes"), {"inconclusive", "no_room"}),
        (RUNNING, RuntimeError("INTERNAL: load failed: CUDA_ERROR_OUT_OF_MEMORY"), {"inconclusive", "no_room"}),
        (RUNNING, RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), {"inconclusive", "no_room"}),
        (RUNNING, RuntimeError("RESOURCE_EXHAUSTED: tempfile-1; No space left on device"), {"inconclusive"}),
        (RUNNING, OSError(errno.EDQUOT, "over the limit"), {"inconclusive"}),
        (RUNNING, MemoryError(), {"inconclusive"}),
        ("running the reference", RuntimeError("anything"), {"inconclusive"}),
        ("opening the chip", RuntimeError("the device is busy"), {"inconclusive", "no_room"}),
    ],
)
def test_only_the_kernels_own_failure_is_conclusive(doing, error, marks):
    (row,) = in_turn([functools.partial(fail, doing, error)], 1, 200, 200, in_threads=True)
    assert row.keys() == {"problem", *marks}


def test_a_job_that_gets_another_chip_checks_nothing():
    elsewhere = Chip("gpu", 9.0, Chip.here().setting | {"chip": "H100"})
    (row,) = in_turn([elsewhere.opened], 1, 200, 200, in_threads=True)
    assert row["inconclusive"] and row["problem"].endswith("not the H100")


def test_children_are_counted_by_the_usable_cpus_and_by_the_room_on_the_device(monkeypatch):
    def children(platform, gibibytes_taken=None):
        memory = {"bytes_limit": 60 << 30, "pool_bytes": (gibibytes_taken or 0) << 30}
        monkeypatch.setattr(hosts, "devices_are_open", lambda: gibibytes_taken is not None)
        monkeypatch.setattr(jax, "local_devices", lambda: [type("Card", (), {"memory_stats": lambda: memory})])
        return Chip(platform, None, {}).jobs_at_once()

    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(12)), raising=False)
    assert [children("gpu"), children("gpu", 0), children("gpu", 60)] == [12, 12, 10]
    assert [children("tpu"), children("tpu", 0)] == [1, 0]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.99")
    assert children("gpu", 60) == 0


@pytest.mark.slow
def test_a_hanging_job_ends_with_a_parent_that_is_killed(tmp_path):
    code = f"""
import functools, pathlib, {__name__} as here
list(here.in_turn([functools.partial(here.meet_then_die, pathlib.Path({str(tmp_path)!r}), "a", "nobody")], 1, 900, 9))
"""
    parent = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT)
    wait_until(lambda: (tmp_path / "a").exists() and (tmp_path / "a").read_text(), parent)
    job = psutil.Process(int((tmp_path / "a").read_text()))
    parent.kill()
    parent.wait()
    wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)

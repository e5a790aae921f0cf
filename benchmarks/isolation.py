"""Runs each job in a process of its own, so that a hang or a crash costs only that job.

A job is a generator function that can be pickled. Up to its first `yield` it compiles, side by side with others. After
that it has the machine to itself, and what it yields is gathered into its row.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax

from benchmarks import timing
from jaxattn.ops.backends import compute_capability

Row = dict[str, Any]
Job = Callable[[], Iterator[Row]]

_MOST_AT_ONCE = 16  # each holds its inputs and a context in the GPU's memory
_processes = multiprocessing.get_context("spawn")  # JAX doesn't survive a fork


class Chip(NamedTuple):
    platform: str
    compute_capability: float | None
    setting: dict[str, str]

    def jobs_at_once(self) -> int:
        """Only one process can hold a TPU."""
        return 1 if self.platform == "tpu" else min(os.cpu_count() or 1, _MOST_AT_ONCE)


def _chip() -> Chip:
    return Chip(jax.default_backend(), compute_capability(), timing.setting())


def find_chip() -> Chip:
    """Asks another process, which leaves the chip free for the jobs."""
    with ProcessPoolExecutor(1, _processes) as pool:
        return pool.submit(_chip).result()


def _serve(job: Job, parent: Connection) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leaves room for the other jobs, and for PyTorch
    try:
        steps = job()
        parent.send(next(steps))
        parent.recv()
        for found in steps:
            parent.send(found)
    except Exception as error:  # a peer may raise anything
        parent.send({"problem": timing.first_line(error)})
    parent.send(None)


class _Worker:
    def __init__(self, job: Job) -> None:
        self.row: Row = {}
        self.pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_serve, args=(job, theirs))
        self.process.start()
        theirs.close()  # or its death wouldn't close the pipe

    def hear(self, doing: str, limit: float, since: float) -> bool:
        """Adds its next message to the row. Stops it, and gives False, if it has no more to say."""
        try:
            if not self.pipe.poll(max(since + limit - time.monotonic(), 0)):
                self.row["problem"] = f"stopped after {limit:g} s of {doing}"
            elif (found := self.pipe.recv()) is not None:
                self.row |= found
                if "problem" not in found:
                    return True
        except (EOFError, ConnectionError):
            self.process.join(limit)
            code = self.process.exitcode or 0
            self.row["problem"] = f"crashed while {doing}: {signal.strsignal(-code) if code < 0 else f'status {code}'}"
        self.stop()
        return False

    def finish(self, limit: float) -> None:
        with contextlib.suppress(ConnectionError):  # it died while it waited, which `hear` reports
            self.pipe.send("your turn")
        while self.hear("running", limit, time.monotonic()):
            pass

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def in_turn(jobs: Iterable[Job], at_once: int, compile_limit: float, run_limit: float) -> Iterator[Row]:
    """Each job's row, in order. That of one that raised, hung or crashed has a `problem` beside what it had found."""
    for batch in itertools.batched(jobs, at_once):
        workers, began = list(map(_Worker, batch)), time.monotonic()
        try:
            compiled = [worker.hear("compiling", compile_limit, began) for worker in workers]
            for worker, ready in zip(workers, compiled, strict=True):
                if ready:
                    worker.finish(run_limit)
                yield worker.row
        finally:
            for worker in workers:
                worker.stop()

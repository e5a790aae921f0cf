"""Runs jobs side by side, each in a process of its own, so that a hang or a crash costs only that job.

A job is a generator function that can be pickled. What it yields is gathered into its row. Up to its first result it
compiles, beside other jobs. Then it waits for its turn, and runs alone.

A job may also yield `{"doing": ...}`, which is no result. While it does anything but `COMPILING` or `RUNNING`, what
goes wrong is not the fault of the kernel that it is about.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from typing import Any, NamedTuple

import jax

from jaxattn.errors import RunError, found_no_room_on_device, is_out_of_disk
from jaxattn.ops import record
from jaxattn.ops.hardware import compute_capability
from jaxattn.runtime import hosts

# A job that fails gets a `problem`. It is `inconclusive` if that says nothing of the kernel, and has `no_room` if a
# process that held more of the device might have done it.
Row = dict[str, Any]
Job = Callable[[], Iterator[Row]]

COMPILING = "compiling"
RUNNING = "running"
_OPENING = "opening the chip"

_MOST_AT_ONCE = 16
_BYTES_A_CHILD = 2 << 30  # of a GPU, for its context and for what the compiler tries out
_processes = multiprocessing.get_context("spawn")  # JAX doesn't survive a fork
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # leaves room for the other jobs
    # One chip of a TPU. Otherwise the process would wait for the slice's other hosts.
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_VISIBLE_CHIPS": "0",
}
_INHERITED_SETTINGS = "jax_enable_compilation_cache", "jax_compilation_cache_dir", "jax_compilation_cache_max_size"
# These come from outside a process. SIGKILL is how Linux ends one when the host runs out of memory.
_OUTSIDE_SIGNALS = "SIGKILL", "SIGTERM", "SIGHUP", "SIGXCPU", "SIGXFSZ"


class Chip(NamedTuple):
    """The device that kernels are checked on."""

    platform: str
    compute_capability: float | None
    setting: dict[str, str]
    card: int = 0  # which of the host's GPUs it is

    @classmethod
    def here(cls) -> "Chip":
        card = jax.local_devices()[0].local_hardware_id or 0
        return cls(jax.default_backend(), compute_capability(), record.setting(), card)

    def opened(self) -> Iterator[Row]:
        """Opens this one card in a job's process. JAX may fall back to the CPU, which would check nothing."""
        yield {"doing": _OPENING}
        if not hosts.devices_are_open():
            jax.config.update("jax_cuda_visible_devices", str(self.card))
        if record.setting() != self.setting:
            raise RunError(f"the job got a {record.setting()['chip']}, not the {self.setting['chip']}")
        yield {"doing": "drawing the inputs"}

    def jobs_at_once(self) -> int:
        """Counts the processes that can work on the chip beside this one. Only one can hold a TPU."""
        if multiprocessing.current_process().daemon:  # a pool's worker may not start any
            return 0
        if self.platform == "tpu":
            return 0 if hosts.devices_are_open() else 1
        if self.platform == "gpu" and hosts.devices_are_open():
            return min(threads_at_once(), _unreserved_bytes() // _BYTES_A_CHILD)
        return threads_at_once()


def threads_at_once() -> int:
    return min(hosts.usable_cpus(), _MOST_AT_ONCE)


def _unreserved_bytes() -> int:
    """Estimates what this process has left of its GPU. JAX tells only of the share that it may take."""
    memory = jax.local_devices()[0].memory_stats() or {}
    users_share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    share = float(users_share or 0.75)
    limit = memory.get("bytes_limit", 0)
    total = int(limit / share)
    reserved = memory.get("pool_bytes", limit)
    return max(total - reserved, 0)


def _chip() -> Iterator[Row]:
    yield {"chip": Chip.here()}


def find_chip(limit: float = 120) -> Chip:
    """Asks another process, which leaves the chip free for the jobs."""
    (row,) = in_turn([_chip], 1, limit, limit)
    if "problem" in row:
        raise RunError(f"JAX could not open a device: {row['problem']}")
    return row["chip"]


def as_compiled(
    jobs: Iterable[Job],
    at_once: int,
    compile_limit: float,
    run_limit: float,
    deadline: float = math.inf,
    *,
    in_threads: bool = False,
) -> Iterator[tuple[int, Row]]:
    """Runs each job as soon as it has compiled, and yields its number and its row.

    `deadline` is a reading of `time.monotonic`. With `in_threads`, the jobs stay in this process, which then shares
    their crashes.
    """
    waiting = list(enumerate(jobs))
    workers: dict[int, _Worker] = {}
    with contextlib.ExitStack() as stack:
        while waiting or workers:
            while waiting and len(workers) < at_once:
                number, job = waiting.pop(0)
                workers[number] = stack.enter_context(_Worker(job, compile_limit, run_limit, deadline, in_threads))
            patience = min(worker.seconds_left for worker in workers.values())
            connection.wait([worker.pipe for worker in workers.values()], patience)
            for number, worker in list(workers.items()):
                while worker.is_compiling and (worker.pipe.poll() or not worker.seconds_left):
                    worker.listen()
                if not worker.is_compiling:
                    yield number, workers.pop(number).finish()


def in_turn(
    jobs: Iterable[Job],
    at_once: int,
    compile_limit: float,
    run_limit: float,
    deadline: float = math.inf,
    *,
    in_threads: bool = False,
) -> Iterator[Row]:
    """Yields each job's row, in order. It suits timings, since no job runs while another compiles."""
    for batch in itertools.batched(jobs, at_once):
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(_Worker(job, compile_limit, run_limit, deadline, in_threads)) for job in batch
            ]
            for worker in workers:
                while worker.is_compiling:
                    worker.listen()
            for worker in workers:
                yield worker.finish()


class _Worker(contextlib.AbstractContextManager):
    """Starts one job, and gathers its row."""

    def __init__(self, job: Job, compile_limit: float, run_limit: float, deadline: float, in_a_thread: bool) -> None:
        self._compile_limit = compile_limit
        self._run_limit = run_limit
        self._deadline = deadline
        self._row: Row = {}
        self._doing = "starting"
        self._last_heard = time.monotonic()
        self._process: Any = None
        self._has_ended = False
        self.is_compiling = True
        self.pipe, jobs_end = _processes.Pipe()
        if not self.seconds_left:
            jobs_end.close()
            self._give_up()
        elif in_a_thread:
            threading.Thread(target=_serve, args=(job, jobs_end), daemon=True).start()
        else:
            self._start_process(job, jobs_end)

    def _start_process(self, job: Job, jobs_end: connection.Connection) -> None:
        settings = {name: getattr(jax.config, name) for name in _INHERITED_SETTINGS}
        self._process = _processes.Process(target=_serve_in_a_child, args=(job, jobs_end, settings))
        is_from_the_script = b"__main__" in pickle.dumps(job)
        with contextlib.nullcontext() if is_from_the_script else _script_hidden():
            self._process.start()
        jobs_end.close()  # or the child's death wouldn't close the pipe

    def __exit__(self, *exception: object) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
        self.pipe.close()  # which ends a thread at its next message

    @property
    def _limit(self) -> float:
        return self._run_limit if self._doing == RUNNING else self._compile_limit

    @property
    def seconds_left(self) -> float:
        """Returns how long its next message may take. A thread can't be stopped, so its kernel gets all of its time."""
        ends = self._last_heard + self._limit
        if self._process or self._doing != RUNNING:
            ends = min(ends, self._deadline)
        return max(ends - time.monotonic(), 0)

    def listen(self) -> None:
        """Waits for the job's next message, and takes it in."""
        try:
            if not self.pipe.poll(self.seconds_left):
                self._give_up()
                return
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._note_crash()
            return
        self._last_heard = time.monotonic()
        if message is None:
            self._end({})
        elif "problem" in message:
            self._end(message)
        elif "doing" in message:
            self._doing = message["doing"]
        else:
            self._row |= message
            self.is_compiling = False

    def finish(self) -> Row:
        """Gives the job its turn, and returns its row."""
        if not self._has_ended:
            self._doing = RUNNING
            self._last_heard = time.monotonic()
            with contextlib.suppress(ConnectionError):  # it died while it waited, which `listen` reports
                self.pipe.send("your turn")
        while not self._has_ended:
            self.listen()
        self.__exit__()
        return self._row

    def _give_up(self) -> None:
        if time.monotonic() < self._last_heard + self._limit:
            self._end({"problem": "the time ran out", "inconclusive": True})
        elif self._doing == RUNNING:
            self._end({"problem": f"stopped after {self._limit:g} s of running", "hung": True})
        else:  # how long a compiler takes depends on what else the machine is doing
            self._end({"problem": f"stopped after {self._limit:g} s of {self._doing}", "inconclusive": True})

    def _note_crash(self) -> None:
        self._process.join(self._limit)
        code = self._process.exitcode or 0
        was_signalled = code < 0
        cause = signal.strsignal(-code) if was_signalled else f"status {code}"
        row: Row = {"problem": f"crashed while {self._doing}: {cause}"}
        if was_signalled and signal.Signals(-code).name in _OUTSIDE_SIGNALS:
            row["inconclusive"] = True
        self._end(row)

    def _end(self, last: Row) -> None:
        self._row |= last
        if "problem" in last and "wrong" not in last and self._doing not in (COMPILING, RUNNING):
            self._row["inconclusive"] = True
            if self._doing == _OPENING:
                self._row["no_room"] = True
        self._has_ended = True
        self.is_compiling = False
        if self._process:
            self._process.kill()


def _serve(job: Job, parent: connection.Connection) -> None:
    """Sends the parent all that the job yields, and then None."""
    with parent, contextlib.suppress(ConnectionError, EOFError):  # the parent has given up on it
        has_turn = False
        for message in _messages(job):
            parent.send(message)
            if not has_turn and "doing" not in message:
                has_turn = bool(parent.recv())
        parent.send(None)


def _messages(job: Job) -> Iterator[Row]:
    try:
        yield {"doing": COMPILING}
        yield from job()
    except Exception as error:  # a kernel or a peer may raise anything
        yield _failure_row(error)


def _failure_row(error: Exception) -> Row:
    """Describes a job's error, and marks one that is the machine's fault rather than the kernel's."""
    first_line = str(error).strip().partition("\n")[0]
    row: Row = {"problem": f"{type(error).__name__}: {first_line[:300]}"}
    if isinstance(error, OSError | MemoryError) or is_out_of_disk(error):
        row["inconclusive"] = True
    elif found_no_room_on_device(error):
        row["inconclusive"] = True
        row["no_room"] = True
    return row


def _serve_in_a_child(job: Job, parent: connection.Connection, settings: dict[str, Any]) -> None:
    os.environ.update(_ENVIRONMENT)
    for name, value in settings.items():
        jax.config.update(name, value)
    os.dup2(2, 1)  # the parent's standard output may be JSON
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops this
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _serve(job, parent)


def _end_with_parent() -> None:
    """Ends this process when its parent does, which a job that hangs would otherwise outlive, holding the chip."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


@contextlib.contextmanager
def _script_hidden() -> Iterator[None]:
    """Keeps a new process from running the user's script again, as it would to find what that defines."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script

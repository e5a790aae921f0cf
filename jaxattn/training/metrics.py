"""`metrics.jsonl`, a line a step, and the same numbers as TensorBoard events."""

import contextlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorboardX.writer
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from jaxattn.errors import InputError, RunError
from jaxattn.runtime.files import AnyPath, atomic_write

Line = dict[str, Any]
# It is given each new line of the log, as `wandb.log` and `print` can be.
type Callback = Callable[[Line], object]

# What a line sums over the run so far.
NOTHING_SPENT: Line = {"step": 0, "tokens": 0, "flops": 0.0, "seconds": 0.0}
_SECONDS_BETWEEN_COPIES = 10


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions that take a dict, as in callbacks=[print]")


class MetricsLog(contextlib.AbstractContextManager):
    """Writes a run's log, after the `earlier` lines that its checkpoint holds.

    A bucket's objects can't be appended to, so its log is written on the local disk and copied at each `sync`.
    """

    def __init__(self, folder: AnyPath, earlier: list[Line]) -> None:
        self._folder = folder
        self._stack = contextlib.ExitStack()
        self._last_copied = time.monotonic()
        if isinstance(folder, Path):
            self._local = folder
        else:
            self._local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        atomic_write(self._local / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in earlier))
        self._file = self._stack.enter_context((self._local / "metrics.jsonl").open("ab"))
        for parent in (folder, self._local):
            (parent / "tensorboard").mkdir(exist_ok=True)
        # W&B's `sync_tensorboard` replaces this class in its module, so it is looked up only now.
        # Its queue has no limit: its thread dies on a full disk, and a write to a full queue would wait for ever.
        event_file = tensorboardX.writer.EventFileWriter(
            str(self._local.resolve() / "tensorboard"), max_queue_size=0, filename_suffix=f".{time.time_ns()}"
        )
        self._stack.callback(event_file.close)
        # Events bypass that queue, so that all are on the disk before a checkpoint, and a failed write raises here.
        self._events = event_file._ev_writer
        # This tells TensorBoard to forget the steps that are done again.
        self._add_event(len(earlier) + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, line: Line) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._add_event(line["step"], summary=Summary(value=values))
        self._events.flush()
        if time.monotonic() - self._last_copied > _SECONDS_BETWEEN_COPIES:
            self._copy_to_bucket(self._event_files())

    def sync(self) -> None:
        """Makes every line durable. It is called before a checkpoint, so that the log is never behind one."""
        os.fsync(self._file.fileno())
        self._events.flush()
        self._copy_to_bucket([self._local / "metrics.jsonl", *self._event_files()])

    def _event_files(self) -> list[Path]:
        return list((self._local / "tensorboard").iterdir())

    def _copy_to_bucket(self, paths: list[Path]) -> None:
        is_in_a_bucket = self._local is not self._folder
        if is_in_a_bucket:
            for path in paths:
                copy = self._folder / path.relative_to(self._local)
                copy.write_bytes(path.read_bytes())
        self._last_copied = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))


def read_metrics(folder: AnyPath) -> list[Line]:
    return list(_lines(folder / "metrics.jsonl"))


def metrics_until(folder: AnyPath, step: int) -> list[Line]:
    """Returns the lines up to a checkpoint's step. Any later ones are from steps that will be done again."""
    path = folder / "metrics.jsonl"
    lines = list(itertools.islice(_lines(path), step))
    if [line.get("step") for line in lines] != list(range(1, step + 1)):
        raise RunError(f"{path} lacks some of the {step} steps that the latest checkpoint has done; restore the file")
    return lines


def _lines(path: AnyPath) -> Iterator[Line]:
    if not path.exists():
        return
    # What follows the last line end is still being written, or was cut off.
    complete_lines = path.read_bytes().split(b"\n")[:-1]
    for number, text in enumerate(complete_lines, 1):
        try:
            yield json.loads(text)
        except ValueError as error:
            raise RunError(f"{path}, line {number}, is damaged: {error}") from None

"""`metrics.jsonl`, a line a step, and the same numbers as TensorBoard events."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from jaxattn.errors import RunError

Line = dict[str, Any]


class MetricsLog:
    def __init__(self, folder: Path, step: int) -> None:
        """Continues after `step`. Later lines are from steps that no checkpoint kept, which will be done again."""
        path = folder / "metrics.jsonl"
        self._file = path.open("a+b")
        self._file.seek(0)
        kept = list(itertools.islice(self._file, step))
        if len(kept) < step:
            self._file.close()
            raise RunError(f"{path} ends before step {step}, which the latest checkpoint has reached; restore the file")
        self._file.truncate(sum(map(len, kept)))
        self.last: Line = json.loads(kept[-1]) if kept else {"step": 0, "tokens": 0, "flops": 0.0, "seconds": 0.0}
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else None)

    def write(self, line: Line) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        for name, value in line.items():
            if isinstance(value, int | float) and name != "step":
                self._events.add_scalar(name, value, line["step"])
        self.last = line

    def sync(self) -> None:
        """Before a checkpoint, so that the log is never behind one."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._events.close()
        self._file.close()


def read_metrics(folder: Path) -> list[Line]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]

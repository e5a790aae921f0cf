"""Results go to standard output; progress, logs and errors to standard error. Users' text is never markup."""

import contextlib
import importlib.util
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from jaxattn.runtime.units import count

log = logging.getLogger("jaxattn")

_SECONDS = 5.0  # between the lines about a pass over the data


def _console(**options: Any) -> Console:
    return Console(markup=False, emoji=False, highlight=False, **options)


_errors = _console(stderr=True)


def tell(message: str, style: str | None = None) -> None:
    """Prints a line to standard error."""
    _errors.print(message, style=style, soft_wrap=True)


def show_table(header: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    """Prints a table whose first column has names, and whose others have numbers."""
    table = Table(
        box=box.SIMPLE_HEAD, show_header=header is not None, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for index, name in enumerate(header or rows[0]):
        table.add_column(name, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    _console(width=1000).print(table)  # a narrow terminal may wrap a row, but must not cut a number


class Progress(contextlib.ExitStack):
    """Shows a bar, from its first update on. A log file gets a line at each milestone instead."""

    def __init__(self, name: str, total: int | None = None) -> None:
        super().__init__()
        self._name = name
        self._total = total
        self._done = 0
        self._last_shown = time.monotonic()
        if _errors.is_jupyter:  # in a notebook, rich draws with ipywidgets
            self._animated = importlib.util.find_spec("ipywidgets") is not None
        else:
            self._animated = _errors.is_terminal
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=_errors,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(name, status="")

    def update(self, done: int, total: int | None, status: str, *, milestone: bool = True) -> None:
        if self._animated and log.isEnabledFor(logging.INFO):
            self._bar.update(self._task, completed=done, total=total, status=status)
            if not self._bar.live.is_started:
                self.enter_context(self._bar)
        elif milestone:
            log.info("%s: %s", self._name, status)

    def advance(self, amount: int) -> None:
        """Counts more of a pass over the data, which shows nothing unless it takes a while."""
        self._done += amount
        if time.monotonic() - self._last_shown >= _SECONDS or self._bar.live.is_started:
            self._last_shown = time.monotonic()
            status = f"{self._done / self._total:.0%}" if self._total else count(self._done)
            self.update(self._done, self._total, status)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            tell(record.getMessage(), "dim")
        else:
            tell(f"warning: {record.getMessage()}", "yellow")


@contextlib.contextmanager
def logs_shown() -> Iterator[None]:
    """Shows the `jaxattn` logger's lines during a public call. A level or a handler that the user has set is kept."""
    with contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(log.level or logging.INFO)
        if not log.handlers:
            stack.callback(setattr, log, "handlers", log.handlers)
            stack.callback(setattr, log, "propagate", log.propagate)
            log.handlers = [_Handler()]
            log.propagate = False
        if not logging.root.handlers and logging.lastResort:  # or orbax's logging would install one for good
            stack.callback(logging.root.removeHandler, logging.lastResort)
            logging.root.addHandler(logging.lastResort)
        yield


def keep_quiet() -> None:
    """Hides all but errors, until `logs_shown` ends."""
    log.setLevel(logging.ERROR)

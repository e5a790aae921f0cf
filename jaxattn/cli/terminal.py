"""Results go to standard output; progress, logs and errors to standard error. Users' text is never markup."""

import logging
from collections.abc import Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Table


def _console(*, stderr: bool = False, width: int | None = None) -> Console:
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


_errors = _console(stderr=True)


def tell(message: str, style: str | None = None) -> None:
    _errors.print(message, style=style, soft_wrap=True)


def warn(messages: Sequence[str]) -> None:
    for message in messages:
        tell(f"warning: {message}", "yellow")


def show_table(header: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    table = Table(
        box=box.SIMPLE_HEAD, show_header=header is not None, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for index, name in enumerate(header or rows[0]):
        table.add_column(name, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    _console(width=1000).print(table)  # a narrow terminal may wrap a row, but must not cut a number


def progress_bars() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=_errors,
        refresh_per_second=2,
    )


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage(), "dim")


def show_logs() -> None:
    logger = logging.getLogger("jaxattn")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)


def keep_quiet() -> None:
    """From now on, only an error is told."""
    _errors.quiet = True


def tell_error(message: str) -> None:
    _errors.quiet = False
    tell(f"error: {message}", "red")

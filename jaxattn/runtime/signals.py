"""Lets Ctrl-C and SIGTERM wait until a checkpoint is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the signal that has come, or 0. A second Ctrl-C is not deferred."""
    received = 0

    def note(number: int, frame: object) -> None:
        nonlocal received
        if number == received == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, note) or signal.SIG_DFL
                stack.callback(signal.signal, number, previous_handler)
        yield lambda: received


def stop(number: int) -> BaseException:
    """Returns the exception that ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

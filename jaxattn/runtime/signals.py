"""Lets Ctrl-C and SIGTERM wait until a checkpoint is saved, or until half-written files are removed."""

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

    with _handled_by(note, signal.SIGINT, signal.SIGTERM):
        yield lambda: received


def raise_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """Makes SIGTERM and a closed terminal raise, as Ctrl-C does, so that the code within can clean up."""

    def raise_it(number: int, frame: object) -> None:
        raise stop(number)

    # One that is ignored, as under nohup, stays so.
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    return _handled_by(raise_it, *fatal)


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in numbers:
                previous_handler = signal.signal(number, handler) or signal.SIG_DFL
                stack.callback(signal.signal, number, previous_handler)
        yield


def stop(number: int) -> BaseException:
    """Returns the exception that ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

"""Reasons to end a run early. Ranks agree on the highest."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from disttrain.runtime import progress, watchdog


class Stop(IntEnum):
    """From `TIME_LIMIT` on, the value is the exit status."""

    NO = 0
    # No stop, but a pause in which the ranks compare their `Requests`.
    REQUEST = 1
    TERMINATE = 2
    TIME_LIMIT = 75  # EX_TEMPFAIL: run me again.
    SIGINT = 130
    SIGUSR1 = 138
    SIGTERM = 143

    def exception(self) -> BaseException:
        # A notebook survives a KeyboardInterrupt quietly, and a script ends with 130.
        return KeyboardInterrupt() if self is Stop.SIGINT else SystemExit(int(self))


@contextmanager
def catching_signals(request: Callable[[Stop], None]) -> Iterator[None]:
    """Turn stop signals into requests. A second Ctrl-C does not wait for the update to end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted = False

    def handle(number: int, _: Any) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        progress.now.signalled_at = min(progress.now.signalled_at, time.monotonic())
        request(Stop[signal.Signals(number).name])

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGUSR1", "SIGTERM") if hasattr(signal, name)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        with watchdog.hearing(numbers):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

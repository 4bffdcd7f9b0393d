"""A thread that delivers logs, so that a slow or absent server never holds up training."""

import atexit
import threading
from collections.abc import Callable
from contextlib import ExitStack

from disttrain.engine import Engine
from disttrain.events import Events
from disttrain.runtime import comm
from disttrain.wording import masked

# How long the end of a run, and the closing of a logger, wait for what is still to be delivered.
RUN_END_SECONDS, CLOSING_SECONDS = 10.0, 30.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 30.0


class Refused(Exception):
    """The destination has answered, and will not take the logs until someone mends it."""


class Uploader:
    """`deliver` sends all that is waiting, or raises and is called again later. `where` names the destination."""

    def __init__(self, where: str, deliver: Callable[[], None], every_seconds: float) -> None:
        self._where, self._deliver, self._every_seconds = where, deliver, every_seconds
        self._changed = threading.Condition()
        # Waits are numbered, and each is served by the first whole delivery that begins after it.
        self._asked = self._served = 0
        self.is_failing = self.has_lagged = self._is_closed = False
        threading.Thread(target=self._work, name="disttrain-logs", daemon=True).start()
        atexit.register(self.close)

    def wait(self, seconds: float) -> bool:
        """Deliver now. Returns whether that succeeded in time."""
        with self._changed:
            self._asked = ticket = self._asked + 1
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._served >= ticket, seconds)

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self.wait(CLOSING_SECONDS):
            comm.announce(f"the last logs have not reached {self._where} within {CLOSING_SECONDS:g} s, and are lost")
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        pause, tried = self._every_seconds, 0
        while True:
            with self._changed:
                if self._asked == tried and not self._is_closed:
                    self._changed.wait(pause)
                if self._is_closed:
                    return
                is_asked, tried = self._asked != tried, self._asked
            try:
                self._deliver()
            except Exception as error:
                if not self.is_failing:
                    reason = masked(" ".join(f"{type(error).__name__}: {error}".split()))
                    what = (
                        f"{self._where} refuses the logs"
                        if isinstance(error, Refused)
                        else f"cannot reach {self._where}"
                    )
                    comm.announce(f"{what} ({reason:.200}); training goes on, and the logs wait")
                is_new, self.is_failing = is_asked or not self.is_failing, True
                pause = _FIRST_PAUSE_SECONDS if is_new else min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            if self.is_failing:
                comm.announce(f"{self._where} takes logs again")
            with self._changed:
                self._served, self.is_failing, pause = tried, False, self._every_seconds
                self._changed.notify_all()


def deliver_after_runs(engine: Engine, uploader: Callable[[], Uploader | None], undo: ExitStack) -> None:
    """The script may read its logs next, or end its trackers. A destination that lags is not waited for twice."""

    def deliver() -> None:
        if (found := uploader()) is not None and not found.is_failing and not found.has_lagged:
            found.has_lagged = not found.wait(RUN_END_SECONDS)

    def at_the_start() -> None:
        if Engine.running[0] is engine:
            engine.resources.callback(deliver)

    undo.enter_context(engine.add_event_handler(Events.STARTED, at_the_start))

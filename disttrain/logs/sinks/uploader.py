"""The thread that sends logs to a server, so that a slow or absent one never holds up training."""

import atexit
import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from disttrain.engine import Engine
from disttrain.events import Events
from disttrain.runtime import comm
from disttrain.wording import masked

# How long the end of a run, and the closing of a logger, wait for what has not been sent.
RUN_END_SECONDS, CLOSING_SECONDS = 10.0, 30.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 30.0


class Refused(Exception):
    """The server has answered, and will not take the logs until someone fixes the cause."""


class Uploader:
    """Calls `send` from a thread, at an interval and on `flush`. `where` names the destination in messages.

    `send` sends all that is waiting. If it raises, it is called again after a growing pause.
    """

    def __init__(self, where: str, send: Callable[[], None], every_seconds: float) -> None:
        self._where, self._send, self._every_seconds = where, send, every_seconds
        # The requests to flush, while the thread runs. It sets each after a successful `send`.
        self._requests: queue.SimpleQueue[threading.Event] | None = None
        self._is_failing = self._is_slow = False

    @property
    def is_running(self) -> bool:
        return self._requests is not None

    def start(self) -> None:
        if self._requests is None:
            self._requests, self._is_failing, self._is_slow = queue.SimpleQueue(), False, False
            threading.Thread(target=self._work, args=[self._requests], name="disttrain-logs", daemon=True).start()
            atexit.register(self.close)

    def flush(self, seconds: float) -> bool:
        """Send now, and return whether that succeeded in time."""
        if self._requests is None:
            return True
        self._requests.put(sent := threading.Event())
        return sent.wait(seconds)

    def flush_after_runs(self, engine: Engine, undo: ExitStack) -> None:
        """Flush when `engine` ends as the outermost run, since the script may read its logs or end its trackers."""

        def flush() -> None:
            if not self._is_failing and not self._is_slow:  # A slow server is not waited for twice.
                self._is_slow = not self.flush(RUN_END_SECONDS)

        def at_the_start() -> None:
            if Engine.running[0] is engine:
                engine.resources.callback(flush)

        undo.enter_context(engine.add_event_handler(Events.STARTED, at_the_start))

    def close(self) -> None:
        if (requests := self._requests) is None:
            return
        atexit.unregister(self.close)
        if not self.flush(CLOSING_SECONDS):
            comm.announce(f"the last logs have not reached {self._where} within {CLOSING_SECONDS:g} s, and are lost")
        self._requests = None
        requests.put(threading.Event())  # Wakes the thread, which then ends.

    def _work(self, requests: queue.SimpleQueue[threading.Event]) -> None:
        pause, waiting = self._every_seconds, []
        while True:
            retry_seconds = min(2 * pause, _LONGEST_RETRY_SECONDS) if self._is_failing else _FIRST_RETRY_SECONDS
            with suppress(queue.Empty):
                waiting.append(requests.get(timeout=pause))
                retry_seconds = _FIRST_RETRY_SECONDS
            if requests is not self._requests:
                return
            if self._try_to_send():
                pause = self._every_seconds
                while waiting:
                    waiting.pop().set()
            else:
                pause = retry_seconds

    def _try_to_send(self) -> bool:
        try:
            self._send()
        except Exception as error:  # Each client has errors of its own, and none may end the run.
            if not self._is_failing:
                reason = masked(" ".join(f"{type(error).__name__}: {error}".split()))
                is_refused = isinstance(error, Refused)
                what = f"{self._where} refuses the logs" if is_refused else f"cannot reach {self._where}"
                comm.announce(f"{what} ({reason:.200}); training goes on, and the logs wait")
            self._is_failing = True
            return False
        if self._is_failing:
            comm.announce(f"{self._where} takes logs again")
        self._is_failing = False
        return True

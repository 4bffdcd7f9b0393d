"""A limit on a process's wall-clock time."""

import time

from disttrain.engine import Engine
from disttrain.engine.controls import Stop
from disttrain.errors import require_positive
from disttrain.events import Events, EventSpec
from disttrain.runtime import progress


class TimeLimit:
    """Stops like a signal, `limit_sec` seconds after it was created: finish the update, save, exit with status 75.

    Leave time for one more update, any evaluation that follows it, and a save.

    Args:
        limit_sec: Seconds of wall-clock time.

    Example:
        TimeLimit(3.5 * 3600).attach(trainer)
    """

    needs_all_ranks = False

    def __init__(self, limit_sec: float = 28800) -> None:
        self._deadline = time.monotonic() + require_positive("limit_sec", limit_sec)

    def attach(self, trainer: Engine, event: EventSpec = Events.ITERATION_COMPLETED) -> "TimeLimit":
        """Look at the clock at each `event` of `trainer`."""
        trainer.add_event_handler(event, self)
        trainer.add_event_handler(Events.STARTED, self._tell_the_watchdog)
        return self

    def _tell_the_watchdog(self) -> None:
        """A run that stalls never reaches the event."""
        progress.now.deadline = min(progress.now.deadline, self._deadline)

    def __call__(self, engine: Engine) -> None:
        self._tell_the_watchdog()
        if time.monotonic() >= self._deadline:
            # The outermost engine is the one that a checkpoint can resume.
            Engine.running[0].request_stop(Stop.TIME_LIMIT)

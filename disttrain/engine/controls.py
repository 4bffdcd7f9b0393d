"""How a run is steered and ended early: by handlers, by signals and by exceptions."""

import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

from disttrain.engine.dispatch import Dispatcher
from disttrain.engine.position import Cut, Position
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.events import Events
from disttrain.runtime import comm, process_group, progress, watchdog

NO_DATA: Any = object()
# How long a rank that has raised waits for the others to do the same.
EXCEPTION_SECONDS = 10.0
_channel_numbers = itertools.count()


class Stop(IntEnum):
    """Why a run ends early. The ranks agree on the highest. From `TIME_LIMIT` on, the value is the exit status."""

    NO = 0
    # No stop, but a pause in which the ranks compare their calls of `set_data` and `terminate_epoch`.
    REQUEST = 1
    TERMINATE = 2
    TIME_LIMIT = 75  # EX_TEMPFAIL: run me again.
    SIGINT = 130
    SIGUSR1 = 138
    SIGTERM = 143

    def exception(self) -> BaseException:
        # A notebook survives a KeyboardInterrupt quietly, and a script ends with 130.
        return KeyboardInterrupt() if self is Stop.SIGINT else SystemExit(int(self))


class Controls(Dispatcher):
    """The part of an engine that notes a handler's requests. They travel to the other ranks with the stop code."""

    _position: Position

    def __init__(self) -> None:
        super().__init__()
        self._stop = Stop.NO
        self._new_data, self._cut = NO_DATA, Cut.NO
        # Set from a handler, on all ranks, to have ROLLING_BACK fire after this iteration.
        self.should_roll_back = False

    def terminate(self) -> None:
        """End the run on all ranks after the current iteration. One rank's call is enough."""
        self.request_stop(Stop.TERMINATE)

    def terminate_epoch(self, *, skip_epoch_completed: bool = False) -> None:
        """End the epoch on all ranks after the current iteration. One rank's call is enough.

        `TERMINATE_SINGLE_EPOCH` and `EPOCH_COMPLETED` fire, and the next epoch starts a new pass over the data.

        Args:
            skip_epoch_completed: Leave out that event, and with it a schedule's step and a save that it would bring.
        """
        if self._position.in_epoch is not None:
            self._cut = Cut.WITHOUT_EPOCH_COMPLETED if skip_epoch_completed else Cut.WITH_EPOCH_COMPLETED

    def set_data(self, data: Iterable[Any]) -> None:
        """From a handler, on all ranks: read `data` after the current iteration, from its beginning.

        An epoch that is under way keeps its length. After a resume, call it again in a handler of `STARTED`.

        Args:
            data: As for `run`.
        """
        if self not in progress.now.runs:
            raise ConfigurationError("set_data is for a handler, during a run. Pass the first data to run().")
        self._new_data = data

    @property
    def should_terminate(self) -> bool:
        """Whether this rank has asked to end the run. Setting it is Ignite's other way to `terminate`."""
        return self._stop is Stop.TERMINATE

    @should_terminate.setter
    def should_terminate(self, wanted: bool) -> None:
        if wanted:
            self.terminate()
        elif self._stop is Stop.TERMINATE:
            self._stop = Stop.NO

    @property
    def should_terminate_single_epoch(self) -> bool:
        """Whether this rank has asked to end the epoch. Setting it is Ignite's other way to `terminate_epoch`."""
        return self._cut is not Cut.NO

    @should_terminate_single_epoch.setter
    def should_terminate_single_epoch(self, wanted: bool) -> None:
        if wanted:
            self.terminate_epoch()
        else:
            self._cut = Cut.NO

    def _refuse_a_pause(self, wanted: bool) -> None:
        if wanted:
            raise ConfigurationError("disttrain cannot pause a run. Call terminate(), and run() again to go on.")

    should_interrupt = property(lambda self: False, _refuse_a_pause)

    def request_stop(self, reason: Stop) -> None:
        self._stop = max(self._stop, reason)

    def _own_stop(self) -> Stop:
        """Return the code that this rank sends to the others before each iteration."""
        if not self._stop and (self._cut or self._new_data is not NO_DATA):
            return Stop.REQUEST
        return self._stop

    def _clear_requests(self) -> None:
        self._new_data, self._cut, self.should_roll_back = NO_DATA, Cut.NO, False

    def _take_requests(self) -> tuple[Any, Cut]:
        """Call on all ranks. Returns this rank's new data, and how the epoch is to be ended, if any rank wants that."""
        data, cut = self._new_data, self._cut
        self._new_data, self._cut = NO_DATA, Cut.NO
        have_data, cuts = zip(*comm.gather_objects("compare requests", (data is not NO_DATA, cut)), strict=True)
        if any(have_data) and not all(have_data):
            found = comm.describe_ranks(["called it" if has else "did not" for has in have_data])
            raise RankMismatchError(
                f"Only some ranks called set_data ({found}), and the others cannot get the data from them. Call it on "
                "every rank."
            )
        return data, max(cuts)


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
        with watchdog.noting_signals(numbers):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class ExceptionHandling:
    """Fires `EXCEPTION_RAISED`, whether all ranks have raised or only some.

    All ranks create this at the start of a run in which any of them has a handler.
    """

    def __init__(self, engine: Dispatcher) -> None:
        self._engine, self._channel_name = engine, f"exception-{next(_channel_numbers)}"

    def handle(self, error: Exception) -> bool:
        """Run this rank's handlers, which may raise. Returns whether the run may end quietly, as it does on all."""
        # The ranks meet in the store, since those that have not raised may be inside any collective.
        channel = process_group.open_channel(self._channel_name)
        if channel is not None and not channel.gather(True, EXCEPTION_SECONDS, all):
            error.add_note(
                f"Only some ranks raised, so no handler of EXCEPTION_RAISED can keep rank {comm.world.rank} going."
            )
            with comm.refusing("A handler of EXCEPTION_RAISED needs all ranks, but only some have raised."):
                self._fire(error)
            return False
        try:
            self._fire(error)
        except Exception:  # The other ranks must learn of it, whatever it is.
            with suppress(RankMismatchError):
                _on_any_rank(True)
            raise
        return not _on_any_rank(False)

    def _fire(self, error: Exception) -> None:
        self._engine.last_event_name = Events.EXCEPTION_RAISED
        self._engine.fire_with(Events.EXCEPTION_RAISED, error)


def _on_any_rank(raised_again: bool) -> bool:
    return bool(comm.merge("end the handlers of EXCEPTION_RAISED", [raised_again], [max])[0])

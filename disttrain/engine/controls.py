"""How a handler steers its engine. Each wish is noted here, and the loop has the ranks agree on it."""

from collections.abc import Iterable
from typing import Any

from disttrain.engine.dispatch import Dispatcher
from disttrain.engine.position import Cut, Position
from disttrain.engine.requests import Requests
from disttrain.engine.stopping import Stop
from disttrain.errors import ConfigurationError


class Controls(Dispatcher):
    _position: Position

    def __init__(self) -> None:
        super().__init__()
        self._stop = Stop.NO
        self._requests = Requests()

    def _is_running(self) -> bool:
        raise NotImplementedError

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
            self._requests.cut = Cut.WITHOUT_EPOCH_COMPLETED if skip_epoch_completed else Cut.WITH_EPOCH_COMPLETED

    def set_data(self, data: Iterable[Any]) -> None:
        """From a handler, on all ranks: read `data` after the current iteration, from its beginning.

        An epoch that is under way keeps its length. After a resume, call it again in a handler of `STARTED`.

        Args:
            data: As for `run`.
        """
        if not self._is_running():
            raise ConfigurationError("set_data is for a handler, during a run. Pass the first data to run().")
        self._requests.data = data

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
        return self._requests.cut is not Cut.NO

    @should_terminate_single_epoch.setter
    def should_terminate_single_epoch(self, wanted: bool) -> None:
        if wanted:
            self.terminate_epoch()
        else:
            self._requests.cut = Cut.NO

    def _refuse_a_pause(self, wanted: bool) -> None:
        if wanted:
            raise ConfigurationError("disttrain cannot pause a run. Call terminate(), and run() again to go on.")

    should_interrupt = property(lambda self: False, _refuse_a_pause)

    def request_stop(self, reason: Stop) -> None:
        self._stop = max(self._stop, reason)

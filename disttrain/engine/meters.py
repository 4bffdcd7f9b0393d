"""The metrics of an engine: their epochs, and what happens when one has missed some batches."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

from disttrain.data import MicroBatch
from disttrain.engine.position import Position
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm


class Meter(Protocol):
    """A metric, as the engine drives it. Every call is made on all ranks."""

    name: str
    # Whether it has missed some of this epoch's batches, so that its result is withheld.
    is_partial: bool

    def state_holders(self) -> list[Any]: ...
    def start_epoch(self) -> None: ...
    def observe(self, engine: Any, micro: MicroBatch, output: Any) -> None: ...
    def end_iteration(self, engine: Any) -> None: ...
    def end_epoch(self, engine: Any) -> None: ...
    def reset(self) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...


class Meters(list[Meter]):
    """An engine's metrics, in the order in which they were attached."""

    def __init__(self, position: Position) -> None:
        super().__init__()
        self._position = position
        # Whether they are collecting an epoch's batches.
        self.is_open = False

    def claim_states(self) -> None:
        """Take the objects that hold the metrics' state from any other engine. Each counts for one at a time."""
        for meter in self:
            for holder in meter.state_holders():
                earlier = _last_user.get(id(holder))
                if earlier is not None and earlier is not self:
                    earlier._release(holder)
                _last_user[id(holder)] = self

    def _release(self, holder: Any) -> None:
        for meter in self:
            if any(own is holder for own in meter.state_holders()):
                if self.is_open:
                    raise ConfigurationError(
                        f"This engine shares a {type(holder).__name__} with the metric {meter.name!r} of another, "
                        "which is within its epoch, so their batches would be mixed. Create one object for each engine."
                    )
                meter.is_partial |= self._position.in_epoch is not None

    def start_epoch(self) -> None:
        self.claim_states()
        self.is_open = True
        for meter in self:
            meter.is_partial = False
            meter.start_epoch()

    def end_epoch(self, engine: Any) -> None:
        """Put the results in the state, except those of metrics that have missed a part of the epoch."""
        for meter in self:
            if not meter.is_partial:
                meter.end_epoch(engine)
            # It may find that out only as it computes.
            if meter.is_partial:
                comm.warn(
                    f"The metric {meter.name!r} has missed a part of this epoch, so its value is withheld, and reads "
                    "as NaN. Resume from an epoch's end, or give it a state_dict and an object of its own."
                )
                engine.state.metrics = _WithheldMetrics(engine.state.metrics, meter.name)

    def reset(self) -> None:
        """Start afresh at a position that was loaded without the metrics' state."""
        for meter in self:
            meter.reset()
            meter.is_partial = bool(self._position.in_epoch)


# By the id of an object that holds a metric's state, the metrics of the engine that has used it last.
_last_user: weakref.WeakValueDictionary[int, Meters] = weakref.WeakValueDictionary()


class _WithheldMetrics(dict[str, Any]):
    """The metrics without the one that is `withheld`. A handler that asks for that gets NaN, and the run goes on."""

    def __init__(self, metrics: dict[str, Any], withheld: str) -> None:
        stale = metrics.get(withheld)
        # A result that is a dict was also stored under each of its own keys.
        names = {withheld, *(stale if isinstance(stale, Mapping) else ())}
        super().__init__({name: value for name, value in metrics.items() if name not in names})
        self._withheld: set[str] = names | getattr(metrics, "_withheld", set())

    def __missing__(self, name: str) -> float:
        if name not in self._withheld:
            raise KeyError(name)
        return math.nan

"""The two kinds of logging handler: those that read a state at their event, and those that measure inside an update."""

from contextlib import ExitStack
from typing import Any, ClassVar

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.events import Events
from disttrain.logs.record import Record, RecordWriter
from disttrain.supervised import Trainer


class Reading:
    """A logging handler that reads what is there when its event fires. It is called as Ignite's are."""

    def __call__(self, engine: Engine, logger: RecordWriter, event_name: Any = None) -> None:
        step = self.step(engine, event_name)
        logger.write(self.read(engine, event_name), step)

    def read(self, engine: Engine, event_name: Any) -> Record:
        """Return the values to log. All ranks call this, and rank 0's result is written."""
        raise NotImplementedError

    def step(self, engine: Engine, event_name: Any) -> int:
        return engine.global_step


class Probe:
    """A logging handler that measures an update between two of its events, on all ranks.

    `measure` runs at `ends_at`. `begin` runs at `begins_at`, and so only if a subclass sets that. Both run after the
    event's other handlers, unless `measures_first` puts `measure` before them.
    """

    needs_all_ranks = True
    begins_at: ClassVar[Events | None] = None
    ends_at: ClassVar[Events] = Events.GRADIENTS_COMPUTED
    measures_first: ClassVar[bool] = False

    def __call__(self, *_: Any) -> None:
        raise ConfigurationError(
            f"{type(self).__name__} measures inside the update, so it cannot be called. Attach it with "
            "logger.attach(trainer, handler, event)."
        )

    def bind(self, trainer: Trainer) -> None:
        """Refuse a trainer that cannot be measured."""

    def check_run(self, trainer: Trainer) -> None:
        """At STARTED, refuse a run that cannot be measured."""

    def begin(self, trainer: Trainer, cleanup: ExitStack) -> None:
        """`cleanup` is closed after `measure`, or when the update ends without it."""

    def measure(self, trainer: Trainer) -> Record:
        """Return the values to log. Rank 0's result is written when the attached event fires."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one measurement to the next, as plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

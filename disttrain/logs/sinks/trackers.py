"""The trackers that `accelerator.init_trackers` has started. They take scalars only."""

from contextlib import ExitStack

from accelerate import Accelerator

from disttrain.engine import Engine
from disttrain.logs.record import Record
from disttrain.logs.sinks.base import Sink


class TrackerSink(Sink):
    def __init__(self) -> None:
        self._accelerator: Accelerator | None = None

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        if leads:
            self._accelerator = engine.accelerator

    def write(self, record: Record, step: int) -> None:
        if record.scalars and self._accelerator is not None and self._accelerator.trackers:
            self._accelerator.log(record.scalars, step=step)

"""What a logger asks of a sink."""

from contextlib import ExitStack
from typing import Any

from disttrain.engine import Engine
from disttrain.logs.record import Record


class Sink:
    """Writes records somewhere. Only `join` and `close` are called on all ranks; the rest only where logs are written.

    That is rank 0, and no rank while `disttrain verify` runs the script.
    """

    def open(self) -> None:
        """Called when an engine joins, so that a bad destination is refused before training. It may be called again."""

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        """Called for each engine that logs here. The first and any trainer `leads`. `undo` closes with the logger."""

    def lay_out_charts(self, step: int) -> None:
        """Called at the start of a watched run, for a sink that can group the curves."""

    def describe(self, settings: dict[str, Any], step: int) -> None:
        """Called at the start of a trainer's run, and after any resume."""

    def write(self, record: Record, step: int) -> None:
        """Store the values of `step`. One step may bring several records."""
        raise NotImplementedError

    def withdraw(self) -> None:
        """Take back what was logged before the first run, which was refused since another job has its folder."""

    def close(self) -> None:
        pass

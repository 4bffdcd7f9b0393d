"""The seam through which `disttrain verify` watches an unchanged script."""

from typing import Any, Protocol

from disttrain.runtime import comm


class Observer(Protocol):
    def accumulation_steps(self, batch_size: int | None) -> int | None:
        """The accumulation that replaces the script's own, if any."""

    def prepare(self, model: Any, loss_fn: Any) -> None:
        """Called before a trainer distributes its model."""

    def attach(self, trainer: Any) -> None:
        """Called once for each trainer that the script creates."""


# While this is set, loggers and checkpoints touch no files.
observer: Observer | None = None


def writes_logs() -> bool:
    """Whether this rank writes the run's logs and incident records."""
    return comm.world.rank == 0 and observer is None

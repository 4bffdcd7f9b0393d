"""The seam through which `disttrain verify` watches an unchanged script."""

from typing import Any, Protocol


class Observer(Protocol):
    def accumulation_steps(self, batch_size: int | None) -> int | None:
        """The accumulation that replaces the script's own, if any."""

    def attach(self, trainer: Any) -> None:
        """Called once for each trainer that the script creates."""


# While this is set, loggers and checkpoints touch no files.
observer: Observer | None = None

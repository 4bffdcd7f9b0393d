"""What the feed asks of a source of batches."""

from collections.abc import Iterator
from typing import Any

from disttrain.data.window import MicroBatch


class Source:
    # False when each rank has batches of its own; rank r's k-th then has position k * ranks + r.
    shared = True
    batch_size: int | None = None
    # How far this rank has come in a stream that all ranks read whole.
    read_so_far = 0

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __len__(self) -> int:
        """The number of batches that `open` starts from. Raises TypeError if that is unknown."""
        raise TypeError("unknown length")

    def start(self) -> None:
        """Called on all ranks before a run's first `open`."""

    def identity(self) -> str:
        """Must be equal on ranks that share the data."""
        return "a stream"

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        """Yield this rank's batches from position `start`: start + rank, start + rank + ranks, and so on."""
        raise NotImplementedError

    def state(self) -> Any:
        """The data's own state at the latest batch that `open` gave, if it keeps one."""
        return None

    def restore(self, state: Any) -> None:
        """Make the next `open` go on from `state`."""

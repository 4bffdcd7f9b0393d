"""What the feed asks of a source of batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from disttrain.data import holding
from disttrain.data.collating import Collated
from disttrain.data.contents import Contents
from disttrain.data.window import MicroBatch


@dataclass(frozen=True)
class StreamState:
    """A stream's own state just before a batch, and the checksums of that batch and of its parts."""

    state: Any
    checksum: int | None
    parts: list[int | None] | None


class Sharded:
    """What `sharded` returns."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)


class Source:
    # False when each rank has batches of its own; rank r's k-th then has position k * ranks + r.
    shared = True
    batch_size: int | None = None
    # Whether a loader gave `batch_size`. If not, it is the size of the first batch.
    states_batch_size = False
    # The map-style data set behind a loader.
    dataset: Any = None
    # How far this rank has come in a stream that all ranks read whole.
    read_so_far = 0
    # Whether a window's micro-batches are other than the data's own batches.
    regroups = False
    # Set by the step: the data's batches per rank and window, and whether the ranks meet at each micro-batch.
    batches_per_rank = 1
    ranks_in_step = False
    # On rank 0, if it regroups: a short sample twice, a long one twice, and the two together.
    width_trial: list[Collated] | None = None

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # The ids of the layers that an enclosing engine is reading.
        self.borrowed: set[int] = set()
        self._epoch: int | None = None
        # The checksums of the first batch of the pass and of its parts, for data without indices.
        self.first_batch: int | None = None
        self.first_parts: list[int | None] | None = None
        # Reasons to stop: one that all ranks have from the start, and one that this rank has noticed.
        self.refusal: str | None = None
        self.fault: str | None = None

    def start(self, data_pass: int) -> None:
        """Called on all ranks before a run's first `open`."""

    def rewind(self) -> None:
        """Forget the pass that was open."""
        self._epoch = self.first_batch = None

    def layers(self) -> list[Any]:
        """The user's objects that may have a `set_epoch` or a `generator`."""
        return []

    def set_epoch(self, data_pass: int) -> None:
        """Once per pass, since some data sets shuffle themselves in place. An enclosing engine's epoch stays set."""
        if self._epoch == data_pass:
            return
        self._epoch = data_pass
        for layer in self.layers():
            if hasattr(layer, "set_epoch") and id(layer) not in self.borrowed:
                layer.set_epoch(data_pass)

    def length(self) -> int | None:
        """The number of batches that the data claims to have now."""
        return None

    def found_length(self) -> int:
        """The number of batches in this pass, if reading has shown it. Else 0."""
        return 0

    def sample_count(self) -> int | None:
        return None

    def ends_short(self) -> bool:
        """Whether the last of the `length` batches is known to be smaller than the others."""
        return False

    def identity(self) -> str:
        """Must be equal on ranks that share the data."""
        return "a stream"

    def first_indices(self) -> int | None:
        """A checksum of how the open pass begins, whatever the batch size."""
        return None

    def contents(self, for_other_ranks: bool = False) -> Contents | None:
        """As much of the data as can be seen without loading any."""
        return None

    def peek(self, data_pass: int) -> None:
        """Note `first_batch`, in a run that will read no further."""

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        """Yield this rank's batches from position `start`: start + rank, start + rank + ranks, and so on."""
        raise NotImplementedError

    def take(self, batches: Iterator[MicroBatch]) -> tuple[list[MicroBatch], int]:
        """This rank's batches of the next window, from what `open` gave, and how many positions they stand for."""
        if self.batches_per_rank > holding.MOST_BATCHES:
            local = holding.read_a_vast_window(batches, self.batches_per_rank, self.length())
        else:
            local = list(islice(batches, self.batches_per_rank))
        return local, len(local)

    def stream_state(self) -> StreamState | None:
        """Where the latest batch that `open` gave lies, if the data keeps a state."""
        return None

    def restore(self, stream_state: StreamState | None) -> None:
        """Make the next `open` go on from `stream_state`."""

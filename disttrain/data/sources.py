"""`Source`, from which `BatchIterator` takes this rank's share of the user's data, and the one for a list."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from disttrain import nested
from disttrain.data.batches import MicroBatch
from disttrain.data.fingerprints import BatchChecksum, Contents, Fingerprint, contents_of
from disttrain.data.sizes import Sizer, is_empty, length_of
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

# The limits of one rank's window, for data of unknown length.
_MOST_BATCHES, _MOST_BYTES = 2**16, 2**29
# How many of a list's first batches help to find how a batch shows its size.
_SIZED_BATCHES = 16


class Sharded:
    """What `sharded` returns."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)


def sharded(data: Iterable[Any]) -> Iterable[Any]:
    """Declare that each rank's data is already its own share, so that no batch of it is dealt to another rank.

    Args:
        data: This rank's DataLoader, or any iterable of batches.

    Example:
        trainer.run(sharded(train_loader))
    """
    return Sharded(data)


def is_same_data(first: Any, second: Any) -> bool:
    if isinstance(first, Sharded) and isinstance(second, Sharded):
        return first.data is second.data
    return first is second


class StreamState(NamedTuple):
    """A stream's own state just before a batch, and that batch's checksum."""

    state: Any
    checksum: BatchChecksum


class Source:
    """Gives one rank its batches. A position is a batch's number in a pass over the data of all ranks."""

    # False when each rank has batches of its own; rank r's k-th then has position k * ranks + r.
    shared = True
    batch_size: int | None = None
    # Whether a loader gave `batch_size`. If not, it is the size of the first batch.
    states_batch_size = False
    # The map-style data set behind a loader.
    dataset: Any = None
    # Whether a window's micro-batches are other than the data's own batches.
    regroups = False
    # Set by the step: the data's batches per rank and window, and whether the ranks meet at each micro-batch.
    batches_per_rank = 1
    ranks_in_step = False
    # Only streams set these: how far this rank has read in a shared one, where the latest batch lies in one that keeps
    # a state, and why a resume has failed.
    read_so_far = 0
    stream_state: StreamState | None = None
    fault: str | None = None

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # The ids of the layers that an enclosing engine is reading.
        self.borrowed: set[int] = set()
        self._epoch: int | None = None
        # Of the open pass, for data without indices.
        self._first_batch = BatchChecksum()

    @property
    def shards(self) -> int:
        """Into how many shares the user has split the data."""
        return 1 if self.shared else comm.world.size

    def readers(self) -> tuple[int, int]:
        """Return this rank's number among the ranks that read the same data, and how many those are."""
        return (comm.world.rank, comm.world.size) if self.shared else (0, 1)

    def start(self, data_pass: int, checks: Checks) -> None:
        """Look at the data, on all ranks, before a run's first `open`."""

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        """Yield this rank's batches from position `start`: start + rank, start + rank + ranks, and so on."""
        raise NotImplementedError

    def take(self, batches: Iterator[MicroBatch]) -> tuple[list[MicroBatch], int]:
        """Take this rank's part of a window from what `open` gave. Also return how many positions it stands for."""
        if self.batches_per_rank > _MOST_BATCHES and self.length() is None:
            batches = _within_limits(batches, self.batches_per_rank)
        local = list(islice(batches, self.batches_per_rank))
        return local, len(local)

    def rewind(self) -> None:
        """Forget the pass that was open."""
        self._epoch, self._first_batch = None, BatchChecksum()

    def restore(self, stream_state: StreamState | None) -> None:
        """Make the next `open` go on from `stream_state`."""

    def layers(self) -> list[Any]:
        """Return the user's objects that may have a `set_epoch` or a `generator`."""
        return []

    def set_epoch(self, data_pass: int) -> None:
        """Call `set_epoch` on the layers, but for those of an enclosing engine."""
        if self._epoch == data_pass:
            return  # Some data sets shuffle themselves in place at each call.
        self._epoch = data_pass
        for layer in self.layers():
            if hasattr(layer, "set_epoch") and id(layer) not in self.borrowed:
                layer.set_epoch(data_pass)

    def length(self) -> int | None:
        """Return the number of batches that the data claims to have now."""
        return None

    def found_length(self) -> int:
        """Return the number of batches in this pass if reading has shown it, or else 0."""
        return 0

    def sample_count(self) -> int | None:
        return length_of(self.dataset)

    def ends_short(self) -> bool:
        """Whether the last of the `length` batches is known to be smaller than the others."""
        return False

    def describe(self) -> str:
        """Describe the data in words that must be equal on ranks that share it."""
        return "a stream"

    def fingerprint(self, for_other_ranks: bool = False) -> Fingerprint:
        """Return as much of the data as can be seen without loading any."""
        return Fingerprint(first_batch=self._first_batch)

    def peek(self, data_pass: int) -> None:
        """Read the first batch for the fingerprint, in a run that will read no further."""


def _within_limits(batches: Iterator[MicroBatch], per_window: int) -> Iterator[MicroBatch]:
    """Raise before the memory is full. A huge accumulation means "the whole epoch", which an endless stream lacks."""
    held = 0
    for number, micro in enumerate(batches, 1):
        held += sum(getattr(leaf, "nbytes", 0) for leaf in nested.leaves(micro.batch, in_objects=True))
        if number > _MOST_BATCHES or held > _MOST_BYTES:
            raise ConfigurationError(
                f"An update is to take {per_window:,} batches on each rank, from data of unknown length, and holds "
                f"them all in memory. The limit is {_MOST_BATCHES:,}. Lower gradient_accumulation_steps or "
                "global_batch_size."
            )
        yield micro


class ListSource(Source):
    """Reads a list of ready batches."""

    def __init__(self, batches: Sequence[Any], seed: int, sizer: Sizer) -> None:
        super().__init__(seed)
        self.batches, self._sizer = batches, sizer
        self._contents: Contents = {}

    def start(self, data_pass: int, checks: Checks) -> None:
        some = [batch for batch in (*self.batches[:_SIZED_BATCHES], *self.batches[-1:]) if not is_empty(batch)]
        self._sizer.learn(some)
        # These are taken now, since a model may write to its input.
        self._contents = contents_of(self.batches)
        self._first_checksum = BatchChecksum(nested.fingerprint(self.batches[:1]))
        if some:
            self.batch_size = self._sizer.of_batch(some[0]).samples or None

    def length(self) -> int:
        return len(self.batches)

    def ends_short(self) -> bool:
        return self.batch_size is not None and self._sizer.of_batch(self.batches[-1]).samples < self.batch_size

    def describe(self) -> str:
        return f"{len(self.batches)} batches, the first with checksum {nested.fingerprint(self.batches[:1])}"

    def fingerprint(self, for_other_ranks: bool = False) -> Fingerprint:
        return Fingerprint(columns=self._contents, first_batch=self._first_batch)

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        self._first_batch = self._first_checksum
        for position in range(start + comm.world.rank, len(self.batches), comm.world.size):
            yield MicroBatch(self.batches[position], position)

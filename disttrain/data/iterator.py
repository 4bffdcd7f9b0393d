"""Cuts the data into windows that all ranks agree on."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import torch
from torch.utils.data import IterableDataset

from disttrain.data.balancing import Balanced, BalancedSource
from disttrain.data.batches import MicroBatch, Window
from disttrain.data.comparing import SHARE_THE_DATA, DataCheck
from disttrain.data.indexed import IndexedSource
from disttrain.data.resuming import StoredPosition, read_position, write_position
from disttrain.data.sizes import Sizer
from disttrain.data.sources import ListSource, Sharded, Source, StreamState
from disttrain.data.streams import StreamSource
from disttrain.data.workers import is_plain_loader, with_few_open_files
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

# An endless stream whose collate function forgets to return must not be read for ever.
_MOST_EMPTY_WINDOWS = 1000
# The order checksum of a rank that read nothing.
_NO_ORDER = -1


def _common_order(checksums: Sequence[float]) -> float:
    return comm.common([checksum for checksum in checksums if checksum != _NO_ORDER] or [_NO_ORDER])


class _Totals(NamedTuple):
    """What one rank has read for a window, or all ranks together. Each field names the rule that merges it."""

    stop: Annotated[float, max]
    batches_read: Annotated[float, sum]
    most_batches_read: Annotated[float, max]
    batches_with_samples: Annotated[float, sum]
    most_batches_with_samples: Annotated[float, max]
    samples: Annotated[float, sum]
    collated_samples: Annotated[float, sum]
    items: Annotated[float, math.fsum]
    guessed_a_size: Annotated[float, max]
    order_checksum: Annotated[float, _common_order]
    read_so_far: Annotated[float, comm.common]
    found_length: Annotated[float, max]
    lacks_a_filler: Annotated[float, max]
    lack_of_room: Annotated[float, max]


_RULES = [get_args(hint)[1] for hint in get_type_hints(_Totals, include_extras=True).values()]


class GlobalBatch(NamedTuple):
    samples: int | None
    batches: int


class BatchIterator:
    """Reads windows, and keeps the position in the data. All ranks make the same calls, unless a method says otherwise.

    `measure(batch, seed, data_pass)` fills in a batch's `samples` and `count`, or makes an empty one a filler.
    """

    def __init__(
        self,
        data: Any,
        seed: int,
        measure: Callable[[MicroBatch, int, int], None],
        sizer: Sizer,
        checks: Checks,
        may_regroup: bool = False,
    ) -> None:
        self.data = data
        sizer.learn(())
        self.source = _source_for(data, seed, sizer, may_regroup)
        self.drops_last_window = False
        # How short this rank is of memory for its batches. The window gets the worst verdict of all ranks.
        self.judge_room: Callable[[list[MicroBatch]], float] = lambda batches: 0
        # Whether the run of the checkpoint that is resumed had reached its limits.
        self.follows_a_finished_run = False
        # The positions in this pass, if known, and how many the data claimed to have when the pass began.
        self.length: int | None = None
        self._stated_length: int | None = None
        # The positions up to which every rank has a batch of full size.
        self._full_length: int | None = None
        self._measure, self._sizer, self._checks = measure, sizer, checks
        self._check = DataCheck(self.source, checks)
        # The latest real batch, which a filler repeats.
        self._latest: MicroBatch | None = None
        self._batches: Iterator[MicroBatch] | None = None
        # Read, but not yet handed out, because a rank asked to stop.
        self._pending: tuple[list[MicroBatch], int] | None = None
        self._stream_state: StreamState | None = None
        # A checkpoint's position, kept until the data has been compared with it.
        self._stored: StoredPosition | None = None
        self._is_unchecked, self._pass_is_open = True, False
        self.rewind(0)

    @property
    def loader(self) -> Any:
        """The data without the wrapper of `sharded`, which hides its type and its attributes."""
        return self.data.data if isinstance(self.data, Sharded) else self.data

    @property
    def batches_per_rank(self) -> int:
        return self.source.batches_per_rank

    @batches_per_rank.setter
    def batches_per_rank(self, count: int) -> None:
        self.source.batches_per_rank = count

    def global_batch(self) -> GlobalBatch:
        # A stream's first batch says little about the others.
        source, batches = self.source, self.batches_per_rank * comm.world.size
        is_steady = source.states_batch_size or isinstance(source, ListSource)
        return GlobalBatch(source.batch_size * batches if source.batch_size and is_steady else None, batches)

    # One window

    def next_window(self, local_stop: int) -> tuple[Window | None, int]:
        """Return the next window, or None at the end of a pass, and the highest of the ranks' stop codes."""
        for _ in range(_MOST_EMPTY_WINDOWS):
            if self.drops_last_window and self.pass_is_over():
                break
            local, positions = self._read()
            if self._is_unchecked:
                self._check.compare_resumed(self._stored, self.data_pass, self.follows_a_finished_run)
                self._is_unchecked, self._stored = False, None
            real = [micro for micro in local if not micro.is_filler]
            ready = time.perf_counter()
            total = self._merge_totals(local_stop, positions, local, real)
            waited = time.perf_counter() - ready
            if total.stop:
                return None, int(total.stop)
            self._advance(total)
            if total.batches_with_samples and not self._is_dropped(total):
                self._had_a_window = True
                return self._window(real, total, waited), 0
            if not total.batches_read or self.pass_is_over():
                break
        else:
            raise ConfigurationError(
                f"{_MOST_EMPTY_WINDOWS} updates in a row had no samples, or were dropped as incomplete. Check "
                "that the collate function returns its batch."
            )
        if self.position == 0:
            raise ConfigurationError(
                f"The data gave no batches in pass {self.data_pass + 1}. It is empty, or a generator that can "
                "be read only once; pass a DataLoader or a list."
            )
        if not self._had_a_window:
            raise ConfigurationError(
                "All batches of the data were None, or dropped as an incomplete window. Check that the collate "
                "function returns its batch, and that there is data for one whole update."
            )
        return None, 0

    def _read(self) -> tuple[list[MicroBatch], int]:
        """Return this rank's measured batches of the next window, and how many positions they stand for."""
        if self._pending is None:
            # The iterator is kept only if the reading succeeds, since a generator that raised would look like the end
            # of the data.
            batches, self._batches = self._batches, None
            if batches is None:
                batches = with_few_open_files(self.source.open(self.data_pass, self.position), self.batches_per_rank)
            local, positions = self.source.take(batches)
            for micro in local:
                self._measure(micro, self.source.seed, self.data_pass)
                if not micro.is_filler:
                    self._latest = micro
            self._batches, self._pending = batches, (local, positions)
        return self._pending

    def _merge_totals(self, stop: int, positions: int, local: list[MicroBatch], real: list[MicroBatch]) -> _Totals:
        samples, collated, items, guessed = 0, 0, 0.0, False
        for micro in local:
            collated += micro.origin.samples if micro.origin else micro.samples
        for micro in real:
            samples, items, guessed = samples + micro.samples, items + micro.count, guessed or not micro.size_is_known
        own = _Totals(
            stop=stop,
            batches_read=positions,
            most_batches_read=positions,
            batches_with_samples=len(real),
            most_batches_with_samples=len(real),
            samples=samples,
            collated_samples=collated,
            items=items,
            guessed_a_size=guessed,
            order_checksum=local[0].order_checksum if local else _NO_ORDER,
            read_so_far=self.source.read_so_far,
            found_length=self.source.found_length(),
            lacks_a_filler=self._latest is None,
            lack_of_room=self.judge_room(real),
        )
        return own if comm.world.size == 1 else _Totals(*comm.merge("go on to the next batches", own, _RULES))

    def _advance(self, total: _Totals) -> None:
        self._pending = None
        if math.isnan(total.order_checksum) or math.isnan(total.read_so_far):
            raise RankMismatchError(
                f"The ranks read different data near batch {self.position}, perhaps from a sampler or stream with "
                f"an unseeded generator of its own. {SHARE_THE_DATA}"
            )
        if not total.batches_read:
            return
        self._before_the_window = self.position, self._stream_state
        self.position += int(total.batches_read if self.source.shared else total.most_batches_read * comm.world.size)
        self._stream_state = self.source.stream_state
        if self.length is not None:
            self.length = max(self.length, int(total.found_length) * self.source.shards)

    def _is_dropped(self, total: _Totals) -> bool:
        if not self.drops_last_window:
            return False
        width, source = comm.world.size * self.batches_per_rank, self.source
        if self.length is None and source.states_batch_size and source.batch_size:
            return total.collated_samples < width * source.batch_size
        return total.batches_read < width

    def _window(self, real: list[MicroBatch], total: _Totals, waited: float) -> Window:
        """Add fillers until this rank has as many batches as any other."""
        longest = int(total.most_batches_with_samples)
        if total.lacks_a_filler:
            # A rank that never had a batch borrows one to use as its filler.
            offer = comm.world.rank if len(real) == longest else math.inf
            (lender,) = comm.merge("find a filler", [offer], [min])
            lent = comm.broadcast_object("lend a filler", self._latest, source=int(lender))
            self._latest = self._latest or lent
        if len(real) < longest:
            assert self._latest is not None
            real += [dataclasses.replace(self._latest, is_filler=True, samples=0, count=0.0)] * (longest - len(real))
        return Window(
            local_batches=real,
            global_batches=int(total.batches_with_samples),
            global_samples=int(total.samples),
            global_count=float(total.items),
            data_pass=self.data_pass,
            collated_samples=int(total.collated_samples),
            sizes_are_known=not total.guessed_a_size,
            waited_seconds=waited,
            lack_of_room=total.lack_of_room,
        )

    # Runs and passes

    def start(self) -> None:
        """Look at the data before a run."""
        self._is_unchecked = True
        if self._batches is None:
            self.source.start(self.data_pass, self._checks)
        self._sizer.data_has_samples = self.source.batch_size is not None or self.source.dataset is not None
        if not self._pass_is_open:
            self._take_length()

    def open_pass(self) -> None:
        """Look at the data again before a pass is read, since handlers and `set_epoch` may have changed it."""
        if self._pass_is_open:
            return
        self.source.set_epoch(self.data_pass)
        self._take_length()
        self._check.compare_ranks()
        if self._stored is not None and self._stored.is_within_a_pass and self.position:
            self._check.compare_size(self._stored, self._stated_length)
            if self.length is not None:
                self.length = self._stored.length or self.length
        self._pass_is_open = True

    def _take_length(self) -> None:
        self.length, self._full_length = self._check.agree_on_length()
        self._stated_length = self.length
        if self.length == 0:
            raise ConfigurationError("The data has no batches. Check the dataset, and drop_last with its batch size.")

    def _end(self) -> int | None:
        """Return the position at which this pass ends, if known."""
        if not self.drops_last_window or self._full_length is None or self.length is None:
            return self.length
        width = comm.world.size * self.batches_per_rank
        end = self._full_length if self.length == self._stated_length else self.length
        if end < width:
            raise ConfigurationError(
                f"The data has {end} full batches, but an update takes {width}, so drop_last_window leaves nothing. "
                "Use a smaller global batch."
            )
        return end - end % width

    def windows_per_pass(self) -> int | None:
        end = self._end()
        return None if end is None else math.ceil(end / (comm.world.size * self.batches_per_rank))

    def will_need_fillers(self) -> bool:
        """Whether it is known already that some rank will run out of batches before the others."""
        end = self._end()
        return end is not None and end % comm.world.size != 0

    def pass_is_over(self) -> bool:
        end = self._end()
        return end is not None and self.position >= end

    def next_pass(self) -> None:
        self._go_to(self.data_pass + 1, 0)

    def rewind(self, data_pass: int, position: int = 0) -> None:
        self._go_to(data_pass, position)
        self._stream_state = self._stored = None

    def _go_to(self, data_pass: int, position: int) -> None:
        self.data_pass, self.position = data_pass, position
        self.source.rewind()
        self._pass_is_open = False
        self._had_a_window = position > 0
        self._batches = self._pending = None

    def put_back(self) -> None:
        """Go back to the position before the latest window."""
        self.position, self._stream_state = self._before_the_window
        self._batches = None
        self.source.restore(self._stream_state)

    @contextmanager
    def inside(self, others: list["BatchIterator"]) -> Iterator[None]:
        """Read without disturbing the iterators of enclosing engines, which may be halfway through the same data."""
        layers = [layer for other in others for layer in other.source.layers()]
        self.source.borrowed = set(map(id, layers))
        found = (getattr(layer, "generator", None) for layer in layers)
        states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    # Saving and resuming

    def note_contents(self) -> None:
        """Remember the data as the script has made it. Call this before any handler has run."""
        self._check.note_initial_columns()

    def state_dict(self, alone: bool = False) -> dict[str, Any]:
        """Return the position. `alone` needs no other rank, but data that shards itself is then read again up to it."""
        stored = self._stored
        if stored is not None and stored.data_pass == self.data_pass:
            fingerprint, stated, length = stored.fingerprint, stored.stated_length, stored.length or self.length
        else:
            fingerprint, stated, length = self._check.fingerprint(), self._stated_length, self.length
        own = StoredPosition(self.data_pass, self.position, self._stream_state, fingerprint, stated, length)
        return write_position(own, self.source, alone)

    def check_state_dict(self, state: dict[str, Any], pass_is_done: bool) -> None:
        """Raise if `load_state_dict` would."""
        read_position(state, self.source, self.length, pass_is_done)

    def load_state_dict(self, state: dict[str, Any], pass_is_done: bool) -> None:
        """Go to a stored position, without other ranks. The data is compared later, since `to_save` may restore it."""
        stored = read_position(state, self.source, self.length, pass_is_done)
        self._go_to(stored.data_pass, stored.position)
        self._stored, self._stream_state = stored, stored.stream_state
        self.source.restore(stored.stream_state)

    def take_over(self, earlier: "BatchIterator") -> None:
        """Go on where `earlier` stopped, if this is a new loader over the same data set."""
        then, now = earlier.source, self.source
        is_same = now.dataset is not None and now.dataset is then.dataset
        is_same &= (now.batch_size, now.shared, now.length()) == (then.batch_size, then.shared, then.length())
        if all(comm.gather_objects("compare the data with the last run's", is_same)):
            self.load_state_dict(earlier.state_dict(), pass_is_done=False)

    def is_other_than_the_checkpoint_s(self) -> bool:
        """Whether the data differs from the checkpoint's, at the end of a resumed run that has read nothing."""
        return self._check.differs_unread(self._stored)


def _source_for(data: Any, seed: int, sizer: Sizer, may_regroup: bool) -> Source:
    declared = isinstance(data, Sharded)
    data = data.data if declared else data
    if isinstance(data, Balanced):
        if may_regroup:
            return BalancedSource(data, seed, declared)
        if data.max_tokens is not None:
            raise ConfigurationError(
                "Only a trainer can keep to max_tokens, since other engines run one batch per rank and iteration. "
                "Pass the plain loader, with a batch size that fits."
            )
        data = data.loader
    if type(data).__module__.startswith("accelerate."):
        raise ConfigurationError(
            "The loader was prepared by Accelerate, which repeats samples to even out the ranks. Pass the plain loader."
        )
    if not isinstance(data, Iterable) or isinstance(data, (str, Mapping, torch.Tensor)):
        raise ConfigurationError(
            f"data must be a DataLoader or another iterable of batches, but is a {type(data).__name__}. "
            "Put a dataset in a DataLoader."
        )
    if is_plain_loader(data) and not isinstance(data.dataset, IterableDataset):  # type: ignore[attr-defined]
        return IndexedSource(data, seed, declared)  # type: ignore[arg-type]
    if isinstance(data, (list, tuple, range)) and not declared:
        return ListSource(data, seed, sizer)
    # The length of a stream is a hint at best: workers each end on a short batch.
    sized = not isinstance(getattr(data, "dataset", data), IterableDataset)
    return StreamSource(data, seed, sizer, declared, trust_length=sized)

"""Cuts the data into windows that all ranks agree on."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from disttrain.data import holding, resuming
from disttrain.data.base import Sharded, StreamState
from disttrain.data.contents import Contents, are_alike, first_difference
from disttrain.data.sizes import Sizer
from disttrain.data.sources import ListSource, source_for
from disttrain.data.window import MicroBatch, Window
from disttrain.errors import CheckpointError, ConfigurationError, RankMismatchError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

_SAME_DATA = "Give every rank the same data in the same order, or pass disttrain.sharded(data) if each has its own."
# An endless stream whose collate function forgets to return must not be read for ever.
_MOST_WINDOWS_PASSED_OVER = 1000
# The order checksum of a rank that read nothing.
_NO_ORDER = -1


class _Report(NamedTuple):
    """What one rank has read for a window, or all together."""

    stop: float
    batches_read: float
    most_batches_read: float
    batches_with_samples: float
    most_batches_with_samples: float
    samples: float
    collated_samples: float
    items: float
    guessed_a_size: float
    order_checksum: float
    read_so_far: float
    found_length: float
    lacks_a_filler: float


def _common_order(checksums: Sequence[float]) -> float:
    return comm.common([checksum for checksum in checksums if checksum != _NO_ORDER] or [_NO_ORDER])


_RULE_BY_FIELD: dict[str, comm.Rule] = {
    "stop": max,
    "batches_read": sum,
    "most_batches_read": max,
    "batches_with_samples": sum,
    "most_batches_with_samples": max,
    "samples": sum,
    "collated_samples": sum,
    "items": math.fsum,
    "guessed_a_size": max,
    "order_checksum": _common_order,
    "read_so_far": comm.common,
    "found_length": max,
    "lacks_a_filler": max,
}
_RULES = [_RULE_BY_FIELD[field] for field in _Report._fields]


class GlobalBatch(NamedTuple):
    samples: int | None
    batches: int


class BatchIterator:
    """`measure(batch, data_pass)` fills in a batch's `samples` and `count`, or marks an empty one as a filler."""

    def __init__(
        self,
        data: Any,
        seed: int,
        measure: Callable[[MicroBatch, int], None],
        sizer: Sizer,
        checks: Checks,
        may_regroup: bool = False,
    ) -> None:
        self.data = data
        sizer.learn(())
        self.source = source_for(data, seed, sizer, may_regroup)
        self.drops_last_window = False
        # The positions in this pass, if known, and how many the data claimed to have when the pass began.
        self.length: int | None = None
        self._stated_length: int | None = None
        # The positions up to which every rank has a batch of full size.
        self._full_length: int | None = None
        self._samples: int | None = None
        self._measure, self._sizer, self._checks = measure, sizer, checks
        self._spare: MicroBatch | None = None
        # The data as the script has made it, if the run may be saved.
        self._first_contents: Contents | None = None
        # Whether the run of the checkpoint that is resumed had reached its limits.
        self.follows_a_finished_run = False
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

    def global_batch(self) -> "GlobalBatch":
        # A stream's first batch says little about the others.
        source, batches = self.source, self.batches_per_rank * comm.world.size
        is_steady = source.states_batch_size or isinstance(source, ListSource)
        return GlobalBatch(source.batch_size * batches if source.batch_size and is_steady else None, batches)

    def rewind(self, data_pass: int, position: int = 0) -> None:
        self._go_to(data_pass, position)
        self._stream_state: StreamState | None = None
        # Kept until the data has been compared with it.
        self._stored: resuming.StoredPosition | None = None

    def _go_to(self, data_pass: int, position: int) -> None:
        self.data_pass, self.position = data_pass, position
        self.source.rewind()
        self._pass_is_open = False
        self._had_a_window = position > 0
        self._batches: Iterator[MicroBatch] | None = None
        # Read, but not yet handed out, because a rank asked to stop.
        self._waiting: tuple[list[MicroBatch], int] | None = None

    @contextmanager
    def inside(self, others: list["BatchIterator"]) -> Iterator[None]:
        """Read without disturbing the feeds of enclosing engines, which may be halfway through the same data."""
        layers = [layer for other in others for layer in other.source.layers()]
        self.source.borrowed = set(map(id, layers))
        found = (getattr(layer, "generator", None) for layer in layers)
        states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    def start(self) -> None:
        """Check the data on all ranks, before a run."""
        self._is_unchecked = True
        if self.source.refusal:
            self._checks.stop("data", self.source.refusal)
        if self._batches is None:
            self.source.start(self.data_pass)
            if fault := self.source.fault:
                self.source.fault = None
                self._checks.stop("data", fault, RankMismatchError)
        self._sizer.data_has_samples = self.source.batch_size is not None or self.source.dataset is not None
        if not self._pass_is_open:
            self._take_length()

    def open_pass(self) -> None:
        """Call on all ranks before a pass is read. Handlers and `set_epoch` may have changed the data."""
        if self._pass_is_open:
            return
        self.source.set_epoch(self.data_pass)
        self._take_length()
        if self.source.shared and comm.world.size > 1 and self._checks.is_on("data"):
            self._require_same_samples()
        if self._stored is not None and self._stored.is_within_a_pass and self.position:
            with comm.failing_together("compare the data with the checkpoint's", CheckpointError):
                self._stored.require_same_amount(self._stated_length, self._samples)
            if self.length is not None:
                self.length = self._stored.length or self.length
        self._pass_is_open = True

    def _require_same_samples(self) -> None:
        own = self.source.contents(for_other_ranks=True)
        kind = first_difference(comm.broadcast_object("compare the samples", own), own)
        if kind := next(filter(None, comm.gather_objects("compare the samples", kind)), None):
            self._checks.stop(
                "data",
                f"The ranks' {kind} has the same size but other samples, as after a split or a shuffle without a "
                "seed. Samples that one rank has set aside would be trained on by another. Seed it alike on all "
                "ranks, as with random_split(..., generator=torch.Generator().manual_seed(0)), or pass "
                "disttrain.sharded(data) if each has its own share.",
                RankMismatchError,
            )

    def note_contents(self) -> None:
        """Before any handler has run."""
        self._first_contents = self._first_contents or self.source.contents()

    def _take_length(self) -> None:
        source, ranks = self.source, comm.world.size
        identity = source.identity() if source.shared and ranks > 1 else "its own share"
        length = source.length()
        full = length - 1 if length and source.ends_short() else length
        everyone = comm.gather_objects("compare the data", (identity, length, full))
        identities, lengths, fulls = zip(*everyone, strict=True)
        if len(set(identities)) > 1 or (source.shared and len(set(lengths)) > 1):
            found = identities if len(set(identities)) > 1 else [f"{n} batches" for n in lengths]
            raise RankMismatchError(f"The ranks have different data ({comm.describe_ranks(found)}). {_SAME_DATA}")
        self.length = self._full_length = None
        if None not in lengths:
            spread = 1 if source.shared else ranks
            self.length, self._full_length = max(lengths) * spread, min(fulls) * spread
        self._stated_length, self._samples = self.length, source.sample_count()
        if self.length == 0:
            raise ConfigurationError("The data has no batches. Check the dataset, and drop_last with its batch size.")

    def _end(self) -> int | None:
        """The position at which this pass ends, if known."""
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

    def take_over(self, earlier: "BatchIterator") -> None:
        """Go on where `earlier` stopped, if this is a new loader over the same data set."""
        then, now = earlier.source, self.source
        is_same = now.dataset is not None and now.dataset is then.dataset
        is_same &= (now.batch_size, now.shared, now.length()) == (then.batch_size, then.shared, then.length())
        if all(comm.gather_objects("compare the data with the last run's", is_same)):
            self.load_state_dict(earlier.state_dict(), pass_is_done=False)

    def next_window(self, local_stop: int) -> tuple[Window | None, int]:
        """Return the next window, or None at the end of a pass, and the highest of the ranks' stop codes."""
        for _ in range(_MOST_WINDOWS_PASSED_OVER):
            if self.drops_last_window and self.pass_is_over():
                break
            local, positions = self._read()
            if self._is_unchecked:
                self._check_the_data()
            real = [micro for micro in local if not micro.is_filler]
            ready = time.perf_counter()
            total = self._merge_reports(local_stop, positions, local, real)
            waited = time.perf_counter() - ready
            if total.stop:
                return None, int(total.stop)
            self._advance(total)
            if total.batches_with_samples and not self._drops(total):
                self._had_a_window = True
                return self._window(real, total, waited), 0
            if not total.batches_read or self.pass_is_over():
                break
        else:
            raise ConfigurationError(
                f"{_MOST_WINDOWS_PASSED_OVER} updates in a row had no samples, or were dropped as incomplete. Check "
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
        if self._waiting is None:
            # The iterator is kept only if the reading succeeds, since a generator that raised would look like the end
            # of the data.
            batches, self._batches = self._batches or self._open(), None
            local, positions = self.source.take(batches)
            for micro in local:
                self._measure(micro, self.data_pass)
                if not micro.is_filler:
                    self._spare = micro
            self._batches, self._waiting = batches, (local, positions)
        return self._waiting

    def _open(self) -> Iterator[MicroBatch]:
        return holding.fit_to_hold(self.source.open(self.data_pass, self.position), self.batches_per_rank)

    def _merge_reports(self, stop: int, positions: int, local: list[MicroBatch], real: list[MicroBatch]) -> _Report:
        collated = [micro.origin.samples if micro.origin else micro.samples for micro in local]
        report = _Report(
            stop=stop,
            batches_read=positions,
            most_batches_read=positions,
            batches_with_samples=len(real),
            most_batches_with_samples=len(real),
            samples=sum(micro.samples for micro in real),
            collated_samples=sum(collated),
            items=sum(micro.count for micro in real),
            guessed_a_size=not all(micro.size_is_known for micro in real),
            order_checksum=local[0].order_checksum if local else _NO_ORDER,
            read_so_far=self.source.read_so_far,
            found_length=self.source.found_length(),
            lacks_a_filler=self._spare is None,
        )
        return _Report(*comm.merge("go on to the next batches", report, _RULES))

    def _advance(self, total: _Report) -> None:
        self._waiting = None
        if math.isnan(total.order_checksum) or math.isnan(total.read_so_far):
            raise RankMismatchError(
                f"The ranks read different data near batch {self.position}, perhaps from a sampler or stream with "
                f"an unseeded generator of its own. {_SAME_DATA}"
            )
        if not total.batches_read:
            return
        spread = 1 if self.source.shared else comm.world.size
        self._before_the_window = self.position, self._stream_state
        self.position += int(total.batches_read if self.source.shared else total.most_batches_read * spread)
        self._stream_state = self.source.stream_state()
        if self.length is not None:
            self.length = max(self.length, int(total.found_length) * spread)

    def put_back(self) -> None:
        """Go to the place before the latest window."""
        self.position, self._stream_state = self._before_the_window
        self._batches = None
        self.source.restore(self._stream_state)

    def _drops(self, total: _Report) -> bool:
        if not self.drops_last_window:
            return False
        width, source = comm.world.size * self.batches_per_rank, self.source
        if self.length is None and source.states_batch_size and source.batch_size:
            return total.collated_samples < width * source.batch_size
        return total.batches_read < width

    def _window(self, real: list[MicroBatch], total: _Report, waited: float) -> Window:
        longest = int(total.most_batches_with_samples)
        if total.lacks_a_filler:
            # A rank that never had a batch borrows one to use as its filler.
            offer = comm.world.rank if len(real) == longest else math.inf
            (lender,) = comm.merge("find a filler", [offer], [min])
            lent = comm.broadcast_object("lend a filler", self._spare, source=int(lender))
            self._spare = self._spare or lent
        if len(real) < longest:
            assert self._spare is not None
            real += [dataclasses.replace(self._spare, is_filler=True, samples=0, count=0.0)] * (longest - len(real))
        return Window(
            local_batches=real,
            global_batches=int(total.batches_with_samples),
            global_samples=int(total.samples),
            global_count=float(total.items),
            data_pass=self.data_pass,
            collated_samples=int(total.collated_samples),
            sizes_are_known=not total.guessed_a_size,
            waited_seconds=waited,
        )

    def _marks(self) -> resuming.Marks:
        source, contents = self.source, self.source.contents()
        return resuming.Marks(
            samples=self._samples,
            columns=contents,
            is_static=are_alike(contents, self._first_contents),
            first_indices=source.first_indices(),
            first_batch=source.first_batch,
            first_parts=source.first_parts,
        )

    def _check_the_data(self) -> None:
        """Once per run, when the first batches have been read."""
        source, stored, changed = self.source, self._stored, False
        fault, source.fault = source.fault, None
        if stored is not None and stored.is_within_a_pass and stored.data_pass == self.data_pass:
            fault = fault or stored.fault_within_a_pass(self._marks())
        elif stored is not None:
            marks = self._marks()
            fault = fault or stored.fault_between_passes(marks, self.follows_a_finished_run)
            changed = stored.has_other_samples(marks)
        faults, changes = zip(*comm.gather_objects("check the data", (fault, changed)), strict=True)
        if found := next(filter(None, faults), None):
            self._checks.stop("data", found, CheckpointError)
        self._is_unchecked, self._stored = False, None
        if any(changes):
            comm.announce("this epoch's data differs from that of the checkpoint's last epoch")

    def is_other_than_the_checkpoint_s(self) -> bool:
        """Call on all ranks, at the end of a resumed run that has read nothing."""
        stored, is_other = self._stored, False
        if stored is not None and stored.marks.is_static is not False:
            if stored.marks.first_batch is not None:
                self.source.peek(stored.data_pass)
            marks = self._marks()
            is_other = stored.has_other_samples(marks) or stored.has_another_first_batch(marks)
        return any(comm.gather_objects("compare the data with the checkpoint's", is_other))

    def state_dict(self, alone: bool = False) -> dict[str, Any]:
        """Call on all ranks, unless `alone`. Data that shards itself is then read again up to its place."""
        stream_state, stored = self._stream_state, self._stored
        if stored is not None and stored.data_pass == self.data_pass:
            marks, length, stated = stored.marks, stored.length or self.length, stored.stated_length
        else:
            marks, length, stated = self._marks(), self.length, self._stated_length
        own = None if stream_state is None else stream_state.state, resuming.describe_rank(stream_state, marks)
        if alone:
            unknown = None, resuming.describe_rank(None, resuming.Marks())
            everyone = [own] if self.source.shared or comm.world.size == 1 else [unknown] * comm.world.size
        elif self.source.shared:
            everyone = [comm.broadcast_object("save the data position", own)]
        else:
            everyone = comm.gather_objects("save each rank's data position", own)
        return {
            "pass": self.data_pass,
            "position": self.position,
            "length": length,
            "stated_length": stated,
            "batch_size": self.source.batch_size,
            "shared": self.source.shared,
            "streams": [state for state, _ in everyone],
            "marks": [described for _, described in everyone],
        }

    def check_state_dict(self, state: dict[str, Any], pass_is_done: bool) -> None:
        resuming.read_position(state, self.source, self.length, pass_is_done)

    def load_state_dict(self, state: dict[str, Any], pass_is_done: bool) -> None:
        """Needs no other rank. The data is compared later, since the user's own saved state may restore it."""
        stored = resuming.read_position(state, self.source, self.length, pass_is_done)
        self._go_to(stored.data_pass, stored.position)
        self._stored, self._stream_state = stored, stored.stream_state
        self.source.restore(stored.stream_state)

"""Where a run stands: its counters, its place in the epoch and in the data, and what of that is stored."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from disttrain.data import BatchIterator
from disttrain.data.iterator import GlobalBatch
from disttrain.data.sources import is_same_data
from disttrain.engine.state import Seeds, State
from disttrain.engine.step import Step
from disttrain.errors import CheckpointError, ConfigurationError, require_count
from disttrain.runtime import comm, progress
from disttrain.wording import shown

_COUNTERS = ("iteration", "epoch", "seed", "skipped_updates", "loss", "loss_terms", "grad_norm", "learning_rates")
LIMITS = ("max_epochs", "max_iters")


class Cut(IntEnum):
    """How `terminate_epoch` ends an epoch. Ranks agree on the highest."""

    NO = 0
    WITH_EPOCH_COMPLETED = 1
    WITHOUT_EPOCH_COMPLETED = 2


@dataclass
class Position:
    """The counters in `state`, and how far the current epoch has come."""

    state: State
    # Windows done in the current epoch; None between epochs.
    in_epoch: int | None = None
    # The `epoch_length` that `run` was given.
    fixed_length: int | None = None
    # The length that the current epoch keeps, although `set_data` has replaced its data.
    kept_length: int | None = None
    cut: Cut = Cut.NO
    # The iteration after which `set_data` last replaced the data.
    data_set_at: int | None = None
    # What `state.epoch_length` was last set to here.
    expected_length: int | None = None

    @property
    def length(self) -> int | None:
        """The length of the current epoch, or None if its data decides that."""
        return self.fixed_length or self.kept_length

    @property
    def epochs_done(self) -> int:
        return self.state.epoch if self.in_epoch is None else self.state.epoch - 1

    @property
    def iterations_are_done(self) -> bool:
        return self.state.max_iters is not None and self.state.iteration >= self.state.max_iters

    @property
    def is_done(self) -> bool:
        epochs_are_done = self.state.max_epochs is not None and self.epochs_done >= self.state.max_epochs
        return epochs_are_done or self.iterations_are_done

    def is_behind(self, stored: Mapping[str, Any]) -> bool:
        """Whether this run's limits lie before `stored`, as those of a script's earlier stage do."""
        limits = (self.state.max_epochs, stored["epoch"]), (self.state.max_iters, stored["iteration"])
        return any(limit is not None and limit < reached for limit, reached in limits)

    def set_limits(self, limits: Mapping[str, int | None], loaded: Mapping[str, Any]) -> None:
        """Take the arguments of `run`. What they leave open comes from the `loaded` state, which may be empty."""
        source = limits if any(limits[name] for name in LIMITS) else loaded
        self.state.max_iters = source.get("max_iters")
        self.state.max_epochs = source.get("max_epochs") or (None if self.state.max_iters else 1)
        self.fixed_length = limits["epoch_length"] or loaded.get("fixed_length")

    def restart(self) -> None:
        state = self.state
        state.iteration = state.epoch = state.skipped_updates = 0
        state.metrics, self.data_set_at = {}, None
        self.end_epoch()

    def end_epoch(self) -> None:
        self.in_epoch, self.kept_length, self.cut = None, None, Cut.NO

    def expect(self, epoch_length: int | None) -> None:
        """Take this to be the length of the current epoch and of all that follow."""
        state = self.state
        self.expected_length = state.epoch_length = epoch_length or state.epoch_length
        if state.epoch_length is not None:
            before_this_epoch = state.iteration - (self.in_epoch or 0)
            state.surplus = before_this_epoch - self.epochs_done * state.epoch_length

    def capture(self) -> dict[str, Any]:
        rare = {"kept_length": self.kept_length, "cut": int(self.cut) or None, "data_set_at": self.data_set_at}
        counters = {name: getattr(self.state, name) for name in _COUNTERS}
        counters |= {"in_epoch": self.in_epoch, "is_done": self.is_done}
        return counters | {key: value for key, value in rare.items() if value is not None}

    def restore(self, stored: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            if name in stored:
                setattr(self.state, name, stored[name])
        self.in_epoch, self.kept_length = stored["in_epoch"], stored.get("kept_length")
        self.cut, self.data_set_at = Cut(stored.get("cut", 0)), stored.get("data_set_at")


class DataReader:
    """Keeps an engine's batch iterator from run to run, and its place in the data. All ranks make the same calls."""

    def __init__(self, step: Step, position: Position, seeds: Seeds) -> None:
        self._step, self._position, self._seeds = step, position, seeds
        self.iterator: BatchIterator | None = None
        # The global batch of the data which the run was given, whatever `set_data` has put in its place.
        self.first_global_batch = GlobalBatch(None, 0)
        # The stored place in data that `set_data` had put in, until the script has had its chance to do so again.
        self._awaited: Mapping[str, Any] | None = None

    @property
    def current(self) -> BatchIterator:
        assert self.iterator is not None
        return self.iterator

    def new_iterator(self, data: Any) -> BatchIterator:
        step = self._step
        return BatchIterator(data, self._position.state.seed, step.measure, step.sizer, step.checks, step.accumulates)

    def start_run(self, data: Any, fresh: bool, resources: ExitStack) -> BatchIterator:
        """Open the data of a run. With `fresh`, the counters have started again."""
        earlier, seeds = self.iterator, self._seeds
        self._awaited = None
        if fresh and self._step.continues and earlier is not None:
            seeds.first_pass = earlier.data_pass + (1 if earlier.position else 0)
        # The iterator is kept if it can be, so that its workers live on.
        is_same = earlier is not None and is_same_data(earlier.data, data)
        if all(comm.gather_objects("compare the data with the last run's", is_same)) and earlier is not None:
            iterator, earlier.source.seed = earlier, self._position.state.seed
            if fresh:
                iterator.rewind(seeds.first_pass)
        else:
            iterator = self.new_iterator(data)
            iterator.rewind(seeds.first_pass + self._position.epochs_done)
        self._read(iterator, resources)
        self.first_global_batch = iterator.global_batch()
        if earlier is not None and iterator is not earlier and self._position.in_epoch is not None:
            iterator.take_over(earlier)
        return iterator

    def start_again(self, data: Any, resources: ExitStack) -> BatchIterator:
        """Go back to the data that the run was given, before a rollback restores an earlier place in it."""
        self._awaited = None
        iterator = self.current if self._position.data_set_at is None else self.new_iterator(data)
        iterator.rewind(iterator.data_pass)
        self._read(iterator, resources)
        return iterator

    def _read(self, iterator: BatchIterator, resources: ExitStack) -> None:
        self.iterator = iterator
        iterator.source.borrowed = set()
        # The context would keep an iterator and its workers alive after `set_data` has replaced it.
        readers = (engine.reading for engine in progress.now.runs)
        if outer := [other.iterator for other in readers if other is not self and other.iterator]:
            resources.enter_context(iterator.inside(outer))
        iterator.start()
        self._step.size_windows(iterator)

    def replace(self, data: Any, resources: ExitStack) -> None:
        """Read other data, for `set_data`. An epoch that is under way keeps its length, as in Ignite."""
        earlier, position = self.current, self._position
        stored, self._awaited = self._awaited, None
        data_pass, read = earlier.data_pass, earlier.position
        if stored is not None:
            data_pass, read = stored["data"]["pass"], stored["data"]["position"]
        iterator = self.new_iterator(data)
        iterator.rewind(data_pass + (1 if read else 0))
        self._read(iterator, resources)
        if stored is not None and stored["in_epoch"] == position.in_epoch:
            # The run has not moved since the resume, so this is the data that was being read.
            self._load_place(stored)
            return
        if position.in_epoch and position.fixed_length is None:
            position.kept_length = position.kept_length or earlier.windows_per_pass()
        position.data_set_at = position.state.iteration

    def capture(self, alone: bool = False) -> dict[str, Any]:
        """Return the place in the data. With `alone`, this needs no other rank."""
        if self._awaited is not None:
            place = self._awaited["data"]
        else:
            place = None if self.iterator is None else self.iterator.state_dict(alone)
        return {"first_pass": self._seeds.first_pass, "data": place}

    def check(self, stored: Mapping[str, Any]) -> None:
        if "data_set_at" not in stored and not self._position.is_behind(stored):
            self.current.check_state_dict(stored["data"], self._is_between_passes(stored))

    def _is_between_passes(self, stored: Mapping[str, Any]) -> bool:
        return stored["in_epoch"] is None and self._position.fixed_length is None

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Go to a stored place, after the position's own `restore`. This needs no other rank."""
        self._seeds.first_pass = stored.get("first_pass", 0)
        self.current.source.seed = self._position.state.seed
        self.current.follows_a_finished_run = stored.get("is_done", True)
        if stored.get("data") is None:
            self._find_place()
        elif "data_set_at" in stored or self._position.is_behind(stored):
            self._awaited = stored
        else:
            self._load_place(stored)

    def _load_place(self, stored: Mapping[str, Any]) -> None:
        self.current.load_state_dict(stored["data"], self._is_between_passes(stored))

    def _find_place(self) -> None:
        """Work out the place from the counters alone, as if every epoch had been read in full."""
        iterator, position = self.current, self._position
        passes, windows = position.epochs_done, position.in_epoch or 0
        if position.fixed_length is not None:
            per_pass = iterator.windows_per_pass()
            passes, windows = divmod(position.state.iteration, per_pass) if per_pass else (0, position.state.iteration)
        iterator.rewind(self._seeds.first_pass + passes, windows * iterator.batches_per_rank * comm.world.size)

    @property
    def awaits_data(self) -> bool:
        return self._awaited is not None

    def stop_waiting(self) -> None:
        """Before the first window: go on with the data that `run` was given, if no handler has set any."""
        stored, self._awaited = self._awaited, None
        if stored is not None:
            self._step.checks.stop(
                "data",
                f"The run that is resumed had replaced its data with set_data after iteration {stored['data_set_at']}, "
                "and this one would go on with the data that run() was given. Call set_data again in a handler of "
                "STARTED, where state.iteration is already that of the checkpoint.",
                CheckpointError,
            )
            self._load_place(stored)
            if self.current.position and self._is_between_passes(stored):
                self.current.next_pass()


def with_all_counters(given: Any) -> dict[str, Any]:
    """Check and complete what `load_state_dict` was given. Ignite's has a length, and an epoch or an iteration."""
    if not isinstance(given, Mapping) or not {"iteration", "epoch"} & given.keys():
        raise ConfigurationError(
            'load_state_dict takes what state_dict returned, or Ignite\'s "epoch_length" with "epoch" or "iteration", '
            f"but got {shown(given)}."
        )
    stored = dict(given)
    for name in (*LIMITS, "epoch_length"):
        if stored.get(name) is not None:
            require_count(name, stored[name])
    if "in_epoch" in stored:
        return stored
    length = require_count("epoch_length", stored.get("epoch_length"))
    iteration = stored["iteration"] if "iteration" in stored else require_count("epoch", stored["epoch"], 0) * length
    epochs, in_epoch = divmod(require_count("iteration", iteration, 0), length)
    if in_epoch:
        return stored | {"iteration": iteration, "epoch": epochs + 1, "in_epoch": in_epoch}
    return stored | {"iteration": iteration, "epoch": epochs, "in_epoch": None}

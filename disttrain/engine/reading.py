"""An engine's data from run to run: which feed it reads, and where in that it goes on."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from disttrain.data import BatchIterator, MicroBatch
from disttrain.data.iterator import GlobalBatch
from disttrain.data.sources import is_same_data
from disttrain.engine.position import Position
from disttrain.engine.seeds import Seeds
from disttrain.engine.step import Step
from disttrain.errors import CheckpointError
from disttrain.runtime import comm


class DataReader:
    """All ranks make the same calls. `outer_iterators` gives those of the engines that are running around this one."""

    def __init__(
        self, step: Step, position: Position, seeds: Seeds, outer_iterators: Callable[[], list[BatchIterator]]
    ) -> None:
        self._step, self._position, self._seeds, self._outer_iterators = step, position, seeds, outer_iterators
        self.iterator: BatchIterator | None = None
        # That of the data which the run was given, whatever `set_data` has put in its place.
        self.first_global_batch = GlobalBatch(None, 0)
        # The stored place in data that `set_data` had put in, until the script has had its chance to do so again.
        self._awaited: Mapping[str, Any] | None = None

    @property
    def current(self) -> BatchIterator:
        assert self.iterator is not None
        return self.iterator

    def new_iterator(self, data: Any) -> BatchIterator:
        step = self._step
        return BatchIterator(data, self._position.state.seed, self._measure, step.sizer, step.checks, step.accumulates)

    def _measure(self, micro: MicroBatch, data_pass: int) -> None:
        self._step.measure(micro, self._position.state.seed, data_pass)

    def start_run(self, data: Any, fresh: bool, resources: ExitStack) -> BatchIterator:
        earlier, seeds = self.iterator, self._seeds
        self._awaited = None
        if fresh and self._step.continues and earlier is not None:
            seeds.first_pass = earlier.data_pass + (1 if earlier.position else 0)
        # The feed is kept if it can be, so that its workers live on.
        is_same = earlier is not None and is_same_data(earlier.data, data)
        if all(comm.gather_objects("compare the data with the last run's", is_same)) and earlier is not None:
            iterator = earlier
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
        """Within a run, before an earlier place is restored. `data` is what the run was given."""
        assert self.iterator is not None
        iterator, self._awaited = self.iterator if self._position.data_set_at is None else self.new_iterator(data), None
        iterator.rewind(iterator.data_pass)
        self._read(iterator, resources)
        return iterator

    def _read(self, iterator: BatchIterator, resources: ExitStack) -> None:
        self.iterator = iterator
        iterator.source.borrowed = set()
        # The context would keep a feed and its workers alive after `set_data` has replaced it.
        if outer := self._outer_iterators():
            resources.enter_context(iterator.inside(outer))
        iterator.start()
        self._step.size_windows(iterator)

    def replace(self, data: Any, resources: ExitStack) -> None:
        """For `set_data`. An epoch that is under way keeps its length, as in Ignite."""
        earlier, position = self.iterator, self._position
        assert earlier is not None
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
        """With `alone`, it needs no other rank."""
        if self._awaited is not None:
            place = self._awaited["data"]
        else:
            place = None if self.iterator is None else self.iterator.state_dict(alone)
        return {"first_pass": self._seeds.first_pass, "data": place}

    def check(self, stored: Mapping[str, Any]) -> None:
        assert self.iterator is not None
        if "data_set_at" not in stored and not self._position.is_behind(stored):
            self.iterator.check_state_dict(stored["data"], self._is_between_passes(stored))

    def _is_between_passes(self, stored: Mapping[str, Any]) -> bool:
        return stored["in_epoch"] is None and self._position.fixed_length is None

    def restore(self, stored: Mapping[str, Any]) -> None:
        """After the position's own `restore`. Needs no other rank."""
        assert self.iterator is not None
        self._seeds.first_pass = stored.get("first_pass", 0)
        self.iterator.source.seed = self._position.state.seed
        self.iterator.follows_a_finished_run = stored.get("is_done", True)
        if stored.get("data") is None:
            self._find_place()
        elif "data_set_at" in stored or self._position.is_behind(stored):
            self._awaited = stored
        else:
            self._load_place(stored)

    def _load_place(self, stored: Mapping[str, Any]) -> None:
        assert self.iterator is not None
        self.iterator.load_state_dict(stored["data"], self._is_between_passes(stored))

    def _find_place(self) -> None:
        """From the counters alone, as if every epoch had been read in full."""
        iterator, position = self.iterator, self._position
        assert iterator is not None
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
            if self.iterator is not None and self.iterator.position and self._is_between_passes(stored):
                self.iterator.next_pass()

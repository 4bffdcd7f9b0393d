"""Decides whether a sharded model may hold whole weights and gradients for a window, to communicate less.

The first update of a run holds nothing extra, and shows how much memory an update needs.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any

from disttrain import nested
from disttrain.backends import DistributedModel
from disttrain.checkpoint.part import Choices
from disttrain.data import MicroBatch, Window
from disttrain.runtime import comm, devices
from disttrain.supervised.options import Options
from disttrain.wording import gibibytes

# Beside what it keeps, a rank must have room for this many times what an update has needed.
_MARGIN = 2
# The rest of a device is left to fragmentation, and to libraries that allocate by themselves.
_USABLE = 0.9
_NOTHING = nullcontext()


class Room(IntEnum):
    """A rank's verdict on a window. The highest of all ranks' holds."""

    ENOUGH = 0
    NOT_FOR_THIS_WINDOW = 1
    TOO_LITTLE = 2


@dataclass
class _Record:
    # The bytes in use before the first update, and the most that the run has needed beyond those and what it keeps.
    at_the_start: int | None = None
    needed: int = 0
    # The elements of the largest batch that `needed` covers.
    largest_batch: int = 0
    has_kept: bool = False
    # Once the room has run out, the run stays as it is, so that its rounding does not follow the machine's load.
    has_given_way: bool = False


class SpareMemory(Choices):
    """A checkpoint holds the record, since reducing once per window changes the order of sums."""

    def __init__(self, backend: DistributedModel, options: Options) -> None:
        self._backend, self._options, self._record = backend, options, _Record()
        # The bytes that keeping takes. 0 where nothing can be kept.
        self._cost = 0
        self._is_announced = self._has_kept_here = False

    def follow_data(self, sync_each_batch: bool) -> None:
        may_keep = comm.world.size > 1 and not sync_each_batch and not self._backend.is_offloaded
        self._cost = self._backend.bytes_to_keep() if may_keep else 0
        self._backend.may_keep = False

    def room_for(self, batches: list[MicroBatch]) -> Room:
        """Judge this rank's memory, alone. The verdict travels with the window's counts."""
        record = self._record
        if not self._cost or record.has_given_way or (memory := devices.memory_use(self._backend.device)) is None:
            return Room.NOT_FOR_THIS_WINDOW
        if record.at_the_start is None:
            record.at_the_start = memory.used
        if not record.largest_batch:
            return Room.NOT_FOR_THIS_WINDOW
        kept = self._cost if self._has_kept_here else 0
        record.needed = max(record.needed, memory.peak - record.at_the_start - kept)
        room = _USABLE * (memory.used + memory.free) - record.at_the_start - self._cost
        if _MARGIN * record.needed > room:
            return Room.TOO_LITTLE
        growth = _largest(batches) / record.largest_batch
        return Room.ENOUGH if _MARGIN * record.needed * growth <= room else Room.NOT_FOR_THIS_WINDOW

    def spent_on(self, window: Window) -> AbstractContextManager[Any]:
        """Around a window's passes, on all ranks."""
        backend, record = self._backend, self._record
        if self._cost:
            record.largest_batch = max(record.largest_batch, _largest(window.local_batches))
            self._follow(Room(int(window.lack_of_room)))
        backend.reduces_once = backend.may_keep or self._options.sync_each_batch == "never"
        return backend.keeping_weights() if self._cost else _NOTHING

    def _follow(self, room: Room) -> None:
        backend, record = self._backend, self._record
        backend.may_keep = room is Room.ENOUGH
        if backend.may_keep:
            record.has_kept = self._has_kept_here = True
            if not self._is_announced:
                self._is_announced = True
                comm.announce(
                    f"there is memory to spare, so each rank keeps {backend.what_is_kept} for a window "
                    f"({gibibytes(self._cost)}) and communicates less; sync_each_batch=True forbids this"
                )
        elif room is Room.TOO_LITTLE:
            record.has_given_way = True
            if record.has_kept:
                rounding = "; this changes the order of sums, and so the last bits" if backend.can_reduce_once else ""
                comm.announce(f"memory is short, so the ranks no longer keep {backend.what_is_kept}{rounding}")

    def _layout(self) -> list[Any]:
        return [self._backend.name, comm.world.size, self._backend.placement, self._backend.precision]

    def chosen(self) -> dict[str, Any]:
        return {"spare_memory": {"layout": self._layout(), "record": asdict(self._record)}} if self._cost else {}

    def choose_as(self, stored: Mapping[str, Any]) -> None:
        state = stored.get("spare_memory")
        self._record = _Record(**state["record"]) if state and state["layout"] == self._layout() else _Record()


def _largest(batches: list[MicroBatch]) -> int:
    return max((max(nested.elements(micro.x), micro.samples, 1) for micro in batches), default=1)

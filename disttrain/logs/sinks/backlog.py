"""Records that wait for a tracker, in bounded memory. One thread adds, and another takes."""

import threading
import time
from collections import deque
from typing import NamedTuple

from disttrain.logs.record import Record
from disttrain.runtime import comm

MOST_VALUES = 1_000_000
# A histogram takes about as much memory as this many scalars.
_PER_HISTOGRAM = 50


class Entry(NamedTuple):
    step: int
    record: Record
    wall_time: float

    @property
    def size(self) -> int:
        return len(self.record.scalars) + _PER_HISTOGRAM * len(self.record.histograms)


class Backlog:
    def __init__(self, where: str) -> None:
        self._where = where
        self._entries: deque[Entry] = deque()
        self._size = 0
        self._has_dropped = False
        self._mutex = threading.Lock()

    def add(self, step: int, record: Record) -> None:
        entry = Entry(step, record, time.time())
        with self._mutex:
            self._entries.append(entry)
            self._size += entry.size
            is_full = self._size > MOST_VALUES
            while self._size > MOST_VALUES and len(self._entries) > 1:
                self._size -= self._entries.popleft().size
        if is_full and not self._has_dropped:
            self._has_dropped = True
            comm.announce(f"{MOST_VALUES:,} values are waiting for {self._where}, so the oldest are dropped")

    def oldest(self, most_values: int) -> list[Entry]:
        """At least one, if any waits. They stay until `remove`."""
        found: list[Entry] = []
        size = 0
        with self._mutex:
            for entry in self._entries:
                if (size := size + entry.size) > most_values and found:
                    break
                found.append(entry)
        return found

    def remove(self, entries: list[Entry]) -> None:
        with self._mutex:
            for entry in entries:
                if self._entries and self._entries[0] is entry:
                    self._size -= self._entries.popleft().size

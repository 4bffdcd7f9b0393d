"""TensorBoard's record format.

TensorBoard's own writer checksums in pure Python on a thread, which costs more than computing the histograms,
and loses its queue when the process is killed.
"""

import re
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

_PREFIX = "events.out.tfevents."


class EventFile:
    """A new file in `folder`. An event is with the operating system when `write` returns."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / _next_name(folder)
        self.size = 0
        self._file = self.path.open("xb")
        # From version 2 on, readers take a session's start as the order to forget later steps.
        try:
            self.write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        except OSError:  # On a full disk, each further attempt would leave an empty file.
            with suppress(OSError):
                self._file.close()
            self.path.unlink()
            raise

    def write(self, event: Event) -> None:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self.size += self._file.write(b"".join((length, _checksum(length), data, _checksum(data))))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def read_events(path: Path, start: int, stop: int) -> Iterator[Event]:
    """The events between two offsets, up to the first that is damaged."""
    with path.open("rb") as file:
        file.seek(start)
        while file.tell() < stop:
            length = file.read(8)
            if file.read(4) != _checksum(length):
                return
            data = file.read(struct.unpack("<Q", length)[0])
            if file.read(4) != _checksum(data):
                return
            yield Event.FromString(data)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _next_name(folder: Path) -> str:
    """Readers take files in the order of their names, so this one must sort last even on a slower clock."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    name = f"{_PREFIX}{seconds:010d}.{nanoseconds:09d}.disttrain"
    last = max((path.name for path in folder.glob(f"{_PREFIX}*")), default="")
    if name <= last and (stamp := re.match(r"\d{10}", last.removeprefix(_PREFIX))):
        return f"{_PREFIX}{int(stamp[0]) + 1:010d}.{nanoseconds:09d}.disttrain"
    return name

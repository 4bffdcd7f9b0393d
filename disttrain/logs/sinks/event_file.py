"""TensorBoard's record format, and a folder of such files on a disk.

TensorBoard's own writer checksums in pure Python on a thread, which costs more than computing the histograms,
and loses its queue when the process is killed.
"""

import os
import re
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

from disttrain.runtime import comm
from disttrain.stores import read_range

PREFIX = "events.out.tfevents."
# Where an event lies: its file's name, and the offsets of its start and its end.
Span = list[Any]


class DiskEvents:
    """Appends events to a file in a folder. An event is with the operating system when `append` returns."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def open(self) -> None:
        """Check that the folder takes files.

        The event file is created later: TensorBoard follows only the newest, and this job may yet be refused.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._folder).close()

    def withdraw(self) -> None:
        if self._file is not None:
            self.close()
            self._path.unlink(missing_ok=True)

    def _begin_file(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path = self._folder / next_name(path.name for path in self._folder.glob(f"{PREFIX}*"))
        self._file, self._size = self._path.open("xb"), 0
        self._inode = os.fstat(self._file.fileno()).st_ino
        try:
            self._write(first_record())
        except OSError:  # On a full disk, each further attempt would leave an empty file.
            self._path.unlink()
            raise

    def append(self, event: Event) -> Span:
        if self._file is not None and self._was_deleted(self._file):
            comm.announce(f"the logs in {self._folder} were deleted during the run; later ones are written anew")
            self.close()
        if self._file is None:
            self._begin_file()
        start = self._size
        self._write(to_record(event))
        return [self._path.name, start, self._size]

    def _was_deleted(self, file: BinaryIO) -> bool:
        # NFS keeps an open file under another name, so the count of its links would not tell.
        try:
            return os.stat(file.name).st_ino != self._inode
        except FileNotFoundError:
            return True

    def _write(self, record: bytes) -> None:
        assert self._file is not None
        try:
            self._size += self._file.write(record)
            self._file.flush()
        except OSError:
            # Readers stop at a torn record, so the next event starts a new file.
            self.close()
            raise

    def read(self, name: str, start: int, stop: int) -> bytes:
        return read_range(self._folder / name, start, stop)

    def unsent(self) -> dict[str, Any]:
        """Return what a kill would lose, for a checkpoint. A resume passes that to `send_again`."""
        return {}

    def send_again(self, unsent: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()


def first_record() -> bytes:
    """Declare version 2, from which on readers forget the later steps when a session starts."""
    return to_record(Event(wall_time=time.time(), file_version="brain.Event:2"))


def to_record(event: Event) -> bytes:
    """A record is the length of its data, that length's checksum, the data, and the data's checksum."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def read_events(file: BinaryIO) -> Iterator[Event]:
    """Yield a file's events. Raises EOFError at a record that is cut off, and ValueError at a damaged one."""
    # The size is fixed now, so that a run that is still writing cannot keep the reader here.
    left = file.seek(0, os.SEEK_END)
    file.seek(0)

    def read_checked(size: int) -> bytes:
        nonlocal left
        if (left := left - size - 4) < 0:
            raise EOFError
        data = file.read(size)
        if file.read(4) != _checksum(data):
            raise ValueError("wrong checksum")
        return data

    while left:
        (length,) = struct.unpack("<Q", read_checked(8))
        yield Event.FromString(read_checked(length))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def next_name(earlier: Iterable[str]) -> str:
    """Name a new file so that it sorts last, even on a slower clock. Readers take files in that order."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    name = f"{PREFIX}{seconds:010d}.{nanoseconds:09d}.disttrain"
    last = max(earlier, default="")
    if name <= last and (stamp := re.match(r"\d{10}", last.removeprefix(PREFIX))):
        return f"{PREFIX}{int(stamp[0]) + 1:010d}.{nanoseconds:09d}.disttrain"
    return name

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
    """An event is with the operating system when `append` returns."""

    uploader = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def open(self) -> None:
        """The file comes with the first event. TensorBoard follows only the newest, and this job may yet be refused."""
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
            return os.stat(self._path).st_ino != os.fstat(file.fileno()).st_ino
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
        return {}

    def send_again(self, unsent: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()


def first_record() -> bytes:
    """From version 2 on, readers take a session's start as the order to forget later steps."""
    return to_record(Event(wall_time=time.time(), file_version="brain.Event:2"))


def to_record(event: Event) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def events_in(records: bytes) -> Iterator[Event]:
    """Up to the first that is damaged."""
    while records[8:12] == _checksum(records[:8]):
        end = 12 + struct.unpack("<Q", records[:8])[0]
        if records[end : end + 4] != _checksum(records[12:end]):
            return
        yield Event.FromString(records[12:end])
        records = records[end + 4 :]


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def next_name(earlier: Iterable[str]) -> str:
    """Readers take files in the order of their names, so this one must sort last even on a slower clock."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    name = f"{PREFIX}{seconds:010d}.{nanoseconds:09d}.disttrain"
    last = max(earlier, default="")
    if name <= last and (stamp := re.match(r"\d{10}", last.removeprefix(PREFIX))):
        return f"{PREFIX}{int(stamp[0]) + 1:010d}.{nanoseconds:09d}.disttrain"
    return name

"""Event files in a store, which cannot append. Each grows in memory, and a thread uploads it whole from time to time.

A checkpoint carries what has not been uploaded, so that a kill leaves no gap before it.
"""

import posixpath
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from disttrain.logs.sinks.event_file import PREFIX, Span, first_record, next_name, to_record
from disttrain.logs.sinks.uploader import Uploader
from disttrain.stores import RemotePath

UPLOAD_SECONDS = 10.0
FILE_BYTES = 2**20
_MAX_WAITING_BYTES = 2**26


@dataclass
class _File:
    data: bytearray
    # How much of it the store has. None for an earlier job's file, which that job may have taken further.
    sent: int | None = 0


class StoreEvents:
    """Has the methods of `DiskEvents`."""

    def __init__(self, folder: RemotePath) -> None:
        self._folder = folder
        self.uploader = Uploader(str(folder), self._upload, UPLOAD_SECONDS)
        self._files: dict[str, _File] = {}
        self._current = ""
        self._earlier: list[str] = []
        self._mutex = threading.Lock()

    def open(self) -> None:
        """Check that the store takes files. As on a disk, the event file is created with the first event."""
        if not self.uploader.is_running:
            self._folder.mkdir()
            self._earlier = [path.name for path in self._folder.glob(f"{PREFIX}*")]
            (trial := self._folder / f".disttrain.{uuid.uuid4().hex[:8]}").write_bytes(b"")
            with suppress(OSError):  # Logs need no right to delete.
                trial.unlink()
            self._current = ""
            self.uploader.start()

    def withdraw(self) -> None:
        with self._mutex:
            files, self._files, self._current = self._files, {}, ""
        self.close()
        for name in files:
            (self._folder / name).unlink()

    def _begin_file(self, earlier: list[str]) -> None:
        self._current = next_name(earlier)
        self._files[self._current] = _File(bytearray(first_record()))

    def append(self, event: Event) -> Span:
        self.open()
        with self._mutex:
            if not self._current:
                self._begin_file([*self._earlier, *self._files])
            elif len(self._files[self._current].data) >= FILE_BYTES:
                if sum(len(file.data) for file in self._files.values()) >= _MAX_WAITING_BYTES:
                    raise OSError(f"{_MAX_WAITING_BYTES >> 20} MiB of them are waiting for the store")
                self._begin_file([self._current])
            data = self._files[self._current].data
            start = len(data)
            data += to_record(event)
            return [self._current, start, len(data)]

    def _upload(self) -> None:
        with self._mutex:
            files = sorted(self._files.items())
        for name, file in files:
            with self._mutex:
                data = bytes(file.data)
            path = self._folder / name
            if file.sent is None:
                file.sent = path.size() if path.exists() else 0
            if file.sent < len(data):
                path.write_bytes(data)
                file.sent = len(data)
            with self._mutex:
                if name != self._current and file.sent >= len(file.data):
                    del self._files[name]

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._mutex:
            if name in self._files:
                return bytes(self._files[name].data[start:stop])
        return (self._folder / name).read_bytes(start, stop)

    def unsent(self) -> dict[str, Any]:
        with self._mutex:
            files = {name: np.frombuffer(bytes(file.data), np.uint8) for name, file in self._files.items()}
        return {"folder": str(self._folder), "files": files}

    def send_again(self, unsent: dict[str, Any]) -> None:
        if unsent.get("folder") == str(self._folder):
            with self._mutex:
                for name, data in unsent["files"].items():
                    self._files.setdefault(posixpath.basename(name), _File(bytearray(data.tobytes()), sent=None))

    def close(self) -> None:
        self.uploader.close()

"""Lets the writer and the reader of `torch.distributed.checkpoint` use a store."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem

from disttrain.runtime import progress
from disttrain.stores import RemotePath

# A client copies what it is given, so a large tensor goes to it in pieces.
_PIECE_BYTES = 2**23


class StoreFiles(FileSystem):
    """Its paths are names within one checkpoint. `written` describes each file, which spares reading it back."""

    def __init__(self, folder: RemotePath) -> None:
        self._folder = folder
        self.written: dict[str, dict[str, int]] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        # An object appears whole, so the index needs no temporary name.
        name = str(path).removesuffix(".tmp")
        with (self._folder / name).open(mode) as stream:
            if mode == "rb":
                yield stream
            else:
                yield (summing := _Summing(stream))
                self.written[name] = {"bytes": summing.size, "crc32": summing.checksum}

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def rename(self, path: Any, new_path: Any) -> None:
        pass

    def mkdir(self, path: Any) -> None:
        pass

    def exists(self, path: Any) -> bool:
        return False


class _Summing(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream, self.size, self.checksum = stream, 0, 0

    def writable(self) -> bool:
        return True

    def warn(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            self._stream.write(piece)
            self.size, self.checksum = self.size + len(piece), zlib.crc32(piece, self.checksum)
            progress.beat()
        return len(view)

"""Puts an export's files in place: once all are written, and only over an earlier export.

The metadata of each safetensors file marks it as ours, and holds the checksums of the text files beside it.
"""

import json
import os
import re
import socket
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from torch import Tensor

from disttrain.checkpoint.safetensors_format import read_header, write_chunk, write_header
from disttrain.errors import CheckpointError
from disttrain.runtime import comm, processes
from disttrain.stores import Location, RemotePath
from disttrain.wording import some

_MARK = "disttrain"
_SCRATCH = re.compile(r"\.unfinished\.[0-9a-f]{8}")
# In a scratch folder: the process that writes it, and the names that it will publish.
_OWNER = "owner.json"


class Staging:
    """Lets rank 0 write files into a scratch folder, and then moves them to `folder`. All ranks make the same calls.

    Args:
        folder: Where the files belong.
        weights: The names of the safetensors files that the caller will write.
        texts: The content of the other files, by name.
        is_outdated: Whether a further file of that name would be taken for a part of this export, and so has to go.
    """

    def __init__(
        self,
        folder: Location,
        weights: Collection[str],
        texts: Mapping[str, str],
        is_outdated: Callable[[str], Any] = lambda name: False,
    ) -> None:
        self._folder, self._is_outdated = folder, is_outdated
        self._texts = {name: text.encode() for name, text in texts.items()}
        # The texts go first, so that the same export after a kill knows them by their content.
        self._names = [*texts, *weights]
        self._scratch = folder / f".unfinished.{uuid.uuid4().hex[:8]}"
        self._open_files = ExitStack()

    @contextmanager
    def published(self, overwrite: bool) -> Iterator[None]:
        """Publish the files at the end of this block, in which the caller writes the weights."""
        if not overwrite:
            self._on_first_rank(self._require_only_our_files)
        try:
            with self._open_files:
                self._on_first_rank(self._begin)
                yield
        except BaseException:
            if comm.world.rank == 0:
                _delete(self._scratch)
            raise
        # If this fails, the scratch folder stays, since a store may still be copying from it.
        self._on_first_rank(self._publish)

    def write_weights(self, name: str, meta: Mapping[str, Tensor], chunks: Callable[[str], Iterator[Tensor]]) -> None:
        """Write a safetensors file with the shapes and types of `meta`. `chunks(key)` gives rank 0 the values."""
        # Wider types come first, which keeps every tensor aligned.
        keys = sorted(meta, key=lambda key: -meta[key].element_size())
        file = self._on_first_rank(self._begin_file, name, {key: meta[key] for key in keys})
        for key in keys:
            for chunk in chunks(key):
                self._on_first_rank(write_chunk, file, key, chunk, meta[key].dtype)
        self._on_first_rank(self._end_file, file)

    def _on_first_rank(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action` on rank 0. If it fails, all ranks raise."""
        result = None
        with comm.failing_together(f"write to {self._folder}", CheckpointError):
            if comm.world.rank == 0:
                result = action(*arguments)
        return result

    def _checksums(self) -> dict[str, int]:
        return {name: zlib.crc32(text) for name, text in self._texts.items()}

    def _begin_file(self, name: str, meta: Mapping[str, Tensor]) -> BinaryIO:
        file = cast(BinaryIO, self._open_files.enter_context((self._scratch / name).open("wb")))
        write_header(file, meta, {_MARK: json.dumps(self._checksums())})
        return file

    def _end_file(self, file: BinaryIO) -> None:
        if isinstance(self._folder, Path):
            file.flush()
            os.fsync(file.fileno())
        file.close()

    def _entries(self) -> list[Location]:
        return list(self._folder.iterdir()) if self._folder.is_dir() else []

    def _replaced_files(self) -> list[Location]:
        return [path for path in self._entries() if path.name in self._names or self._is_outdated(path.name)]

    def _require_only_our_files(self) -> None:
        found = self._replaced_files()
        marks = {path.name: _mark_of(path) for path in found if path.suffix == ".safetensors" or not self._texts}
        known = [mark for mark in marks.values() if mark] + [self._checksums()]

        def is_ours(path: Location) -> bool:
            if path.name in marks:
                return marks[path.name] is not None
            return path.is_file() and zlib.crc32(path.read_bytes()) in [mark.get(path.name) for mark in known]

        if foreign := sorted(path.name for path in found if not is_ours(path)):
            raise CheckpointError(
                f"The export would replace or delete {some(foreign)} in {self._folder}, which it does not know as an "
                "export of disttrain. Choose another place, or pass overwrite=True (--overwrite)."
            )

    def _begin(self) -> None:
        for path in self._entries():
            if _SCRATCH.fullmatch(path.name) and path.is_dir() and self._is_abandoned(path):
                _delete(path)
        self._scratch.mkdir(parents=True, exist_ok=True)
        (self._scratch / _OWNER).write_bytes(json.dumps(processes.describe_own() | {"names": self._names}).encode())
        for name, text in self._texts.items():
            (self._scratch / name).write_bytes(text)

    def _is_abandoned(self, scratch: Location) -> bool:
        """Whether no export still writes to `scratch`. Another machine may export other files to the same folder."""
        names = [path.name for path in scratch.iterdir()]
        with suppress(FileNotFoundError, ValueError):
            owner = json.loads((scratch / _OWNER).read_bytes())
            if owner["host"] == socket.gethostname() and owner["pid"] != os.getpid():
                return processes.find(owner) is None
            names = owner["names"]
        return not set(names).isdisjoint(self._names)

    def _publish(self) -> None:
        outdated = [path for path in self._replaced_files() if path.name not in self._names]
        for name in self._names:
            cast(Any, self._scratch / name).replace(self._folder / name)
        for path in outdated:
            path.unlink()
        _delete(self._scratch)


def _mark_of(file: Location) -> dict[str, int] | None:
    with suppress(ValueError, KeyError, TypeError, IsADirectoryError, FileNotFoundError):
        # Scripts that edit weights often carry the metadata over.
        if (header := read_header(file)).is_spaced:
            return dict(json.loads(header.metadata[_MARK]))
    return None


def _delete(scratch: Location) -> None:
    with suppress(OSError):
        if isinstance(scratch, RemotePath):
            scratch.abort_uploads("")
        # The owner goes last, so that the next export can finish this.
        paths: list[Location] = list(scratch.iterdir())
        for path in sorted(paths, key=lambda path: path.name == _OWNER):
            path.unlink()
        if isinstance(scratch, Path):
            scratch.rmdir()

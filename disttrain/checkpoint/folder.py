"""A folder of checkpoints: their names, its lock, and what may be deleted. Only rank 0 changes it."""

from __future__ import annotations

import errno
import itertools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from disttrain.checkpoint.manifest import OUR_FILES, read_manifest
from disttrain.errors import CheckpointError
from disttrain.runtime import comm

_NAME = re.compile(r"update-(\d{8,})-epoch-(\d{4,})(-end)?")
_UNFINISHED, _DISCARDED, _DAMAGED = ".partial", ".discarded", ".damaged"
# A process never conflicts with its own POSIX lock.
_locked_here: set[Path] = set()


class Position(NamedTuple):
    """A point between updates. One update can be followed by three: within an epoch, at its end, in the next."""

    iteration: int
    epoch: int
    epoch_ended: bool

    @property
    def name(self) -> str:
        return f"update-{self.iteration:08d}-epoch-{self.epoch:04d}{'-end' if self.epoch_ended else ''}"

    @classmethod
    def parse(cls, name: str) -> Position | None:
        found = _NAME.fullmatch(name)
        position = cls(int(found[1]), int(found[2]), bool(found[3])) if found else None
        return position if position and position.name == name else None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._reported: set[Path] = set()

    def checkpoints(self) -> list[Path]:
        """Oldest first. They were complete once, but may have been damaged since."""
        found = {position: path for path in self.path.glob("update-*") if (position := Position.parse(path.name))}
        return [path for _, path in sorted(found.items()) if path.is_dir() and _our_files(path)]

    def best(self) -> list[Path]:
        """The checkpoints that have a score, highest first; of equal ones, the oldest first."""
        scores = {path: score for path, score in self._scores().items() if score is not None}
        return sorted(scores, key=lambda path: -scores[path])

    def _scores(self) -> dict[Path, float | None]:
        scores = {}
        for path in self.checkpoints():
            with suppress(CheckpointError):
                scores[path] = read_manifest(path).get("score")
        return scores

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies. Unlike `flock`, forked loader workers do not inherit it."""
        self.path.mkdir(parents=True, exist_ok=True)
        path = self.path.resolve() / ".lock"
        if path in _locked_here:
            raise CheckpointError(f"Another Checkpoint in this process is using {self.path}. Give each its own folder.")
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    owner = file.read(200).decode(errors="replace").strip() or "unknown process"
                    raise CheckpointError(
                        f"Another run ({owner}) is using {self.path}. Stop it, or choose another folder."
                    ) from None
                comm.announce(f"{self.path} cannot be locked ({error.strerror}), so a second run would go unnoticed")
            with suppress(OSError):  # On a full disk, it is the save that should complain.
                file.truncate(file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode()))
            _locked_here.add(path)
            try:
                yield
            finally:
                _locked_here.remove(path)

    def unfinished(self, position: Position) -> Path:
        return self.path / (position.name + _UNFINISHED)

    def commit(self, position: Position) -> None:
        _sync(self.unfinished(position))
        self.unfinished(position).rename(self.path / position.name)
        _sync(self.path)

    def sweep(self) -> list[str]:
        """Delete what a failed or killed process left. Returns the names of the saves that it did not finish."""
        left = [path for path in sorted(self.path.glob("update-*.*")) if Position.parse(path.stem)]
        for path in left:
            if path.suffix in (_UNFINISHED, _DISCARDED) and path.is_dir() and not path.is_symlink():
                _delete(path)
        return [path.stem for path in left if path.suffix == _UNFINISHED]

    def set_aside(self, damaged: Path) -> Path:
        """Keep it for a look, under a name that neither blocks a new save nor counts towards `keep_last`."""
        names = (damaged.with_suffix(_DAMAGED + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
        return damaged.rename(next(path for path in names if not path.exists()))

    def prune(self, keep_last: int | None, keep_best: int) -> None:
        if keep_last is None:
            return
        best = self.best()[:keep_best]
        for path in list(self._scores())[:-keep_last]:
            if path in best or path in self._reported:
                continue
            if path.is_symlink() or set(path.iterdir()) != set(_our_files(path)):
                self._reported.add(path)
                comm.announce(f"keeping {path}, since it is a link or holds files that disttrain did not write")
            else:
                # It is renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
                _delete(path.rename(path.with_suffix(_DISCARDED)))


def _our_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if OUR_FILES.fullmatch(path.name)]


def _delete(folder: Path) -> None:
    for path in _our_files(folder):
        path.unlink()
    with suppress(OSError):  # A folder that holds someone else's files stays.
        folder.rmdir()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)

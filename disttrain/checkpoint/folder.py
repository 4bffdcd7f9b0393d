"""A folder of checkpoints: how they are named, committed and deleted. Only rank 0 changes it."""

from __future__ import annotations

import errno
import itertools
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from disttrain.checkpoint.manifest import MANIFEST, OUR_FILES, read_manifest
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.stores import Location, RemotePath

P = TypeVar("P", Path, RemotePath)
_NAME = re.compile(r"update-(\d{8,})-epoch-(\d{4,})(-end)?")
_UNFINISHED, _DISCARDED, _DAMAGED = ".partial", ".discarded", ".damaged"


class CheckpointId(NamedTuple):
    """A point between updates. One update can be followed by three: within an epoch, at its end, in the next."""

    iteration: int
    epoch: int
    epoch_ended: bool

    @property
    def name(self) -> str:
        return f"update-{self.iteration:08d}-epoch-{self.epoch:04d}{'-end' if self.epoch_ended else ''}"

    @classmethod
    def parse(cls, name: str) -> CheckpointId | None:
        found = _NAME.fullmatch(name)
        position = cls(int(found[1]), int(found[2]), bool(found[3])) if found else None
        return position if position and position.name == name else None


def position_of_path(path: Location) -> CheckpointId:
    position = CheckpointId.parse(path.name)
    assert position is not None
    return position


@dataclass(frozen=True)
class Retention:
    """Which of a folder's checkpoints stay after a save."""

    keep_last: int | None = None
    keep_best: int = 0
    # The last update whose weights are known to be healthy, and whether the run may yet roll back to it.
    healthy_until: float = math.inf
    may_roll_back: bool = False
    # Keep the last healthy checkpoint, and the first one after it.
    keeps_healthy: bool = False
    keeps_successor: bool = False

    def survivors(self, iterations: Sequence[int], scores: Sequence[float | None]) -> set[int]:
        """Return the indices of the checkpoints that stay. They are given oldest first."""
        indices = range(len(iterations))
        if self.keep_last is None:
            return set(indices)
        kept = set(indices[-self.keep_last :])
        healthy = sum(iteration <= self.healthy_until for iteration in iterations)
        if self.keeps_healthy:
            # Without a healthy one, the oldest is the best hope.
            kept.add(max(healthy - 1, 0))
        if self.keeps_successor:
            kept.add(healthy)
        # The best must still be there if a rollback deletes everything from any doubtful checkpoint on.
        for end in range(healthy if self.may_roll_back else len(iterations), len(iterations) + 1):
            scored = [(-score, index) for index, score in enumerate(scores[:end]) if score is not None]
            kept.update(index for _, index in sorted(scored)[: self.keep_best])
        return kept.intersection(indices)


class _Folder(Generic[P]):
    """A save is `begin`, the files in `unfinished`, of which the manifest is the last, and `commit`."""

    def __init__(self, path: P) -> None:
        self.path: P = path
        self._reported: set[P] = set()

    def checkpoints(self) -> list[P]:
        """Oldest first. They were complete once, but may have been damaged since."""
        raise NotImplementedError

    def best(self) -> list[P]:
        """The checkpoints that have a score, highest first; of equal ones, the oldest first."""
        scores = {path: score for path, score in self._scores().items() if score is not None}
        return sorted(scores, key=lambda path: -scores[path])

    def _scores(self) -> dict[P, float | None]:
        scores = {}
        for path in self.checkpoints():
            with suppress(CheckpointError):
                scores[path] = read_manifest(path).get("score")
        return scores

    def prune(self, retention: Retention) -> None:
        if retention.keep_last is None:
            return
        scores = self._scores()
        kept = retention.survivors([position_of_path(path).iteration for path in scores], list(scores.values()))
        for index, path in enumerate(scores):
            if index in kept or path in self._reported:
                continue
            if self._is_all_ours(path):
                self._discard(path)
            else:
                self._reported.add(path)
                comm.announce(f"keeping {path}, since it is a link or holds files that disttrain did not write")

    def delete_after(self, position: CheckpointId) -> None:
        """Delete all later checkpoints. The newest go first, so that a kill leaves a run that once existed."""
        for path in reversed(self.checkpoints()):
            if position_of_path(path) <= position:
                return
            if self._is_all_ours(path):
                self._discard(path)
            else:
                comm.announce(f"renamed {path.name} to {self.set_aside(path).name}")

    def _free_name_for(self, damaged: P) -> P:
        names = (self.path / f"{damaged.name}{_DAMAGED}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return next(path for path in names if not path.exists())

    def set_aside(self, damaged: P) -> P:
        """Rename a checkpoint, so that it neither blocks a new save nor counts towards `keep_last`."""
        raise NotImplementedError

    def _is_all_ours(self, checkpoint: P) -> bool:
        raise NotImplementedError

    def _discard(self, checkpoint: P) -> None:
        """Delete a checkpoint, such that a kill never leaves half of it looking complete."""
        raise NotImplementedError


class DiskFolder(_Folder[Path]):
    """A checkpoint gets its name, and loses it, in one rename."""

    def checkpoints(self) -> list[Path]:
        found = {position: path for path in self.path.glob("update-*") if (position := CheckpointId.parse(path.name))}
        return [path for _, path in sorted(found.items()) if path.is_dir() and _our_files(path)]

    def unfinished(self, position: CheckpointId) -> Path:
        return self.path / (position.name + _UNFINISHED)

    def begin(self, position: CheckpointId) -> None:
        self.unfinished(position).mkdir(parents=True, exist_ok=True)

    def commit(self, position: CheckpointId) -> None:
        _sync(self.unfinished(position))
        self.unfinished(position).rename(self.path / position.name)
        _sync(self.path)

    def sweep(self) -> list[str]:
        """Delete what a failed or killed process left. Returns the names of the saves that it did not finish."""
        left = [path for path in sorted(self.path.glob("update-*.*")) if CheckpointId.parse(path.stem)]
        for path in left:
            if path.suffix in (_UNFINISHED, _DISCARDED) and path.is_dir() and not path.is_symlink():
                _delete(path)
        return [path.stem for path in left if path.suffix == _UNFINISHED]

    def set_aside(self, damaged: Path) -> Path:
        return damaged.rename(self._free_name_for(damaged))

    def _is_all_ours(self, checkpoint: Path) -> bool:
        return not checkpoint.is_symlink() and set(checkpoint.iterdir()) == set(_our_files(checkpoint))

    def _discard(self, checkpoint: Path) -> None:
        _delete(checkpoint.rename(checkpoint.with_suffix(_DISCARDED)))


class StoreFolder(_Folder[RemotePath]):
    """A store cannot rename, so a checkpoint counts once its manifest is there.

    While one is written or deleted, an empty object `NAME.partial` lies beside it. That distinguishes the remains
    of a kill, which are deleted, from a checkpoint that has lost its manifest, which is damaged.
    """

    def _listing(self) -> tuple[dict[CheckpointId, list[str]], set[CheckpointId]]:
        """List each checkpoint's own files, and the checkpoints that are marked as partial."""
        files: dict[CheckpointId, list[str]] = {}
        marked = set()
        for key in self.path.objects():
            name, _, file = key.partition("/")
            if position := CheckpointId.parse(name.removesuffix(_UNFINISHED)):
                if name.endswith(_UNFINISHED) and not file:
                    marked.add(position)
                elif name == position.name and OUR_FILES.fullmatch(file):
                    files.setdefault(position, []).append(file)
        return files, marked

    def checkpoints(self) -> list[RemotePath]:
        files, marked = self._listing()
        return [self.path / found.name for found in sorted(files) if found not in marked or MANIFEST in files[found]]

    def _mark(self, position: CheckpointId) -> RemotePath:
        return self.path / (position.name + _UNFINISHED)

    def unfinished(self, position: CheckpointId) -> RemotePath:
        return self.path / position.name

    def begin(self, position: CheckpointId) -> None:
        self._mark(position).write_bytes(b"")
        self.unfinished(position).mkdir()
        # An earlier attempt may have succeeded without our hearing of it.
        (self.unfinished(position) / MANIFEST).unlink()

    def commit(self, position: CheckpointId) -> None:
        with suppress(OSError):  # The manifest has made it count, and the next sweep takes the mark away.
            self._mark(position).unlink()

    def sweep(self) -> list[str]:
        files, marked = self._listing()
        remains = [position for position in sorted(marked) if MANIFEST not in files.get(position, ())]
        for position in remains:
            self.path.abort_uploads(f"{position.name}/")
            for name in files.get(position, ()):
                (self.path / position.name / name).unlink()
        for position in marked:
            self._mark(position).unlink()
        # Older ones were being deleted.
        newest = max(files.keys() - set(remains), default=None)
        return [position.name for position in remains if newest is None or position > newest]

    def set_aside(self, damaged: RemotePath) -> RemotePath:
        target = self._free_name_for(damaged)
        target.mkdir()
        for name in filter(OUR_FILES.fullmatch, damaged.objects()):
            (damaged / name).copy(target / name)
        self._discard(damaged)
        return target

    def _is_all_ours(self, checkpoint: RemotePath) -> bool:
        return all(map(OUR_FILES.fullmatch, checkpoint.objects()))

    def _discard(self, checkpoint: RemotePath) -> None:
        position = position_of_path(checkpoint)
        self.begin(position)
        for name in filter(OUR_FILES.fullmatch, checkpoint.objects()):
            (checkpoint / name).unlink()
        self._mark(position).unlink()


Folder = DiskFolder | StoreFolder


def folder_at(path: Location) -> Folder:
    return DiskFolder(path) if isinstance(path, Path) else StoreFolder(path)


def _our_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if OUR_FILES.fullmatch(path.name)]


def _delete(folder: Path) -> None:
    for path in _our_files(folder):
        path.unlink()
    with suppress(OSError):  # A folder that holds someone else's files stays.
        folder.rmdir()


def _sync(folder: Path) -> None:
    if not hasattr(os, "O_DIRECTORY"):
        return  # Windows cannot open a folder.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)

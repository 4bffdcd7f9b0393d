"""The interface of everything that a checkpoint holds, and capturing and restoring a run through it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from disttrain.checkpoint import serialization
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.source import TensorSource
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard

T = TypeVar("T")


@dataclass
class Contents:
    """What the parts have captured on one rank."""

    # For state.json. Rank 0's is stored.
    state: dict[str, Any] = field(default_factory=lambda: {"objects": {}})
    # By key, the shards that this rank holds. Each is written by the rank that owns it.
    shards: dict[str, Shard] = field(default_factory=dict)
    # For the manifest.
    summary: dict[str, Any] = field(default_factory=dict)


def numbered(entry: str, index: int) -> str:
    """The name in a checkpoint of one of several optimizers or schedulers. The first is named as if it were alone."""
    return f"{entry} {index + 1}" if index else entry


class Part:
    """Something that is saved: the model, the optimizer, the position in the data, or the handlers' objects.

    All ranks make the same calls. On a resume, every part is checked before any is compared, and compared before any
    is restored, so that a refused checkpoint leaves the run as it was.
    """

    def start_run(self, only_trainable: bool) -> None:
        """Prepare to save, before any resume. Raise on all ranks if the user's own state would fail the first save."""

    def capture(self, contents: Contents) -> None:
        raise NotImplementedError

    def check(self, stored: Stored) -> None:
        """Raise a CheckpointError if this part cannot go on from `stored`. This must not communicate."""

    def compare(self, stored: Stored) -> None:
        """Warn of what differs from the run that was saved. Raise, on all ranks, what only they together can find."""

    def undo_changes(self) -> None:
        """Before a rollback, undo what a checkpoint holds only as a change since the run's start."""

    def restore(self, stored: Stored) -> None:
        """Load this part's state."""


class Choices(Part):
    """What a run has chosen that decides its rounding. It is plain data, so an engine's `state_dict` holds it too."""

    def chosen(self) -> dict[str, Any]:
        """Entries under keys of this part's own. This must not communicate."""
        raise NotImplementedError

    def choose_as(self, stored: Mapping[str, Any]) -> None:
        """Take those entries from among others. If they are missing, choose afresh."""
        raise NotImplementedError

    def capture(self, contents: Contents) -> None:
        contents.state.update(self.chosen())

    def restore(self, stored: Stored) -> None:
        self.choose_as(stored.state)


def capture(parts: Sequence[Part]) -> Contents:
    contents = Contents()
    for part in parts:
        part.capture(contents)
    return contents


def restore(parts: Sequence[Part], stored: Stored) -> None:
    if stored.is_rollback:
        for part in parts:
            part.undo_changes()
    with stored.loading():
        for part in parts:
            part.check(stored)
    for part in parts:
        part.compare(stored)
    for part in parts:
        part.restore(stored)


def require_serializable(state: Any, name: str) -> None:
    """Raise on all ranks if a checkpoint cannot hold `state` on one of them."""
    with comm.failing_together("check the state to save", CheckpointError):
        serialization.encode(state, name, {})


def union(dicts: list[dict[str, T]]) -> dict[str, T]:
    return {key: value for found in dicts for key, value in found.items()}


class InMemory(Stored):
    """A checkpoint of `parts` and of further `state`, kept on each rank's host. All ranks make the same calls."""

    def __init__(self, parts: Sequence[Part], device: torch.device, state: dict[str, Any]) -> None:
        contents = capture(parts)
        self._parts, self.device, self.is_rollback = parts, device, True
        self.path, self.state = Path("the copy in memory"), copy.deepcopy(contents.state) | state
        for entry in self.state.values():
            if isinstance(entry, dict) and "by_rank" in entry:  # Only rank 0 has what all ranks gave.
                entry["by_rank"] = comm.broadcast_object("share the optimizer state", entry["by_rank"])
        self.tensors = _HostCopies(contents.shards)

    def restore(self) -> None:
        for part in self._parts:
            part.restore(self)


class _HostCopies(TensorSource):
    """Copies of this rank's shards, which can be read only into the same shards."""

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        self.shapes = {key: shard.spec.shape for key, shard in shards.items()}
        self._values = {key: s.data.to("cpu", copy=True) for key, s in shards.items() if s.data is not None}
        # A rank that holds nothing of a tensor is still asked for its type.
        local = {key: values.dtype for key, values in self._values.items()}
        self.dtypes = comm.merge_objects("share the tensors' types", local, union) | local

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        for key, shard in shards.items():
            if shard.data is not None and shard.spec.length:
                shard.data.copy_(self._values[key].view(shard.data.shape))

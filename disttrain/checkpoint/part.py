"""The one protocol of everything that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

from disttrain.checkpoint.reading import Stored
from disttrain.shards import Shard


@dataclass
class Contents:
    """What the parts have captured on one rank."""

    # Plain data, for state.json. Rank 0's is stored.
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

    def require_plain(self) -> None:
        """At a run's start, raise on all ranks if the user's own state would fail the first save."""

    def leave_out_frozen(self, wanted: bool) -> None:
        """At a run's start: whether to save only what trains."""

    def capture(self, contents: Contents) -> None:
        raise NotImplementedError

    def check(self, stored: Stored) -> None:
        """Raise a CheckpointError if this part cannot go on from `stored`. This must not communicate."""

    def compare(self, stored: Stored) -> None:
        """Warn of what differs from the run that was saved. Raise, on all ranks, what only they together can find."""

    def undo_changes(self) -> None:
        """Before a run goes back: undo what a checkpoint holds only as a change since the run's start."""

    def restore(self, stored: Stored) -> None:
        raise NotImplementedError

"""Takes a run's parts into a snapshot, and restores them from a checkpoint. All ranks call these."""

from collections.abc import Sequence

from torch import Tensor

from disttrain.checkpoint import serialization
from disttrain.checkpoint.folder import CheckpointId
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.saving import PendingSave
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard, whole_shard


class Checkpointer:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def start(self, only_trainable: bool) -> None:
        """Call when a run starts, before any resume."""
        for part in self._parts:
            part.require_plain()
            part.leave_out_frozen(only_trainable)

    def capture(self, position: CheckpointId, score: float | None) -> PendingSave:
        summary = {"iteration": position.iteration, "epoch": position.epoch, "score": score, "ranks": comm.world.size}
        contents = Contents(summary=summary)
        for part in self._parts:
            part.capture(contents)
        encoded = None
        with comm.failing_together("collect the state to save", CheckpointError):
            if comm.world.rank == 0:
                arrays: dict[str, Tensor] = {}
                encoded = serialization.encode(contents.state, "state", arrays)
                contents.shards |= {key: whole_shard(array, key) for key, array in arrays.items()}
            owned = {
                key: Shard(shard.spec, shard.data.detach().to_dense())
                for key, shard in contents.shards.items()
                if shard.data is not None and shard.spec.owned and (shard.spec.length or not shard.spec.numel)
            }
        return PendingSave(position, owned, encoded, contents.summary)

    def go_back(self, stored: Stored) -> None:
        """Restore a checkpoint that the run itself has left behind."""
        for part in self._parts:
            part.undo_changes()
        self.restore(stored)

    def restore(self, stored: Stored) -> None:
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            for part in self._parts:
                part.check(stored)
        for part in self._parts:
            part.compare(stored)
        for part in self._parts:
            part.restore(stored)

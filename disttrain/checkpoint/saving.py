"""Write, commit, and only then prune: at once, or in a thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from disttrain.checkpoint import tensors
from disttrain.checkpoint.folder import CheckpointId, Folder
from disttrain.checkpoint.lock import Displaced, FolderLock
from disttrain.checkpoint.manifest import STATE, write_json, write_manifest
from disttrain.checkpoint.retention import Retention
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard
from disttrain.stores import StoreError


@dataclass
class PendingSave:
    """One rank's part of a checkpoint."""

    position: CheckpointId
    # Only what this rank owns.
    shards: dict[str, Shard]
    # For state.json and the manifest; rank 0's count.
    state: Any
    summary: dict[str, Any]
    retention: Retention = field(default_factory=Retention)
    is_a_copy: bool = False

    def copy_to_host(self) -> None:
        """All ranks call this. Training may then go on without changing it."""
        with comm.failing_together("copy the checkpoint to host memory", CheckpointError):
            if not self.is_a_copy:
                for key, shard in self.shards.items():
                    assert shard.data is not None
                    self.shards[key] = Shard(shard.spec, shard.data.to("cpu", copy=True))
        self.is_a_copy = True


class Outage(CheckpointError):
    """A store did not take a snapshot, and may take it later."""

    snapshot: PendingSave


class _Failure(NamedTuple):
    rank: int
    reason: str
    is_an_outage: bool
    is_displaced: bool


class Saver:
    """All ranks make the same calls, and a failure on one raises on all."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self.claim = folder, FolderLock(folder.path)
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._world_of_the_thread: comm.World | None = None
        self._has_remains = False

    def save(self, snapshot: PendingSave) -> None:
        self._write(snapshot, comm.world)

    def save_in_background(self, snapshot: PendingSave, on_failure: Callable[[], None]) -> None:
        """Return once the shards are copied to host memory. Call `wait` before the next save."""
        ranks = self._world_of_the_thread or comm.world_for_a_thread("prepare for background saves")
        self._world_of_the_thread = ranks
        snapshot.copy_to_host()

        def work() -> None:
            try:
                self._write(snapshot, ranks)
            except Exception as error:
                self._failure = error
                if not isinstance(error, Outage):
                    on_failure()

        self._thread = threading.Thread(target=work, name="disttrain-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Let a background save end, and raise its error if it had one."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure is not None:
            raise failure

    def _write(self, snapshot: PendingSave, ranks: comm.World) -> None:
        def on_all_ranks(action: Callable[[], Any]) -> Any:
            result = failure = None
            try:
                result = action()
            except Exception as error:
                failure = error
            own = None if failure is None else _describe(failure, ranks.rank)
            if first := comm.merge_objects("save a checkpoint", own, _first_failure, ranks):
                raise self._clean_up(first, snapshot, ranks) from failure
            return result

        on_all_ranks(lambda: self._begin(snapshot))
        written = on_all_ranks(lambda: self._write_own_file(snapshot))
        everyone = comm.gather_on_first("index a checkpoint", written, ranks)
        on_all_ranks(lambda: self._commit(snapshot, everyone))

    def _clean_up(self, failure: _Failure, snapshot: PendingSave, ranks: comm.World) -> CheckpointError:
        """Returns the error to raise."""
        where = f" on rank {failure.rank}" if ranks.size > 1 else ""
        message = (
            f"Could not save {self._folder.path / snapshot.position.name}{where}: {failure.reason}. "
            "Earlier checkpoints are intact."
        )
        if failure.is_an_outage:
            # Further requests would only wait for the client's retries.
            self._has_remains, outage = True, Outage(message)
            outage.snapshot = snapshot
            return outage
        if ranks.rank == 0 and not failure.is_displaced:
            with suppress(OSError):
                self._folder.sweep()
        comm.meet("clear away a failed checkpoint", ranks)
        return CheckpointError(message)

    def _begin(self, snapshot: PendingSave) -> None:
        if comm.world.rank == 0:
            self.claim.confirm()
            if self._has_remains:
                self._folder.sweep()
            self._folder.begin(snapshot.position)
        self._has_remains = False

    def _write_own_file(self, snapshot: PendingSave) -> tensors.Written | None:
        if not snapshot.shards:
            return None
        return tensors.write_shards(self._folder.unfinished(snapshot.position), comm.world.rank, snapshot.shards)

    def _commit(self, snapshot: PendingSave, everyone: list[Any]) -> None:
        if comm.world.rank:
            return
        self.claim.confirm()
        path = self._folder.unfinished(snapshot.position)
        files = {tensors.file_of_rank(rank): written.description for rank, written in enumerate(everyone) if written}
        if unseen := files.keys() - {found.name for found in path.iterdir()}:
            raise CheckpointError(f"rank 0 cannot see {min(unseen)}; choose a folder that all machines share")
        files[tensors.INDEX] = tensors.write_index(path, list(filter(None, everyone)))
        files[STATE] = write_json(path / STATE, snapshot.state)
        write_manifest(path, snapshot.summary, files)
        self._folder.commit(snapshot.position)
        try:
            self._folder.prune(snapshot.retention)
        except OSError as error:  # The new checkpoint is safe, so the run can go on.
            self._has_remains = True
            comm.announce(f"could not delete an old checkpoint: {error}")


def _first_failure(failures: list[_Failure | None]) -> _Failure | None:
    """One that ends the run comes before an outage."""
    return min(filter(None, failures), key=lambda failure: failure.is_an_outage, default=None)


def _describe(error: Exception, rank: int) -> _Failure:
    # torch.save hides a full disk behind an error about its zip file.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    found = cause or error
    reason = str(found) if isinstance(found, (CheckpointError, StoreError)) else f"{type(found).__name__}: {found}"
    return _Failure(rank, reason.rstrip("."), isinstance(found, StoreError), isinstance(error, Displaced))

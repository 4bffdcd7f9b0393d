"""Saves checkpoints, at once or in a thread, and tries again while their store is down."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor

from disttrain.checkpoint import dcp_format, serialization
from disttrain.checkpoint.folder import CheckpointId, Folder, Retention
from disttrain.checkpoint.lock import FolderLock, LockLost
from disttrain.checkpoint.manifest import STATE, write_json, write_manifest
from disttrain.checkpoint.part import Part, capture
from disttrain.errors import CheckpointError
from disttrain.runtime import comm, progress
from disttrain.shards import Shard, whole_shard
from disttrain.stores import StoreError, is_outage

T = TypeVar("T")
# For how long a save is tried that no later one can make up for, such as a run's last, and the pause between tries.
_INSIST_SECONDS, _PAUSE_SECONDS = 60.0, 2.0


@dataclass
class PendingSave:
    """One rank's part of a checkpoint that is yet to be written."""

    position: CheckpointId
    # Only what this rank owns.
    shards: dict[str, Shard]
    # For state.json and the manifest. Only rank 0's are stored.
    state: Any
    summary: dict[str, Any]
    retention: Retention = field(default_factory=Retention)
    is_a_copy: bool = False

    @classmethod
    def of(cls, parts: Sequence[Part], position: CheckpointId, score: float | None) -> Self:
        """Capture the parts, without copying their dcp_format. All ranks call this."""
        contents, encoded = capture(parts), None
        summary = {"iteration": position.iteration, "epoch": position.epoch, "score": score, "ranks": comm.world.size}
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
        return cls(position, owned, encoded, summary | contents.summary)

    def copy_to_host(self) -> None:
        """Copy the shards, so that training can go on without changing them. All ranks call this."""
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
    has_lost_the_lock: bool


class Saver:
    """Saves to one folder. All ranks make the same calls, and a failure on one raises on all.

    An outage of the store raises only once it has lasted for `outage_seconds`. Until then, saves are postponed.
    """

    def __init__(self, folder: Folder, outage_seconds: float = 0.0) -> None:
        self._folder, self._outage_seconds, self.lock = folder, outage_seconds, FolderLock(folder.path)
        # The newest checkpoint that is stored, or that will be.
        self.latest: CheckpointId | None = None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._world_of_the_thread: comm.World | None = None
        self._needs_a_sweep = False
        self.start_run()

    def start_run(self) -> None:
        # The saves with a score that the store has not taken yet, oldest first, and whether it has missed any other.
        self._postponed: list[PendingSave] = []
        self.has_missed = False
        self._failing_since: float | None = None
        self.lock.store_is_down = False

    def save(self, snapshot: PendingSave, insist: bool = False) -> None:
        """Save now. During an outage, postpone the save, or with `insist`, try for a while and then raise."""
        self.latest, self.has_missed = snapshot.position, False
        if not self._try_to_save(snapshot, insist):
            self.postpone(snapshot)

    def save_in_background(self, snapshot: PendingSave, on_failure: Callable[[], None]) -> None:
        """Return once the shards are copied to host memory. Call `wait` before the next save."""
        ranks = self._world_of_the_thread or comm.world_for_a_thread("prepare for background saves")
        self._world_of_the_thread = ranks
        snapshot.copy_to_host()

        def work() -> None:
            try:
                self._write(snapshot, ranks)
            except Exception as error:  # `join` raises it in the main thread.
                self._failure = error
                if not isinstance(error, Outage):
                    on_failure()

        self._thread = threading.Thread(target=work, name="disttrain-checkpoint")
        self._thread.start()
        self.latest, self.has_missed = snapshot.position, False

    def wait(self) -> None:
        """Let a background save end, and postpone it if it has met an outage."""
        was_saving = self._thread is not None
        try:
            self.join()
        except Outage as outage:
            self._note_outage(outage)
            self.postpone(outage.snapshot)
        else:
            if was_saving:
                self._note_success()

    def join(self) -> None:
        """Let a background save end, and raise its error, even an outage. This needs no other rank's main thread."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure is not None:
            self.latest = None
            raise failure

    # Outages

    def postpone(self, snapshot: PendingSave) -> None:
        """Keep a checkpoint in memory if it has a score. A later one makes up for any other."""
        if snapshot.summary["score"] is None:
            self.latest, self.has_missed = None, True
            return
        snapshot.copy_to_host()
        self.latest, self.has_missed, held = snapshot.position, False, [*self._postponed, snapshot]
        retention = replace(snapshot.retention, keep_last=1, keeps_healthy=False, keeps_successor=False)
        kept = retention.survivors([one.position.iteration for one in held], [one.summary["score"] for one in held])
        self._postponed = [held[index] for index in sorted(kept)]

    def catch_up(self, insist: bool) -> bool:
        """Try the postponed saves again, and return whether all are stored now."""
        self.wait()
        while self._postponed and self._try_to_save(self._postponed[0], insist):
            del self._postponed[0]
        return not self._postponed

    def _try_to_save(self, snapshot: PendingSave, insist: bool) -> bool:
        # After a stop signal, the time that is left counts from the signal.
        deadline = min(time.monotonic(), progress.now.signalled_at) + _INSIST_SECONDS if insist else math.inf
        while True:
            began = time.monotonic()
            try:
                self._write(snapshot, comm.world)
            except Outage as outage:
                # The next attempt would take as long as this one.
                self._note_outage(outage, is_last_try=2 * time.monotonic() - began + _PAUSE_SECONDS > deadline)
                if not insist:
                    return False
                time.sleep(_PAUSE_SECONDS)
            except Exception:
                self.latest = None
                raise
            else:
                self._note_success()
                return True

    def retry(self, action: Callable[[], T]) -> T:
        """Try `action` until the store answers. It must raise on all ranks or on none."""
        while True:
            try:
                result = action()
            except CheckpointError as error:
                if not comm.merge("look for an outage", [is_outage(error)], [max])[0]:
                    raise
                self._note_outage(error, is_last_try=time.monotonic() > progress.now.signalled_at)
                time.sleep(_PAUSE_SECONDS)
            else:
                self._note_success()
                return result

    def _note_outage(self, outage: CheckpointError, is_last_try: bool = False) -> None:
        """Raise if the store has been failing for too long."""
        if self._failing_since is None:
            self._failing_since, self.lock.store_is_down = time.monotonic(), True
            comm.announce(f"{outage} {'Saving' if isinstance(outage, Outage) else 'It'} will be tried again.")
        lasted = time.monotonic() - self._failing_since
        if comm.merge("time an outage", [is_last_try or lasted >= self._outage_seconds], [max])[0]:
            self.latest = None
            raise CheckpointError(f"{outage} The store has been failing for {lasted:.0f} s.") from outage

    def _note_success(self) -> None:
        if self._failing_since is not None:
            self._failing_since, self.lock.store_is_down = None, False
            comm.announce(f"{self._folder.path} takes checkpoints again")

    # The commit protocol

    def _write(self, snapshot: PendingSave, ranks: comm.World) -> None:
        """Each rank writes its file. Rank 0 then writes the manifest, commits, and only then prunes."""

        def on_all_ranks(action: Callable[[], Any]) -> Any:
            result = failure = None
            try:
                result = action()
            except Exception as error:  # All ranks must hear of any failure.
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
        """Delete what a failed save has written, and return the error to raise."""
        where = f" on rank {failure.rank}" if ranks.size > 1 else ""
        message = (
            f"Could not save {self._folder.path / snapshot.position.name}{where}: {failure.reason}. "
            "Earlier checkpoints are intact."
        )
        if failure.is_an_outage:
            # Further requests would only wait for the client's retries.
            self._needs_a_sweep, outage = True, Outage(message)
            outage.snapshot = snapshot
            return outage
        if ranks.rank == 0 and not failure.has_lost_the_lock:
            with suppress(OSError):
                self._folder.sweep()
        comm.meet("clear away a failed checkpoint", ranks)
        return CheckpointError(message)

    def _begin(self, snapshot: PendingSave) -> None:
        if comm.world.rank == 0:
            self.lock.confirm()
            if self._needs_a_sweep:
                self._folder.sweep()
            self._folder.begin(snapshot.position)
        self._needs_a_sweep = False

    def _write_own_file(self, snapshot: PendingSave) -> dcp_format.Written | None:
        if not snapshot.shards:
            return None
        return dcp_format.write_shards(self._folder.unfinished(snapshot.position), comm.world.rank, snapshot.shards)

    def _commit(self, snapshot: PendingSave, everyone: list[Any]) -> None:
        if comm.world.rank:
            return
        self.lock.confirm()
        path = self._folder.unfinished(snapshot.position)
        files = {dcp_format.file_of_rank(rank): written.description for rank, written in enumerate(everyone) if written}
        if unseen := files.keys() - {found.name for found in path.iterdir()}:
            raise CheckpointError(f"rank 0 cannot see {min(unseen)}; choose a folder that all machines share")
        files[dcp_format.INDEX] = dcp_format.write_index(path, list(filter(None, everyone)))
        files[STATE] = write_json(path / STATE, snapshot.state)
        write_manifest(path, snapshot.summary, files)
        self._folder.commit(snapshot.position)
        try:
            self._folder.prune(snapshot.retention)
        except OSError as error:  # The new checkpoint is safe, so the run can go on.
            self._needs_a_sweep = True
            comm.announce(f"could not delete an old checkpoint: {error}")


def _first_failure(failures: list[_Failure | None]) -> _Failure | None:
    """Choose the failure to report. One that ends the run comes before an outage."""
    return min(filter(None, failures), key=lambda failure: failure.is_an_outage, default=None)


def _describe(error: Exception, rank: int) -> _Failure:
    # torch.save hides a full disk behind an error about its zip file.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    found = cause or error
    reason = str(found) if isinstance(found, (CheckpointError, StoreError)) else f"{type(found).__name__}: {found}"
    return _Failure(rank, reason.rstrip("."), isinstance(found, StoreError), isinstance(error, LockLost))

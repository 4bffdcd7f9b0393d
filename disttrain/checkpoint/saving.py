"""Write, sync, rename, and only then prune: at once, or in a thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from disttrain.checkpoint import tensors
from disttrain.checkpoint.folder import Folder, Position
from disttrain.checkpoint.manifest import STATE, describe_file, write_json, write_manifest
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard


@dataclass
class Snapshot:
    """One rank's part of a checkpoint."""

    position: Position
    # Only what this rank owns.
    shards: dict[str, Shard]
    # For state.json and the manifest; rank 0's count.
    state: Any
    summary: dict[str, Any]


class Saver:
    """All ranks make the same calls, and a failure on one raises on all."""

    def __init__(self, folder: Folder, keep_last: int | None, keep_best: int) -> None:
        self._folder, self._keep_last, self._keep_best = folder, keep_last, keep_best
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._world_of_the_thread: comm.World | None = None

    def save(self, snapshot: Snapshot) -> None:
        self._write(snapshot, comm.world)

    def save_in_background(self, snapshot: Snapshot, on_failure: Callable[[], None]) -> None:
        """Return once the shards are copied to host memory. Call `wait` before the next save."""
        ranks = self._world_of_the_thread or comm.world_for_a_thread("prepare for background saves")
        self._world_of_the_thread = ranks
        with comm.failing_together("copy the checkpoint to host memory", CheckpointError):
            for key, shard in snapshot.shards.items():
                assert shard.data is not None
                snapshot.shards[key] = Shard(shard.place, shard.data.to("cpu", copy=True))

        def work() -> None:
            try:
                self._write(snapshot, ranks)
            except Exception as error:
                self._failure = error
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

    def _write(self, snapshot: Snapshot, ranks: comm.World) -> None:
        def on_all_ranks(action: Callable[[], Any]) -> Any:
            result = failure = None
            try:
                result = action()
            except Exception as error:
                failure = error
            own = None if failure is None else (ranks.rank, _reason(failure))
            if first := comm.merge_objects("save a checkpoint", own, _first_failure, ranks):
                self._clean_up(ranks)
                rank, reason = first
                where = f" on rank {rank}" if ranks.size > 1 else ""
                raise CheckpointError(
                    f"Could not save {self._folder.path / snapshot.position.name}{where}: {reason}. "
                    "Earlier checkpoints are intact."
                ) from failure
            return result

        written = on_all_ranks(lambda: self._write_own_file(snapshot))
        everyone = comm.gather_on_first("index a checkpoint", written, ranks)
        on_all_ranks(lambda: self._commit(snapshot, everyone))

    def _clean_up(self, ranks: comm.World) -> None:
        if ranks.rank == 0:
            with suppress(OSError):
                self._folder.sweep()
        comm.meet("clear away a failed checkpoint", ranks)

    def _write_own_file(self, snapshot: Snapshot) -> tuple[tensors.Written, dict[str, int]] | None:
        if not snapshot.shards:
            return None
        path, rank = self._folder.unfinished(snapshot.position), comm.world.rank
        written = tensors.write_shards(path, rank, snapshot.shards)
        return written, describe_file(path / tensors.file_of_rank(rank))

    def _commit(self, snapshot: Snapshot, everyone: list[Any]) -> None:
        if comm.world.rank:
            return
        path = self._folder.unfinished(snapshot.position)
        path.mkdir(exist_ok=True)
        files = {tensors.file_of_rank(rank): part[1] for rank, part in enumerate(everyone) if part}
        for name in files:
            if not (path / name).exists():
                raise CheckpointError(f"rank 0 cannot see {name}; choose a folder that all machines share")
        tensors.write_index(path, [part[0] for part in everyone if part])
        write_json(path / STATE, snapshot.state)
        files |= {name: describe_file(path / name) for name in (tensors.INDEX, STATE)}
        write_manifest(path, snapshot.summary, files)
        self._folder.commit(snapshot.position)
        try:
            self._folder.prune(self._keep_last, self._keep_best)
        except OSError as error:  # The new checkpoint is safe, so the run can go on.
            comm.announce(f"could not delete an old checkpoint: {error}")


def _first_failure(failures: list[tuple[int, str] | None]) -> tuple[int, str] | None:
    return next(filter(None, failures), None)


def _reason(error: Exception) -> str:
    # torch.save hides a full disk behind an error about its zip file.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    found = cause or error
    return (str(found) if isinstance(found, CheckpointError) else f"{type(found).__name__}: {found}").rstrip(".")

"""Saves that outlast an outage of their store. All ranks make the same calls."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from disttrain.checkpoint.folder import CheckpointId, Folder
from disttrain.checkpoint.saving import Outage, PendingSave, Saver
from disttrain.errors import CheckpointError
from disttrain.runtime import comm, progress
from disttrain.stores import is_outage

T = TypeVar("T")
# How long a save is insisted on, such as a run's last, which no later one can make up for.
_INSIST_SECONDS, _PAUSE_SECONDS = 60.0, 2.0


class RetryingSaver:
    def __init__(self, folder: Folder, outage_seconds: float) -> None:
        self._saver, self._path, self._outage_seconds = Saver(folder), folder.path, outage_seconds
        self.claim = self._saver.claim
        # The newest checkpoint that is stored, or that will be.
        self.latest: CheckpointId | None = None
        self.start_run()

    def start_run(self) -> None:
        # Snapshots with a score that the store has not taken yet, oldest first, and whether it has missed any other.
        self._held: list[PendingSave] = []
        self.has_missed = self._is_saving = False
        self._failing_since: float | None = None
        self.claim.store_is_down = False

    def save(self, snapshot: PendingSave, insist: bool) -> None:
        self.latest, self.has_missed = snapshot.position, False
        if not self._try_to_save(snapshot, insist):
            self.hold(snapshot)

    def save_in_background(self, snapshot: PendingSave, on_failure: Callable[[], None]) -> None:
        self._saver.save_in_background(snapshot, on_failure)
        self.latest, self.has_missed, self._is_saving = snapshot.position, False, True

    def hold(self, snapshot: PendingSave) -> None:
        """Only a checkpoint with a score is worth its memory. A later one makes up for any other."""
        if snapshot.summary["score"] is None:
            self.latest, self.has_missed = None, True
            return
        snapshot.copy_to_host()
        self.latest, self.has_missed, held = snapshot.position, False, [*self._held, snapshot]
        retention = replace(snapshot.retention, keep_last=1, keeps_healthy=False, keeps_successor=False)
        kept = retention.survivors([one.position.iteration for one in held], [one.summary["score"] for one in held])
        self._held = [held[place] for place in sorted(kept)]

    def wait(self) -> None:
        """Let a background save end."""
        was_saving = self._is_saving
        try:
            self.end_run()
        except Outage as outage:
            self._endure(outage)
            self.hold(outage.snapshot)
        else:
            if was_saving:
                self._note_success()

    def end_run(self) -> None:
        """As `wait`, but it needs no other rank's main thread, and an outage raises."""
        self._is_saving = False
        try:
            self._saver.wait()
        except Exception:
            self.latest = None
            raise

    def catch_up(self, insist: bool) -> bool:
        """Returns whether all that has a score is stored now."""
        self.wait()
        while self._held and self._try_to_save(self._held[0], insist):
            del self._held[0]
        return not self._held

    def _try_to_save(self, snapshot: PendingSave, insist: bool) -> bool:
        # After a stop signal, the time that is left counts from the signal.
        deadline = min(time.monotonic(), progress.now.signalled_at) + _INSIST_SECONDS if insist else math.inf
        while True:
            began = time.monotonic()
            try:
                self._saver.save(snapshot)
            except Outage as outage:
                # The next attempt would take as long as this one.
                self._endure(outage, is_last_try=2 * time.monotonic() - began + _PAUSE_SECONDS > deadline)
                if not insist:
                    return False
                time.sleep(_PAUSE_SECONDS)
            except Exception:
                self.latest = None
                raise
            else:
                self._note_success()
                return True

    def outlast(self, action: Callable[[], T]) -> T:
        """Try `action` until the store answers. It must raise on all ranks or on none."""
        while True:
            try:
                result = action()
            except CheckpointError as error:
                if not comm.merge("look for an outage", [is_outage(error)], [max])[0]:
                    raise
                self._endure(error, is_last_try=time.monotonic() > progress.now.signalled_at)
                time.sleep(_PAUSE_SECONDS)
            else:
                self._note_success()
                return result

    def _endure(self, outage: CheckpointError, is_last_try: bool = False) -> None:
        """Raise if the store has been failing for too long."""
        if self._failing_since is None:
            self._failing_since, self.claim.store_is_down = time.monotonic(), True
            comm.announce(f"{outage} {'Saving' if isinstance(outage, Outage) else 'It'} will be tried again.")
        lasted = time.monotonic() - self._failing_since
        if comm.merge("time an outage", [is_last_try or lasted >= self._outage_seconds], [max])[0]:
            self.latest = None
            raise CheckpointError(f"{outage} The store has been failing for {lasted:.0f} s.") from outage

    def _note_success(self) -> None:
        if self._failing_since is not None:
            self._failing_since, self.claim.store_is_down = None, False
            comm.announce(f"{self._path} takes checkpoints again")

"""The work behind `Checkpoint`: one folder's saves and resume, and how several folders of a trainer keep in step."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from disttrain.checkpoint.checkpointer import Checkpointer
from disttrain.checkpoint.folder import CheckpointId, Folder, position_of_path
from disttrain.checkpoint.reading import Stored, find, list_checkpoints, newest_sound, open_checkpoint
from disttrain.checkpoint.retention import Retention
from disttrain.checkpoint.retrying import RetryingSaver
from disttrain.engine import Engine
from disttrain.engine.parts import position_of
from disttrain.errors import CheckpointError, ConfigurationError, RankMismatchError
from disttrain.events import InnerEvents
from disttrain.guards import guard_of
from disttrain.optim import in_handlers
from disttrain.runtime import comm, progress
from disttrain.stores import Location
from disttrain.supervised import Trainer
from disttrain.wording import shown

# Among the stored objects.
ROLL_BACK = "roll back"
# In a manifest: for each of the trainer's folders that was due for the same checkpoint, its place, name and score.
_SAVED_WITH = "saved_with"
# Trainers whose next run must load the checkpoint again. Their last run ended in an exception, perhaps halfway through
# an update, or was an earlier stage of the script than the checkpoint's.
_broken: weakref.WeakSet[Engine] = weakref.WeakSet()


@dataclass(frozen=True)
class CheckpointSettings:
    retention: Retention
    resume: bool | Location
    score_function: Callable[[Any], Any] | None
    background: bool
    prefer_script: bool | None
    outage_seconds: float
    # The names in `to_save`.
    own_objects: Collection[str]


def managers_of(trainer: Engine) -> list[CheckpointManager]:
    owners = (getattr(handler, "__self__", None) for handler in trainer.handlers_of(InnerEvents.PREPARED))
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, CheckpointManager)))


class CheckpointManager:
    """All ranks make the same calls."""

    def __init__(
        self, trainer: Engine, folder: Folder, checkpointer: Checkpointer, settings: CheckpointSettings
    ) -> None:
        self.trainer, self.folder, self.checkpointer, self.settings = trainer, folder, checkpointer, settings
        self.saver = RetryingSaver(folder, settings.outage_seconds)
        self.is_due = False
        # Whether a RollBack counts on this folder.
        self.is_the_way_back = False
        # From the manifest of the checkpoint that this run has resumed from, if that is in this folder.
        self._resumed_with: tuple[CheckpointId, list[Any]] | None = None

    # Saving

    def save_what_is_due(self, is_last: bool) -> None:
        """For all of the trainer's folders. Each checkpoint names the others, since a kill may come between them."""
        if not self.is_due and not is_last:
            return
        managers = managers_of(self.trainer)
        due = [manager for manager in managers if manager.is_due]
        for manager in due:
            manager.is_due = False
        if self.trainer.way_back is not None:
            return
        scores = {manager: manager._score() for manager in due}
        plan = [[managers.index(manager), manager.folder.path.name, score] for manager, score in scores.items()]
        with self._saving():
            # No checkpoint may get ahead of one with a score, which a resume from there would lose for good.
            scored = [manager for manager in managers if manager.settings.score_function is not None]
            is_clear = all([manager.saver.catch_up(is_last) for manager in scored])  # noqa: C419 (All must be called.)
            for manager in managers:
                if is_last:
                    manager.saver.wait()
                if manager in scores or (is_last and manager._lacks_the_last_update()):
                    manager._save(scores.get(manager), plan if len(due) > 1 else [], is_clear, is_last)

    def _lacks_the_last_update(self) -> bool:
        latest = self.saver.latest
        return self.trainer.state.iteration > (0 if latest is None else latest.iteration) or self.saver.has_missed

    def _saving(self) -> AbstractContextManager[None]:
        on_disks = all(isinstance(manager.folder.path, Path) for manager in managers_of(self.trainer))
        return progress.during(progress.SAVING if on_disks else progress.UPLOADING)

    def save_now(self) -> None:
        """It gets no score, since the latest evaluation saw other weights."""
        with self._saving():
            for manager in managers_of(self.trainer):
                manager.saver.catch_up(insist=True)
            self._save(None, [], is_clear=True, insist=True)

    def _save(self, score: float | None, plan: list[Any], is_clear: bool, insist: bool) -> None:
        saver = self.saver
        saver.wait()
        if (position := position_of(self.trainer)) == saver.latest:
            return
        snapshot = self.checkpointer.capture(position, score)
        snapshot.retention = self._retention()
        snapshot.summary |= {_SAVED_WITH: plan} if plan else {}
        if not is_clear:
            saver.hold(snapshot)
        elif self.settings.background and not insist:
            # The ranks agree on a stop, so that all raise the error after the same update.
            saver.save_in_background(snapshot, on_failure=self.trainer.terminate)
        else:
            saver.save(snapshot, insist)

    def _retention(self) -> Retention:
        if not isinstance(self.trainer, Trainer):
            return self.settings.retention
        guard = guard_of(self.trainer)
        return replace(
            self.settings.retention,
            healthy_until=guard.healthy_until(self.trainer.state.iteration),
            may_go_back=guard.recovery is not None and guard.recovery.has_tries,
            keeps_healthy=self.is_the_way_back or guard.recovery is None,
            keeps_successor=self.is_the_way_back,
        )

    def _score(self) -> float | None:
        function = self.settings.score_function
        score = None if function is None else function(self.trainer)
        try:
            score = float(score) if score is not None and math.isfinite(score) else None
        except (TypeError, ValueError):
            raise ConfigurationError(f"score_function must return a number or None, but gave {shown(score)}.") from None
        return score if function is None else comm.broadcast_object("share the score", score)

    # Resuming

    def start(self) -> None:
        trainer, folder = self.trainer, self.folder
        paths = comm.gather_objects("compare the checkpoint folders", str(folder.path))
        if len(set(paths)) > 1:
            raise RankMismatchError(
                f"The ranks have different checkpoint folders ({comm.describe_ranks(paths)}). Use one for all."
            )
        self.is_due, self._resumed_with = False, None
        self.saver.start_run()
        with progress.during("resuming from a checkpoint"):
            with comm.failing_together(f"use {folder.path}", CheckpointError):
                if comm.world.rank == 0:
                    trainer.resources.enter_context(self.saver.claim.held())
                    for name in folder.sweep():
                        comm.announce(f"ignoring {name}: the last run ended before it had finished saving it")
            self.saver.claim.require_shared()
            trainer.resources.push(self._finish)
            self._resume_if_behind()

    def make_up_for_a_kill(self) -> None:
        """Once all folders have had their turn to resume: save what the last run was about to save here."""
        managers = managers_of(self.trainer)
        if resumed := [manager._resumed_with for manager in managers if manager._resumed_with is not None]:
            position, plan = resumed[-1]
            for place, name, score in plan:
                if (place, name) == (managers.index(self), self.folder.path.name) and self.saver.latest != position:
                    comm.announce(f"saving {self.folder.path / position.name}, which the last run did not get to")
                    with self._saving():
                        self._save(score, plan, is_clear=True, insist=True)

    def _finish(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            _broken.add(self.trainer)
        try:
            self.saver.end_run()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"A background save failed as well: {failure}")

    def _resume_if_behind(self) -> None:
        trainer, resume = self.trainer, self.settings.resume
        checkpoints, position = list_checkpoints(self.folder), position_of(trainer)
        # An earlier call of run(), or another Checkpoint, may have brought the trainer further already.
        underway = position.iteration > 0 and trainer not in _broken
        newest = position_of_path(checkpoints[-1]) if checkpoints else None
        if newest is not None and resume is False and self.saver.latest is None:
            raise CheckpointError(
                f"{self.folder.path} holds checkpoints, and resume is False. Choose another folder, or delete them."
            )
        if newest is None:
            self.saver.latest = None
            if not isinstance(resume, bool) and not underway:
                self._load(find(resume), is_a_branch=True)
        elif underway and newest <= position:
            self.saver.latest = newest
        elif resume is False:
            raise CheckpointError(f"A new run would overwrite the checkpoints in {self.folder.path}. Use a new folder.")
        else:
            self._resume_from_own(checkpoints, position if underway else None)

    def _resume_from_own(self, checkpoints: list[Location], reached: CheckpointId | None) -> None:
        if not isinstance(resume := self.settings.resume, bool):
            named = resume.resolve()
            if named.parent == self.folder.path.resolve() and named.name != checkpoints[-1].name:
                raise CheckpointError(
                    f"Going on from {named.name} would mix two runs in {self.folder.path}, whose newest checkpoint "
                    f"is {checkpoints[-1].name}. Give the new run a folder of its own."
                )
        path = newest_sound(checkpoints)
        self.saver.latest = position_of_path(path)
        if reached is None or self.saver.latest > reached:
            self._resumed_with = self.saver.latest, self._load(path).get(_SAVED_WITH, [])
        with comm.failing_together("set a damaged checkpoint aside", CheckpointError):
            if comm.world.rank == 0:
                for damaged in checkpoints[checkpoints.index(path) + 1 :]:
                    comm.announce(f"renamed {damaged.name} to {self.folder.set_aside(cast(Any, damaged)).name}")

    def _open(self, path: Location) -> Stored:
        stored = open_checkpoint(path, self.trainer.accelerator.device)
        stored.prefer_script = self.settings.prefer_script
        return stored

    def _load(self, path: Location, is_a_branch: bool = False) -> dict[str, Any]:
        """Returns its manifest."""
        state, stored = self.trainer.state, self._open(path)
        for name, found in self.trainer.stateful.items():
            if is_a_branch and getattr(found, "stays_with_its_run", False):
                stored.state["objects"].pop(name, None)
        self._compare_schedulers_in_handlers(stored)
        self.checkpointer.restore(stored)
        if self.trainer.is_past_its_limits(stored.state["engine"]):
            _broken.add(self.trainer)
        else:
            _broken.discard(self.trainer)
        comm.announce(f"resumed from {path} (update {state.iteration}, epoch {state.epoch})")
        if self.trainer.given_seed not in (None, state.seed):
            comm.announce(f"the run goes on with the checkpoint's seed, {state.seed}")
        if missing := [name for name in self.settings.own_objects if name not in stored.state["objects"]]:
            comm.warn(f"{path} holds nothing for to_save[{missing[0]!r}], which keeps its present state.")
        if in_handlers.NAME in self.trainer.stateful.keys() - stored.state["objects"].keys():
            comm.warn(f"{path} holds nothing of the scheduler that a handler steps, which starts from its beginning.")
        if ROLL_BACK not in self.trainer.stateful and stored.state["objects"].get(ROLL_BACK, {}).get("decisions"):
            comm.warn(
                f"The run of {path} has rolled back, but this trainer has no RollBack. So its learning rate is no "
                "longer lowered, and no further update is left out. Attach RollBack again."
            )
        return stored.manifest

    def _compare_schedulers_in_handlers(self, stored: Stored) -> None:
        ours, theirs = self.trainer.stateful.get(in_handlers.NAME), stored.state["objects"].get(in_handlers.NAME)
        if ours and theirs and stored.prefer_script is None and (found := ours.differences_from(theirs)):
            self.trainer.step.checks.stop(
                "schedule",
                f"{stored.path} was trained with another schedule: {found[0]}. Undo the change, or let the checkpoint "
                "win with Checkpoint(..., prefer_script=False).",
                CheckpointError,
            )

    # Going back

    def give_up_after(self, iteration: int) -> Location:
        """Find the newest sound checkpoint up to that update, and delete all later ones, in all of the folders."""
        managers = managers_of(self.trainer)
        for manager in managers:
            manager.saver.catch_up(insist=True)
        return self.saver.outlast(lambda: self._give_up_after(iteration, managers))

    def _give_up_after(self, iteration: int, managers: list[CheckpointManager]) -> Location:
        found = [path for manager in managers for path in list_checkpoints(manager.folder)]
        found = sorted((path for path in found if position_of_path(path).iteration <= iteration), key=position_of_path)
        if not found:
            raise CheckpointError(f"{self.folder.path} no longer holds a checkpoint of update {iteration} or earlier.")
        position = position_of_path(path := newest_sound(found))
        for manager in managers:
            with comm.failing_together(f"delete the ruined checkpoints in {manager.folder.path}", CheckpointError):
                if comm.world.rank == 0:
                    manager.saver.claim.confirm()
                    manager.folder.sweep()  # An outage may have ended an earlier attempt halfway.
                    manager.folder.give_up_after(position)
            manager.saver.latest = max(map(position_of_path, list_checkpoints(manager.folder)), default=None)
        return path

    def go_back_to(self, path: Location) -> None:
        def go_back() -> None:
            stored = self._open(path)
            stored.is_own_past = True
            self.checkpointer.go_back(stored)

        self.saver.outlast(go_back)

"""The work behind `Checkpoint`: one folder's saves and resume, and how several folders of a trainer keep in step."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from disttrain.checkpoint import objects
from disttrain.checkpoint.folder import CheckpointId, Folder, Retention, position_of_path
from disttrain.checkpoint.part import Part, restore
from disttrain.checkpoint.reading import Stored, find, list_checkpoints, newest_sound, open_checkpoint
from disttrain.checkpoint.saving import PendingSave, Saver
from disttrain.engine import Engine
from disttrain.engine.parts import parts_of, position_of
from disttrain.errors import CheckpointError, ConfigurationError, RankMismatchError
from disttrain.events import Events, EventSpec, InnerEvents, Priority, expand
from disttrain.guards import guard_of
from disttrain.optim import in_handlers
from disttrain.runtime import comm, progress, verifying
from disttrain.stores import Location
from disttrain.supervised import Evaluator, Trainer
from disttrain.wording import shown

BETWEEN_UPDATES = (
    Events.STARTED,
    Events.EPOCH_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.TERMINATE,
    Events.INTERRUPT,
    Events.COMPLETED,
)
# The name of RollBack's state among the stored objects.
ROLL_BACK = "roll back"
# In a manifest: for each of the trainer's folders that was due for the same checkpoint, its index, name and score.
_SAVED_WITH = "saved_with"
# Trainers whose next run must load the checkpoint again. Their last run ended in an exception, perhaps halfway through
# an update, or was an earlier stage of the script than the checkpoint's.
_must_reload: weakref.WeakSet[Engine] = weakref.WeakSet()


@dataclass(frozen=True)
class CheckpointSettings:
    """The arguments of `Checkpoint`."""

    retention: Retention
    resume: bool | Location
    score_function: Callable[[Any], Any] | None
    background: bool
    prefer_script: bool | None
    outage_seconds: float
    only_trainable: bool
    to_save: dict[str, Any]


def managers_of(trainer: Engine) -> list[CheckpointManager]:
    owners = (getattr(handler, "__self__", None) for handler in trainer.handlers_of(InnerEvents.PREPARED))
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, CheckpointManager)))


class CheckpointManager:
    """Decides when to save a trainer to one folder, and what to resume. All ranks make the same calls."""

    def __init__(self, trainer: Engine, folder: Folder, settings: CheckpointSettings) -> None:
        self.trainer, self.folder, self.settings = trainer, folder, settings
        self.saver = Saver(folder, settings.outage_seconds)
        self.is_due = False
        # Whether a RollBack counts on this folder.
        self.serves_rollback = False
        # From the manifest of the checkpoint that this run has resumed from, if that is in this folder.
        self._resumed_with: tuple[CheckpointId, list[Any]] | None = None
        # The schedulers that handlers step, from the start of a run until its first update has ended.
        self._schedulers: list[Any] | None = None
        self._handlers = ExitStack()
        self._parts: list[Part] = self._replace_earlier() or parts_of(trainer)

    def _replace_earlier(self) -> list[Part] | None:
        """Detach an earlier manager of this folder, as a notebook's cell that runs twice leaves. Returns its parts."""
        for earlier in managers_of(self.trainer):
            if earlier.folder.path.resolve() == self.folder.path.resolve():
                comm.announce(f"this Checkpoint replaces the trainer's earlier one for {self.folder.path}")
                earlier._handlers.close()
                for name in earlier.settings.to_save:
                    self.trainer.stateful.pop(name, None)
                self.saver.latest = earlier.saver.latest
                return earlier._parts
        return None

    def attach(self, event: EventSpec, request: Callable[[Engine], None]) -> None:
        """Add the handlers. `request` is the one for `event`, and sets `is_due`."""
        trainer = self.trainer
        for name, found in self.settings.to_save.items():
            if any(found is other for other in self._saved_objects()):
                if trainer.stateful.get(name) is not found:
                    raise ConfigurationError(f"Every checkpoint holds to_save[{name!r}] already. Leave it out.")
            elif name in trainer.stateful:
                raise ConfigurationError(f"The name {name!r} in to_save is taken. Choose another.")
        trainer.stateful.update(self.settings.to_save)
        if verifying.observer is not None:
            return
        trainer.resumable = True
        handlers: list[tuple[EventSpec, Callable[..., None]]] = [
            *((between(priority=Priority.LAST), self._save_if_due) for between in BETWEEN_UPDATES),
            (InnerEvents.PREPARED(priority=Priority.EARLY), self._prepare),
            (InnerEvents.PREPARED, self._start),
            (InnerEvents.PREPARED(priority=Priority.LAST), self._make_up_for_a_kill),
            # The request must precede the save, whatever priority the event was given.
            *((when.at(max(when.priority, Priority.NORMAL)), request) for when in expand(event)),
            (Events.TERMINATE, self.saver.wait),
            (InnerEvents.CHECK_FAILED, lambda: self._save_and_say_so(" before stopping")),
        ]
        for spec, handler in handlers:
            self._handlers.enter_context(trainer.add_event_handler(spec, handler))

    def _saved_objects(self) -> list[Any]:
        found = [self.trainer, *self.trainer.stateful.values()]
        for own in (getattr(self.trainer, name, None) for name in ("model", "optimizer", "lr_scheduler")):
            found += own if isinstance(own, (list, tuple)) else [own]
        return found

    def _prepare(self) -> None:
        """Raise before the first update if the first save would fail."""
        trainer = self.trainer
        objects.check_to_save(self.settings.to_save, trainer.accelerator if trainer.step.script_prepares else None)
        for part in self._parts:
            part.start_run(self.settings.only_trainable)
        if isinstance(trainer, Trainer):
            self._schedulers = in_handlers.register(trainer, trainer.step.optimizers.plain, self._saved_objects())
            if self.settings.prefer_script and in_handlers.NAME in trainer.stateful:
                raise ConfigurationError(
                    f"prefer_script cannot replay the {type(self._schedulers[0]).__name__} that a handler steps. Pass "
                    "it as lr_scheduler, with disttrain.per_epoch or on_plateau if need be."
                )

    # Saving

    def _save_if_due(self) -> None:
        trainer, event = self.trainer, self.trainer.last_event_name
        if self._schedulers is not None and event is Events.ITERATION_COMPLETED:
            known, self._schedulers = [*self._saved_objects(), *self._schedulers], None
            if isinstance(trainer, Trainer) and managers_of(trainer)[0] is self:
                in_handlers.warn_of_new(trainer, trainer.step.optimizers.plain, known)
        if event is Events.INTERRUPT:
            self._save_and_say_so("; run the same command to go on")
        elif self.is_due or event is Events.COMPLETED:
            self._save_all_that_are_due(is_last=event is Events.COMPLETED)

    def _save_and_say_so(self, advice: str) -> None:
        self.is_due = False
        self.save_now()
        assert self.saver.latest is not None
        comm.announce(f"saved {self.folder.path / self.saver.latest.name}{advice}")

    def _save_all_that_are_due(self, is_last: bool) -> None:
        """Save to all of the trainer's folders. Each checkpoint names the others, since a kill may come between."""
        managers = managers_of(self.trainer)
        due = [manager for manager in managers if manager.is_due]
        for manager in due:
            manager.is_due = False
        if self.trainer.should_roll_back:
            return
        scores = {manager: manager._score() for manager in due}
        plan = [[managers.index(manager), manager.folder.path.name, score] for manager, score in scores.items()]
        with self._saving():
            # No checkpoint may get ahead of one with a score, which a resume from there would lose for good.
            scored = [manager for manager in managers if manager.settings.score_function is not None]
            caught_up = all([manager.saver.catch_up(is_last) for manager in scored])  # noqa: C419 (All must be called.)
            for manager in managers:
                if is_last:
                    manager.saver.wait()
                if manager in scores or (is_last and manager._lacks_the_last_update()):
                    manager._save(scores.get(manager), plan if len(due) > 1 else [], caught_up, is_last)

    def _lacks_the_last_update(self) -> bool:
        latest = self.saver.latest
        return self.trainer.state.iteration > (0 if latest is None else latest.iteration) or self.saver.has_missed

    def _saving(self) -> AbstractContextManager[None]:
        on_disks = all(isinstance(manager.folder.path, Path) for manager in managers_of(self.trainer))
        return progress.during(progress.SAVING if on_disks else progress.UPLOADING)

    def save_now(self) -> None:
        """Save without a score, since the latest evaluation saw other weights."""
        with self._saving():
            for manager in managers_of(self.trainer):
                manager.saver.catch_up(insist=True)
            self._save(None, [], caught_up=True, insist=True)

    def _save(self, score: float | None, plan: list[Any], caught_up: bool, insist: bool) -> None:
        saver = self.saver
        saver.wait()
        if (position := position_of(self.trainer)) == saver.latest:
            return
        snapshot = PendingSave.of(self._parts, position, score)
        snapshot.retention = self._retention()
        snapshot.summary |= {_SAVED_WITH: plan} if plan else {}
        if not caught_up:
            saver.postpone(snapshot)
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
            may_roll_back=guard.recovery is not None and guard.recovery.has_tries,
            keeps_healthy=self.serves_rollback or guard.recovery is None,
            keeps_successor=self.serves_rollback,
        )

    def _score(self) -> float | None:
        function = self.settings.score_function
        score = None if function is None else self._of_these_weights(function)
        try:
            score = float(score) if score is not None and math.isfinite(score) else None
        except (TypeError, ValueError):
            raise ConfigurationError(f"score_function must return a number or None, but gave {shown(score)}.") from None
        return score if function is None else comm.broadcast_object("share the score", score)

    def _of_these_weights(self, score_function: Callable[[Any], Any]) -> Any:
        """Call the function. There is no score if it reads an evaluation of other weights, or one that has not run."""

        def is_stale() -> bool:
            return bool(read) and all(found.evaluated_at != self.trainer.state.iteration for found in read)

        with Evaluator.noting_reads() as read:
            try:
                score = score_function(self.trainer)
            except KeyError:
                if not is_stale():
                    raise
        return None if is_stale() else score

    # Resuming

    def _start(self) -> None:
        """Lock the folder, and resume."""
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
                    trainer.resources.enter_context(self.saver.lock.held())
                    for name in folder.sweep():
                        comm.announce(f"ignoring {name}: the last run ended before it had finished saving it")
            self.saver.lock.require_shared()
            trainer.resources.push(self._finish)
            self._resume_if_behind()

    def _make_up_for_a_kill(self) -> None:
        """Save what the last run was about to save here. All folders have had their turn to resume by now."""
        managers = managers_of(self.trainer)
        if resumed := [manager._resumed_with for manager in managers if manager._resumed_with is not None]:
            position, plan = resumed[-1]
            for index, name, score in plan:
                if (index, name) == (managers.index(self), self.folder.path.name) and self.saver.latest != position:
                    comm.announce(f"saving {self.folder.path / position.name}, which the last run did not get to")
                    with self._saving():
                        self._save(score, plan, caught_up=True, insist=True)

    def _finish(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            _must_reload.add(self.trainer)
        try:
            self.saver.join()
        except Exception as failure:  # It must not hide the run's own error.
            if error is None:
                raise
            error.add_note(f"A background save failed as well: {failure}")

    def _resume_if_behind(self) -> None:
        trainer, resume = self.trainer, self.settings.resume
        checkpoints, position = list_checkpoints(self.folder), position_of(trainer)
        # An earlier call of run(), or another Checkpoint, may have brought the trainer further already.
        underway = position.iteration > 0 and trainer not in _must_reload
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
        """Restore the run from a checkpoint, and return its manifest."""
        state, stored = self.trainer.state, self._open(path)
        for name, found in self.trainer.stateful.items():
            if is_a_branch and getattr(found, "stays_with_its_run", False):
                stored.state["objects"].pop(name, None)
        in_handlers.compare(self.trainer, stored)
        restore(self._parts, stored)
        if self.trainer.is_past_its_limits(stored.state["engine"]):
            _must_reload.add(self.trainer)
        else:
            _must_reload.discard(self.trainer)
        comm.announce(f"resumed from {path} (update {state.iteration}, epoch {state.epoch})")
        if self.trainer.given_seed not in (None, state.seed):
            comm.announce(f"the run goes on with the checkpoint's seed, {state.seed}")
        if missing := [name for name in self.settings.to_save if name not in stored.state["objects"]]:
            comm.warn(f"{path} holds nothing for to_save[{missing[0]!r}], which keeps its present state.")
        if in_handlers.NAME in self.trainer.stateful.keys() - stored.state["objects"].keys():
            comm.warn(f"{path} holds nothing of the scheduler that a handler steps, which starts from its beginning.")
        if ROLL_BACK not in self.trainer.stateful and stored.state["objects"].get(ROLL_BACK, {}).get("decisions"):
            comm.warn(
                f"The run of {path} has rolled back, but this trainer has no RollBack. So its learning rate is no "
                "longer lowered, and no further update is left out. Attach RollBack again."
            )
        return stored.manifest

    # Rolling back

    def delete_after(self, iteration: int) -> Location:
        """Return the newest sound checkpoint up to that update, and delete all later ones, in all of the folders."""
        managers = managers_of(self.trainer)
        for manager in managers:
            manager.saver.catch_up(insist=True)
        return self.saver.retry(lambda: self._delete_after(iteration, managers))

    def _delete_after(self, iteration: int, managers: list[CheckpointManager]) -> Location:
        found = [path for manager in managers for path in list_checkpoints(manager.folder)]
        found = sorted((path for path in found if position_of_path(path).iteration <= iteration), key=position_of_path)
        if not found:
            raise CheckpointError(f"{self.folder.path} no longer holds a checkpoint of update {iteration} or earlier.")
        position = position_of_path(path := newest_sound(found))
        for manager in managers:
            with comm.failing_together(f"delete the ruined checkpoints in {manager.folder.path}", CheckpointError):
                if comm.world.rank == 0:
                    manager.saver.lock.confirm()
                    manager.folder.sweep()  # An outage may have ended an earlier attempt halfway.
                    manager.folder.delete_after(position)
            manager.saver.latest = max(map(position_of_path, list_checkpoints(manager.folder)), default=None)
        return path

    def roll_back_to(self, path: Location) -> None:
        def roll_back() -> None:
            stored = self._open(path)
            stored.is_rollback = True
            restore(self._parts, stored)

        self.saver.retry(roll_back)

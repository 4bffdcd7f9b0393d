"""Saving a run, and resuming it."""

import math
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from disttrain.checkpoint import objects
from disttrain.checkpoint.checkpointer import Checkpointer
from disttrain.checkpoint.folder import Folder, Position
from disttrain.checkpoint.reading import find, list_checkpoints, newest_sound, open_checkpoint
from disttrain.checkpoint.saving import Saver
from disttrain.engine import Engine, RemovableEventHandle
from disttrain.engine.parts import parts_of, position_of
from disttrain.errors import CheckpointError, ConfigurationError, RankMismatchError, require_count, require_flag
from disttrain.events import Events, EventSpec, InnerEvents, Priority, expand
from disttrain.paths import local_path
from disttrain.runtime import comm, dry_run

_BETWEEN_UPDATES = (
    Events.STARTED,
    Events.EPOCH_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.TERMINATE,
    Events.INTERRUPT,
    Events.COMPLETED,
)
# Trainers whose last run ended in an exception, perhaps halfway through an update.
_broken: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Checkpoint:
    """Saves the whole run at an event and on a stop signal. The same command, run again, goes on from there.

    Args:
        dirname: A folder that all ranks share.
        keep_last: How many of the newest checkpoints stay. None keeps all.
        resume: True goes on from the folder's newest checkpoint, and False refuses a folder that has one. A path
            names another run's checkpoint, to go on from while this folder has none.
        to_save: By name, your own objects with `state_dict` and `load_state_dict`.
        score_function: `trainer ->` a number, higher being better, or None for no score.
        keep_best: How many checkpoints stay for their score, beside the newest.
        background: Copy to host memory, and write while training goes on.
        only_trainable: Leave out the frozen weights, which the script loads again. A resume on other ones is refused.

    Example:
        Checkpoint("runs/a/checkpoints").attach(trainer, Events.ITERATION_COMPLETED(every=500) | Events.COMPLETED)
    """

    needs_all_ranks = True

    def __init__(
        self,
        dirname: str | os.PathLike[str],
        keep_last: int | None = 2,
        resume: bool | str | os.PathLike[str] = True,
        *,
        to_save: Mapping[str, Any] | None = None,
        score_function: Callable[[Any], Any] | None = None,
        keep_best: int = 1,
        background: bool = False,
        only_trainable: bool = False,
    ) -> None:
        if not isinstance(dirname, (str, os.PathLike)) or "://" in str(dirname):
            raise ConfigurationError(
                f"Checkpoint takes a folder first, local or mounted, but got {dirname!r:.80}. It finds the model and "
                "the optimizer by itself; pass other objects as to_save=."
            )
        if not isinstance(resume, (bool, str, os.PathLike)) or resume == "":
            raise ConfigurationError(f"resume must be True, False or a checkpoint's path, but is {resume!r}.")
        if score_function is not None and not callable(score_function):
            raise ConfigurationError(f"score_function must be a function of the trainer, but is {score_function!r}.")
        if not isinstance(to_save, Mapping | None):
            raise ConfigurationError(f"to_save must be a dict of objects by name, but is a {type(to_save).__name__}.")
        self._to_save = dict(to_save or {})
        for name, found in self._to_save.items():
            if not hasattr(found, "state_dict") or not hasattr(found, "load_state_dict"):
                raise ConfigurationError(f"to_save[{name!r}] needs the methods state_dict and load_state_dict.")
        self._folder = Folder(local_path("dirname", dirname))
        keep_last = None if keep_last is None else require_count("keep_last", keep_last)
        self._saver = Saver(self._folder, keep_last, require_count("keep_best", keep_best, 0))
        self._resume = resume if isinstance(resume, bool) else local_path("resume", resume)
        self._score_function, self._background = score_function, background
        self._only_trainable = require_flag("only_trainable", only_trainable)
        self._trainer: Engine | None = None
        self._handles: list[RemovableEventHandle] = []
        self._saved: Position | None = None
        self._is_due = False

    @property
    def last_checkpoint(self) -> Path | None:
        """The newest checkpoint in the folder."""
        return next(reversed(self._folder.checkpoints()), None)

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint with the highest score."""
        return next(iter(self._folder.best()), None)

    def attach(self, trainer: Engine, event: EventSpec = Events.EPOCH_COMPLETED | Events.COMPLETED) -> "Checkpoint":
        """Resume `trainer` when it starts to run, and save it at `event`, once that event's other handlers have run."""
        if not isinstance(trainer, Engine) or not trainer.step.continues:
            raise ConfigurationError(
                "Attach Checkpoint to the trainer. To keep the best, use the event at which you evaluate, and "
                "score_function=lambda trainer: evaluator.state.metrics[...]."
            )
        if self._trainer is not None:
            raise ConfigurationError("This Checkpoint is attached already. Join several events with |.")
        for when in expand(event):
            if when.event not in _BETWEEN_UPDATES:
                raise ConfigurationError(
                    f"A run cannot resume from {when.event.name}. Save at ITERATION_COMPLETED or EPOCH_COMPLETED."
                )
        earlier = self._detach_earlier(trainer)
        self._register_objects(trainer)
        self._trainer = trainer
        self._checkpointer: Checkpointer = Checkpointer(parts_of(trainer)) if earlier is None else earlier._checkpointer
        self._saved = None if earlier is None else earlier._saved
        if dry_run.observer is None:
            trainer.resumable = True
            self._handles = [
                *(trainer.add_event_handler(e(priority=Priority.LAST), self._save_if_due) for e in _BETWEEN_UPDATES),
                trainer.add_event_handler(InnerEvents.PREPARED, self._start),
                # The request must precede the save, whatever priority the event was given.
                *(
                    trainer.add_event_handler(when.at(max(when.priority, Priority.NORMAL)), self)
                    for when in expand(event)
                ),
                trainer.add_event_handler(Events.TERMINATE, self._saver.wait),
                trainer.add_event_handler(Events.COMPLETED, self._at_the_end),
            ]
        return self

    def _detach_earlier(self, trainer: Engine) -> "Checkpoint | None":
        """A notebook cell that runs again attaches a second Checkpoint for the same folder."""
        for handler in trainer.handlers_of(InnerEvents.PREPARED):
            earlier = getattr(handler, "__self__", None)
            if isinstance(earlier, Checkpoint) and earlier._folder.path.resolve() == self._folder.path.resolve():
                comm.announce(f"this Checkpoint replaces the trainer's earlier one for {self._folder.path}")
                for handle in earlier._handles:
                    handle.remove()
                for name in earlier._to_save:
                    trainer.stateful.pop(name, None)
                return earlier
        return None

    def _register_objects(self, trainer: Engine) -> None:
        included: list[Any] = [trainer]
        for own in (getattr(trainer, name, None) for name in ("model", "optimizer", "lr_scheduler")):
            included += own if isinstance(own, (list, tuple)) else [own]
        for name, found in self._to_save.items():
            if any(found is other for other in [*included, *trainer.stateful.values()]):
                if trainer.stateful.get(name) is not found:
                    raise ConfigurationError(f"Every checkpoint holds to_save[{name!r}] already. Leave it out.")
            elif name in trainer.stateful:
                raise ConfigurationError(f"The name {name!r} in to_save is taken. Choose another.")
        trainer.stateful.update(self._to_save)

    def __call__(self, trainer: Engine) -> None:
        """Ask for a save, which follows once the current event's other handlers have run."""
        if trainer is not self._trainer:
            raise ConfigurationError("Use Checkpoint(...).attach(trainer, event), which also resumes.")
        self._is_due = True

    def _save_if_due(self, trainer: Engine) -> None:
        is_due, self._is_due = self._is_due, False
        if trainer.last_event_name is Events.INTERRUPT:
            self._save_before_exit()
        elif is_due:
            self._save(self._score(), self._background)

    def _save_before_exit(self) -> None:
        # It gets no score, since the latest evaluation saw other weights.
        self._save(None, background=False)
        assert self._saved is not None
        comm.announce(f"saved {self._folder.path / self._saved.name}; run the same command to go on")

    def _save(self, score: float | None, background: bool) -> None:
        assert self._trainer is not None
        self._saver.wait()
        if (position := position_of(self._trainer)) == self._saved:
            return
        snapshot = self._checkpointer.capture(position, score)
        if background:
            # The ranks agree on a stop, so that all raise the error after the same update.
            self._saver.save_in_background(snapshot, on_failure=self._trainer.terminate)
        else:
            self._saver.save(snapshot)
        self._saved = position

    def _score(self) -> float | None:
        score = None if self._score_function is None else self._score_function(self._trainer)
        try:
            return float(score) if score is not None and math.isfinite(score) else None
        except (TypeError, ValueError):
            raise ConfigurationError(f"score_function must return a number or None, but gave {score!r}.") from None

    def _at_the_end(self, trainer: Engine) -> None:
        saves_now = trainer.has_event_handler(self, Events.COMPLETED)
        if not saves_now and (self._saved is None or self._saved.iteration != trainer.state.iteration):
            comm.announce(
                f"update {trainer.state.iteration}, the last, is in no checkpoint in {self._folder.path}; "
                "to keep it, add `| Events.COMPLETED` to the event"
            )

    def _start(self) -> None:
        trainer, folder = self._trainer, self._folder
        assert trainer is not None
        paths = comm.gather_objects("compare the checkpoint folders", str(folder.path))
        if len(set(paths)) > 1:
            raise RankMismatchError(
                f"The ranks have different checkpoint folders ({comm.describe_ranks(paths)}). Use one for all."
            )
        self._is_due = False
        objects.require_plain(self._to_save, trainer.accelerator if trainer.step.script_prepares else None)
        self._checkpointer.start(self._only_trainable)
        with comm.failing_together(f"use {folder.path}", CheckpointError):
            if comm.world.rank == 0:
                trainer.resources.enter_context(folder.locked())
                for name in folder.sweep():
                    comm.announce(f"ignoring {name}: the last run ended before it had finished saving it")
        trainer.resources.push(self._finish)
        self._resume_if_behind(trainer)

    def _finish(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._trainer is not None
        if error is not None:
            _broken.add(self._trainer)
        try:
            self._saver.wait()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"A background save failed as well: {failure}")

    def _resume_if_behind(self, trainer: Engine) -> None:
        checkpoints, position = list_checkpoints(self._folder), position_of(trainer)
        # An earlier call of run(), or another Checkpoint, may have brought the trainer further already.
        underway = position.iteration > 0 and trainer not in _broken
        newest = Position.parse(checkpoints[-1].name) if checkpoints else None
        if newest is not None and self._resume is False and self._saved is None:
            raise CheckpointError(
                f"{self._folder.path} holds checkpoints, and resume is False. Choose another folder, or delete them."
            )
        if newest is None:
            self._saved = None
            if not isinstance(self._resume, bool) and not underway:
                self._load(trainer, find(self._resume))
        elif underway and newest <= position:
            self._saved = newest
        elif self._resume is False:
            raise CheckpointError(
                f"A new run would overwrite the checkpoints in {self._folder.path}. Use a new folder."
            )
        else:
            self._resume_from_own(trainer, checkpoints)

    def _resume_from_own(self, trainer: Engine, checkpoints: list[Path]) -> None:
        if not isinstance(self._resume, bool):
            named = self._resume.resolve()
            if named.parent == self._folder.path.resolve() and named.name != checkpoints[-1].name:
                raise CheckpointError(
                    f"Going on from {named.name} would mix two runs in {self._folder.path}, whose newest checkpoint "
                    f"is {checkpoints[-1].name}. Give the new run a folder of its own."
                )
        path = newest_sound(checkpoints)
        self._load(trainer, path)
        self._saved = Position.parse(path.name)
        with comm.failing_together("set a damaged checkpoint aside", CheckpointError):
            if comm.world.rank == 0:
                for damaged in checkpoints[checkpoints.index(path) + 1 :]:
                    comm.announce(f"renamed {damaged.name} to {self._folder.set_aside(damaged).name}")

    def _load(self, trainer: Engine, path: Path) -> None:
        stored = open_checkpoint(path, trainer.accelerator.device)
        self._checkpointer.restore(stored)
        _broken.discard(trainer)
        comm.announce(f"resumed from {path} (update {trainer.state.iteration}, epoch {trainer.state.epoch})")
        if missing := [name for name in self._to_save if name not in stored.state["objects"]]:
            comm.warn(f"{path} holds nothing for to_save[{missing[0]!r}], which keeps its present state.")

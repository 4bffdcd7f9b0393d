"""Saving a run, and resuming it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from disttrain.checkpoint import objects
from disttrain.checkpoint.checkpointer import Checkpointer
from disttrain.checkpoint.folder import folder_at
from disttrain.checkpoint.retention import Retention
from disttrain.engine import Engine, RemovableEventHandle
from disttrain.engine.parts import parts_of
from disttrain.errors import ConfigurationError, require_count, require_flag, require_positive
from disttrain.events import Events, EventSpec, InnerEvents, Priority, expand
from disttrain.handlers.checkpoint_manager import CheckpointManager, CheckpointSettings, managers_of
from disttrain.optim import in_handlers
from disttrain.paths import GIVEN, location
from disttrain.runtime import comm, verifying
from disttrain.stores import Location
from disttrain.supervised import Trainer
from disttrain.wording import shown

_BETWEEN_UPDATES = (
    Events.STARTED,
    Events.EPOCH_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.TERMINATE,
    Events.INTERRUPT,
    Events.COMPLETED,
)


class Checkpoint:
    """Saves the whole run at an event, at its end and when it is stopped. The same command then goes on from there.

    Args:
        dirname: A folder that all ranks share, or a URL such as "s3://bucket/run".
        keep_last: How many of the newest checkpoints stay. None keeps all.
        resume: True goes on from the folder's newest checkpoint, and False refuses a folder that has one. A path
            names another run's checkpoint, to go on from while this folder has none.
        to_save: By name, your own objects with `state_dict` and `load_state_dict`.
        score_function: `trainer ->` a number, higher being better, or None for no score.
        keep_best: How many checkpoints stay for their score, beside the newest.
        background: Copy to host memory, and write while training goes on.
        only_trainable: Leave out the frozen weights, which the script loads again. A resume on other ones is refused.
        prefer_script: Who wins if a resume finds another learning rate, schedule or global batch: the script
            (True) or the checkpoint (False). By default that is an error.
        outage_seconds: For how long the saves to a store may keep failing before that ends the run.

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
        prefer_script: bool | None = None,
        outage_seconds: float = 1800,
    ) -> None:
        if not isinstance(dirname, GIVEN):
            raise ConfigurationError(
                f"Checkpoint takes a folder or a URL first, but got {shown(dirname)}. It finds the model and "
                "the optimizer by itself; pass other objects as to_save=."
            )
        if not isinstance(resume, (bool, *GIVEN)) or resume == "":
            raise ConfigurationError(f"resume must be True, False or a checkpoint's path, but is {shown(resume)}.")
        if score_function is not None and not callable(score_function):
            raise ConfigurationError(
                f"score_function must be a function of the trainer, but is {shown(score_function)}."
            )
        if score_function is None and require_count("keep_best", keep_best, 0) > 1:
            raise ConfigurationError(f"keep_best is {keep_best}, but no checkpoint has a score. Pass a score_function.")
        if not isinstance(to_save, Mapping | None):
            raise ConfigurationError(f"to_save must be a dict of objects by name, but is a {type(to_save).__name__}.")
        self._to_save = dict(to_save or {})
        for name, found in self._to_save.items():
            if not hasattr(found, "state_dict") or not hasattr(found, "load_state_dict"):
                raise ConfigurationError(f"to_save[{name!r}] needs the methods state_dict and load_state_dict.")
        self._folder = folder_at(location("dirname", dirname))
        self._settings = CheckpointSettings(
            retention=Retention(
                None if keep_last is None else require_count("keep_last", keep_last),
                require_count("keep_best", keep_best, 0),
            ),
            resume=resume if isinstance(resume, bool) else location("resume", resume),
            score_function=score_function,
            background=require_flag("background", background),
            prefer_script=None if prefer_script is None else require_flag("prefer_script", prefer_script),
            outage_seconds=require_positive("outage_seconds", outage_seconds),
            own_objects=list(self._to_save),
        )
        self._only_trainable = require_flag("only_trainable", only_trainable)
        self._manager: CheckpointManager | None = None
        # Those that handlers step, from the start of a run until its first update has ended.
        self._schedulers: list[Any] | None = None
        self._handles: list[RemovableEventHandle] = []

    @property
    def last_checkpoint(self) -> Location | None:
        """The newest checkpoint in the folder."""
        return found[-1] if (found := self._folder.checkpoints()) else None

    @property
    def best_checkpoint(self) -> Location | None:
        """The checkpoint with the highest score."""
        return found[0] if (found := self._folder.best()) else None

    def attach(self, trainer: Engine, event: EventSpec = Events.EPOCH_COMPLETED | Events.COMPLETED) -> "Checkpoint":
        """Resume `trainer` when it starts to run, and save it at `event`, once that event's other handlers have run."""
        if not isinstance(trainer, Engine) or not trainer.step.continues:
            raise ConfigurationError(
                "Attach Checkpoint to the trainer. To keep the best, use the event at which you evaluate, and "
                "score_function=lambda trainer: evaluator.state.metrics[...]."
            )
        if self._manager is not None:
            raise ConfigurationError("This Checkpoint is attached already. Join several events with |.")
        for when in expand(event):
            if when.event not in _BETWEEN_UPDATES:
                raise ConfigurationError(
                    f"A run cannot resume from {when.event.name}. Save at ITERATION_COMPLETED or EPOCH_COMPLETED."
                )
        earlier = self._detach_earlier(trainer)
        self._register_objects(trainer)
        checkpointer = Checkpointer(parts_of(trainer)) if earlier is None else earlier.checkpointer
        manager = self._manager = CheckpointManager(trainer, self._folder, checkpointer, self._settings)
        manager.saver.latest = None if earlier is None else earlier.saver.latest
        if verifying.observer is None:
            trainer.resumable = True
            self._handles = [
                *(trainer.add_event_handler(e(priority=Priority.LAST), self._save_if_due) for e in _BETWEEN_UPDATES),
                trainer.add_event_handler(InnerEvents.PREPARED(priority=Priority.EARLY), self._prepare),
                trainer.add_event_handler(InnerEvents.PREPARED, manager.start),
                trainer.add_event_handler(InnerEvents.PREPARED(priority=Priority.LAST), manager.make_up_for_a_kill),
                # The request must precede the save, whatever priority the event was given.
                *(
                    trainer.add_event_handler(when.at(max(when.priority, Priority.NORMAL)), self)
                    for when in expand(event)
                ),
                trainer.add_event_handler(Events.TERMINATE, manager.saver.wait),
                trainer.add_event_handler(InnerEvents.CHECK_FAILED, lambda: self._save_and_say_so(" before stopping")),
            ]
        return self

    def _detach_earlier(self, trainer: Engine) -> CheckpointManager | None:
        """A notebook cell that runs again attaches a second Checkpoint for the same folder."""
        for handler in trainer.handlers_of(InnerEvents.PREPARED):
            earlier = getattr(handler, "__self__", None)
            if isinstance(earlier, Checkpoint) and earlier._folder.path.resolve() == self._folder.path.resolve():
                comm.announce(f"this Checkpoint replaces the trainer's earlier one for {self._folder.path}")
                for handle in earlier._handles:
                    handle.remove()
                for name in earlier._to_save:
                    trainer.stateful.pop(name, None)
                return earlier._manager
        return None

    def _register_objects(self, trainer: Engine) -> None:
        for name, found in self._to_save.items():
            if any(found is other for other in [*_included_in(trainer), *trainer.stateful.values()]):
                if trainer.stateful.get(name) is not found:
                    raise ConfigurationError(f"Every checkpoint holds to_save[{name!r}] already. Leave it out.")
            elif name in trainer.stateful:
                raise ConfigurationError(f"The name {name!r} in to_save is taken. Choose another.")
        trainer.stateful.update(self._to_save)

    def __call__(self, trainer: Engine) -> None:
        """Ask for a save, which follows once the current event's other handlers have run."""
        if self._manager is None or trainer is not self._manager.trainer:
            raise ConfigurationError("Use Checkpoint(...).attach(trainer, event), which also resumes.")
        self._manager.is_due = True

    def _prepare(self, trainer: Engine) -> None:
        assert self._manager is not None
        objects.require_plain(self._to_save, trainer.accelerator if trainer.step.script_prepares else None)
        self._manager.checkpointer.start(self._only_trainable)
        if isinstance(trainer, Trainer):
            known = [*_included_in(trainer), *trainer.stateful.values()]
            self._schedulers = in_handlers.keep_in_checkpoints(trainer, trainer.step.optimizers.plain, known)
            if self._settings.prefer_script and in_handlers.NAME in trainer.stateful:
                raise ConfigurationError(
                    f"prefer_script cannot replay the {type(self._schedulers[0]).__name__} that a handler steps. Pass "
                    "it as lr_scheduler, with disttrain.per_epoch or on_plateau if need be."
                )

    def _look_for_late_schedulers(self, trainer: Engine) -> None:
        found, self._schedulers = self._schedulers, None
        if found is not None and isinstance(trainer, Trainer) and managers_of(trainer)[0] is self._manager:
            known = [*_included_in(trainer), *trainer.stateful.values(), *found]
            in_handlers.tell_of_latecomers(trainer, trainer.step.optimizers.plain, known)

    def _save_if_due(self, trainer: Engine) -> None:
        manager = self._manager
        assert manager is not None
        if self._schedulers is not None and trainer.last_event_name is Events.ITERATION_COMPLETED:
            self._look_for_late_schedulers(trainer)
        if trainer.last_event_name is not Events.INTERRUPT:
            manager.save_what_is_due(is_last=trainer.last_event_name is Events.COMPLETED)
        else:
            self._save_and_say_so("; run the same command to go on")

    def _save_and_say_so(self, advice: str) -> None:
        manager = self._manager
        assert manager is not None
        manager.is_due = False
        manager.save_now()
        assert manager.saver.latest is not None
        comm.announce(f"saved {self._folder.path / manager.saver.latest.name}{advice}")


def _included_in(trainer: Engine) -> list[Any]:
    included: list[Any] = [trainer]
    for own in (getattr(trainer, name, None) for name in ("model", "optimizer", "lr_scheduler")):
        included += own if isinstance(own, (list, tuple)) else [own]
    return included

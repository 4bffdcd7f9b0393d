"""Saving a run, and resuming it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from disttrain.checkpoint.folder import Retention, folder_at
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError, require_count, require_flag, require_positive
from disttrain.events import Events, EventSpec, expand
from disttrain.handlers.checkpoint_manager import BETWEEN_UPDATES, CheckpointManager, CheckpointSettings
from disttrain.paths import PATH_TYPES, location
from disttrain.stores import Location
from disttrain.wording import shown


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
        if not isinstance(dirname, PATH_TYPES):
            raise ConfigurationError(
                f"Checkpoint takes a folder or a URL first, but got {shown(dirname)}. It finds the model and "
                "the optimizer by itself; pass other objects as to_save=."
            )
        if not isinstance(resume, (bool, *PATH_TYPES)) or resume == "":
            raise ConfigurationError(f"resume must be True, False or a checkpoint's path, but is {shown(resume)}.")
        if score_function is not None and not callable(score_function):
            raise ConfigurationError(
                f"score_function must be a function of the trainer, but is {shown(score_function)}."
            )
        if score_function is None and require_count("keep_best", keep_best, 0) > 1:
            raise ConfigurationError(f"keep_best is {keep_best}, but no checkpoint has a score. Pass a score_function.")
        if not isinstance(to_save, Mapping | None):
            raise ConfigurationError(f"to_save must be a dict of objects by name, but is a {type(to_save).__name__}.")
        to_save = dict(to_save or {})
        for name, found in to_save.items():
            if not hasattr(found, "state_dict") or not hasattr(found, "load_state_dict"):
                raise ConfigurationError(f"to_save[{name!r}] needs the methods state_dict and load_state_dict.")
        self.folder = folder_at(location("dirname", dirname))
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
            only_trainable=require_flag("only_trainable", only_trainable),
            to_save=to_save,
        )
        self._manager: CheckpointManager | None = None

    @property
    def last_checkpoint(self) -> Location | None:
        """The newest checkpoint in the folder."""
        return found[-1] if (found := self.folder.checkpoints()) else None

    @property
    def best_checkpoint(self) -> Location | None:
        """The checkpoint with the highest score."""
        return found[0] if (found := self.folder.best()) else None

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
            if when.event not in BETWEEN_UPDATES:
                raise ConfigurationError(
                    f"A run cannot resume from {when.event.name}. Save at ITERATION_COMPLETED or EPOCH_COMPLETED."
                )
        manager = CheckpointManager(trainer, self.folder, self._settings)
        manager.attach(event, self)
        self._manager = manager
        return self

    def __call__(self, trainer: Engine) -> None:
        """Ask for a save, which follows once the current event's other handlers have run."""
        if self._manager is None or trainer is not self._manager.trainer:
            raise ConfigurationError("Use Checkpoint(...).attach(trainer, event), which also resumes.")
        self._manager.is_due = True

"""`torch.profiler` over a few updates, with their phases labelled."""

import os
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from disttrain.engine import Engine
from disttrain.errors import require_count
from disttrain.events import Events, Priority
from disttrain.paths import local_path, require_replaceable
from disttrain.runtime import comm, torch_compat, verifying

_LABEL = "disttrain/"
# The phase that begins once an event's handlers have run.
_PHASE_AFTER = {
    Events.ITERATION_STARTED: "forward",
    Events.FORWARD_COMPLETED: "loss",
    Events.LOSS_COMPUTED: "backward",
    Events.BACKWARD_COMPLETED: "forward",
    Events.GRADIENTS_COMPUTED: "clip",
    Events.GRADIENTS_CLIPPED: "step",
    Events.STEP_COMPLETED: "handlers",
    Events.STEP_SKIPPED: "handlers",
    Events.ITERATION_COMPLETED: "data",
}


class Profiler:
    """Records `updates` updates after the first `skip` of a run, to `dirname/rank-N.json` for Perfetto.

    The phases are labelled disttrain/data, forward, loss, backward, gradients, clip, step and handlers.
    `profile` holds the finished recording.

    Args:
        dirname: The folder of the recordings.
        skip: The updates that pass first.
        updates: The updates that are recorded.
        options: For `torch.profiler.profile`.

    Example:
        Profiler("runs/a/profile", skip=5, updates=3).attach(trainer)
    """

    def __init__(self, dirname: str | os.PathLike[str], skip: int = 5, updates: int = 3, **options: object) -> None:
        self._folder = local_path("dirname", dirname)
        self._skip, self._updates = require_count("skip", skip, 0), require_count("updates", updates)
        self._options = options
        self._recording, self._label = ExitStack(), ExitStack()
        self.profile: torch.profiler.profile | None = None

    def attach(self, trainer: Engine) -> None:
        """Record in each run of `trainer`."""
        if verifying.observer is None:
            trainer.add_event_handler(Events.STARTED, self._arm)

    def _arm(self, trainer: Engine) -> None:
        require_replaceable(self._file, _LABEL)
        trainer.resources.callback(self._recording.close)
        first = trainer.state.iteration + self._skip
        if self._skip:
            waiting = trainer.add_event_handler(Events.ITERATION_COMPLETED(once=first), self._begin)
            trainer.resources.enter_context(waiting)
        else:
            self._begin(trainer)

    def _begin(self, trainer: Engine) -> None:
        activities = [ProfilerActivity.CPU]
        if trainer.accelerator.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._recording.enter_context(torch_compat.silencing_profiler())
        self.profile = torch.profiler.profile(**{"activities": activities, **self._options})  # type: ignore[arg-type]
        self._recording.callback(self._write, self.profile)
        self._recording.enter_context(self.profile)
        self._recording.callback(self._label.close)
        for event, phase in _PHASE_AFTER.items():
            self._recording.enter_context(
                trainer.add_event_handler(event(priority=Priority.LAST), self._next_phase, phase)
            )
        last = Events.ITERATION_COMPLETED(once=trainer.state.iteration + self._updates, priority=Priority.LAST)
        self._recording.enter_context(trainer.add_event_handler(last, self._recording.close))
        self._switch_to("data")

    def _next_phase(self, trainer: Engine, phase: str) -> None:
        if trainer.last_event_name is Events.BACKWARD_COMPLETED and trainer.accelerator.sync_gradients:
            phase = "gradients"
        self._switch_to(phase)

    def _switch_to(self, phase: str) -> None:
        self._label.close()
        self._label.enter_context(torch.profiler.record_function(_LABEL + phase))

    def _write(self, profile: torch.profiler.profile) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(self._file))

    @property
    def _file(self) -> Path:
        return self._folder / f"rank-{comm.world.rank}.json"

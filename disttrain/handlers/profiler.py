"""`torch.profiler` over a few updates, with their phases labelled."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from disttrain.compat import torch_versions
from disttrain.engine import Engine
from disttrain.errors import require_count
from disttrain.events import EventEnum, Events, FilteredEvent, InnerEvents, Priority
from disttrain.paths import local_path, require_replaceable
from disttrain.runtime import comm, verifying
from disttrain.supervised import Trainer

_LABEL = "disttrain/"
# The phase that begins once an event's handlers have run.
_PHASE_AFTER: dict[EventEnum, str] = {
    Events.ITERATION_STARTED: "forward",
    InnerEvents.FORWARD_STARTED: "forward",
    InnerEvents.LOSS_STARTED: "loss",
    InnerEvents.BACKWARD_STARTED: "backward",
    Events.GRADIENTS_COMPUTED: "clip",
    InnerEvents.STEP_STARTED: "step",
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
        self._phase = ""
        self.profile: torch.profiler.profile | None = None

    def attach(self, trainer: Engine) -> None:
        """Record in each run of `trainer`."""
        if verifying.observer is None:
            trainer.add_event_handler(Events.STARTED, self._start_run)

    def _start_run(self, trainer: Engine) -> None:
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
        self._recording.enter_context(torch_versions.silencing_profiler())
        self.profile = torch.profiler.profile(**{"activities": activities, **self._options})  # type: ignore[arg-type]
        self._recording.callback(self._write, self.profile)
        self._recording.enter_context(self.profile)
        self._recording.callback(self._label.close)

        def on(event: FilteredEvent, handler: Callable[..., None], *args: object) -> None:
            self._recording.enter_context(trainer.add_event_handler(event, handler, *args))

        for event, phase in _PHASE_AFTER.items():
            on(event(priority=Priority.LAST), self._switch_to, phase)
        on(InnerEvents.BACKWARD_STARTED(priority=Priority.LAST), self._switch_after_the_last_backward)
        last = trainer.state.iteration + self._updates
        on(Events.ITERATION_COMPLETED(once=last, priority=Priority.LAST), self._recording.close)
        self._phase = ""
        self._switch_to("data")

    def _switch_after_the_last_backward(self, trainer: Trainer) -> None:
        if trainer.accelerator.sync_gradients:
            trainer.step.phase.callback(self._switch_to, "gradients")

    def _switch_to(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._label.close()
            self._label.enter_context(torch.profiler.record_function(_LABEL + phase))

    def _write(self, profile: torch.profiler.profile) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(self._file))

    @property
    def _file(self) -> Path:
        return self._folder / f"rank-{comm.world.rank}.json"

"""The scalars that `Logger.watch` logs. Those of an ordinary update are read from the state, at no further cost."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from disttrain.engine import Collective
from disttrain.events import Events, EventSpec, InnerEvents, Priority
from disttrain.guards import guard_of
from disttrain.logs import tags
from disttrain.logs.probes.speed import SpeedMonitor
from disttrain.logs.record import Record
from disttrain.shards.norms import clip_factor
from disttrain.supervised import Trainer


def interval(trainer: Trainer, every: int | None) -> Callable[..., bool]:
    """Return a function that says whether the current update is the first, the last or a multiple of `every`."""

    def is_due(*_: Any) -> bool:
        step = trainer.state.iteration
        return every is not None and (step % every == 0 or step in (1, trainer.state.total_iterations))

    return is_due


class TrainingSignals:
    """Logs each update's numbers when `scalars_due`, and those that cost something when `summary_due`."""

    def __init__(
        self,
        trainer: Trainer,
        write: Callable[[Record], None],
        scalars_due: Callable[[], bool],
        summary_due: Callable[[], bool],
        undo: ExitStack,
        peak_flops: float | None = None,
    ) -> None:
        self._trainer, self._write = trainer, write
        self._scalars_due, self._summary_due = scalars_due, summary_due
        self._speed = SpeedMonitor(trainer, peak_flops)
        undo.callback(self._speed.remove_hooks)
        self._norm_after_clamping: float | None = None
        # The updates since the last summary.
        self._applied = self._clipped = 0
        handlers: list[tuple[EventSpec, Callable[[], None]]] = [
            (Events.STARTED, self._speed.start_run),
            (InnerEvents.WINDOW_READ(priority=Priority.LAST), self._begin_update),
            (Events.STEP_COMPLETED | Events.STEP_SKIPPED, self._end_update),
            (Events.ITERATION_COMPLETED, Collective("TensorboardLogger.watch", self._log)),
        ]
        if trainer.options.max_grad_value is not None:
            handlers.append((Events.GRADIENTS_CLIPPED, self._measure_clamped))
        for event, handler in handlers:
            undo.enter_context(trainer.add_event_handler(event, handler))
        trainer.keep_in_checkpoints("watch", self, undo)

    def _begin_update(self) -> None:
        self._norm_after_clamping = None
        self._speed.begin_update(has_summary=self._summary_due())

    def _measure_clamped(self) -> None:
        if self._summary_due():
            self._norm_after_clamping = self._trainer.gradients.total_norm(self._trainer.options.norm_type)

    def _end_update(self) -> None:
        self._speed.end_update()
        state = self._trainer.state
        if state.skip_reason is None:
            self._applied += 1
            self._clipped += state.clipped

    def _log(self) -> None:
        skipped, summary_due = self._trainer.state.skip_reason is not None, self._summary_due()
        scalars = self._update_scalars() if skipped or self._scalars_due() else {}
        # Reading the scale waits for the device, so it is not done at every update.
        if (skipped or summary_due) and (scale := self._trainer.backend.loss_scale.state()):
            scalars[tags.LOSS_SCALE] = scale[0]
        if self._norm_after_clamping is not None:
            scalars[tags.GRAD_NORM_CLIPPED] = self._norm_after_clamping
        if summary_due:
            scalars |= self._summary_scalars()
        self._write(Record(scalars))

    def _update_scalars(self) -> dict[str, float]:
        state, options = self._trainer.state, self._trainer.options
        scalars = {tags.LOSS: state.loss, tags.GRAD_NORM: state.grad_norm}
        scalars |= {f"{tags.LOSS}/{name}": value for name, value in state.loss_terms.items()}
        for index, rate in enumerate(state.learning_rates):
            if not math.isnan(rate):  # The optimizer chooses that one itself.
                scalars[f"{tags.LEARNING_RATE}/{tags.group(index)}"] = rate
        scalars[tags.SKIPPED_UPDATES] = state.skipped_updates
        if (recovery := guard_of(self._trainer).recovery) is not None:
            scalars[tags.ROLLBACKS] = recovery.count(state.iteration)
        if state.skip_reason is None and options.max_grad_value is None:
            limit = options.max_grad_norm
            factor = 1.0 if limit is None else min(1.0, clip_factor(state.grad_norm, limit))
            scalars[tags.GRAD_NORM_CLIPPED] = state.grad_norm * factor
        return scalars

    def _summary_scalars(self) -> dict[str, float]:
        scalars = self._speed.summary()
        if self._applied and self._trainer.options.max_grad_norm is not None:
            scalars[tags.CLIPPED_SHARE] = self._clipped / self._applied
        self._applied = self._clipped = 0
        return scalars

    def state_dict(self) -> dict[str, int]:
        return {"applied": self._applied, "clipped": self._clipped}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._applied, self._clipped = state["applied"], state["clipped"]

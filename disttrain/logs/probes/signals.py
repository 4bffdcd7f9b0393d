"""The scalars of `TensorboardLogger.watch`. An ordinary update's come from the state, at no further cost."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import psutil
import torch

from disttrain.engine import Collective
from disttrain.events import Events, InnerEvents, Priority
from disttrain.guards import guard_of
from disttrain.logs import tags
from disttrain.logs.probes.attempts import Attempts
from disttrain.logs.probes.padding import Padding
from disttrain.logs.probes.throughput import FlopCounter, Throughput
from disttrain.logs.probes.waiting import Waiting
from disttrain.logs.record import Record
from disttrain.runtime import comm, torch_compat
from disttrain.runtime.devices import peak_flops_of
from disttrain.shards.norms import clip_factor
from disttrain.supervised import Trainer


def interval(trainer: Trainer, every: int | None) -> Callable[..., bool]:
    """Whether the current update is the first, the last or a multiple of `every`."""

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
        self._flops, self._memory, self._waits = Attempts("FLOPs"), Attempts("its memory"), Attempts("its waiting")
        backend = trainer.backend
        self._throughput = Throughput(
            peak_flops or self._flops.take(None, peak_flops_of, backend.device, backend.precision)
        )
        self._counter: FlopCounter | None = None
        self._counting = ExitStack()
        self._padding = Padding()
        self._waiting: Waiting | None = None
        undo.callback(self._stop_counting)
        self._trainer, self._write = trainer, write
        self._scalars_due, self._summary_due = scalars_due, summary_due
        self._began = time.perf_counter()
        self._norm_after_clamping: float | None = None
        self._reset_speed()
        self._applied = self._clipped = 0
        # A run's first update starts workers, compiles and checks, so its waits say nothing.
        self._is_warm = False
        handlers: list[tuple[Any, Callable[[], None]]] = [
            (Events.ITERATION_STARTED(priority=Priority.FIRST), self._start_clock),
            (Events.STARTED, self._start_run),
            (Events.STEP_COMPLETED | Events.STEP_SKIPPED, self._count_update),
            (Events.ITERATION_COMPLETED, Collective("TensorboardLogger.watch", self._log)),
        ]
        if trainer.options.max_grad_value is not None:
            handlers.append((Events.GRADIENTS_CLIPPED, self._measure_clamped))
        for event, handler in handlers:
            undo.enter_context(trainer.add_event_handler(event, handler))
        trainer.keep_in_checkpoints("watch", self, undo)

    def _reset_speed(self) -> None:
        self._updates = self._samples = 0
        self._targets = self._seconds = self._waited = 0.0
        self._throughput.reset()
        self._padding.reset()

    def _start_run(self) -> None:
        self._is_warm = False
        self._trainer.resources.callback(self._stop_counting)

    def _start_clock(self) -> None:
        self._began, self._norm_after_clamping = time.perf_counter(), None
        self._stop_counting()
        if self._throughput.peak_flops is not None and self._summary_due():
            self._flops.take(None, self._start_counting)
        if comm.world.size > 1 and self._is_warm and self._summary_due():
            self._waiting = Waiting(self._trainer, self._waits)
        self._is_warm = True

    def _start_counting(self) -> None:
        torch_compat.require_countable()
        counter, step = FlopCounter(self._flops), self._trainer.step
        self._counter = counter

        def count(is_backward: bool) -> None:
            step.phase.enter_context(counter.counting(is_backward))

        for event in (InnerEvents.FORWARD_STARTED, InnerEvents.LOSS_STARTED, InnerEvents.BACKWARD_STARTED):
            last, is_backward = event(priority=Priority.LAST), event is InnerEvents.BACKWARD_STARTED
            self._counting.enter_context(self._trainer.add_event_handler(last, count, is_backward))

    def _stop_counting(self) -> None:
        self._counter = None
        self._counting.close()
        if self._waiting is not None:
            self._waiting.close()
            self._waiting = None

    def _measure_clamped(self) -> None:
        if self._summary_due():
            self._norm_after_clamping = self._trainer.gradients.total_norm(self._trainer.options.norm_type)

    def _count_update(self) -> None:
        state = self._trainer.state
        self._updates += 1
        self._samples += state.samples
        self._targets += state.targets
        # A rank that waits for another's handlers does not wait for data.
        self._waited += state.data_seconds - self._trainer.window.waited_seconds
        # The time runs from the request for data to the step, so that evaluations and checkpoints do not dent the
        # curve.
        self._seconds += state.data_seconds + time.perf_counter() - self._began
        self._throughput.add(self._trainer.window, self._counter)
        self._padding.add(self._trainer.window)
        if state.skip_reason is None:
            self._applied += 1
            self._clipped += state.clipped

    def _log(self) -> None:
        skipped, summary_due = self._trainer.state.skip_reason is not None, self._summary_due()
        scalars = self._of_the_update() if skipped or self._scalars_due() else {}
        # Reading the scale waits for the device, so it is not done at every update.
        if (skipped or summary_due) and (scale := self._trainer.backend.loss_scale.state()):
            scalars[tags.LOSS_SCALE] = scale[0]
        if self._norm_after_clamping is not None:
            scalars[tags.GRAD_NORM_CLIPPED] = self._norm_after_clamping
        if summary_due:
            scalars |= self._since_the_last_summary()
        self._write(Record(scalars))

    def _of_the_update(self) -> dict[str, float]:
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

    def _since_the_last_summary(self) -> dict[str, float]:
        local = [self._seconds, self._waited, self._memory.take(math.inf, peak_memory, self._trainer.backend.device)]
        seconds, waited, memory = comm.merge("log the speed", local, [max] * 3)
        scalars = {tags.PEAK_MEMORY: memory / 2**20} if memory < math.inf else {}
        if self._updates:
            scalars[tags.SAMPLES_PER_SECOND] = self._samples / seconds
            scalars[tags.TARGETS_PER_SECOND] = self._targets / seconds
            scalars[tags.DATA_WAIT_SECONDS] = waited / self._updates
            scalars[tags.UPDATE_SECONDS] = seconds / self._updates
            scalars |= self._throughput.scalars(seconds) | self._padding.scalars()
        if self._waiting is not None:
            scalars |= self._waiting.scalars()
        if self._applied and self._trainer.options.max_grad_norm is not None:
            scalars[tags.CLIPPED_SHARE] = self._clipped / self._applied
        self._reset_speed()
        self._applied = self._clipped = 0
        return scalars

    def state_dict(self) -> dict[str, int]:
        return {"applied": self._applied, "clipped": self._clipped}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._applied, self._clipped = state["applied"], state["clipped"]


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that tensors have taken on an accelerator, else the process's largest resident size."""
    if device.type not in ("cpu", "mps"):
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

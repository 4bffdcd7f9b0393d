"""How long the ranks wait for each other within one update.

A backend's collectives cannot be timed themselves, so the stretches around them are: from the last gradient of a
backward pass to its end, and from calling a module to its having its weights. The rank that comes last spends there
only what the communication takes, and whatever another spends beyond that, it waits.

That misses waits in the middle of a sharded backward pass. Those for a rank that began the pass late show in how long
each rank computed before it. Both are lower bounds, so the larger counts.
"""

import math
import time
from contextlib import ExitStack
from typing import Any

import torch

from disttrain.events import Events, InnerEvents, Priority
from disttrain.logs import tags
from disttrain.logs.probes.attempts import Attempts
from disttrain.runtime import comm
from disttrain.supervised import Trainer


class Waiting:
    """Create it on all ranks as an update starts. It has hooks until `close`."""

    def __init__(self, trainer: Trainer, attempts: Attempts) -> None:
        self._window, backend = trainer.window, trainer.backend
        self._device, self._attempts = backend.device, attempts
        # For each micro-batch and for the end of the window, the marks at which each stretch began and ended.
        self._stretches: list[list[tuple[Any, Any]]] = [[]]
        # From the end of one backward pass to the start of the next, with the stretches in between.
        self._forwards: list[tuple[tuple[Any, Any], list[tuple[Any, Any]]]] = []
        self._ended, self._served = self._mark(), comm.Service.waited_seconds
        self._called: Any = None
        self._gradient: Any = None
        self._undo = undo = ExitStack()
        undo.enter_context(backend.observing_gradients(self._note_gradient))
        undo.enter_context(trainer.add_event_handler(InnerEvents.BACKWARD_STARTED, self._start_backward))
        undo.enter_context(trainer.add_event_handler(Events.GRADIENTS_COMPUTED(priority=Priority.FIRST), self._end))
        if not backend.whole_weights:
            # A backend gathers in a hook of the module, or in a wrapper around it.
            for module in _hookable(backend.module.modules()):
                undo.enter_context(module.register_forward_pre_hook(self._note_call, prepend=True))
            for module in _hookable(backend.info.modules.values()):
                undo.enter_context(module.register_forward_pre_hook(self._note_weights))

    def close(self) -> None:
        self._undo.close()

    def _mark(self) -> Any:
        """The host runs ahead of a device, so there the device notes the time."""
        if self._device.type == "cpu":
            return time.perf_counter()
        return self._attempts.take(math.nan, _recorded_event, self._device)

    def _note_call(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._called is None:
            self._called = self._mark()

    def _note_weights(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._called is not None:
            self._stretches[-1].append((self._called, self._mark()))
            self._called = None

    def _note_gradient(self, _: object) -> None:
        self._gradient = self._mark()

    def _start_backward(self, trainer: Trainer) -> None:
        trainer.step.phase.callback(self._end_backward)
        # A sharded teacher makes the ranks meet within the forward pass.
        self._stretches[-1].append((self._served, comm.Service.waited_seconds))
        self._forwards.append(((self._ended, self._mark()), list(self._stretches[-1])))

    def _end_backward(self) -> None:
        self._ended, self._served = self._mark(), comm.Service.waited_seconds
        if self._gradient is not None:
            self._stretches[-1].append((self._gradient, self._ended))
        self._stretches.append([])
        self._called = self._gradient = None

    def _end(self) -> None:
        """A backend may reduce only after the last pass."""
        self._stretches[-1].append((self._ended, self._mark()))
        self.close()

    def scalars(self) -> dict[str, float]:
        """All ranks call this once the update is over, when the device has passed every mark."""
        seconds = [self._total(stretches) for stretches in self._stretches]
        own = [self._window.waited_seconds, *seconds]
        least = comm.merge("log the ranks' waiting", own, [min] * len(own))
        computed = sum(self._total([whole]) - self._total(stretches) for whole, stretches in self._forwards)
        rows = comm.gather_objects("find the slowest rank", [sum(own) - sum(least), computed])
        if any(math.isnan(sum(row)) for row in rows):
            return {}
        longest = max(row[1] for row in rows)
        waits = [max(waited, longest - computed) for waited, computed in rows]
        return {tags.RANK_WAIT_SECONDS: max(waits), tags.SLOWEST_RANK: waits.index(min(waits))}

    def _total(self, stretches: list[tuple[Any, Any]]) -> float:
        return sum(self._attempts.take(math.nan, _between, *marks) for marks in stretches)


def _hookable(modules: Any) -> list[Any]:
    return [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]


def _recorded_event(device: torch.device) -> Any:
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def _between(began: Any, ended: Any) -> float:
    return float(ended - began if isinstance(began, float) else began.elapsed_time(ended) / 1000)

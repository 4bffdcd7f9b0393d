"""Runs a probe inside an update, and logs its result at an event that comes later.

By `ITERATION_COMPLETED` the gradients are clipped, and ZeRO has dropped them. So they are measured while they
exist, in those updates after which the event may fire, and the result waits for it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from disttrain.engine import Collective, Engine
from disttrain.errors import ConfigurationError
from disttrain.events import EventEnum, Events, EventSpec, FilteredEvent, Priority, expand
from disttrain.logs.probes.base import Probe
from disttrain.logs.record import Record
from disttrain.runtime import comm
from disttrain.supervised import Trainer

_ORDER: list[EventEnum] = [event for event in Events if event is not Events.EXCEPTION_RAISED]
_ENDS_OF_A_RUN = (Events.TERMINATE, Events.INTERRUPT, Events.COMPLETED)


class Capture:
    """Runs one probe on one trainer. `due`, if given, says in which updates; by default, those where `events` fire."""

    def __init__(
        self,
        trainer: Engine,
        probe: Probe,
        events: EventSpec,
        write: Callable[[Record], None],
        undo: ExitStack,
        due: Callable[[], bool] | None = None,
    ) -> None:
        self._name = name = type(probe).__name__
        self._trainer = trainer = _require_trainer(trainer, name)
        probe = copy.copy(probe)  # It keeps state during an update, and may be attached more than once.
        self._probe, self._write, self._events = probe, write, expand(events)
        for when in self._events:
            _require_late_enough(probe, when.event)
        probe.bind(trainer)
        self._due = due or (lambda: any(map(self._may_fire, self._events)))
        self._cleanup: ExitStack | None = None
        self._record: Record | None = None
        self._measured = -1

        def on(event: EventSpec, action: Callable[[], None]) -> None:
            undo.enter_context(trainer.add_event_handler(event, Collective(name, action)))

        on(Events.STARTED, self._start_run)
        if probe.begins_at is not None:
            on(probe.begins_at(priority=Priority.LAST), self._begin_if_due)
            on(Events.STEP_SKIPPED, self._close)
        if probe.measures_first:
            on(probe.ends_at(priority=Priority.FIRST), self._measure)
        else:
            on(probe.ends_at(priority=Priority.LAST), self._measure_if_wanted)
        for when in self._events:
            if when.event is probe.ends_at:
                on(when.at(Priority.LAST), self._measure_and_log)
            else:
                on(when, functools.partial(self._log_at, when.event))
        undo.callback(self._close)
        trainer.keep_in_checkpoints(name, self, undo)

    def _may_fire(self, when: FilteredEvent) -> bool:
        trainer, state = self._trainer, self._trainer.state
        if when.event is self._probe.ends_at and self._probe.begins_at is None:
            return False  # No forecast is needed, since the probe measures when the event fires.
        if when.event is Events.EPOCH_COMPLETED:
            return when.may_pass(state.epoch) and trainer.epoch_may_end()
        if when.event in _ENDS_OF_A_RUN:
            return state.iteration == state.max_iters or trainer.epoch_may_end()
        return when.may_pass(state.iteration)

    def _start_run(self) -> None:
        self._probe.check_run(self._trainer)
        self._trainer.resources.callback(self._close)
        if self._measured != self._trainer.state.iteration:
            self._record, self._measured = None, -1

    def _begin_if_due(self) -> None:
        if self._due():
            self._cleanup = ExitStack()
            self._probe.begin(self._trainer, self._cleanup)

    def _measure_if_wanted(self) -> None:
        # For a probe that has `begins_at`, `_begin_if_due` has decided already.
        if self._probe.begins_at is not None or self._due():
            self._measure()

    def _measure(self) -> None:
        if self._probe.begins_at is None or self._cleanup is not None:
            self._record, self._measured = self._probe.measure(self._trainer), self._trainer.state.iteration
            self._close()

    def _close(self) -> None:
        cleanup, self._cleanup = self._cleanup, None
        if cleanup is not None:
            cleanup.close()

    def _log_at(self, event: EventEnum) -> None:
        self._log()
        state = self._trainer.state
        if event in _ENDS_OF_A_RUN and self._measured != state.iteration and state.skip_reason is None:
            comm.announce(f"{self._name} did not measure update {state.iteration}: the run ended unplanned")

    def _measure_and_log(self) -> None:
        if self._probe.begins_at is None and self._measured != self._trainer.state.iteration:
            self._measure()
        self._log()

    def _log(self) -> None:
        record, self._record = self._record, None
        if record is not None and self._measured == self._trainer.state.iteration:
            self._write(record)

    def state_dict(self) -> dict[str, Any]:
        """Hold the record that waits, since a checkpoint may come between a last update and `EPOCH_COMPLETED`."""
        waiting = self._record if self._measured == self._trainer.state.iteration else None
        return {"measured": self._measured, "record": waiting and waiting.to_plain(), "probe": self._probe.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._measured = state["measured"]
        self._record = state["record"] and Record.from_plain(state["record"])
        self._probe.load_state_dict(state["probe"])


def _require_trainer(engine: Engine, name: str) -> Trainer:
    if not isinstance(engine, Trainer):
        raise ConfigurationError(
            f"{name} measures updates. Attach it to the result of create_supervised_trainer, "
            f"not to an {type(engine).__name__}."
        )
    return engine


def _require_late_enough(probe: Probe, event: EventEnum) -> None:
    if event not in _ORDER or _ORDER.index(event) < _ORDER.index(probe.ends_at):
        raise ConfigurationError(
            f"{type(probe).__name__} has nothing to log at {event.name}. Attach it to {probe.ends_at.name} or to "
            "a later member of Events, such as ITERATION_COMPLETED."
        )

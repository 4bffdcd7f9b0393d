"""Measuring inside an update for an event that comes later.

By `ITERATION_COMPLETED` the gradients are clipped, and ZeRO has dropped them. So they are measured while they
exist, in those updates after which the event may fire, and the result waits for it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.events import EventEnum, Events, EventSpec, FilteredEvent, expand
from disttrain.logs.record import Record
from disttrain.runtime import comm
from disttrain.supervised import Trainer

_ORDER = list(Events)
_ENDS_OF_A_RUN = (Events.TERMINATE, Events.INTERRUPT, Events.COMPLETED)


class Probe:
    """A logging handler that measures an update between two of its events."""

    needs_all_ranks = True
    begins_at: ClassVar[Events | None] = None
    ends_at: ClassVar[Events] = Events.GRADIENTS_COMPUTED
    # By default a probe measures after the other handlers of `ends_at`, and sees what they edited.
    measures_first: ClassVar[bool] = False

    def __call__(self, *_: Any) -> None:
        raise ConfigurationError(
            f"{type(self).__name__} measures inside the update, so it cannot be called. Attach it with "
            "logger.attach(trainer, handler, event)."
        )

    def bind(self, trainer: Trainer) -> None:
        """Refuse a trainer that cannot be measured."""

    def check_run(self, trainer: Trainer) -> None:
        """At STARTED, refuse a run that cannot be measured."""

    def begin(self, trainer: Trainer, cleanup: ExitStack) -> None:
        """`cleanup` is closed after `measure`, or when the update ends without it."""

    def measure(self, trainer: Trainer) -> Record:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one measurement to the next, as plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Collective:
    """A function that communicates, under the name that an error about it should give."""

    needs_all_ranks = True

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self.__qualname__, self._function = name, function

    def __call__(self) -> None:
        self._function()


def keep_in_checkpoints(engine: Engine, kind: str, owner: Any, undo: ExitStack) -> None:
    """Register `owner` under a name that the same script gives it again."""
    name = next(name for n in range(len(engine.stateful) + 1) if (name := f"{kind} {n}") not in engine.stateful)
    engine.stateful[name] = owner
    undo.callback(engine.stateful.pop, name, None)


class Capture:
    """Drives one probe on one trainer. `due` may narrow down the updates that `events` would have measured."""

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
            on(probe.begins_at, lambda: trainer.defer(self._begin) if self._due() else None)
            on(Events.STEP_SKIPPED, self._close)
        if probe.measures_first:
            undo.enter_context(trainer.prepend_event_handler(probe.ends_at, Collective(name, self._measure)))
        else:
            on(probe.ends_at, lambda: trainer.defer(self._measure) if self._is_wanted() else None)
        for when in self._events:
            on(when, functools.partial(self._on_event, when.event))
        undo.callback(self._close)
        keep_in_checkpoints(trainer, name, self, undo)

    def _may_fire(self, when: FilteredEvent) -> bool:
        trainer, state = self._trainer, self._trainer.state
        if when.event is self._probe.ends_at and self._probe.begins_at is None:
            return False  # Measured if it does fire.
        if when.event is Events.EPOCH_COMPLETED:
            return when.may_pass(state.epoch) and trainer.epoch_may_end()
        if when.event in _ENDS_OF_A_RUN:
            return state.iteration == state.max_iters or trainer.epoch_may_end()
        return when.may_pass(state.iteration)

    def _is_wanted(self) -> bool:
        return self._due() if self._probe.begins_at is None else self._cleanup is not None

    def _start_run(self) -> None:
        self._probe.check_run(self._trainer)
        self._trainer.resources.callback(self._close)
        if self._measured != self._trainer.state.iteration:
            self._record, self._measured = None, -1

    def _begin(self) -> None:
        self._cleanup = ExitStack()
        self._probe.begin(self._trainer, self._cleanup)

    def _measure(self) -> None:
        if self._probe.begins_at is None or self._cleanup is not None:
            self._record, self._measured = self._probe.measure(self._trainer), self._trainer.state.iteration
            self._close()

    def _close(self) -> None:
        cleanup, self._cleanup = self._cleanup, None
        if cleanup is not None:
            cleanup.close()

    def _on_event(self, event: EventEnum) -> None:
        if event is self._probe.ends_at:
            self._trainer.defer(self._measure_and_log)
        else:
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
        """A checkpoint may come between an epoch's last update and `EPOCH_COMPLETED`."""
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
    if not isinstance(event, Events) or _ORDER.index(event) < _ORDER.index(probe.ends_at):
        raise ConfigurationError(
            f"{type(probe).__name__} has nothing to log at {event.name}. Attach it to {probe.ends_at.name} or to "
            "a later member of Events, such as ITERATION_COMPLETED."
        )

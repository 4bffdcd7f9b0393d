"""Events, and the filters that pick some of their occurrences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import Any

from disttrain.errors import ConfigurationError, require_count
from disttrain.wording import shown


class Priority(IntEnum):
    """The order of an event's handlers: the highest first, and equal ones as they were attached.

    Any integer is a priority. disttrain's own handlers use `FIRST`, `NORMAL` and `LAST`: at `LAST`, gradients are
    measured and checkpoints are saved, so both include what a `LATE` handler did.

    Example:
        @trainer.on(Events.ITERATION_COMPLETED(priority=Priority.LATE))
        def after_the_others(engine):
            print(engine.state.iteration)
    """

    FIRST = 200
    EARLY = 100
    NORMAL = 0
    LATE = -100
    LAST = -200


class EventEnum(Enum):
    """Base of `Events`. Subclass it for events of your own, and fire them with `engine.fire_event`."""

    # Enum's own hash is a Python function, and an update looks up about twenty events.
    __hash__ = object.__hash__

    @functools.cached_property
    def text(self) -> str:
        """The value, which takes far longer to read."""
        return str(self.value)

    def __call__(
        self,
        event_filter: Callable[[Any, int], bool] | None = None,
        every: int | None = None,
        once: int | Iterable[int] | None = None,
        before: int | None = None,
        after: int | None = None,
        *,
        priority: int | None = None,
    ) -> FilteredEvent:
        """Keep the occurrences that pass every given filter. They count epochs for events of epochs, else iterations.

        Args:
            event_filter: `(engine, count) -> bool`.
            every: Keep the multiples of this.
            once: Keep this count, or these.
            before, after: Keep the counts below or above this.
            priority: The handler's place among the event's others; see `Priority`.
        """
        if all(given is None for given in (event_filter, every, once, before, after, priority)):
            raise ConfigurationError(f"{self}() needs one of event_filter, every, once, before or after.")
        if priority is not None and (not isinstance(priority, int) or isinstance(priority, bool)):
            raise ConfigurationError(f"priority must be an integer, such as Priority.LATE, but is {shown(priority)}.")
        if event_filter is not None and not callable(event_filter):
            raise ConfigurationError(
                f"event_filter must be a function (engine, count) -> bool, but is {shown(event_filter)}. "
                f"For an interval, write {self}(every=...)."
            )
        moments = None
        if once is not None:
            moments = frozenset(require_count("once", n) for n in (once if isinstance(once, Iterable) else [once]))
        return FilteredEvent(
            self,
            event_filter=event_filter,
            every=None if every is None else require_count("every", every),
            once=moments,
            before=None if before is None else require_count("before", before, 0),
            after=None if after is None else require_count("after", after, 0),
            priority=Priority.NORMAL if priority is None else priority,
        )

    def __or__(self, other: EventSpec) -> EventsList:
        return EventsList(expand(self) + expand(other))


class Events(EventEnum):
    """The moments of a run, in order. Example: `Events.ITERATION_COMPLETED(every=10) | Events.COMPLETED`."""

    STARTED = "started"
    EPOCH_STARTED = "epoch_started"
    ITERATION_STARTED = "iteration_started"
    FORWARD_COMPLETED = "forward_completed"
    LOSS_COMPUTED = "loss_computed"
    BACKWARD_COMPLETED = "backward_completed"
    GRADIENTS_COMPUTED = "gradients_computed"
    GRADIENTS_CLIPPED = "gradients_clipped"
    STEP_COMPLETED = "step_completed"
    STEP_SKIPPED = "step_skipped"
    ITERATION_COMPLETED = "iteration_completed"
    ROLLED_BACK = "rolled_back"
    TERMINATE_SINGLE_EPOCH = "terminate_single_epoch"
    EPOCH_COMPLETED = "epoch_completed"
    TERMINATE = "terminate"
    INTERRUPT = "interrupt"
    COMPLETED = "completed"
    EXCEPTION_RAISED = "exception_raised"


class InnerEvents(EventEnum):
    """Moments that only disttrain's own handlers use, in order. All but the last fire on all ranks."""

    # Before STARTED, once the data and the run's length are known. This is the moment to resume.
    PREPARED = "prepared"
    # The script has moved the counters with `load_state_dict`, or has replaced the data.
    STATE_LOADED = "state_loaded"
    DATA_CHANGED = "data_changed"
    # Before ITERATION_STARTED, when the window has been read and counted.
    WINDOW_READ = "window_read"
    # After ITERATION_STARTED, once it is known how the batches' losses combine.
    ACCUMULATION_STARTED = "accumulation_started"
    # The phases of a micro-batch, also of a filler. A handler may push on `step.phase` what lasts for that phase.
    FORWARD_STARTED = "the forward pass"
    LOSS_STARTED = "the loss"
    BACKWARD_STARTED = "the backward pass"
    # An update's loss and norm are in the state, and a handler may still set `state.skip_reason`.
    UPDATE_MEASURED = "update_measured"
    # The phase in which the optimizers step.
    STEP_STARTED = "the optimizer's step"
    # A check is about to end the run, and the engine stands between two updates.
    CHECK_FAILED = "check_failed"
    # After an iteration in which `engine.should_roll_back` was set. A handler now restores an earlier state.
    ROLLING_BACK = "rolling_back"
    # On one rank, from the watchdog's thread. Its handlers get the fields of the stall's record.
    STALLED = "stalled"


# The priorities of disttrain's own handlers that must come before or after any of the user's.
BEFORE_ALL, AFTER_ALL = 2**62, -(2**62)

COUNTED_IN_EPOCHS = (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED)
# Fired for real batches only, so the ranks need not fire them equally often.
PER_MICRO_BATCH = (Events.FORWARD_COMPLETED, Events.LOSS_COMPUTED, Events.BACKWARD_COMPLETED)
# Their handlers get a value after the engine.
WITH_A_VALUE = (Events.EXCEPTION_RAISED, InnerEvents.STALLED)

_IGNITE_HAS = (
    "STARTED", "EPOCH_STARTED", "ITERATION_STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "TERMINATE",
    "INTERRUPT", "COMPLETED", "TERMINATE_SINGLE_EPOCH", "EXCEPTION_RAISED",
)  # fmt: skip
_IGNITE_ONLY: dict[Any, str] = {
    "GET_BATCH_STARTED": "Read state.data_seconds for the time spent waiting for data.",
    "GET_BATCH_COMPLETED": "Use ITERATION_STARTED, or change batches in prepare_batch.",
    "DATALOADER_STOP_ITERATION": "Use EPOCH_COMPLETED.",
}


@dataclass(frozen=True)
class FilteredEvent:
    event: EventEnum
    event_filter: Callable[[Any, int], bool] | None = None
    every: int | None = None
    once: frozenset[int] | None = None
    before: int | None = None
    after: int | None = None
    priority: int = Priority.NORMAL

    def at(self, priority: int) -> FilteredEvent:
        return replace(self, priority=priority)

    def may_pass(self, count: int) -> bool:
        """Ask only the filters that can be asked ahead of time; a user's function may have state."""
        # As in Ignite, an interval within a range counts from the range's first value.
        first = 0 if self.before is None and self.after is None else (self.after or 0) + 1
        return (
            (self.every is None or (count - first) % self.every == 0)
            and (self.once is None or count in self.once)
            and (self.before is None or count < self.before)
            and (self.after is None or count > self.after)
        )

    def __or__(self, other: EventSpec) -> EventsList:
        return EventsList((self, *expand(other)))

    def __str__(self) -> str:
        once = self.once and sorted(self.once)
        filters = {"every": self.every, "once": once, "before": self.before, "after": self.after}
        shown = ", ".join(f"{name}={value}" for name, value in filters.items() if value is not None)
        return f"{self.event.name}({shown})" if shown else self.event.name


@dataclass(frozen=True, repr=False)
class EventsList:
    events: tuple[FilteredEvent, ...]

    def __repr__(self) -> str:
        return " | ".join(map(str, self.events))

    def __or__(self, other: EventSpec) -> EventsList:
        return EventsList(self.events + expand(other))


EventSpec = EventEnum | FilteredEvent | EventsList


def expand(spec: EventSpec) -> tuple[FilteredEvent, ...]:
    if isinstance(spec, EventsList):
        return spec.events
    if isinstance(spec, FilteredEvent):
        return (spec,)
    if isinstance(spec, EventEnum):
        return (FilteredEvent(spec),)
    if any(kind.__module__ == "ignite.engine.events" for kind in type(spec).__mro__) and not isinstance(spec, type):
        return tuple(map(_from_ignite, spec if isinstance(spec, Iterable) else [spec]))
    raise ConfigurationError(
        f"The event is {shown(spec)}, which is no disttrain event. Use a member of disttrain.Events."
    )


def _from_ignite(event: Any) -> FilteredEvent:
    name = getattr(event, "name", None)
    if name in _IGNITE_HAS:
        return FilteredEvent(Events[name], event.filter)
    advice = _IGNITE_ONLY.get(name, "Use disttrain.Events, or subclass disttrain.EventEnum for events of your own.")
    raise ConfigurationError(f"disttrain does not fire Ignite's event {name or event}. {advice}")

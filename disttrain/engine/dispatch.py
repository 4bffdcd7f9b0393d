"""Attaching handlers to events, and calling them."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from disttrain.engine.state import State
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.events import (
    COUNTED_IN_EPOCHS,
    PER_MICRO_BATCH,
    WITH_A_VALUE,
    EventEnum,
    Events,
    EventSpec,
    FilteredEvent,
    expand,
)
from disttrain.runtime import comm, progress
from disttrain.wording import shown

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# After these the ranks enter a backend's own collectives, which cannot tell what a rank has come for.
_BEFORE_COLLECTIVES = (
    Events.ITERATION_STARTED,
    Events.GRADIENTS_COMPUTED,
    Events.GRADIENTS_CLIPPED,
    Events.STEP_COMPLETED,
)


@dataclass(slots=True, eq=False)
class _Attachment:
    when: FilteredEvent
    handler: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    takes_engine: bool = False
    is_unfiltered: bool = field(init=False)
    is_users: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_unfiltered = self.when == FilteredEvent(self.when.event, priority=self.when.priority)
        self.is_users = not str(getattr(self.handler, "__module__", "")).startswith("disttrain.")

    def is_due(self, engine: Any, count: int) -> bool:
        when = self.when
        return when.may_pass(count) and (when.event_filter is None or when.event_filter(engine, count))

    def __str__(self) -> str:
        return f"the handler {_name_of(self.handler)} of {self.when.event.name}"


@dataclass
class RemovableEventHandle:
    """Detaches its handler on `remove()`, or at the end of a `with` block."""

    engine: Dispatcher
    handler: Callable[..., Any]
    event_name: EventSpec
    # What this handle attached. The same handler may have other attachments, with other filters or arguments.
    _attachments: list[_Attachment] = field(default_factory=list, init=False, repr=False)

    def remove(self) -> None:
        if self._attachments:
            self.engine._detach(self._attachments)
        elif self.engine.has_event_handler(self.handler, self.event_name):
            self.engine.remove_event_handler(self.handler, self.event_name)

    def __enter__(self) -> RemovableEventHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Collective:
    """A handler that communicates, under the name that an error about it should give. `function` takes no arguments."""

    needs_all_ranks = True

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self.__qualname__, self._function = name, function

    def __call__(self) -> None:
        self._function()


class Dispatcher:
    """The part of an engine that holds the handlers and fires events."""

    state: State

    def __init__(self) -> None:
        # In the order of calling. They are tuples, so that a handler may attach or detach others while its event fires.
        self._attached: dict[EventEnum, tuple[_Attachment, ...]] = {}
        # By event, the names and filters of the handlers that only some ranks have. The same on all ranks.
        self._on_some_ranks: dict[EventEnum, list[tuple[str, FilteredEvent]]] = {}
        self.last_event_name: EventEnum | None = None

    def add_event_handler(
        self, event_name: EventSpec, handler: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `handler(engine, *args, **kwargs)` on the event. The handler may leave out `engine`.

        At `EXCEPTION_RAISED`, the exception comes after `engine`.

        Set `handler.needs_all_ranks = True` on one that communicates, and a run checks at its start that
        every rank attached it. Set it to False on one that does not, and no rank waits for it.

        Args:
            event_name: An event, perhaps with filters and a priority, or several joined with `|`.
            handler: Any callable.
            args, kwargs: Further arguments for it.

        Returns:
            A handle whose `remove()` detaches the handler again.

        Example:
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: print(trainer.state.loss))
        """
        if not callable(handler):
            raise ConfigurationError(f"A handler must be callable, but is {shown(handler)}.")
        _refuse_ignite_metric(handler)
        handle = RemovableEventHandle(self, handler, event_name)
        for when in expand(event_name):
            if when.event in PER_MICRO_BATCH and getattr(handler, "needs_all_ranks", False):
                raise ConfigurationError(
                    f"{_name_of(handler)} needs all ranks, but {when.event.name} fires only on those that have a "
                    "batch. Attach it to ITERATION_COMPLETED."
                )
            value = (None,) if when.event in WITH_A_VALUE else ()
            takes_engine = _takes_engine(handler, (*value, *args), kwargs)
            all_args = (self, *args) if takes_engine else args
            handle._attachments.append(_Attachment(when, handler, all_args, kwargs, takes_engine))
        for added in handle._attachments:
            attached = (*self._attached.get(added.when.event, ()), added)
            self._attached[added.when.event] = tuple(sorted(attached, key=lambda found: -found.when.priority))
        return handle

    def _detach(self, attachments: list[_Attachment]) -> None:
        for gone in attachments:
            self._attached[gone.when.event] = tuple(a for a in self._attached[gone.when.event] if a is not gone)

    def on(self, event_name: EventSpec, *args: Any, **kwargs: Any) -> Callable[[F], F]:
        """`add_event_handler` as a decorator, with the same `event_name`, `args` and `kwargs`.

        Example:
            @trainer.on(Events.EPOCH_COMPLETED)
            def report(engine):
                print(engine.state.epoch, engine.state.loss)
        """

        def attach(handler: F) -> F:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return attach

    def has_event_handler(self, handler: Callable[..., Any], event_name: EventSpec | None = None) -> bool:
        """Whether `handler` is attached to `event_name`, with any filter; by default, to any event."""
        events = self._attached if event_name is None else [when.event for when in expand(event_name)]
        return any(found.handler == handler for event in events for found in self._attached.get(event, ()))

    def handlers_of(self, event: EventEnum) -> list[Callable[..., Any]]:
        return [found.handler for found in self._attached.get(event, ())]

    def handlers_with_arguments(self) -> list[Any]:
        attachments = (found for attached in self._attached.values() for found in attached)
        return [value for found in attachments for value in (found.handler, *found.args, *found.kwargs.values())]

    def has_handlers(self, event: EventEnum) -> bool:
        return bool(self._attached.get(event))

    def has_user_handlers(self, events: Iterable[EventEnum]) -> bool:
        for event in events:
            for found in self._attached.get(event, ()):
                if found.is_users:
                    return True
        return False

    def remove_event_handler(self, handler: Callable[..., Any], event_name: EventSpec) -> None:
        """Detach `handler` from `event_name`, with whatever filters it was attached."""
        if not self.has_event_handler(handler, event_name):
            raise ConfigurationError(f"{_name_of(handler)} is not attached to {event_name}.")
        for when in expand(event_name):
            self._attached[when.event] = tuple(a for a in self._attached.get(when.event, ()) if a.handler != handler)

    def fire_event(self, event_name: EventEnum) -> None:
        """Call the handlers of `event_name`, which is usually a member of your own subclass of `EventEnum`."""
        if not isinstance(event_name, EventEnum):
            event_name = expand(event_name)[0].event
        if attached := self._attached.get(event_name):
            self._call(attached, event_name)
        if self._on_some_ranks:
            self.pass_over_event(event_name)

    @contextmanager
    def without_handlers(self) -> Iterator[None]:
        """Meanwhile, only handlers that are attached inside the block are called. All ranks enter it."""
        before, self._attached, self._on_some_ranks = (self._attached, self._on_some_ranks), {}, {}
        try:
            yield
        finally:
            self._attached, self._on_some_ranks = before

    def fire_with(self, event: EventEnum, value: Any) -> None:
        """Call the handlers of an event that gives them a value. This is no heartbeat, so the watchdog may call it."""
        count = self.state.iteration
        for found in self._attached.get(event, ()):
            if found.is_due(self, count):
                place = 1 if found.takes_engine else 0
                found.handler(*found.args[:place], value, *found.args[place:], **found.kwargs)

    def pass_over_event(self, event_name: EventEnum) -> None:
        """Wait for ranks that have a handler which this one lacks. If it communicates, all raise and none hangs."""
        for name, when in self._on_some_ranks.get(event_name, ()):
            if when.may_pass(self.state.iteration):
                comm.meet(f"go on after {name} on {when}, which only some ranks attached")
                return

    def _call(self, attached: tuple[_Attachment, ...], event_name: EventEnum) -> None:
        count = self.state.epoch if event_name in COUNTED_IN_EPOCHS else self.state.iteration
        phase = progress.now.phase
        for found in attached:
            if found.is_unfiltered or found.is_due(self, count):
                self.last_event_name = event_name
                progress.enter(found)
                found.handler(*found.args, **found.kwargs)
        progress.now.phase = phase

    def _require_same_handlers(self, also: list[str], fires_micro_batch_events: bool) -> None:
        """Raise if a handler would wait for ranks on which it never runs, and note those that only some ranks have."""
        before_collectives = _BEFORE_COLLECTIVES + (PER_MICRO_BATCH if fires_micro_batch_events else ())
        attachments = [found for attached in self._attached.values() for found in attached]
        marked = Counter(also) + Counter(
            f"{_name_of(found.handler)} on {found.when}"
            for found in attachments
            if getattr(found.handler, "needs_all_ranks", False)
        )
        # A user's filter stays behind, since it may not pickle.
        unmarked = Counter(
            (_name_of(found.handler), replace(found.when, event_filter=None))
            for found in attachments
            if found.when.event in before_collectives and not hasattr(found.handler, "needs_all_ranks")
        )
        everyone = comm.gather_objects(f"start a run of {type(self).__name__}", (marked, unmarked))
        for name in _unequal([counts for counts, _ in everyone]):
            found = comm.describe_ranks([f"attached {counts[name]} times" for counts, _ in everyone])
            raise RankMismatchError(f"{name} needs all ranks ({found}). Attach it on every rank alike.")
        self._on_some_ranks = {}
        for name, when in _unequal([counts for _, counts in everyone]):
            self._on_some_ranks.setdefault(when.event, []).append((name, when))


def _unequal(everyone: list[Counter[T]]) -> list[T]:
    keys = dict.fromkeys(key for counts in everyone for key in counts)
    return [key for key in keys if len({counts[key] for counts in everyone}) > 1]


def _takes_engine(handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature = inspect.signature(handler)
    except ValueError:  # Some built-ins have no signature.
        return True
    for engine in ((None,), ()):
        try:
            signature.bind(*engine, *args, **kwargs)
        except TypeError:
            continue
        return bool(engine)
    raise ConfigurationError(
        f"{_name_of(handler)}({', '.join(signature.parameters)}) cannot be called with the engine and the given "
        "arguments, nor without it."
    )


def _name_of(handler: Any) -> str:
    return str(getattr(handler, "__qualname__", type(handler).__name__))


def _refuse_ignite_metric(handler: Any) -> None:
    owner = type(getattr(handler, "__self__", None))
    if any(kind.__module__.startswith("ignite.metrics.") for kind in owner.__mro__):
        raise ConfigurationError(
            f"Ignite's {owner.__name__} cannot attach itself, since it would count fillers and miss micro-batches. "
            "Use disttrain.metrics.as_metric(metric).attach(engine, name)."
        )

"""Attaching handlers to events, and calling them."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from disttrain import comm
from disttrain.engine.state import State
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.events import COUNTED_IN_EPOCHS, PER_MICRO_BATCH, EventEnum, EventSpec, FilteredEvent, expand

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True)
class _Attachment:
    when: FilteredEvent
    handler: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class RemovableEventHandle:
    """Detaches its handler on `remove()`, or at the end of a `with` block."""

    engine: Dispatcher
    handler: Callable[..., Any]
    event_name: EventSpec

    def remove(self) -> None:
        if self.engine.has_event_handler(self.handler, self.event_name):
            self.engine.remove_event_handler(self.handler, self.event_name)

    def __enter__(self) -> RemovableEventHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Dispatcher:
    state: State

    def __init__(self) -> None:
        # Tuples, so that a handler may attach or detach others while its event fires.
        self._attached: dict[EventEnum, tuple[_Attachment, ...]] = {}
        self._deferred: list[Callable[[], Any]] = []
        self.last_event_name: EventEnum | None = None

    def add_event_handler(
        self, event_name: EventSpec, handler: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `handler(engine, *args, **kwargs)` on the event. The handler may leave out `engine`.

        Set `handler.needs_all_ranks = True` on one that communicates, and a run checks at its start that
        every rank attached it.
        """
        if not callable(handler):
            raise ConfigurationError(f"A handler must be callable, but is {handler!r}.")
        if _takes_engine(handler, args, kwargs):
            args = (self, *args)
        for when in expand(event_name):
            if when.event in PER_MICRO_BATCH and getattr(handler, "needs_all_ranks", False):
                raise ConfigurationError(
                    f"{_name_of(handler)} needs all ranks, but {when.event.name} fires only on those that have a "
                    "batch. Attach it to ITERATION_COMPLETED."
                )
            self._attached[when.event] = (*self._attached.get(when.event, ()), _Attachment(when, handler, args, kwargs))
        return RemovableEventHandle(self, handler, event_name)

    def prepend_event_handler(self, event: EventEnum, handler: Callable[..., Any]) -> RemovableEventHandle:
        """Attach `handler` ahead of the event's other handlers."""
        handle = self.add_event_handler(event, handler)
        *others, added = self._attached[event]
        self._attached[event] = (added, *others)
        return handle

    def on(self, event_name: EventSpec, *args: Any, **kwargs: Any) -> Callable[[F], F]:
        """`add_event_handler` as a decorator."""

        def attach(handler: F) -> F:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return attach

    def has_event_handler(self, handler: Callable[..., Any], event_name: EventSpec | None = None) -> bool:
        events = self._attached if event_name is None else [when.event for when in expand(event_name)]
        return any(found.handler == handler for event in events for found in self._attached.get(event, ()))

    def remove_event_handler(self, handler: Callable[..., Any], event_name: EventSpec) -> None:
        if not self.has_event_handler(handler, event_name):
            raise ConfigurationError(f"{_name_of(handler)} is not attached to {event_name}.")
        for when in expand(event_name):
            self._attached[when.event] = tuple(a for a in self._attached.get(when.event, ()) if a.handler != handler)

    def fire_event(self, event_name: EventEnum) -> None:
        attached = self._attached.get(event_name)
        if not attached:
            return
        count = self.state.epoch if event_name in COUNTED_IN_EPOCHS else self.state.iteration
        outer, self._deferred = self._deferred, []
        try:
            for found in attached:
                when = found.when
                if when.may_pass(count) and (when.event_filter is None or when.event_filter(self, count)):
                    self.last_event_name = event_name
                    found.handler(*found.args, **found.kwargs)
            for action in self._deferred:
                action()
        finally:
            self._deferred = outer

    def defer(self, action: Callable[[], Any]) -> None:
        """From a handler: call `action` once the current event's other handlers have run."""
        self._deferred.append(action)

    def _require_same_handlers(self, also: list[str]) -> None:
        """Name any handler that would wait for ranks on which it never runs."""
        local = Counter(also) + Counter(
            f"{_name_of(found.handler)} on {found.when}"
            for attached in self._attached.values()
            for found in attached
            if _needs_all_ranks(found)
        )
        everyone = comm.gather_objects(f"start a run of {type(self).__name__}", local)
        for name in dict.fromkeys(name for counts in everyone for name in counts):
            if len({counts[name] for counts in everyone}) > 1:
                found = comm.describe_ranks([f"attached {counts[name]} times" for counts in everyone])
                raise RankMismatchError(f"{name} needs all ranks ({found}). Attach it on every rank alike.")


def _takes_engine(handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature = inspect.signature(handler)
    except ValueError:  # A built-in that does not say.
        return True
    for engine in ((None,), ()):
        try:
            signature.bind(*engine, *args, **kwargs)
        except TypeError:
            continue
        return bool(engine)
    raise ConfigurationError(
        f"{_name_of(handler)}{signature} cannot be called with the engine and the given arguments, nor without it."
    )


def _name_of(handler: Any) -> str:
    return str(getattr(handler, "__qualname__", type(handler).__name__))


def _needs_all_ranks(found: _Attachment) -> bool:
    """Marked so, or a function that visibly runs an engine or reads a trainer's views."""
    if hasattr(found.handler, "needs_all_ranks"):
        return bool(found.handler.needs_all_ranks)
    if not inspect.isfunction(found.handler):
        return False
    names = set(found.handler.__code__.co_names)
    if "full_state_dict" in names:
        return True
    if names & {"gradients", "weights"} and names & {"norms", "total_norm", "full", "apply_", "scale_"}:
        return True
    try:
        reach = inspect.getclosurevars(found.handler)
    except ValueError:  # It closes over a name that is not bound yet.
        return False
    seen = [*reach.nonlocals.values(), *reach.globals.values()]
    return "run" in names and any(isinstance(value, Dispatcher) for value in seen)

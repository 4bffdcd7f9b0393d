"""One run in a tracker, which a resume continues. Only the courier's thread ever calls the tracker's client."""

import uuid
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, Protocol

from disttrain.engine import Engine
from disttrain.events import Events, Priority
from disttrain.logs import tags
from disttrain.logs.record import Record
from disttrain.logs.sinks.backlog import Backlog, Entry
from disttrain.logs.sinks.base import Sink
from disttrain.logs.sinks.uploader import Uploader, deliver_after_runs
from disttrain.runtime import verifying

_EVERY_SECONDS = 1.0
_VALUES_PER_REQUEST = 1000
_VALUES_IN_A_CHECKPOINT = 100_000


class Ending(Enum):
    COMPLETE = auto()
    STOPPED = auto()
    FAILED = auto()


class Tracker(Protocol):
    name: str
    takes_histograms: bool

    def open(self, run_id: str) -> None:
        """Find the run of this name, or create it."""

    def describe(self, settings: dict[str, Any]) -> None: ...
    def send(self, entries: list[Entry]) -> None: ...
    def finish(self, ending: Ending) -> None: ...

    def expect_earlier_steps(self) -> None:
        """The run has gone back, so steps that were logged come again, with other values."""


class TrackerSink(Sink):
    # A run that branches off a checkpoint gets a tracker run of its own.
    stays_with_its_run = True

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._backlog = tracker, Backlog(tracker.name)
        self._run_id = uuid.uuid4().hex
        self._uploader: Uploader | None = None
        self._settings: dict[str, Any] | None = None
        # Until its first run has started, an engine that can resume may yet bring another run's name.
        self._awaited: Engine | None = None
        self._is_open = self._is_closing = False
        self._ending = Ending.COMPLETE
        # The scalars of the latest step, since two handlers or two events may coincide.
        self._step = -1
        self._written: dict[str, float] = {}

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        deliver_after_runs(engine, lambda: self._uploader, undo)
        if engine.step.continues:
            self._awaited = engine if self._uploader is None and engine not in Engine.running else None
            first = Priority.FIRST
            undo.enter_context(engine.add_event_handler(Events.STARTED(priority=first), self._start))
            undo.enter_context(engine.add_event_handler(Events.ROLLED_BACK, self._tracker.expect_earlier_steps))
            engine.keep_in_checkpoints(self._tracker.name, self, undo)

    def _start(self, engine: Engine) -> None:
        def note_the_ending(kind: type[BaseException] | None, *_: object) -> None:
            if kind is not None and issubclass(kind, Exception):
                self._ending = Ending.FAILED
            elif kind is None and engine.state.times[Events.COMPLETED.name] is not None:
                self._ending = Ending.COMPLETE

        self._awaited, self._ending = None, Ending.STOPPED
        engine.resources.push(note_the_ending)
        self._begin_delivering()

    def _begin_delivering(self) -> None:
        if self._uploader is None and verifying.writes_logs():
            self._is_closing = False
            self._uploader = Uploader(self._tracker.name, self._deliver, _EVERY_SECONDS)

    def describe(self, settings: dict[str, Any], step: int) -> None:
        self._settings = {name: value for name, value in settings.items() if not name.startswith(tags.MODULES)}

    def write(self, record: Record, step: int) -> None:
        if step != self._step:
            self._step, self._written = step, {}
        scalars = {tag: float(value) for tag, value in record.scalars.items() if self._written.get(tag) != value}
        self._written |= scalars
        histograms = record.histograms if self._tracker.takes_histograms else {}
        if scalars or histograms:
            self._backlog.add(step, Record(scalars, histograms))
        if self._awaited is None or not self._awaited.resumable:
            self._begin_delivering()

    def _deliver(self) -> None:
        is_closing = self._is_closing
        if not self._is_open:
            if is_closing and self._settings is None and not self._backlog.oldest(1):
                return
            self._tracker.open(self._run_id)
            self._is_open = True
        while entries := self._backlog.oldest(_VALUES_PER_REQUEST):
            self._tracker.send(entries)
            self._backlog.remove(entries)
        if (settings := self._settings) is not None:
            self._tracker.describe(settings)
            self._settings = None
        if is_closing:
            self._tracker.finish(self._ending)
            self._is_open = False

    def withdraw(self) -> None:
        if self._uploader is None:
            self._backlog = Backlog(self._tracker.name)

    def close(self) -> None:
        if self._backlog.oldest(1):
            self._begin_delivering()
        uploader, self._uploader, self._is_closing = self._uploader, None, True
        if uploader is not None:
            uploader.close()

    def state_dict(self) -> dict[str, Any]:
        waiting = self._backlog.oldest(_VALUES_IN_A_CHECKPOINT)
        return {"run_id": self._run_id, "unsent": [[entry.step, entry.record.to_plain()] for entry in waiting]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._uploader is not None or self._is_open or state["run_id"] == self._run_id:
            return
        # What was logged before the run began, the first job has logged too.
        self._run_id, self._backlog = state["run_id"], Backlog(self._tracker.name)
        if verifying.writes_logs():
            for step, record in state["unsent"]:
                self._backlog.add(step, Record.from_plain(record))

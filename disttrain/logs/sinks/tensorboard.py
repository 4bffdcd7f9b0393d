"""The sink for TensorBoard, which shows each step once however often the run resumes.

A resumed run tells readers to forget everything from its first step on. The checkpoint notes where the events
that this step already had lie, and they are written again; the rest of the step is about to be repeated.
"""

import io
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.events import Events, InnerEvents, Priority
from disttrain.logs.record import Record
from disttrain.logs.sinks.base import Sink
from disttrain.logs.sinks.encoding import layout_event, settings_event, to_event
from disttrain.logs.sinks.event_file import DiskEvents, Span, read_events
from disttrain.logs.sinks.store_events import StoreEvents
from disttrain.runtime import comm, verifying
from disttrain.stores import Location


class TensorboardSink(Sink):
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._files = DiskEvents(folder) if isinstance(folder, Path) else StoreEvents(folder)
        self._failing = False
        # The trainer that is to run next or is running, and whether its session has yet to be started.
        self._trainer: Engine | None = None
        self._starting = False
        # Whether a trainer that can resume has started.
        self._has_run = False
        # Events from before the first run of a trainer that may turn out to resume.
        self._held: list[Event] = []
        # The trainer's latest iteration, where its events lie, and a hash of each value.
        self._step = 0
        self._spans: list[Span] = []
        self._written: set[int] = set()
        self._restored: dict[str, Any] | None = None

    def open(self) -> None:
        try:
            self._files.open()
        except OSError as error:
            raise ConfigurationError(f"Cannot write logs to {self.folder}: {error}. Choose another.") from error

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        if leads:
            self._trainer = engine
        if isinstance(self._files, StoreEvents):
            self._files.uploader.flush_after_runs(engine, undo)
        if engine.step.continues:
            undo.enter_context(engine.add_event_handler(InnerEvents.PREPARED, self._expect_start))
            undo.enter_context(engine.add_event_handler(Events.STARTED, self._start_session))
            undo.enter_context(engine.add_event_handler(Events.ROLLED_BACK(priority=Priority.FIRST), self._roll_back))
            engine.keep_in_checkpoints("log", self, undo)

    def _expect_start(self, trainer: Engine) -> None:
        if Engine.running[0] is trainer:
            self._trainer, self._starting = trainer, True

    def _roll_back(self, trainer: Engine) -> None:
        self._expect_start(trainer)
        self._restored = self._restored or {"step": trainer.state.iteration, "spans": []}
        self._start_session()

    def _start_session(self) -> None:
        """Void the steps that this run repeats. Called at STARTED, or before that by the first event to be logged."""
        if not self._starting or self._trainer is None:
            return
        step, restored, first = self._trainer.state.iteration, self._restored, not self._has_run
        self._starting, self._restored = False, None
        if not self._trainer.resumable:
            return
        self._has_run = True
        if restored is not None:
            if verifying.writes_logs():
                self._files.send_again(restored.get("unsent", {}))
            self._restart(step, restored["spans"] if restored["step"] == step else [])
        elif first and step:
            self._restart(step + 1, [])  # The checkpoint does not say what its step has, so all of that stays.
        elif first:
            # An earlier attempt may have died before its first checkpoint.
            self._restart(0, [] if self._step else self._spans)
        if step:
            # The first attempt logged these. A second copy would make TensorBoard drop the curves that follow them.
            self._held.clear()
        self.flush()

    def _restart(self, step: int, spans: list[Span]) -> None:
        """Have readers forget everything from `step` on, and then write the events at `spans` again."""
        if not verifying.writes_logs():
            return
        earlier: list[Event] = []
        for name, start, stop in spans:
            with suppress(OSError, EOFError, ValueError):  # The logs went to another folder, or are deleted or damaged.
                earlier += read_events(io.BytesIO(self._files.read(Path(name).name, start, stop)))
        self._append(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
        self._step, self._spans, self._written = step, [], set()
        for event in earlier:
            self._write_once(event)

    def lay_out_charts(self, step: int) -> None:
        self.write_event(layout_event(step))

    def describe(self, settings: dict[str, Any], step: int) -> None:
        self.write_event(settings_event(settings, step))

    def write(self, record: Record, step: int) -> None:
        self.write_event(to_event(record, step))

    def write_event(self, event: Event) -> None:
        self._start_session()
        event.wall_time = event.wall_time or time.time()
        trainer = self._trainer
        if not self._has_run and Engine.running and Engine.running[0].resumable and Engine.running[0] is not trainer:
            # Only an inner engine logs here, so the checkpoint holds no note: all from its first event on is repeated.
            self._has_run = True
            self._restart(Engine.running[0].state.iteration, [])
        if trainer is not None and trainer.resumable and not self._has_run and trainer not in Engine.running:
            self._held.append(event)
        else:
            self._write_once(event)

    def _write_once(self, event: Event) -> None:
        """Leave out values that this step has already, as when two handlers or two events coincide."""
        if self._trainer is not None and self._trainer.state.iteration != self._step:
            self._step, self._spans, self._written = self._trainer.state.iteration, [], set()
        if self._trainer is None or event.step != self._step or not event.HasField("summary"):
            self._append(event)
            return
        values = event.summary.value
        for index in reversed(range(len(values))):
            fingerprint = hash(values[index].SerializeToString())
            if fingerprint in self._written:
                del values[index]
            self._written.add(fingerprint)
        if values and (span := self._append(event)):
            self._spans.append(span)

    def _append(self, event: Event) -> Span | None:
        event.wall_time = event.wall_time or time.time()
        try:
            span = self._files.append(event)
        except OSError as error:  # A lost log must not end the run.
            if not self._failing:
                comm.announce(f"cannot write logs to {self.folder} ({error}); training goes on without them")
            self._failing = True
            return None
        self._failing = False
        return span

    def flush(self) -> None:
        held, self._held = self._held, []
        for event in held:
            self._write_once(event)

    def withdraw(self) -> None:
        if not self._has_run:
            self._held.clear()
            with suppress(OSError):
                self._files.withdraw()

    def close(self) -> None:
        self.flush()
        self._files.close()
        self._trainer = None

    def state_dict(self) -> dict[str, Any]:
        self._start_session()
        unsent = self._files.unsent()
        return {"step": self._step, "spans": list(self._spans)} | ({"unsent": unsent} if unsent else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state

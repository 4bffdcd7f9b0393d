"""Sinks for experiment trackers: their base, and those for Accelerate's trackers and Weights & Biases.

A sink puts its records in a queue, and only its uploader's thread calls the client. The clients' own queues would not
do: opening a run still blocks, and a checkpoint could not hold what they have not sent.
"""

import itertools
import os
import threading
import time
import uuid
from collections import deque
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import numpy as np
from accelerate import Accelerator

from disttrain.engine import Engine
from disttrain.events import Events, Priority
from disttrain.logs import tags
from disttrain.logs.record import Record
from disttrain.logs.sinks.base import Sink
from disttrain.logs.sinks.uploader import Uploader
from disttrain.runtime import comm, verifying
from disttrain.shards.histograms import Histogram
from disttrain.wording import masked

SEND_SECONDS = 1.0
MAX_QUEUED_VALUES = 1_000_000
_VALUES_PER_REQUEST = 1000
_VALUES_IN_A_CHECKPOINT = 100_000
# A histogram takes about as much memory as this many scalars.
_VALUES_PER_HISTOGRAM = 50


class Entry(NamedTuple):
    step: int
    record: Record
    wall_time: float

    @property
    def size(self) -> int:
        return len(self.record.scalars) + _VALUES_PER_HISTOGRAM * len(self.record.histograms)


class RecordQueue:
    """The records that wait for a tracker. When it is full, the oldest are dropped."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._entries: deque[Entry] = deque()
        self._size = 0
        self._has_dropped = False
        self._mutex = threading.Lock()

    def add(self, step: int, record: Record) -> None:
        entry = Entry(step, record, time.time())
        with self._mutex:
            self._entries.append(entry)
            self._size += entry.size
            is_full = self._size > MAX_QUEUED_VALUES
            while self._size > MAX_QUEUED_VALUES and len(self._entries) > 1:
                self._size -= self._entries.popleft().size
        if is_full and not self._has_dropped:
            self._has_dropped = True
            comm.announce(f"{MAX_QUEUED_VALUES:,} values are waiting for {self._where}, so the oldest are dropped")

    def oldest(self, max_values: int) -> list[Entry]:
        """Return the oldest entries, and at least one if any waits. They stay in the queue until `remove`."""
        found: list[Entry] = []
        size = 0
        with self._mutex:
            for entry in self._entries:
                if (size := size + entry.size) > max_values and found:
                    break
                found.append(entry)
        return found

    def remove(self, entries: list[Entry]) -> None:
        with self._mutex:
            for entry in entries:
                if self._entries and self._entries[0] is entry:
                    self._size -= self._entries.popleft().size


class RunStatus(Enum):
    COMPLETE = auto()
    STOPPED = auto()
    FAILED = auto()


class TrackerSink(Sink):
    """Logs to one run in a tracker, which a resume continues. A subclass overrides the four methods at the end."""

    # For messages, and part of its key in a checkpoint.
    name: ClassVar[str]
    takes_histograms: ClassVar[bool] = False
    # A run that branches off a checkpoint gets a tracker run of its own.
    stays_with_its_run = True

    def __init__(self) -> None:
        self._queue, self._uploader = RecordQueue(self.name), Uploader(self.name, self._send_all, SEND_SECONDS)
        self._run_id, self._status = uuid.uuid4().hex, RunStatus.COMPLETE
        self._settings: dict[str, Any] | None = None
        # Nothing is sent before this engine's first run, since a resume may yet bring another run's id.
        self._awaited: Engine | None = None
        self._is_open = self._is_closing = self._has_rolled_back = False
        # The scalars of the latest step, since two handlers or two events may log the same value.
        self._step = -1
        self._written: dict[str, float] = {}

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        self._uploader.flush_after_runs(engine, undo)
        if engine.step.continues:
            self._awaited = None if self._uploader.is_running or engine in Engine.running else engine
            undo.enter_context(engine.add_event_handler(Events.STARTED(priority=Priority.FIRST), self._start_run))
            undo.enter_context(engine.add_event_handler(Events.ROLLED_BACK, self._note_rollback))
            engine.keep_in_checkpoints(self.name, self, undo)

    def _start_run(self, engine: Engine) -> None:
        def set_status(kind: type[BaseException] | None, *_: object) -> None:
            if kind is not None and issubclass(kind, Exception):
                self._status = RunStatus.FAILED
            elif kind is None and engine.state.times[Events.COMPLETED.name] is not None:
                self._status = RunStatus.COMPLETE

        self._awaited, self._status = None, RunStatus.STOPPED
        engine.resources.push(set_status)
        self._start_sending()

    def _note_rollback(self) -> None:
        self._has_rolled_back = True

    def _start_sending(self) -> None:
        if verifying.writes_logs():
            self._is_closing = False
            self._uploader.start()

    def describe(self, settings: dict[str, Any], step: int) -> None:
        self._settings = {name: value for name, value in settings.items() if not name.startswith(tags.MODULES)}

    def write(self, record: Record, step: int) -> None:
        if step != self._step:
            self._step, self._written = step, {}
        scalars = {tag: float(value) for tag, value in record.scalars.items() if self._written.get(tag) != value}
        self._written |= scalars
        histograms = record.histograms if self.takes_histograms else {}
        if scalars or histograms:
            self._queue.add(step, Record(scalars, histograms))
        if self._awaited is None or not self._awaited.resumable:
            self._start_sending()

    def withdraw(self) -> None:
        if not self._uploader.is_running:
            self._queue = RecordQueue(self.name)

    def close(self) -> None:
        if self._queue.oldest(1):
            self._start_sending()
        self._is_closing = True
        self._uploader.close()

    def state_dict(self) -> dict[str, Any]:
        waiting = self._queue.oldest(_VALUES_IN_A_CHECKPOINT)
        return {"run_id": self._run_id, "unsent": [[entry.step, entry.record.to_plain()] for entry in waiting]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._uploader.is_running or self._is_open or state["run_id"] == self._run_id:
            return
        # What this job logged before its run began is dropped, since the first job has logged it too.
        self._run_id, self._queue = state["run_id"], RecordQueue(self.name)
        if verifying.writes_logs():
            for step, record in state["unsent"]:
                self._queue.add(step, Record.from_plain(record))

    # The uploader's thread runs the rest.

    def _send_all(self) -> None:
        is_closing = self._is_closing
        if not self._is_open:
            if is_closing and self._settings is None and not self._queue.oldest(1):
                return
            self._open_run(self._run_id)
            self._is_open = True
        while entries := self._queue.oldest(_VALUES_PER_REQUEST):
            self._send(entries)
            self._queue.remove(entries)
        if (settings := self._settings) is not None:
            self._send_settings(settings)
            self._settings = None
        if is_closing:
            self._finish_run(self._status)
            self._is_open = False

    def _open_run(self, run_id: str) -> None:
        """Find the run that has this id of ours, or create it."""

    def _send(self, entries: list[Entry]) -> None:
        raise NotImplementedError

    def _send_settings(self, settings: dict[str, Any]) -> None:
        pass

    def _finish_run(self, status: RunStatus) -> None:
        pass


class AccelerateSink(TrackerSink):
    """Logs scalars to the trackers of `accelerator.init_trackers`. The script opens, resumes and ends their runs."""

    name = "Accelerate's trackers"
    # The script logs to these trackers too, and some drop a step that comes late. So a fast one is waited for.
    _WAIT_SECONDS = 0.05

    def __init__(self) -> None:
        super().__init__()
        self._accelerator: Accelerator | None = None
        self._is_fast = True
        self._have_failed: set[str] = set()

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        if leads:
            self._accelerator = engine.accelerator
        self._uploader.flush_after_runs(engine, undo)

    def write(self, record: Record, step: int) -> None:
        if record.scalars and self._accelerator is not None and self._accelerator.trackers:
            super().write(record, step)
            self._is_fast = self._is_fast and self._uploader.flush(self._WAIT_SECONDS)

    def _send(self, entries: list[Entry]) -> None:
        assert self._accelerator is not None
        for entry, tracker in itertools.product(entries, self._accelerator.trackers):
            try:
                # MLflow's active run belongs to the thread that started it.
                run = {"run_id": tracker.tracker.info.run_id} if tracker.name == "mlflow" else {}
                tracker.log(entry.record.scalars, step=entry.step, **run)
            except Exception as error:  # Any client may be behind it. A retry would give the others the entry twice.
                if tracker.name not in self._have_failed:
                    self._have_failed.add(tracker.name)
                    reason = masked(repr(error))
                    comm.announce(f"the tracker {tracker.name} misses values ({reason:.200}); training goes on")


class WandBSink(TrackerSink):
    name = "Weights & Biases"
    takes_histograms = True
    # W&B's own step may never go back, as a resumed run's does. So the curves get an axis of their own.
    _AXIS = "update"
    _MAX_BINS = 512

    def __init__(self, wandb: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._wandb, self._arguments = wandb, arguments

    def _open_run(self, run_id: str) -> None:
        ours = {"id": os.environ.get("WANDB_RUN_ID") or run_id, "resume": os.environ.get("WANDB_RESUME") or "allow"}
        self._run = self._wandb.init(**ours | {"reinit": "create_new"} | self._arguments)
        self._run.define_metric(self._AXIS, hidden=True)
        self._run.define_metric("*", step_metric=self._AXIS)

    def _send_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.update({"disttrain": settings}, allow_val_change=True)

    def _send(self, entries: list[Entry]) -> None:
        for step, of_the_step in itertools.groupby(entries, key=lambda entry: entry.step):
            row: dict[str, Any] = {}
            for entry in of_the_step:
                row |= entry.record.scalars
                row |= {tag: self._histogram(found) for tag, found in entry.record.histograms.items()}
            self._run.log(row | {self._AXIS: step})

    def _histogram(self, histogram: Histogram) -> Any:
        counts, limits = histogram.counts, histogram.limits
        if len(counts) > self._MAX_BINS:
            starts = np.arange(0, len(counts), -(-len(counts) // self._MAX_BINS))
            counts, limits = np.add.reduceat(counts, starts), limits[np.append(starts[1:], len(limits)) - 1]
        return self._wandb.Histogram(np_histogram=(counts.tolist(), [histogram.moments.minimum, *limits.tolist()]))

    def _finish_run(self, status: RunStatus) -> None:
        self._run.finish(exit_code=0 if status is RunStatus.COMPLETE else 1)

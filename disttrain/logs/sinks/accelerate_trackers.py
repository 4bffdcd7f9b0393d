"""The trackers that `accelerator.init_trackers` has started. They take scalars only."""

from contextlib import ExitStack

from accelerate import Accelerator

from disttrain.engine import Engine
from disttrain.logs.record import Record
from disttrain.logs.sinks.backlog import Backlog, Entry
from disttrain.logs.sinks.base import Sink
from disttrain.logs.sinks.uploader import Uploader, deliver_after_runs
from disttrain.runtime import comm
from disttrain.wording import masked

_WHERE = "Accelerate's trackers"
# The script logs to these trackers too, and some drop a step that comes late. So a quick one is waited for.
_PROMPT_SECONDS = 0.05


class AccelerateSink(Sink):
    def __init__(self) -> None:
        self._accelerator: Accelerator | None = None
        self._backlog = Backlog(_WHERE)
        self._uploader: Uploader | None = None
        self._is_prompt = True
        self._have_failed: set[str] = set()

    def join(self, engine: Engine, leads: bool, undo: ExitStack) -> None:
        if leads:
            self._accelerator = engine.accelerator
        deliver_after_runs(engine, lambda: self._uploader, undo)

    def write(self, record: Record, step: int) -> None:
        if record.scalars and self._accelerator is not None and self._accelerator.trackers:
            self._backlog.add(step, Record(dict(record.scalars)))
            self._uploader = self._uploader or Uploader(_WHERE, self._deliver, every_seconds=0.5)
            self._is_prompt = self._is_prompt and self._uploader.wait(_PROMPT_SECONDS)

    def _deliver(self) -> None:
        while entries := self._backlog.oldest(1):
            self._log(entries[0])
            self._backlog.remove(entries)

    def _log(self, entry: Entry) -> None:
        assert self._accelerator is not None
        for tracker in list(self._accelerator.trackers):
            try:
                # MLflow's active run belongs to the thread that started it.
                run = {"run_id": tracker.tracker.info.run_id} if tracker.name == "mlflow" else {}
                tracker.log(entry.record.scalars, step=entry.step, **run)
            except Exception as error:
                if tracker.name not in self._have_failed:
                    self._have_failed.add(tracker.name)
                    reason = masked(repr(error))
                    comm.announce(f"the tracker {tracker.name} misses values ({reason:.200}); training goes on")

    def close(self) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader is not None:
            uploader.close()

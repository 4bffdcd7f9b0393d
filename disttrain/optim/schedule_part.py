"""A schedule's part of a checkpoint."""

from disttrain.checkpoint import plain
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.optim.schedule import Schedule
from disttrain.runtime import comm

# Among the stored objects, the optimizer's settings as the script first gave them.
_FIRST_SETTINGS = "$optimizer"


class SchedulePart(Part):
    """Restore it before the optimizer: `compare` steps the scheduler, which writes to the optimizer's groups."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def require_plain(self) -> None:
        with comm.failing_together("check the state to save", CheckpointError):
            plain.encode(self._schedule.capture(), "lr_scheduler", {})

    def capture(self, contents: Contents) -> None:
        contents.state["scheduler"] = self._schedule.capture()
        contents.state["objects"][_FIRST_SETTINGS] = self._schedule.first_settings

    def check(self, stored: Stored) -> None:
        self._schedule.require_same_kind(stored.state["scheduler"], stored.path)

    def compare(self, stored: Stored) -> None:
        counters, objects = stored.state["engine"], stored.state["objects"]
        applied_updates = counters["iteration"] - counters["skipped_updates"]
        self._schedule.compare(stored.state["scheduler"], applied_updates, stored.path)
        if _FIRST_SETTINGS in objects:
            self._schedule.compare_settings(objects[_FIRST_SETTINGS], stored.path)

    def restore(self, stored: Stored) -> None:
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            self._schedule.restore(stored.state["scheduler"])

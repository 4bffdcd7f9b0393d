"""A schedule's part of a checkpoint."""

from disttrain.checkpoint import serialization
from disttrain.checkpoint.part import Contents, Part, numbered
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.optim.schedule import Schedule
from disttrain.runtime import comm

# Among the stored objects, the optimizer's settings as the script first gave them.
_FIRST_SETTINGS = "$optimizer"


class SchedulePart(Part):
    """Restore it before the optimizer: `compare` steps the scheduler, which writes to the optimizer's groups."""

    def __init__(self, schedule: Schedule, index: int, count: int, owner: int) -> None:
        self._schedule, self._count, self._optimizer_entry = schedule, count, numbered("optimizer", owner)
        self._entry, self._first_settings = numbered("scheduler", index), numbered(_FIRST_SETTINGS, index)

    def require_plain(self) -> None:
        with comm.failing_together("check the state to save", CheckpointError):
            serialization.encode(self._schedule.capture(), "lr_scheduler", {})

    def capture(self, contents: Contents) -> None:
        contents.state[self._entry] = self._schedule.capture()
        contents.state["objects"][self._first_settings] = self._schedule.first_settings

    def check(self, stored: Stored) -> None:
        if sum(key.startswith("scheduler") for key in stored.state) != self._count:
            raise CheckpointError(
                f"{stored.path} was trained with another number of optimizers or schedulers. Pass the same ones, or "
                "take only the weights with disttrain.checkpoint.load_weights."
            )
        self._schedule.require_same_kind(stored.state[self._entry], stored.path)

    def compare(self, stored: Stored) -> None:
        counters, objects = stored.state["engine"], stored.state["objects"]
        applied_updates = counters["iteration"] - counters["skipped_updates"]
        saved, first_settings = stored.state[self._entry], objects.get(self._first_settings)
        if stored.prefer_script:
            groups = [group["settings"] for group in stored.state[self._optimizer_entry]["groups"]]
            if changes := self._schedule.overrule(saved, first_settings or [], groups, applied_updates):
                comm.announce(f"the script's values win over those of {stored.path}: {'; '.join(changes[:4])}")
            return
        self._schedule.compare(saved, applied_updates, stored)
        if first_settings is not None:
            self._schedule.compare_settings(first_settings, stored)

    def restore(self, stored: Stored) -> None:
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            self._schedule.restore(stored.state[self._entry])

"""An engine's own parts of a checkpoint: its position, and its metrics."""

from collections.abc import Mapping
from typing import Any

from disttrain.checkpoint import plain
from disttrain.checkpoint.differences import differences
from disttrain.checkpoint.folder import Position
from disttrain.checkpoint.objects import ObjectsPart
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.engine.loop import Engine, Meter
from disttrain.errors import CheckpointError
from disttrain.runtime import comm

# Among the stored objects, what each metric was.
_SETTINGS = "$metrics"


def parts_of(engine: Engine) -> list[Part]:
    """Everything that a run needs to go on, in the order of restoring."""
    # The objects come last, since their `load_state_dict` may look at the rest of the run.
    objects = ObjectsPart(engine.stateful, engine.accelerator if engine.step.script_prepares else None)
    return [*engine.step.parts(), _PositionPart(engine), _MetricsPart(engine), objects]


def position_of(engine: Engine) -> Position:
    """Call on all ranks."""
    counters = engine.capture()
    return Position(counters["iteration"], counters["epoch"], counters["in_epoch"] is None)


class _PositionPart(Part):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def _global_batch_size(self) -> int | None:
        feed = self._engine.feed
        assert feed is not None
        return feed.source.batch_size and feed.source.batch_size * feed.batches_per_rank * comm.world.size

    def capture(self, contents: Contents) -> None:
        contents.state["engine"] = self._engine.capture()
        contents.summary["global_batch_size"] = self._global_batch_size()

    def check(self, stored: Stored) -> None:
        self._engine.reading.check(stored.state["engine"])

    def compare(self, stored: Stored) -> None:
        then, now = stored.manifest["global_batch_size"], self._global_batch_size()
        if then and now and then != now:
            comm.warn(
                f"The checkpoint was trained with a global batch of {then}, and this run uses {now}, so its updates "
                f"differ from an unbroken run's. Pass global_batch_size={then} to keep them."
            )

    def restore(self, stored: Stored) -> None:
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            self._engine.restore(stored.state["engine"])


class _MetricsPart(Part):
    """The metrics' results, and what each metric was. Their running state is stored with the other objects."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def capture(self, contents: Contents) -> None:
        results, meters = self._engine.state.metrics, self._engine.meters
        contents.state["metrics"] = {name: value for name, value in results.items() if plain.is_plain(value)}
        contents.state["objects"][_SETTINGS] = {meter.name: dict(getattr(meter, "attached_as", {})) for meter in meters}

    def compare(self, stored: Stored) -> None:
        """Remove from `stored` the state and the value of each metric whose name now stands for another."""
        state, meters = stored.state, self._engine.meters
        # Rank 0 decides, since a metric's attributes may name its rank or device.
        reasons = comm.broadcast_object("compare the metrics", [_why_another(meter, state) for meter in meters])
        for meter, reason in zip(meters, reasons, strict=True):
            key = f"metric {meter.name}"
            if reason is not None:
                state["objects"].pop(key, None)
                result = state["metrics"].pop(meter.name, None)
                # A result that is a dict was also stored under each of its own keys.
                if isinstance(result, Mapping):
                    for name in result:
                        state["metrics"].pop(name, None)
                message = f"{stored.path} holds another metric under the name {meter.name!r}: {reason}"
            elif key in state["objects"] or state["engine"]["in_epoch"] in (None, 0):
                continue
            else:
                message = f"{stored.path} holds no state for the metric {meter.name!r}"
            meter.reset()
            if state["engine"]["in_epoch"]:
                comm.warn(
                    f"{message}. It starts afresh, so this epoch's value covers only the updates from here on. For a "
                    "whole epoch's value, resume from an epoch's end."
                )
            else:
                comm.announce(f"{message}; it starts afresh")

    def restore(self, stored: Stored) -> None:
        self._engine.state.metrics = stored.state["metrics"]


def _why_another(meter: Meter, state: dict[str, Any]) -> str | None:
    if (settings := state["objects"].get(_SETTINGS, {}).get(meter.name)) is not None:
        found = next(differences(settings, getattr(meter, "attached_as", {})), None)
        return None if found is None else str(found)
    # Older checkpoints tell only by the names in the state.
    if (theirs := state["objects"].get(f"metric {meter.name}")) is None:
        return None
    ours = meter.state_dict().keys()
    return None if ours <= theirs.keys() or theirs.keys() <= ours else f"it kept {', '.join(theirs)}"

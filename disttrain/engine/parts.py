"""An engine's own parts of a checkpoint: its position, and its metrics."""

from collections.abc import Mapping
from typing import Any

from disttrain.checkpoint import serialization
from disttrain.checkpoint.folder import CheckpointId
from disttrain.checkpoint.objects import ObjectsPart
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.serialization import differences
from disttrain.data.iterator import GlobalBatch
from disttrain.engine.loop import Engine
from disttrain.engine.meters import Meter
from disttrain.errors import CheckpointError
from disttrain.runtime import comm

# Among the stored objects, what each metric was.
_SETTINGS = "$metrics"
# And the metrics that have missed a part of the present epoch.
_PARTIAL = "$partial metrics"


def parts_of(engine: Engine) -> list[Part]:
    """Everything that a run needs to go on, in the order of restoring."""
    # The objects come last, since their `load_state_dict` may look at the rest of the run.
    objects = ObjectsPart(engine.stateful, engine.accelerator if engine.step.script_prepares else None)
    return [*engine.step.parts(), _PositionPart(engine), _SettingsPart(engine), _MetricsPart(engine), objects]


def position_of(engine: Engine) -> CheckpointId:
    """Name the point that the run has reached. All ranks call this."""
    counters = engine.capture()
    return CheckpointId(counters["iteration"], counters["epoch"], counters["in_epoch"] is None)


class _PositionPart(Part):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def start_run(self, only_trainable: bool) -> None:
        self._engine.iterator.note_contents()

    def capture(self, contents: Contents) -> None:
        engine, iterator = self._engine, self._engine.iterator
        contents.state["engine"] = engine.capture() | {"global_batch": list(engine.reading.first_global_batch)}
        contents.state["normalises_each_batch"] = engine.step.normalises_each_batch()
        batches = iterator.global_batch().batches
        contents.summary["global_batch_size"] = iterator.source.batch_size and iterator.source.batch_size * batches

    def check(self, stored: Stored) -> None:
        self._engine.reading.check(stored.state["engine"])

    def compare(self, stored: Stored) -> None:
        engine, iterator = self._engine, self._engine.iterator
        then, now = _global_batch_of(stored), iterator.global_batch()
        if then is None or stored.is_rollback or engine.is_past_its_limits(stored.state["engine"]):
            return
        if then.samples and now.samples:
            self._compare_batch_sizes(stored, then.samples // then.batches, now.samples // now.batches)
            sizes, fix = (then.samples, now.samples), f"global_batch_size={then.samples}"
        else:
            sizes = f"{then.batches} batches", f"{now.batches} batches"  # type: ignore[assignment]
            fix = f"gradient_accumulation_steps such that all ranks together take {then.batches}"
        if sizes[0] == sizes[1]:
            return
        difference = f"{stored.path} was trained with a global batch of {sizes[0]}, and this run has {sizes[1]}"
        if stored.prefer_script:
            comm.announce(f"{difference}, which wins")
        elif stored.prefer_script is False and engine.step.take_global_batch(then, iterator):
            engine.reading.first_global_batch = iterator.global_batch()
            comm.announce(f"{difference}; the checkpoint's wins")
        else:
            fix = f"Pass {fix}" if engine.step.accumulates else "Change the loader's batch size"
            engine.step.checks.stop(
                "batch_size",
                f"{difference}, as after a restart on another number of ranks. {fix} to keep it, or let the script's "
                "win with Checkpoint(..., prefer_script=True).",
                CheckpointError,
            )

    def _compare_batch_sizes(self, stored: Stored, then: int, now: int) -> None:
        if then == now or not stored.state.get("normalises_each_batch"):
            return
        difference = f"{stored.path} was trained on batches of {then}, and this run has batches of {now}"
        if stored.prefer_script:
            comm.announce(f"{difference}, which win")
        else:
            self._engine.step.checks.stop(
                "batchnorm",
                f"{difference}. BatchNorm normalises each batch by itself, so the updates would change. Give the "
                f"loader batch_size={then}, or let the script's win with Checkpoint(..., prefer_script=True).",
                CheckpointError,
            )

    def restore(self, stored: Stored) -> None:
        with stored.loading():
            self._engine.restore(stored.state["engine"])


def _global_batch_of(stored: Stored) -> GlobalBatch | None:
    engine = stored.state["engine"]
    if "global_batch" in engine:
        return GlobalBatch(*engine["global_batch"])
    # Formats 1 and 2 know only that of the data which was being read.
    samples = stored.manifest["global_batch_size"]
    if not samples or "data_set_at" in engine:
        return None
    return GlobalBatch(samples, samples // engine["data"]["batch_size"])


class _SettingsPart(Part):
    """Settings such as clipping. They are only compared, and the script's win."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Handlers may change them, and would do so again after a resume.
        self._at_first = engine.step.hyperparameters()

    def capture(self, contents: Contents) -> None:
        contents.state["settings"], contents.state["unsaved"] = self._at_first, self._engine.unsaved

    def compare(self, stored: Stored) -> None:
        engine = self._engine
        if stored.is_rollback:
            return
        if (unsaved := stored.state.get("unsaved")) and not engine.is_past_its_limits(stored.state["engine"]):
            engine.step.checks.stop(
                "schedule", f"{stored.path} cannot be resumed as it was. {unsaved}", CheckpointError
            )
        found = next(differences(stored.state.get("settings", {}), self._at_first), None)
        engine.other_setting = comm.broadcast_object("compare the settings", found and str(found))
        if engine.other_setting:
            comm.announce(f"{engine.other_setting}; the script's setting wins over that of {stored.path}")


class _MetricsPart(Part):
    """The metrics' results, and what each metric was. Their running state is stored with the other objects."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def capture(self, contents: Contents) -> None:
        results, meters = self._engine.state.metrics, self._engine.meters
        contents.state["metrics"] = {
            name: value for name, value in results.items() if serialization.is_serializable(value)
        }
        contents.state["objects"][_PARTIAL] = [meter.name for meter in meters if meter.is_partial]
        contents.state["objects"][_SETTINGS] = {meter.name: dict(getattr(meter, "attached_as", {})) for meter in meters}

    def compare(self, stored: Stored) -> None:
        """Remove from `stored` the state and the value of each metric whose name now stands for another."""
        state, meters = stored.state, self._engine.meters
        # Rank 0 decides, since a metric's attributes may name its rank or device.
        reasons = comm.broadcast_object("compare the metrics", [_why_another(meter, state) for meter in meters])
        for meter, reason in zip(meters, reasons, strict=True):
            meter.is_partial = meter.name in state["objects"].get(_PARTIAL, ())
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
            meter.is_partial = bool(state["engine"]["in_epoch"])
            comm.announce(f"{message}; it starts afresh")

    def restore(self, stored: Stored) -> None:
        self._engine.state.metrics = stored.state["metrics"]


def _why_another(meter: Meter, state: dict[str, Any]) -> str | None:
    if (settings := state["objects"].get(_SETTINGS, {}).get(meter.name)) is not None:
        found = next(differences(settings, getattr(meter, "attached_as", {})), None)
        return None if found is None else str(found)
    # Older checkpoints can be compared only by the names in the state.
    if (theirs := state["objects"].get(f"metric {meter.name}")) is None:
        return None
    ours = meter.state_dict().keys()
    return None if ours <= theirs.keys() or theirs.keys() <= ours else f"it kept {', '.join(theirs)}"

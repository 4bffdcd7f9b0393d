"""Which metrics may go on from a checkpoint. All ranks call these."""

from collections.abc import Mapping
from typing import Any

from disttrain.checkpoint.differences import differences
from disttrain.checkpoint.reading import Stored
from disttrain.runtime import comm

# Among the stored objects, what each metric was.
SETTINGS = "$metrics"


def capture_settings(engine: Any) -> dict[str, Any]:
    return {meter.name: dict(getattr(meter, "attached_as", {})) for meter in engine.meters}


def drop_other_metrics(engine: Any, stored: Stored) -> None:
    """Remove from `stored` the state and the value of each metric whose name now stands for another."""
    state = stored.state
    # Rank 0 decides, since a metric's attributes may name its rank or device.
    reasons = comm.broadcast_object("compare the metrics", [_why_another(meter, state) for meter in engine.meters])
    for meter, reason in zip(engine.meters, reasons, strict=True):
        key = f"metric {meter.name}"
        if reason is not None:
            state["objects"].pop(key, None)
            result = state["metrics"].pop(meter.name, None)
            # A result that is a dict was also stored under each of its own keys.
            for name in result if isinstance(result, Mapping) else ():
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


def _why_another(meter: Any, state: dict[str, Any]) -> str | None:
    if (settings := state["objects"].get(SETTINGS, {}).get(meter.name)) is not None:
        found = next(differences(settings, getattr(meter, "attached_as", {})), None)
        return None if found is None else str(found)
    # Older checkpoints tell only by the names in the state.
    if (theirs := state["objects"].get(f"metric {meter.name}")) is None:
        return None
    ours = meter.state_dict().keys()
    return None if ours <= theirs.keys() or theirs.keys() <= ours else f"it kept {', '.join(theirs)}"

"""An optimizer's part of a checkpoint, by parameter name."""

import json
from typing import Any

import torch
from torch import Tensor

from disttrain import nested
from disttrain.backends import Optimizers, Updater, prepared
from disttrain.checkpoint import objects, serialization
from disttrain.checkpoint.loss_state import key_of
from disttrain.checkpoint.part import Contents, Part, numbered, union
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.serialization import differences
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard, whole_shard
from disttrain.wording import counted

# These choose members or a kernel, which is up to the script and the machine that resume.
_NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Equal on all ranks by construction, and not worth comparing for every parameter.
_COUNTERS = ("step",)
_FIX = "Build the optimizer that was saved, or take only the weights with disttrain.checkpoint.load_weights."


def optimizer_parts(optimizers: Optimizers) -> list[Part]:
    return [_OptimizerPart(updater, index, len(optimizers.members)) for index, updater in enumerate(optimizers.members)]


class _OptimizerPart(Part):
    def __init__(self, updater: Updater, index: int, count: int) -> None:
        self._updater, self._entry, self._count = updater, numbered("optimizer", index), count

    def capture(self, contents: Contents) -> None:
        contents.state[self._entry], shards = _capture(self._updater, self._entry)
        contents.shards |= shards

    def check(self, stored: Stored) -> None:
        if (theirs := sum(key.startswith("optimizer") for key in stored.state)) != self._count:
            raise CheckpointError(
                f"{stored.path} was trained with {counted(theirs, 'optimizer')}, not {self._count}. {_FIX}"
            )
        _require_same_optimizer(stored, stored.state[self._entry], self._updater)

    def compare(self, stored: Stored) -> None:
        _require_the_whole_state(stored.state[self._entry], self._updater)

    def restore(self, stored: Stored) -> None:
        _add_groups(stored.state[self._entry], self._updater)
        with stored.loading():
            _restore(stored, stored.state[self._entry], self._updater)


def _capture(updater: Updater, entry: str) -> tuple[dict[str, Any], dict[str, Shard]]:
    """Return the optimizer's entry in state.json, and this rank's shards of its state. All ranks call this."""
    shards: dict[str, Shard] = {}
    local: dict[str, dict[str, Any]] = {}
    own = {}
    members = updater.group_names()
    for name in (name for names in members for name in names):
        state, spec = updater.state_of(name), updater.spec(name)
        per_element = {key: value for key, value in state.items() if isinstance(value, Shard)}
        shards |= {f"optimizer/{name}/{key}": shard for key, shard in per_element.items()}
        values = {key: prepared.plain_number(value) for key, value in state.items() if key not in per_element}
        entry_of_name: dict[str, Any] = {"per_element": list(per_element)}
        if updater.holds_whole_tensors and (whole := [key for key, value in values.items() if _has_arrays(value)]):
            # An owner writes tensors such as Adafactor's factors itself. Among the values they would all go to rank 0.
            arrays: dict[str, Tensor] = {}
            entry_of_name["whole"] = json.dumps(
                serialization.encode({key: values.pop(key) for key in whole}, name, arrays)
            )
            for key, array in arrays.items():
                shards[_whole_prefix(name) + key] = whole_shard(array.contiguous(), key, spec.owned)
        if others := {
            key: value for key, value in values.items() if key not in _COUNTERS and serialization.is_serializable(value)
        }:
            own[name] = others
        # The owner of a parameter's first element reports its state, since other ranks may hold nothing of it.
        if state and spec.owned and spec.start == 0 and (spec.length or not spec.numel):
            local[name] = entry_of_name | {"values": nested.to_device(values, torch.device("cpu"))}
    merged = comm.merge_objects("collect the optimizer state", local, union)
    groups = [
        {"names": names, "settings": _from_rank(updater.speaker_of(names), _settings_of(group))}
        for group, names in zip(updater.optimizer.param_groups, members, strict=True)
    ]
    shared = _shared_state(updater)
    described = {"class": type(updater.optimizer).__name__, "groups": groups, "state": merged, "shared": shared}
    if unsaved := [repr(key) for key in updater.states if not isinstance(key, Tensor) and key not in shared]:
        described["left_out"] = unsaved
    if not updater.holds_whole_tensors:
        # Values such as a quantisation scale describe one rank's shard, so each rank needs its own back.
        first = comm.broadcast_object("compare the optimizer state", nested.to_device(shared, torch.device("cpu")))
        pairs = [(own, {name: found["values"] for name, found in merged.items()}), (shared, first)]
        differs = any(any(differences(*pair, exact=True)) for pair in pairs)
        if any(comm.merge("compare the optimizer state", [differs], [max])):
            state = {"values": own, "shared": shared}
            described["by_rank"], of_this_rank = objects.capture_by_rank(entry, state, _layout(updater))
            shards |= of_this_rank
    return described, shards


def _has_arrays(value: Any) -> bool:
    return any(tensor.ndim for tensor in nested.tensors(value)) and serialization.is_serializable(value)


def _whole_prefix(name: str) -> str:
    return f"optimizer/{name}/whole/"


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_RESTORED}


def _from_rank(rank: int, settings: dict[str, Any]) -> dict[str, Any]:
    if rank == 0:
        return settings
    return comm.broadcast_object("collect a group's settings", nested.to_device(settings, torch.device("cpu")), rank)


def _shared_state(updater: Updater) -> dict[Any, Any]:
    """What the optimizer keeps under keys that are no parameters."""
    shared = {}
    for key, value in updater.states.items():
        if isinstance(key, Tensor):
            continue
        if serialization.is_serializable((key, value)):
            shared[key] = value
        else:
            comm.warn(
                f"optimizer.state[{key!r}] is left out of the checkpoint, which cannot hold a {type(value).__name__} "
                "like this one. Keep numbers, strings, tensors and built-in containers there."
            )
    return shared


def _layout(updater: Updater) -> str:
    return f"{updater.backend.name} on {counted(comm.world.size, 'rank')}"


def _require_same_optimizer(stored: Stored, described: dict[str, Any], updater: Updater) -> None:
    kind, fix = type(updater.optimizer).__name__, _FIX
    if described["class"] != kind:
        raise CheckpointError(f"{stored.path} was trained with {described['class']}, not {kind}. {fix}")
    ours, theirs = updater.group_names(), [group["names"] for group in described["groups"]]
    if len(ours) > len(theirs):
        raise CheckpointError(f"{stored.path} has {len(theirs)} parameter groups, not {len(ours)}. {fix}")
    # Frozen parameters may be listed or not. Further groups were added during the run, and are added again.
    trainable = set(updater.parameters.trainable_names())
    listed = {name for names in ours for name in names}
    for index, names in enumerate(theirs):
        odd = set(names).symmetric_difference(ours[index]) & trainable if index < len(ours) else listed & set(names)
        if odd:
            raise CheckpointError(f"{stored.path} has other parameter groups: see {min(odd)} in group {index}. {fix}")


def _add_groups(described: dict[str, Any], updater: Updater) -> None:
    """Add the parameter groups that the saved run added as it went. All ranks call this."""
    for group in described["groups"][len(updater.group_names()) :]:
        updater.optimizer.add_param_group({"params": [updater.parameters.by_name[name] for name in group["names"]]})
    updater.group_names()


def _restore(stored: Stored, described: dict[str, Any], updater: Updater) -> None:
    optimizer, members = updater.optimizer, [group["names"] for group in described["groups"]]
    for group, saved in zip(optimizer.param_groups, described["groups"], strict=True):
        for key, value in saved["settings"].items():
            if isinstance(group.get(key), Tensor):
                group[key].copy_(torch.as_tensor(value))  # A compiled step holds on to it.
            else:
                group[key] = value
    listed = [name for names in members for name in names]
    own = {"values": {}, "shared": described.get("shared", {})}
    if objects.layout_of(described.get("by_rank")) == _layout(updater):
        own = objects.read_by_rank(described["by_rank"], stored)
    # What the checkpoint lacks stays as the optimizer's constructor made it.
    shared = {key: value for key, value in updater.states.items() if not isinstance(key, Tensor)}
    updater.states.clear()
    updater.states.update(shared | own["shared"])
    shards = {}
    for name in listed:
        entry = described["state"].get(name, {"per_element": (), "values": {}})
        for key in entry["per_element"]:
            # State in the weight's own dtype follows the weight, which the script may now keep in another.
            dtype = stored.tensors.dtypes[f"optimizer/{name}/{key}"]
            follows = dtype == stored.tensors.dtypes[key_of(updater.parameters, name)]
            shards[f"optimizer/{name}/{key}"] = updater.allocate_state(name, key, None if follows else dtype)
        whole = {}
        if "whole" in entry and updater.spec(name).length:
            whole = objects.read_encoded(stored, _whole_prefix(name), entry["whole"])
        for key, value in (entry["values"] | whole | own["values"].get(name, {})).items():
            updater.set_state_value(name, key, value)
    stored.tensors.read_into(shards)
    updater.note_step_counts({name: float(e["values"].get("step", 0)) for name, e in described["state"].items()})


def _require_the_whole_state(described: dict[str, Any], updater: Updater) -> None:
    for key in described.get("left_out", ()):
        message = f"The checkpoint could not hold optimizer.state[{key}], so the run would not go on as it was."
        updater.backend.checks.stop("optimizers", message, CheckpointError)
    theirs = objects.layout_of(described.get("by_rank"))
    if theirs not in (None, _layout(updater)):
        updater.backend.checks.stop(
            "optimizers",
            f"{type(updater.optimizer).__name__} kept values of its own for each shard under {theirs}, and they do "
            f"not fit {_layout(updater)}. Resume on the earlier layout.",
            CheckpointError,
        )

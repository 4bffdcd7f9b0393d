"""An optimizer's part of a checkpoint, by plain parameter name."""

from typing import Any

import torch
from torch import Tensor

from disttrain import nested
from disttrain.backends import Updater, prepared
from disttrain.checkpoint import objects, plain
from disttrain.checkpoint.differences import differences
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard
from disttrain.wording import counted

# These choose members or a kernel, which is up to the script and the machine that resume.
_NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Equal on all ranks by construction, and not worth comparing for every parameter.
_COUNTERS = ("step",)


class OptimizerPart(Part):
    def __init__(self, updater: Updater) -> None:
        self._updater = updater

    def capture(self, contents: Contents) -> None:
        contents.state["optimizer"], shards = _capture(self._updater)
        contents.shards |= shards

    def check(self, stored: Stored) -> None:
        _require_same_optimizer(stored, self._updater)

    def compare(self, stored: Stored) -> None:
        _warn_of_other_shards(stored, self._updater)

    def restore(self, stored: Stored) -> None:
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            _restore(stored, self._updater)


def _capture(updater: Updater) -> tuple[dict[str, Any], dict[str, Shard]]:
    """Call on all ranks."""
    shards: dict[str, Shard] = {}
    local, own = {}, {}
    members = updater.group_names()
    for name in (name for names in members for name in names):
        state, place = updater.state_of(name), updater.backend.places[name]
        per_element = {key: value for key, value in state.items() if isinstance(value, Shard)}
        shards |= {f"optimizer/{name}/{key}": shard for key, shard in per_element.items()}
        values = {key: prepared.plain_number(value) for key, value in state.items() if key not in per_element}
        if others := {key: value for key, value in values.items() if key not in _COUNTERS and plain.is_plain(value)}:
            own[name] = others
        # The owner of a parameter's first element speaks for it; other ranks may hold nothing of it.
        if state and place.owned and place.start == 0 and (place.length or not place.numel):
            local[name] = {"per_element": list(per_element), "values": nested.to_device(values, torch.device("cpu"))}
    merged = comm.merge_objects("collect the optimizer state", local, _union)
    groups = [
        {"names": names, "settings": {key: value for key, value in group.items() if key not in _NOT_RESTORED}}
        for group, names in zip(updater.optimizer.param_groups, members, strict=True)
    ]
    shared = _shared_state(updater)
    described = {"class": type(updater.optimizer).__name__, "groups": groups, "state": merged, "shared": shared}
    if updater.backend.sharded:
        # Values such as a quantisation scale describe one rank's shard, so each rank needs its own back.
        first = comm.broadcast_object("compare the optimizer state", nested.to_device(shared, torch.device("cpu")))
        pairs = [(own, {name: entry["values"] for name, entry in merged.items()}), (shared, first)]
        differs = any(any(differences(*pair, exact=True)) for pair in pairs)
        if any(comm.merge("compare the optimizer state", [differs], [max])):
            state = {"values": own, "shared": shared}
            described["by_rank"], arrays = objects.capture_by_rank("optimizer", state, _layout(updater))
            shards |= arrays
    return described, shards


def _union(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: entry for part in parts for name, entry in part.items()}


def _shared_state(updater: Updater) -> dict[Any, Any]:
    """What the optimizer keeps under keys that are no parameters."""
    shared = {}
    for key, value in updater.states.items():
        if isinstance(key, Tensor):
            continue
        if plain.is_plain((key, value)):
            shared[key] = value
        else:
            comm.warn(
                f"optimizer.state[{key!r}] is left out of the checkpoint, which cannot hold a {type(value).__name__} "
                "like this one. Keep numbers, strings, tensors and built-in containers there."
            )
    return shared


def _layout(updater: Updater) -> str:
    return f"{updater.backend.name} on {counted(comm.world.size, 'rank')}"


def _require_same_optimizer(stored: Stored, updater: Updater) -> None:
    described, kind = stored.state["optimizer"], type(updater.optimizer).__name__
    fix = "Build the optimizer that was saved, or take only the weights with disttrain.checkpoint.load_weights."
    if described["class"] != kind:
        raise CheckpointError(f"{stored.path} was trained with {described['class']}, not {kind}. {fix}")
    ours, theirs = updater.group_names(), [group["names"] for group in described["groups"]]
    if len(ours) > len(theirs):
        raise CheckpointError(f"{stored.path} has {len(theirs)} parameter groups, not {len(ours)}. {fix}")
    # Frozen parameters may be listed or not. Further groups were added during the run, and are added again.
    trainable = set(updater.backend.trainable_names())
    listed = {name for names in ours for name in names}
    for index, names in enumerate(theirs):
        odd = set(names).symmetric_difference(ours[index]) & trainable if index < len(ours) else listed & set(names)
        if odd:
            raise CheckpointError(f"{stored.path} has other parameter groups: see {min(odd)} in group {index}. {fix}")


def _restore(stored: Stored, updater: Updater) -> None:
    described, optimizer = stored.state["optimizer"], updater.optimizer
    members = [*updater.group_names()]
    for group in described["groups"][len(members) :]:
        optimizer.add_param_group({"params": [updater.backend.parameters[name] for name in group["names"]]})
        members.append(group["names"])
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
            dtype = stored.tensors.dtype_of(f"optimizer/{name}/{key}")
            follows = dtype == stored.tensors.dtype_of(f"model/{name}")
            shards[f"optimizer/{name}/{key}"] = updater.allocate_state(name, key, None if follows else dtype)
        for key, value in (entry["values"] | own["values"].get(name, {})).items():
            updater.set_state_value(name, key, value)
    stored.tensors.read_into(shards)
    updater.note_step_counts({name: float(e["values"].get("step", 0)) for name, e in described["state"].items()})


def _warn_of_other_shards(stored: Stored, updater: Updater) -> None:
    theirs = objects.layout_of(stored.state["optimizer"].get("by_rank"))
    if theirs not in (None, _layout(updater)):
        comm.warn(
            f"{type(updater.optimizer).__name__} kept values of its own for each shard under {theirs}, and they do "
            f"not fit {_layout(updater)}. The first shard's are used. Resume on the earlier layout to keep them all."
        )

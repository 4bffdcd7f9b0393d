"""An optimizer's part of a checkpoint, by plain parameter name."""

from typing import Any

import torch
from torch import Tensor

from disttrain import comm, nested
from disttrain.backends import Backend
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.shards import Shard

# These choose members or a kernel, which is up to the script and the machine that resume.
_NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def capture(backend: Backend) -> tuple[dict[str, Any], dict[str, Shard]]:
    """Call on all ranks."""
    shards: dict[str, Shard] = {}
    local = {}
    members = backend.group_names()
    for name in (name for names in members for name in names):
        state, place = backend.optimizer_state(name), backend.places[name]
        per_element = {key: value for key, value in state.items() if isinstance(value, Shard)}
        shards |= {f"optimizer/{name}/{key}": shard for key, shard in per_element.items()}
        # The owner of a parameter's first element speaks for it; other ranks may hold nothing of it.
        if state and place.owned and place.start == 0 and (place.length or not place.numel):
            values = {key: value for key, value in state.items() if key not in per_element}
            local[name] = {"per_element": list(per_element), "values": nested.to_device(values, torch.device("cpu"))}
    everyone = comm.gather_objects("collect the optimizer state", local)
    groups = [
        {"names": names, "settings": {key: value for key, value in group.items() if key not in _NOT_RESTORED}}
        for group, names in zip(backend.optimizer.param_groups, members, strict=True)
    ]
    merged = {name: entry for part in everyone for name, entry in part.items()}
    return {"class": type(backend.optimizer).__name__, "groups": groups, "state": merged}, shards


def require_same_optimizer(stored: Stored, backend: Backend) -> None:
    described, kind = stored.state["optimizer"], type(backend.optimizer).__name__
    fix = "Build the optimizer that was saved, or take only the weights with disttrain.checkpoint.load_weights."
    if described["class"] != kind:
        raise CheckpointError(f"{stored.path} was trained with {described['class']}, not {kind}. {fix}")
    ours, theirs = backend.group_names(), [group["names"] for group in described["groups"]]
    if len(ours) > len(theirs):
        raise CheckpointError(f"{stored.path} has {len(theirs)} parameter groups, not {len(ours)}. {fix}")
    # Frozen parameters may be listed or not. Further groups were added during the run, and are added again.
    trainable = set(backend.trainable_names())
    listed = {name for names in ours for name in names}
    for index, names in enumerate(theirs):
        odd = set(names).symmetric_difference(ours[index]) & trainable if index < len(ours) else listed & set(names)
        if odd:
            raise CheckpointError(f"{stored.path} has other parameter groups: see {min(odd)} in group {index}. {fix}")


def restore(stored: Stored, backend: Backend) -> None:
    described, optimizer = stored.state["optimizer"], backend.optimizer
    members = [*backend.group_names()]
    for group in described["groups"][len(members) :]:
        optimizer.add_param_group({"params": [backend.parameters[name] for name in group["names"]]})
        members.append(group["names"])
    for group, saved in zip(optimizer.param_groups, described["groups"], strict=True):
        for key, value in saved["settings"].items():
            if isinstance(group.get(key), Tensor):
                group[key].copy_(torch.as_tensor(value))  # A compiled step holds on to it.
            else:
                group[key] = value
    listed = [name for names in members for name in names]
    backend.clear_optimizer_state()
    shards = {}
    for name in listed:
        entry = described["state"].get(name, {"per_element": (), "values": {}})
        for key in entry["per_element"]:
            shards[f"optimizer/{name}/{key}"] = backend.allocate_optimizer_state(name, key)
        for key, value in entry["values"].items():
            backend.set_optimizer_value(name, key, value)
    stored.tensors.read_into(shards)

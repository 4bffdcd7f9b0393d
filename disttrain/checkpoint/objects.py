"""The state of handlers and of the objects in `to_save`, sharded ones included. All ranks call these."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends import prepared
from disttrain.checkpoint import serialization
from disttrain.checkpoint.part import Contents, Part, require_serializable
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard, whole_shard

# In a state, these stand for a tensor that the ranks wrote together, and for one state per rank.
_SHARDED, _BY_RANK = "$sharded", "$by_rank"
_Path = tuple[Any, ...]


class ObjectsPart(Part):
    """Objects with `state_dict` and `load_state_dict`, by name: metrics, handlers, the log and the user's own.

    One that has a method `checkpoint_shards()`, as an EMA does, has those stored like weights. They are filled in
    after its `load_state_dict`. `accelerator` is the one with which the script may have prepared some of them.
    """

    def __init__(self, objects: Mapping[str, Any], accelerator: Accelerator | None) -> None:
        self._objects, self._accelerator = objects, accelerator

    def capture(self, contents: Contents) -> None:
        for name, found in self._objects.items():
            contents.state["objects"][name], shards = _capture(name, found, self._accelerator)
            contents.shards |= shards | _own_shards(name, found)

    def _stored_in(self, stored: Stored) -> dict[str, Any]:
        return {name: found for name, found in self._objects.items() if name in stored.state["objects"]}

    def check(self, stored: Stored) -> None:
        for name, found in self._stored_in(stored).items():
            _require_same_layout(name, found, stored, self._accelerator)

    def restore(self, stored: Stored) -> None:
        shards: dict[str, Shard] = {}
        for name, found in self._stored_in(stored).items():
            _restore(name, found, stored, self._accelerator)
            shards |= _own_shards(name, found)
        with stored.loading():
            stored.tensors.read_into(shards)


def check_to_save(to_save: Mapping[str, Any], accelerator: Accelerator | None) -> None:
    """Raise if a checkpoint cannot hold the user's objects. Asking a handler might change its state."""
    for name, found in to_save.items():
        require_serializable(_capture(name, found, accelerator)[0], f"to_save[{name!r}].state_dict()")


def _own_shards(name: str, found: Any) -> dict[str, Shard]:
    if not hasattr(found, "checkpoint_shards"):
        return {}
    return {f"objects/{name}/{shard.spec.name}": shard for shard in found.checkpoint_shards()}


def _capture(name: str, found: Any, accelerator: Accelerator | None) -> tuple[Any, dict[str, Shard]]:
    """Return the state, of which rank 0's is stored, and the shards that this rank writes beside it."""
    if (own := prepared.rank_state(found, accelerator)) is not None:
        return capture_by_rank(f"objects/{name}", own.capture(), own.layout)
    shards: dict[str, Shard] = {}

    def mark(path: _Path, tensor: Any) -> Any:
        key = "/".join(["objects", name, *map(str, path)])
        shard = prepared.shard_of(key, tensor) or whole_shard(tensor.full_tensor(), key, comm.world.rank == 0)
        assert shard.data is not None
        shards[key] = Shard(shard.spec, shard.data.contiguous())
        return {_SHARDED: key}

    return _replace(found.state_dict(), prepared.is_dtensor, mark), shards


def _require_same_layout(name: str, found: Any, stored: Stored, accelerator: Accelerator | None) -> None:
    theirs, own = layout_of(stored.state["objects"][name]), prepared.rank_state(found, accelerator)
    if theirs != (own and own.layout) and not (theirs is None and prepared.loads_whole_weights(found, accelerator)):
        raise CheckpointError(
            f"{stored.path} holds to_save[{name!r}] for {theirs or 'another backend'}, and it cannot be cut anew"
            f"{f' for {own.layout}' if own else ''}. Launch with the config that saved it."
        )


def _restore(name: str, found: Any, stored: Stored, accelerator: Accelerator | None) -> None:
    state, own = stored.state["objects"][name], prepared.rank_state(found, accelerator)
    if own is not None and layout_of(state) is not None:
        own.restore(read_by_rank(state, stored))
        return
    templates: dict[_Path, Any] = {}
    if isinstance(found, nn.Module):
        current = found.state_dict()
        state, templates = _renamed(state, current), {(key,): value for key, value in current.items()}
    elif isinstance(found, Optimizer):
        templates = _optimizer_templates(found, state, stored)
    elif any(key.startswith(f"objects/{name}/") for key in stored.tensors.shapes) and not hasattr(
        found, "checkpoint_shards"
    ):
        _replace(found.state_dict(), prepared.is_dtensor, templates.__setitem__)
    wanted: dict[str, Shard] = {}

    def load(path: _Path, value: Any) -> Any:
        template: Any = templates.get(path)
        if not prepared.is_dtensor(template):
            return value if isinstance(value, Tensor) else stored.tensors.read(value[_SHARDED])
        if isinstance(value, Tensor):
            return prepared.distribute_like(value, template)
        tensor = torch.empty_like(template, dtype=stored.tensors.dtypes[value[_SHARDED]])
        if (shard := prepared.shard_of(value[_SHARDED], tensor)) is None:
            return prepared.distribute_like(stored.tensors.read(value[_SHARDED]), template)
        wanted[value[_SHARDED]] = shard
        return tensor

    with comm.failing_together(f"load to_save[{name!r}]", CheckpointError):
        state = _replace(state, lambda value: isinstance(value, Tensor) or _is_marked(value, _SHARDED), load)
        stored.tensors.read_into(wanted)
    found.load_state_dict(state)
    if own is not None:
        prepared.weights_were_loaded(found, accelerator)


def capture_by_rank(prefix: str, state: Any, layout: str) -> tuple[Any, dict[str, Shard]]:
    """Store every rank's `state`, for a run with the same `layout`. Rank 0's result counts."""
    arrays: dict[str, Tensor] = {}
    with comm.failing_together(f"collect {prefix}", CheckpointError):
        # The state is kept as text, so that opening the checkpoint does not read every rank's tensors.
        text = json.dumps(serialization.encode(state, prefix, arrays))
    shards = {f"{prefix}/rank {comm.world.rank}/{key}": whole_shard(array, key) for key, array in arrays.items()}
    return {_BY_RANK: comm.gather_on_first(f"gather {prefix}", text), "prefix": prefix, "layout": layout}, shards


def layout_of(state: Any) -> str | None:
    return state["layout"] if _is_marked(state, _BY_RANK) else None


def read_by_rank(state: dict[str, Any], stored: Stored) -> Any:
    return read_encoded(stored, f"{state['prefix']}/rank {comm.world.rank}/", state[_BY_RANK][comm.world.rank])


def read_encoded(stored: Stored, prefix: str, text: str) -> Any:
    """Read a value that was kept as JSON text, with its arrays under `prefix`."""
    arrays = stored.tensors.read_whole([key for key in stored.tensors.shapes if key.startswith(prefix)])
    by_key = {key.removeprefix(prefix): array for key, array in arrays.items()}
    return serialization.decode(json.loads(text), by_key, stored.device)


def _is_marked(value: Any, mark: str) -> bool:
    return isinstance(value, dict) and mark in value


def _replace(value: Any, matches: Callable[[Any], bool], swap: Callable[[_Path, Any], Any], path: _Path = ()) -> Any:
    """Swap whatever matches. Containers in which nothing does stay the same objects."""
    if matches(value):
        return swap(path, value)
    if isinstance(value, dict):
        entries = {key: _replace(item, matches, swap, (*path, key)) for key, item in value.items()}
        return value if all(entries[key] is value[key] for key in value) else entries
    if type(value) in (list, tuple):
        items = [_replace(item, matches, swap, (*path, index)) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    return value


def _renamed(state: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Add or remove `module.`, which a wrapper may have put before every key on one side only."""
    for keys in ([f"module.{key}" for key in state], [key.removeprefix("module.") for key in state]):
        if state.keys() != current.keys() and set(keys) == current.keys():
            return dict(zip(keys, state.values(), strict=True))
    return state


def _optimizer_templates(optimizer: Optimizer, state: dict[str, Any], stored: Stored) -> dict[_Path, Any]:
    """Say how to shard the state of a new optimizer: what has its parameter's shape is sharded like it."""
    parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
    templates: dict[_Path, Any] = {}
    for index, parameter in parameters.items():
        if not prepared.is_dtensor(parameter):
            continue
        for key, value in state["state"].get(index, {}).items():
            shape = (
                stored.tensors.shapes[value[_SHARDED]] if _is_marked(value, _SHARDED) else getattr(value, "shape", 0)
            )
            if shape == parameter.shape:
                templates["state", index, key] = parameter
    return templates

"""State dicts of a sharded model: runs its own hooks on whole tensors, and keeps its shards out of files."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends.model import DistributedModel
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.plain_model import holding, package_of
from disttrain.backends.prepared import is_dtensor
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm

_WHOLE = (
    "Call trainer.full_state_dict() on all ranks and save rank 0's result, or use "
    "disttrain.checkpoint.export_weights or a Checkpoint."
)


def saves_in_its_own_way(info: ModelInfo) -> bool:
    """Whether the state dict may be anything but the parameters, buffers and extra state under their names."""
    return _is_customised(info, torch_internals.SAVE_HOOKS, torch_internals.SAVE_METHODS)


def loads_in_its_own_way(info: ModelInfo) -> bool:
    return _is_customised(info, torch_internals.LOAD_HOOKS, torch_internals.LOAD_METHODS)


def _is_customised(info: ModelInfo, tables: tuple[str, ...], methods: tuple[str, ...]) -> bool:
    modules = info.modules.values()
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return False
    functions = [hook for module in modules for table in tables for hook in getattr(module, table).values()]
    functions += [getattr(module, method) for module in modules for method in methods]
    return any(not package_of(function).startswith(("torch.", "disttrain.")) for function in functions)


@torch.no_grad()
def state_dict_from(info: ModelInfo, whole: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the plain model's `state_dict()` gives if it holds `whole`, its parameters and buffers by name."""
    with holding(info, whole) as model:
        return dict(model.state_dict())


@torch.no_grad()
def run_load_hooks(info: ModelInfo, whole: Mapping[str, Tensor], state: dict[str, Any]) -> None:
    """Let the model read the entries of `state` that are its own. Its weights stay as they are."""
    with holding(info, whole) as model:
        model.load_state_dict(state, strict=False)


def guard_state_dict(backend: DistributedModel) -> None:
    """Refuse `torch.save(model.state_dict())`, which would write one rank's shards as if they were the model."""
    sizes: dict[nn.Module, dict[str, int]] = {}
    for name in [*backend.parameters, *backend.info.aliases]:
        module, attribute = backend.info.owner(name)
        sizes.setdefault(module, {})[attribute] = backend.specs[backend.info.aliases.get(name, name)].numel
    for module, of_module in sizes.items():
        module.register_state_dict_post_hook(functools.partial(_keep_shards_out_of_pickles, of_module))
    backend.model.register_load_state_dict_pre_hook(_refuse_other_ranks_shards)


def _keep_shards_out_of_pickles(
    sizes: dict[str, int], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any
) -> None:
    for attribute, size in sizes.items():
        entry = state.get(prefix + attribute)
        if (
            isinstance(entry, Tensor)
            and not isinstance(entry, nn.Parameter)
            and (is_dtensor(entry) or entry.numel() != size)
        ):
            entry.__reduce_ex__ = _refuse_to_pickle  # type: ignore[method-assign]


def _refuse_to_pickle(protocol: int) -> None:
    raise ConfigurationError(
        f"model.state_dict() holds only this rank's shards, so this file would not hold the model. {_WHOLE}"
    )


def _refuse_other_ranks_shards(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
    meshes = [value.device_mesh for value in state.values() if is_dtensor(value)]
    if not meshes:
        return
    # A pickled mesh keeps the coordinate of the rank that saved it.
    coordinate = meshes[0].get_coordinate()
    if any(comm.gather_objects("load a state dict", int(meshes[0].mesh[tuple(coordinate)]) != comm.world.rank)):
        raise ConfigurationError(f"This state dict holds one rank's shards, and not the model. {_WHOLE}")

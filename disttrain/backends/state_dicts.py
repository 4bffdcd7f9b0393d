"""Runs a model's own `state_dict` and `load_state_dict`, hooks included, on whole tensors in place of its shards."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends.model_info import ModelInfo, plain_name

# Private: a module's tables of hooks, parameters, buffers and children. Nothing public reads or swaps them.
_SAVE_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks",)


def saves_in_its_own_way(info: ModelInfo) -> bool:
    """Whether the state dict may be anything but the parameters, buffers and extra state under their names."""
    return _is_customised(info, _SAVE_HOOKS, ("state_dict", "_save_to_state_dict"))


def loads_in_its_own_way(info: ModelInfo) -> bool:
    return _is_customised(info, _LOAD_HOOKS, ("load_state_dict", "_load_from_state_dict"))


def _is_customised(info: ModelInfo, tables: tuple[str, ...], methods: tuple[str, ...]) -> bool:
    modules = info.modules.values()
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return False
    functions = [hook for module in modules for table in tables for hook in getattr(module, table).values()]
    functions += [getattr(module, method) for module in modules for method in methods]
    return any(not _package_of(function).startswith(("torch.", "disttrain.")) for function in functions)


def _package_of(function: Any) -> str:
    function = getattr(function, "hook", function)  # torch wraps the hooks for loading.
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", ""))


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


@contextmanager
def holding(info: ModelInfo, whole: Mapping[str, Tensor], trainable: bool = True) -> Iterator[nn.Module]:
    """The plain model, with these tensors in place of its own. With `trainable`, they are wrapped as parameters."""
    stand_ins = {
        name: nn.Parameter(whole[name], parameter.requires_grad) if trainable else whole[name]
        for name, parameter in info.parameters().items()
    }
    with ExitStack() as undo:
        for path, module in info.modules.items():
            prefix, attributes = f"{path}." if path else "", vars(module)
            names = {key: info.aliases.get(prefix + key, prefix + key) for key in module._parameters}
            tables: dict[str, Any] = {
                "_parameters": {key: stand_ins.get(name) for key, name in names.items()},
                "_buffers": {key: whole.get(prefix + key, buffer) for key, buffer in module._buffers.items()},
                "_modules": {key: unwrapped(child) for key, child in module._modules.items() if child is not None},
                # They would derive caches from the stand-ins.
                "_load_state_dict_post_hooks": OrderedDict(),
            }
            for table in _SAVE_HOOKS + _LOAD_HOOKS:
                tables[table] = OrderedDict(
                    (key, hook)
                    for key, hook in attributes[table].items()
                    if not _package_of(hook).startswith(("torch.distributed", "disttrain."))
                )
            undo.callback(attributes.update, {table: attributes[table] for table in tables})
            attributes.update(tables)
        yield info.modules[""]


def unwrapped(module: nn.Module) -> nn.Module:
    for name, child in module.named_children():
        if not plain_name(name):
            return unwrapped(child)
    return module

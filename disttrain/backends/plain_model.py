"""A distributed model's modules without their backend, and with other tensors for their weights.

`holding` turns the modules themselves into that for a while, and `clone` makes a copy.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends.model_info import ModelInfo, plain_name
from disttrain.backends.precision import AutocastForward
from disttrain.backends.torch_compat import FSDP_MANAGED_MODULE
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError

_SWITCHED_OFF = {FSDP_MANAGED_MODULE: False, "_compiled_call_impl": None}


@contextmanager
def noting_additions(info: ModelInfo) -> Iterator[None]:
    """Record the hooks and attributes that a backend adds while it distributes the model."""

    def hooks() -> set[int]:
        modules = (module for module in info.modules.values() if not isinstance(module, torch.jit.ScriptModule))
        return {key for module in modules for table in torch_internals.FORWARD_HOOKS for key in getattr(module, table)}

    before, attributes = hooks(), {path: set(vars(module)) for path, module in info.modules.items()}
    yield
    info.backend_hooks |= hooks() - before
    for path, module in info.modules.items():
        info.backend_attributes.setdefault(path, set()).update(vars(module).keys() - attributes[path])


def package_of(function: Any) -> str:
    function = getattr(function, "hook", function)  # torch wraps the hooks for loading.
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", ""))


def _unwrapped(module: nn.Module) -> nn.Module:
    for name, child in module.named_children():
        if not plain_name(name):
            return _unwrapped(child)
    return module


def _plain_attributes(info: ModelInfo, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The attributes of one module that must be replaced for it to be plain, and to hold `tensors`."""
    module, prefix = info.modules[path], f"{path}." if path else ""
    attributes = vars(module)
    plain: dict[str, Any] = {key: value for key, value in _SWITCHED_OFF.items() if key in attributes}
    plain["_parameters"] = {key: tensors.get(info.aliases.get(prefix + key, prefix + key)) for key in info.slots[path]}
    plain["_buffers"] = {
        key: tensors.get(prefix + key, buffer) for key, buffer in torch_internals.buffer_table(module).items()
    }
    plain["_modules"] = {
        key: None if child is None else _unwrapped(child) for key, child in torch_internals.child_table(module).items()
    }
    for table in torch_internals.FORWARD_HOOKS:
        plain[table] = OrderedDict(item for item in attributes[table].items() if item[0] not in info.backend_hooks)
    for table in torch_internals.SAVE_HOOKS + torch_internals.LOAD_HOOKS:
        # FSDP adds these only as it first runs, so they are told by their package.
        hooks = attributes[table].items()
        plain[table] = OrderedDict(
            (key, hook) for key, hook in hooks if not package_of(hook).startswith(("torch.distributed", "disttrain."))
        )
    # These hooks would derive caches from the substituted tensors.
    plain["_load_state_dict_post_hooks"] = OrderedDict()
    if isinstance(forward := attributes.get("forward"), AutocastForward):
        plain["forward"] = forward.__wrapped__
    return plain


@contextmanager
def holding(info: ModelInfo, tensors: Mapping[str, Tensor], as_parameters: bool = True) -> Iterator[nn.Module]:
    """Make the model plain meanwhile, with `tensors` for all its parameters and any of its buffers."""
    if as_parameters:
        tensors = {
            **tensors,
            **{name: nn.Parameter(tensors[name], p.requires_grad) for name, p in info.parameters().items()},
        }
    with ExitStack() as undo:
        for path, module in info.modules.items():
            attributes, plain = vars(module), _plain_attributes(info, path, tensors)
            undo.callback(attributes.update, {key: attributes[key] for key in plain})
            attributes.update(plain)
        yield info.modules[""]


def clone(info: ModelInfo, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A plain copy of the model that holds `tensors`. `copy.deepcopy` would fail on a backend, or copy it along."""
    clones = {path: object.__new__(kind) for path, kind in info.classes.items()}
    counterparts: dict[int, Any] = {id(module): clones[path] for path, module in info.modules.items()}
    counterparts |= {id(parameter): tensors[name] for name, parameter in info.parameters().items()}
    # deepcopy takes what it finds here in place of a copy of its own.
    memo = counterparts | {id(tensor): tensor for tensor in tensors.values()}
    for path, module in info.modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise ConfigurationError(
                f"{path or 'The model'} is TorchScript, which cannot be copied. Pass the plain module."
            )
        attributes = _attributes_to_copy(info, path, tensors)
        for function in [
            *attributes.values(),
            *(h for table in torch_internals.FORWARD_HOOKS for h in attributes[table].values()),
        ]:
            if isinstance(function, FunctionType) and function.__closure__:
                memo[id(function)] = _closing_over(counterparts, function)
        vars(clones[path]).update(copy.deepcopy(attributes, memo))
    for module in clones.values():
        if isinstance(module, nn.RNNBase):
            torch_internals.link_flat_weights(module)
    return clones[""]


def _attributes_to_copy(info: ModelInfo, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    attributes = vars(info.modules[path]) | _plain_attributes(info, path, tensors)
    for key in (*info.backend_attributes.get(path, ()), *info.slots[path], "_flat_weights", "_flat_weight_refs"):
        attributes.pop(key, None)
    for key, value in attributes.items():
        if key.startswith(("_state_dict_", "_load_state_dict_", "_backward_")) and isinstance(value, dict):
            attributes[key] = OrderedDict()
        elif isinstance(value, Tensor) and not value.is_leaf:
            attributes[key] = value.detach()  # Such as the weight that `weight_norm` computes before each call.
    return attributes


def _closing_over(counterparts: Mapping[int, Any], function: FunctionType) -> FunctionType:
    """Copy a function such as `lambda x: self.layer(x)`, so that it calls the clone. Its other cells stay shared."""
    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError, KeyError):  # The name is not bound yet, or is no part of the model.
            cells[index] = CellType(counterparts[id(cell.cell_contents)])
    made = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made

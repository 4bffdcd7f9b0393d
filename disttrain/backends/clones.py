"""A plain copy of a distributed model's modules, with other tensors for its parameters.

`copy.deepcopy` would fail on a backend's wrappers, or copy its hooks and shards along.

Private: a module's tables of hooks, parameters and children.
"""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends.model_info import ModelInfo
from disttrain.backends.precision import AutocastForward
from disttrain.backends.state_dicts import unwrapped
from disttrain.errors import ConfigurationError


def twin_of(info: ModelInfo, weights: Mapping[str, Tensor]) -> nn.Module:
    twins = {path: object.__new__(kind) for path, kind in info.classes.items()}
    # deepcopy takes what it finds here in place of a copy of its own.
    memo: dict[int, Any] = {id(module): twins[path] for path, module in info.modules.items()}
    memo |= {id(parameter): weights[name] for name, parameter in info.parameters().items()}
    twins_by_id = dict(memo)
    for path, module in info.modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise ConfigurationError(
                f"{path or 'The model'} is TorchScript, which cannot be copied. Pass the plain module."
            )
        prefix = f"{path}." if path else ""
        names = {key: info.aliases.get(prefix + key, prefix + key) for key in info.slots[path]}
        attributes = _own_attributes(info, path)
        for function in [
            *attributes.values(),
            *attributes["_forward_pre_hooks"].values(),
            *attributes["_forward_hooks"].values(),
        ]:
            if isinstance(function, FunctionType) and function.__closure__:
                memo[id(function)] = _with_cells_of(twins_by_id, function)
        vars(twins[path]).update(copy.deepcopy(attributes, memo))
        vars(twins[path])["_parameters"] = {key: weights.get(name) for key, name in names.items()}
        children = module._modules.items()
        vars(twins[path])["_modules"] = {key: None if m is None else memo[id(unwrapped(m))] for key, m in children}
    for twin in twins.values():
        if isinstance(twin, nn.RNNBase):
            twin._init_flat_weights()
    return twins[""]


def _with_cells_of(twins: Mapping[int, Any], function: FunctionType) -> FunctionType:
    """A `lambda x: self.layer(x)` would go on calling the original. What else it closes over stays shared."""
    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError, KeyError):  # The name is not bound yet, or is no part of the model.
            cells[index] = CellType(twins[id(cell.cell_contents)])
    made = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made


def _own_attributes(info: ModelInfo, path: str) -> dict[str, Any]:
    """Without what a backend added, and without the tables that name other tensors or modules."""
    left_out = info.backend_attributes.get(path, set()) | {"_parameters", "_modules", "_compiled_call_impl"}
    left_out |= {"_flat_weights", "_flat_weight_refs", *info.slots[path]}
    attributes = {key: value for key, value in vars(info.modules[path]).items() if key not in left_out}
    for key, value in attributes.items():
        if key in ("_forward_pre_hooks", "_forward_hooks"):
            attributes[key] = OrderedDict(item for item in value.items() if item[0] not in info.backend_hooks)
        elif key.startswith(("_state_dict_", "_load_state_dict_", "_backward_")) and isinstance(value, dict):
            attributes[key] = OrderedDict()
        elif key == "forward" and isinstance(value, AutocastForward):
            attributes[key] = value.__wrapped__
        elif isinstance(value, Tensor) and not value.is_leaf:
            attributes[key] = value.detach()  # Such as the weight that `weight_norm` computes before each call.
    return attributes

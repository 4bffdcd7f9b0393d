"""Copies of a loss function that can be called without changing the original's state."""

import copy
import functools
import inspect
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset


def copy_of(loss_fn: Any, model: nn.Module | None) -> Any:
    """A deep copy that also covers what functions close over. `model`, and whatever drives it, stays shared."""
    memo: dict[int, Any] = {}
    if model is not None:
        memo = {id(part): part for part in (*model.modules(), *model.parameters(), *model.buffers())}
    with _Limit():
        return _copy(loss_fn, memo)


class _Limit(TorchFunctionMode):
    """Gives up before a large table or a second model in the loss can exhaust the memory."""

    elements_left = 2**25

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in ("__deepcopy__", "clone"):
            self.elements_left -= args[0].numel()
            if self.elements_left < 0:
                raise MemoryError
        return function(*args, **(kwargs or {}))


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, FunctionType):
        return _copy_function(value, memo)
    if isinstance(value, MethodType):
        return MethodType(_copy(value.__func__, memo), _copy(value.__self__, memo))
    if isinstance(value, functools.partial):
        keywords = {name: _copy(item, memo) for name, item in value.keywords.items()}
        arguments = [_copy(item, memo) for item in value.args]
        return functools.partial(_copy(value.func, memo), *arguments, **keywords)
    if isinstance(value, (ModuleType, type, Dataset, DataLoader)) or type(value).__module__.startswith(
        ("disttrain.", "accelerate.")
    ):
        return value
    for holder in value.modules() if isinstance(value, nn.Module) else [value]:
        # deepcopy would share the functions that an object holds, and with them their state.
        for member in getattr(holder, "__dict__", {}).values():
            if isinstance(member, FunctionType):
                _copy(member, memo)
    if isinstance(value, nn.Module):
        memo |= {id(weight): weight for weight in value.parameters() if _is_part_of_a_frozen_network(weight)}
    return copy.deepcopy(value, memo)


def _is_part_of_a_frozen_network(weight: nn.Parameter) -> bool:
    """Such as that of a perceptual loss, which is not worth the memory of a copy."""
    return not weight.requires_grad and weight.numel() > 2**16


def _copy_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    names = dict(function.__globals__)
    originals = function.__closure__ or ()
    cells = tuple(CellType() for _ in originals)
    twin = memo[id(function)] = FunctionType(function.__code__, names, function.__name__, None, cells)
    for cell, original in zip(cells, originals, strict=True):
        with suppress(ValueError):  # The name is not bound yet.
            cell.cell_contents = _copy(original.cell_contents, memo)
    for name, value in inspect.getclosurevars(function).globals.items():
        # Functions of other modules are libraries, which keep no state for one caller.
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__:
            names[name] = _copy(value, memo)
    twin.__defaults__ = tuple(_copy(item, memo) for item in function.__defaults__ or ())
    twin.__kwdefaults__ = {name: _copy(item, memo) for name, item in (function.__kwdefaults__ or {}).items()}
    vars(twin).update({name: _copy(item, memo) for name, item in vars(function).items()})
    return twin

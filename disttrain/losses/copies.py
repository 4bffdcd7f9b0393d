"""Copies of a loss function that can be called without changing the original's state."""

import copy
import gc
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from disttrain import nested
from disttrain.shards.lazy import StandIn

# Past either limit, a large table or a second model in the loss could exhaust the memory.
_MOST_ELEMENTS = 2**25
_MOST_OBJECTS = 100_000
# A loss may refer to these, but they are no part of its state.
_SHARED = (ModuleType, type, CodeType, BuiltinFunctionType, property, weakref.ref, Dataset, DataLoader, Optimizer)
_SHARED_PACKAGES = ("disttrain.", "accelerate.", "logging")


def copy_of(loss_fn: Any, model: nn.Module | None) -> Any:
    """A deep copy that also covers what functions close over. `model`, and whatever drives it, stays shared."""
    # deepcopy takes what it finds here in place of a copy of its own.
    memo: dict[int, Any] = {}
    if model is not None:
        memo = {id(part): part for part in (*model.modules(), *model.parameters(), *model.buffers())}
    functions, methods = _survey(loss_fn, memo)
    for method in methods:
        # deepcopy would share the function behind it.
        function = memo.get(id(method.__func__), method.__func__)
        memo[id(method)] = MethodType(function, copy.deepcopy(method.__self__, memo))
    for function in functions:
        _fill_in(memo[id(function)], function, memo)
    return copy.deepcopy(loss_fn, memo)


def _survey(root: Any, memo: dict[int, Any]) -> tuple[list[FunctionType], list[MethodType]]:
    """Put in `memo` all that deepcopy would get wrong or fail on. Returns the functions and methods that it met."""
    waiting, seen, elements = [root], {}, 0
    while waiting:
        value = waiting.pop()
        if id(value) in memo or id(value) in seen or isinstance(value, nested.SCALARS):
            continue
        seen[id(value)] = value
        if _is_shared(value):
            memo[id(value)] = value
        elif isinstance(value, np.ndarray):
            elements += value.size
        elif isinstance(value, Tensor):
            elements += value.numel()
            if not value.is_leaf and elements <= _MOST_ELEMENTS:
                memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType):
            cells = tuple(CellType() for _ in value.__closure__ or ())
            memo[id(value)] = FunctionType(value.__code__, dict(value.__globals__), value.__name__, None, cells)
            waiting += _reached_by(value)
        elif _can_be_copied(value):
            waiting += gc.get_referents(value)
        else:
            # A file or a generator cannot be copied. A loss that uses this stand-in raises, and so is not probed.
            memo[id(value)] = object()
        if elements > _MOST_ELEMENTS or len(seen) > _MOST_OBJECTS:
            raise MemoryError("The loss holds too much to be copied.")
    functions = [value for value in seen.values() if isinstance(value, FunctionType) and not _is_shared(value)]
    return functions, [value for value in seen.values() if isinstance(value, MethodType)]


def _is_shared(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return str(value.__module__).startswith(("torch.nn.functional", *_SHARED_PACKAGES))
    if isinstance(value, nn.Parameter):
        # A frozen network, such as that of a perceptual loss, is not worth the memory of a copy.
        return isinstance(value, StandIn) or (not value.requires_grad and value.numel() > 2**16)
    return isinstance(value, _SHARED) or type(value).__module__.startswith(_SHARED_PACKAGES)


def _can_be_copied(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict, set, MethodType)) or hasattr(type(value), "__deepcopy__"):
        return True
    if hasattr(type(value), "__del__"):
        return False  # The copy would release what the original still uses.
    try:
        value.__reduce_ex__(4)
    except Exception:
        return False
    return True


def _own_globals(function: FunctionType) -> dict[str, Any]:
    """Those that it names. Functions of other modules are libraries, which keep no state for one caller."""
    named = inspect.getclosurevars(function).globals
    return {
        name: value
        for name, value in named.items()
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__
    }


def _reached_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The name is not bound yet.
            yield cell.cell_contents
    yield from _own_globals(function).values()
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))


def _fill_in(twin: FunctionType, function: FunctionType, memo: dict[int, Any]) -> None:
    for cell, original in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        with suppress(ValueError):
            cell.cell_contents = copy.deepcopy(original.cell_contents, memo)
    for name, value in _own_globals(function).items():
        twin.__globals__[name] = copy.deepcopy(value, memo)
    twin.__defaults__ = copy.deepcopy(function.__defaults__, memo)
    twin.__kwdefaults__ = copy.deepcopy(function.__kwdefaults__, memo)
    vars(twin).update(copy.deepcopy(vars(function), memo))

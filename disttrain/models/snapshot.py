"""Puts back what a forward pass or a loss changes beside the gradients: buffers, counters, queues and generators."""

import copy
import functools
import operator
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from disttrain import nested
from disttrain.compat import torch_internals
from disttrain.compat.torch_internals import power_iteration_vectors
from disttrain.models.running_statistics import keeps_statistics

MODULE_TABLES = frozenset(vars(nn.Module()))
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Past these, a table is taken for constant, and a list for a log that only grows.
_MOST_ELEMENTS, _MOST_ITEMS, _DEEPEST = 2**26, 1024, 6


class Holder(NamedTuple):
    """Something that can change in place. Of a dict, only `keys` count if there are any, and never `ignored`."""

    value: Any
    name: str
    keys: tuple[str, ...] | None = None
    ignored: Collection[str] = ()
    # Whether it is a module's table of buffers or one of those, but no running statistic, which the ranks merge.
    is_buffer: bool = False


def holders_in_model(modules: Iterable[tuple[str, nn.Module]]) -> list[Holder]:
    """Find a model's state. Objects of other classes on a module may be a backend's, and are not looked into."""
    search = _Search(packages=())
    for name, module in modules:
        search.visit(module, name or "the model", 1, with_children=False)
    return search.found


def holders_in_loss(loss_fn: Any, model: nn.Module | None) -> list[Holder]:
    """Find a loss's state. That of a script's function is what it closes over, and the globals that it names."""
    inner = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
    search = _Search(packages=("__main__", str(getattr(inner, "__module__", "")).partition(".")[0]))
    if model is not None:
        search.seen.update(map(id, (*model.modules(), *model.buffers())))
    search.visit(loss_fn, "loss_fn", 0)
    return search.found


class _Search:
    def __init__(self, packages: Collection[str]) -> None:
        self.found: list[Holder] = []
        self.seen: set[int] = set()
        self._packages, self._elements = set(packages) - {"torch", "builtins", "disttrain"}, 0

    def visit(self, value: Any, name: str, depth: int, with_children: bool = True) -> None:
        if isinstance(value, nested.SCALARS) or id(value) in self.seen or depth > _DEEPEST:
            return
        self.seen.add(id(value))
        for inner_name, inner in self._inside(value, name):
            self.visit(inner, inner_name, depth + 1, with_children)
        if isinstance(value, nn.Module) and with_children:
            for path, child in value.named_children():
                self.visit(child, f"{name}.{path}", depth)

    def _inside(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if type(value) is Tensor or isinstance(value, np.ndarray):
            size = value.numel() if isinstance(value, Tensor) else value.size
            is_plain = not isinstance(value, Tensor) or (value.layout == torch.strided and not value.requires_grad)
            if is_plain and self._elements + size <= _MOST_ELEMENTS:
                self._elements += size
                self.found.append(Holder(value, name))
        elif isinstance(value, _GENERATORS):
            self.found.append(Holder(value, name))
        elif isinstance(value, (list, deque, set, dict, tuple)):
            if not isinstance(value, tuple) and (isinstance(value, list) or len(value) <= _MOST_ITEMS):
                self.found.append(Holder(value, name))
            if len(value) <= _MOST_ITEMS:
                yield from ((name, item) for item in list(value.values() if isinstance(value, dict) else value))
        elif isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            # FSDP1 puts views of its parameters among the attributes while it runs.
            ignored = MODULE_TABLES | torch_internals.parameter_table(value).keys()
            counts = not (keeps_statistics(value) or power_iteration_vectors(value))
            self.found += [
                Holder(vars(value), name, ignored=ignored),
                Holder(torch_internals.buffer_table(value), name, is_buffer=counts),
            ]
            # A flag may record that a first call has added hooks, as in Transformers.
            self.found += [
                Holder(torch_internals.forward_pre_hooks(value), name),
                Holder(torch_internals.forward_hooks(value), name),
            ]
            for key, buffer in torch_internals.buffer_table(value).items():
                before = len(self.found)
                self.visit(buffer, f"{name}.{key}", 0)
                self.found[before:] = [holder._replace(is_buffer=counts) for holder in self.found[before:]]
            yield from ((f"{name}.{key}", item) for key, item in list(vars(value).items()) if key not in ignored)
        elif isinstance(value, functools.partial):
            yield from ((name, item) for item in (value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            yield from ((name, item) for item in (value.__self__, value.__func__))
        elif isinstance(value, FunctionType):
            # A library's decorator takes the module's name from what it wraps, but has its own globals.
            if str(value.__globals__.get("__name__")).partition(".")[0] in self._packages:
                yield from self._inside_a_function(value)
            else:
                yield name, getattr(value, "__wrapped__", None)
        elif self._is_a_record(value):
            self.found.append(Holder(vars(value), name))
            yield from ((f"{name}.{key}", item) for key, item in list(vars(value).items()))

    def _is_a_record(self, value: Any) -> bool:
        is_open = self._is_from_the_script(type(value)) or (isinstance(value, SimpleNamespace) and bool(self._packages))
        return is_open and isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, Dataset)

    def _is_from_the_script(self, value: Any) -> bool:
        return str(value.__module__).partition(".")[0] in self._packages

    def _inside_a_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The name is not bound yet.
                yield name, cell.cell_contents
                self.found.append(Holder(cell, name))
        named = tuple(name for name in function.__code__.co_names if name in function.__globals__)
        self.found += [Holder(function.__globals__, "a global", named), Holder(vars(function), function.__name__)]
        yield from ((name, function.__globals__[name]) for name in named)
        yield from ((function.__name__, item) for item in (function.__defaults__, *vars(function).values()))


class Snapshot:
    """Copies of what the holders hold now."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._copies = [(holder, _copy_of(holder)) for holder in holders]

    def changed(self) -> list[Holder]:
        """The holders that have changed. This reads nothing from a device."""
        return [holder for holder, then in self._copies if _differs(holder, then)]

    def restore(self) -> None:
        for number, (holder, then) in enumerate(self._copies):
            if _differs(holder, then) or isinstance(holder.value, Tensor):
                _put_back(holder, then)
                if isinstance(holder.value, Tensor):
                    self._copies[number] = holder, (then[0], _version_of(holder.value))


class Originals:
    """Copies of the tensors in a value, to stand for those that are then written to. The tensors stay as they are."""

    def __init__(self, value: Any) -> None:
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        nested.map_tensors(self._copy, value)

    def _copy(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor:
            self._copies[id(tensor)] = tensor, _version_of(tensor), tensor.detach().clone()
        return tensor

    def keep_the_written(self) -> None:
        self._copies = {key: found for key, found in self._copies.items() if _version_of(found[0]) != found[1]}

    def in_place_of(self, value: Any) -> Any:
        if not self._copies:
            return value
        return nested.map_tensors(lambda t: self._copies[id(t)][2] if id(t) in self._copies else t, value)


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_internals.version_of(tensor)


def _entries(holder: Holder) -> dict[Any, Any]:
    if holder.keys is not None:
        return {key: holder.value[key] for key in holder.keys if key in holder.value}
    return {key: item for key, item in holder.value.items() if key not in holder.ignored}


def _copy_of(holder: Holder) -> Any:
    value = holder.value
    if isinstance(value, Tensor):
        return value.detach().clone(), _version_of(value)
    if isinstance(value, dict):
        return _entries(holder)
    if isinstance(value, CellType):
        return value.cell_contents
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return len(value) if isinstance(value, list) and len(value) > _MOST_ITEMS else copy.copy(value)


def _differs(holder: Holder, then: Any) -> bool:
    value = holder.value
    if isinstance(value, Tensor):
        if _version_of(value) != then[1] or value.shape != then[0].shape:
            return True
        return value.is_cpu and not (torch.equal(value, then[0]) or torch.allclose(value, then[0], 0, 0, True))
    if isinstance(value, dict):
        now = _entries(holder)
        return now.keys() != then.keys() or any(now[key] is not item for key, item in then.items())
    if isinstance(value, CellType):
        return value.cell_contents is not then
    if isinstance(value, torch.Generator):
        return not torch.equal(value.get_state(), then)
    if isinstance(value, _GENERATORS):
        with np.printoptions(threshold=10**4):
            return repr(_copy_of(holder)) != repr(then)
    if isinstance(value, np.ndarray):
        return value.tobytes() != then.tobytes()
    if isinstance(then, int):
        return len(value) != then
    return len(value) != len(then) or (
        value != then if isinstance(value, set) else any(map(operator.is_not, value, then))
    )


def _put_back(holder: Holder, then: Any) -> None:
    value = holder.value
    if isinstance(value, Tensor):
        if value.shape != then[0].shape:
            value.data = then[0].clone()
        elif 0 not in value.stride() and not value.is_inference():
            # Through `.data`, so that a graph which has saved this tensor stays valid.
            value.data.copy_(then[0])
    elif isinstance(value, dict):
        for key in _entries(holder).keys() - then.keys():
            del value[key]
        value.update(then)
    elif isinstance(value, CellType):
        value.cell_contents = then
    elif isinstance(value, (torch.Generator, np.random.RandomState)):
        value.set_state(then)
    elif isinstance(value, random.Random):
        value.setstate(then)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = then
    elif isinstance(value, np.ndarray):
        value[...] = then
    elif isinstance(then, int):
        del value[then:]
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(then)

"""Walks, copies and checksums batches and outputs: containers, dataclasses and users' own objects, at any depth."""

import copy
import dataclasses
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

SCALARS = (str, bytes, int, float, complex, np.generic, type(None))
# A batch may refer to these, but they are no part of it.
_CLOSED = (*SCALARS, Tensor, np.ndarray, nn.Module, Dataset, ModuleType, Enum, type)
CONTAINERS = (tuple, list, Mapping)
# Objects that refer to each other, such as the nodes of a graph, could lead anywhere.
DEEPEST_OBJECT = 6
# What a function passed to `rebuild` returns for an item whose members it wants to see.
DESCEND = object()


def attributes(value: Any) -> dict[str, Any] | None:
    """Return what an object holds, by name, or None for one that is not looked into."""
    if isinstance(value, _CLOSED):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if callable(value) and not _moves_itself(value):
        return None
    # The default state is the instance's dict, or that and its slots.
    try:
        state: Any = object.__getstate__(value)
    except TypeError:  # An extension type, which keeps its state in C.
        return None
    if isinstance(state, tuple):
        return (state[0] or {}) | state[1]
    return state


def parts(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container or an object holds, by index, key or name, or None for a leaf."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else attributes(value)


def members(value: Any) -> list[Any] | None:
    """Return the values of `parts`."""
    if isinstance(value, (tuple, list)):
        return list(value)
    held = parts(value)
    return None if held is None else list(held.values())


def with_members(value: Any, new: list[Any]) -> Any:
    """Return a copy of `value` that holds `new` in place of its `members`."""
    if isinstance(value, (tuple, list)):
        return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in zip(value, new, strict=True):
            mapped[key] = item
        return mapped
    held = attributes(value) or {}
    changed = {name: item for name, item in zip(held, new, strict=True) if item is not held[name]}
    if not changed and not dataclasses.is_dataclass(value):
        return value  # It may be something that cannot be copied, such as a lock.
    record = copy.copy(value)
    for name, item in changed.items():
        object.__setattr__(record, name, item)
    return record


def is_visited_once(value: Any, depth: int) -> bool:
    """Whether a walk must remember `value`, since objects may refer to each other or share one list.

    `depth` counts the objects around `value`.
    """
    return not isinstance(value, CONTAINERS) or (depth > 0 and isinstance(value, (list, dict)))


def leaves(value: Any, in_objects: bool = False) -> Iterator[Any]:
    """Walk containers and dataclasses, and other objects too if `in_objects`."""
    return _leaves(value, in_objects, 0, set())


def _leaves(value: Any, in_objects: bool, depth: int, seen: set[int]) -> Iterator[Any]:
    is_object = not isinstance(value, CONTAINERS)
    stays_closed = is_object and (depth == DEEPEST_OBJECT or not (in_objects or dataclasses.is_dataclass(value)))
    if id(value) in seen:
        return
    if stays_closed or (held := members(value)) is None:
        yield value
    else:
        if is_visited_once(value, depth):
            seen.add(id(value))
        if is_object:
            depth += 1
        for item in held:
            yield from _leaves(item, in_objects, depth, seen)


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        return iter((value,))
    return (leaf for leaf in leaves(value, in_objects=True) if isinstance(leaf, Tensor))


def first_tensor(value: Any) -> Tensor | None:
    first = value[0] if type(value) is tuple and value else value
    return first if isinstance(first, Tensor) else next(tensors(value), None)


def rebuild(convert: Callable[[Any], Any], value: Any) -> Any:
    """Replace `value` by `convert(value)`, or by a copy whose members are rebuilt in turn."""
    return _rebuild(convert, value, 0, {})


def _rebuild(convert: Callable[[Any], Any], value: Any, depth: int, visited: dict[int, Any]) -> Any:
    if (converted := convert(value)) is not DESCEND:
        return converted
    if not is_visited_once(value, depth):
        return _rebuild_members(convert, value, depth, visited)
    if id(value) not in visited and (depth < DEEPEST_OBJECT or isinstance(value, CONTAINERS)):
        visited[id(value)] = value  # It is noted first, since it may refer to itself.
        visited[id(value)] = _rebuild_members(convert, value, depth, visited)
    return visited.get(id(value), value)


def _rebuild_members(convert: Callable[[Any], Any], value: Any, depth: int, visited: dict[int, Any]) -> Any:
    if isinstance(value, PackedSequence):
        # Its batch sizes must stay on the host.
        data, *orders = _rebuild(convert, (value.data, value.sorted_indices, value.unsorted_indices), depth, visited)
        return PackedSequence(data, value.batch_sizes, *orders)
    is_container, before = isinstance(value, CONTAINERS), members(value) or []
    if not before and not is_container:
        return value
    after = [_rebuild(convert, item, depth if is_container else depth + 1, visited) for item in before]
    if is_container and depth and all(map(operator.is_, after, before)):
        return value  # An object without tensors is never copied.
    return with_members(value, after)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of `value` with `function` applied to each tensor.

    Of other objects than containers, only those that are evidently made of tensors are copied. A model's cache of
    keys and values, for one, is too large to convert for nothing.
    """

    def convert(item: Any) -> Any:
        if isinstance(item, Tensor):
            return function(item)
        is_record = dataclasses.is_dataclass(item) or isinstance(item, (SimpleNamespace, Distribution))
        if is_record or isinstance(item, CONTAINERS) or _moves_itself(item):
            return DESCEND
        return item

    return rebuild(convert, value)


def map_all_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """As `map_tensors`, but inside any object."""
    return rebuild(lambda item: function(item) if isinstance(item, Tensor) else DESCEND, value)


def instances(kinds: type | tuple[type, ...], value: Any) -> list[Any]:
    """Return the items of these kinds, in the order in which `rebuild` meets them."""
    found = []

    def note(item: Any) -> Any:
        if not isinstance(item, kinds):
            return DESCEND
        found.append(item)
        return item

    rebuild(note, value)
    return found


def all_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in the order in which `map_all_tensors` meets them."""
    return instances(Tensor, value)


def to_device(value: Any, device: torch.device) -> Any:
    if type(value) is Tensor and value.device == device:
        return value

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            # A copy to the host must block: its result is read at once.
            return item.to(device, non_blocking=device.type != "cpu")
        if not _moves_itself(item):
            return DESCEND
        # Many `to` methods work in place, and the original must stay on the host.
        own = copy.copy(item)
        moved = own.to(device)
        return own if moved is None else moved

    return rebuild(move, value)


def detached(value: Any) -> Any:
    # The usual outputs skip the general walk, which would cost a small model a tenth of its evaluation.
    if type(value) is Tensor:
        return value.detach()
    return tuple(map(detached, value)) if type(value) is tuple else map_tensors(Tensor.detach, value)


def fingerprint(value: Any) -> int:
    """Return a checksum of a batch that is equal across processes."""
    checksum = 0
    for leaf in leaves(value):
        inside = [item for item in leaves(leaf, in_objects=True) if isinstance(item, (Tensor, np.ndarray))]
        if not inside:
            # Private attributes, and any beside an object's tensors, may be this process's own, such as a cached hash.
            public = [item for name, item in (attributes(leaf) or {}).items() if not name.startswith("_")]
            inside = [leaf, *leaves(public)]
        for item in inside:
            checksum = _add_to_checksum(item, checksum)
    return checksum


def _add_to_checksum(leaf: Any, checksum: int) -> int:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return zlib.crc32(str(fingerprint(leaf.unbind())).encode(), checksum)
    if isinstance(leaf, Tensor) and leaf.numel():
        # A copy, since one element of a column passes for contiguous, and has no view as bytes.
        dense = leaf.detach().to_dense().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return zlib.crc32(dense.view(torch.uint8).numpy().data, checksum)
    if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype != object:
        return zlib.crc32(leaf.tobytes(), checksum)
    if isinstance(leaf, (str, bytes, int, float)):
        return zlib.crc32(repr(leaf).encode(), checksum)
    return checksum


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None)) and not isinstance(value, nn.Module)


def elements(value: Any) -> int:
    """The number of elements in all tensors of `value`."""
    return sum(tensor.numel() for tensor in tensors(value))

"""Tensors inside batches and outputs: tuples, lists, mappings and dataclasses, at any depth."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):
        # Its batch sizes must stay on the host.
        parts = (value.sorted_indices, value.unsorted_indices)
        return PackedSequence(function(value.data), value.batch_sizes, *map_tensors(function, parts))
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(function, getattr(value, field.name)))
        return record
    return value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def to_device(value: Any, device: torch.device) -> Any:
    # A copy to the host must block: its result is read at once.
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"), value)


def detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def sample_count(value: Any) -> int:
    """The length of the first tensor or array in a batch; without one, of the first list."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.ndim else 1
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return len(value)
    for leaf in leaves(value):
        if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim:
            return len(leaf)
    while isinstance(value, (tuple, Mapping)) and len(value):
        value = value[0] if isinstance(value, tuple) else next(iter(value.values()))
    return len(value) if isinstance(value, list) else 1


def fingerprint(value: Any) -> int:
    """A checksum of a batch that is equal across processes. Objects of unknown types are left out."""
    checksum = 0
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            # A copy, since one element of a column passes for contiguous, and has no view as bytes.
            dense = leaf.detach().to_dense().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(dense.view(torch.uint8).numpy().data, checksum) if len(dense) else checksum
        elif isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, (str, bytes, int, float)):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum

"""Taking any batch apart, and putting it together again. It assumes nothing about where the samples are."""

import copy
import io
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from disttrain import nested

# An object may refer back to its owner, so a walk needs an end.
DEEPEST = 8


def parts(value: Any) -> dict[Any, Any]:
    """A container's items or an object's attributes, by key. Empty for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (Tensor, np.ndarray, ModuleType)) or callable(value):
        return {}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return found | getattr(value, "__dict__", {})


def with_parts(value: Any, new: dict[Any, Any]) -> Any:
    """A copy of `value` with other `parts`."""
    if isinstance(value, (tuple, list)):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return new
    changed = copy.copy(value)
    for key, part in new.items():
        if isinstance(value, MutableMapping):
            changed[key] = part
        else:
            object.__setattr__(changed, key, part)
    return changed


def is_graph_batch(value: Any) -> bool:
    """Whether it is PyTorch Geometric's `Batch`, which disttrain does not import."""
    return hasattr(type(value), "to_data_list") and hasattr(type(value), "from_data_list")


def lengths(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], int]:
    """The length of every axis and every list in a batch, by where it is."""
    if isinstance(value, (Tensor, np.ndarray)):
        return {(*path, "axis", axis): length for axis, length in enumerate(value.shape)}
    if isinstance(value, PackedSequence):
        return {path: int(value.batch_sizes[0])}
    if is_graph_batch(value):
        return {path: value.num_graphs}
    found: dict[tuple[Any, ...], int] = {}
    for key, part in _parts_within_reach(value, len(path)).items():
        found |= lengths(part, (*path, key))
    if isinstance(value, (tuple, list)) and not hasattr(value, "_fields"):
        found[path] = len(value)
    return found


def tensors(value: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for part in _parts_within_reach(value, depth).values():
        yield from tensors(part, depth + 1)


def _parts_within_reach(value: Any, depth: int) -> dict[Any, Any]:
    return parts(value) if depth < DEEPEST else {}


def frozen(value: Any) -> bytes:
    """A pickle, for a copy that no collate function or model can write to."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def copied(value: Any) -> Any:
    try:
        return pickle.loads(frozen(value))
    except Exception:  # An object's own __reduce__ may raise anything.
        return nested.map_tensors(Tensor.clone, value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.requires_grad:
            return NotImplemented
        # As torch pickles it, a row of a table would take the whole table with it. NumPy is also much faster.
        with suppress(TypeError, RuntimeError):
            return torch.from_numpy, (value.numpy().copy(),)
        return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)

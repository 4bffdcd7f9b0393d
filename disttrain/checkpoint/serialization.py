"""Encodes state as JSON, decodes it with the same types, and compares it. Decoding builds only the types named here."""

import math
import numbers
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from disttrain.errors import CheckpointError
from disttrain.wording import is_keyword, shown

# Stands for a string that may be a secret, and so is neither stored nor compared.
TEXT = "a text"
_TYPE = "$type"
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    """Return a copy that JSON can hold. Arrays go into `tensors`. `where` names the value in an error."""
    kind = type(value)

    def items() -> list[Any]:
        return [encode(item, f"{where}[{index}]", tensors) for index, item in enumerate(value)]

    def pairs() -> list[Any]:
        return [[encode(key, where, tensors), encode(v, f"{where}[{key!r}]", tensors)] for key, v in value.items()]

    def stored(tensor: Tensor) -> str:
        key = f"state/{len(tensors)}"
        tensors[key] = tensor
        return key

    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return items()
    if kind is dict and all(type(key) is str and key != _TYPE for key in value):
        return dict(pairs())
    if kind in _SEQUENCES.values():
        return {_TYPE: kind.__name__, "items": items()}
    if kind in _MAPPINGS.values():
        return {_TYPE: kind.__name__, "items": pairs()}
    if kind is deque:
        return {_TYPE: "deque", "items": items(), "maxlen": value.maxlen}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {_TYPE: "defaultdict", "items": pairs(), "factory": value.default_factory.__name__}
    if kind is bytes:
        return {_TYPE: "bytes", "hex": value.hex()}
    if kind in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        entry = {_TYPE: "tensor", "on_device": not value.is_cpu}
        if value.ndim == 0 and not value.is_complex():
            return entry | {"dtype": str(value.dtype), "value": value.item()}
        return entry | {"key": stored(value.detach())}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = list(value.shape) if kind is np.ndarray else None
        return {_TYPE: "numpy", "dtype": value.dtype.str, "shape": shape, "key": stored(raw)}
    raise CheckpointError(
        f"{where} is a {kind.__name__}, but a checkpoint holds only data: numbers, strings, bytes, tensors, NumPy "
        "arrays, and built-in containers of them. Convert it in state_dict(), and back in load_state_dict()."
    )


def decode(value: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors, device) for item in value]
    if not isinstance(value, dict):
        return value
    if _TYPE not in value:
        return {key: decode(item, tensors, device) for key, item in value.items()}
    kind, items = value[_TYPE], decode(value.get("items"), tensors, device)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(items))
    if kind == "deque":
        return deque(items, value["maxlen"])
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[value["factory"]], items)
    if kind == "bytes":
        return bytes.fromhex(value["hex"])
    if kind == "tensor":
        tensor = (
            tensors[value["key"]] if "key" in value else torch.tensor(value["value"], dtype=_DTYPES[value["dtype"]])
        )
        return tensor.to(device) if value["on_device"] else tensor
    if kind == "numpy":
        # frombuffer refuses object arrays.
        flat = np.frombuffer(bytearray(tensors[value["key"]].numpy()), np.dtype(value["dtype"]))
        return flat[0] if value["shape"] is None else flat.reshape(value["shape"])
    raise CheckpointError(f"The checkpoint holds a value of the unknown type {kind!r}.")


def is_serializable(value: Any) -> bool:
    try:
        encode(value, "", {})
    except CheckpointError:
        return False
    return True


class Difference(NamedTuple):
    path: str
    stored: Any
    own: Any

    def __str__(self) -> str:
        there, here = (self._shown(value) for value in (self.stored, self.own))
        return f"{self.path} differs" if there == here else f"{self.path} is {there} there and {here} here"

    def _shown(self, value: Any) -> str:
        is_name = self.path.endswith(("class", "function", "members", "_fn", "_transform"))
        return TEXT if isinstance(value, str) and not is_name and not is_keyword(value) else shown(value)


def differences(stored: Any, own: Any, path: str = "", exact: bool = False) -> Iterator[Difference]:
    """Find where a stored state differs from this script's.

    Fields that only one side has are ignored, and so is rounding unless `exact`, since both vary by version.
    """
    stored, own = (value.tolist() if hasattr(value, "tolist") else value for value in (stored, own))
    if isinstance(stored, Mapping) and isinstance(own, Mapping) and all(isinstance(k, str) for k in [*stored, *own]):
        for key in stored:
            if key in own:
                yield from differences(stored[key], own[key], f"{path}.{key}" if path else key, exact)
    elif isinstance(stored, (list, tuple)) and isinstance(own, (list, tuple)) and len(stored) == len(own):
        for index, (first, second) in enumerate(zip(stored, own, strict=True)):
            yield from differences(first, second, f"{path}[{index}]", exact)
    elif isinstance(stored, numbers.Real) and isinstance(own, numbers.Real):
        if not _close(stored, own, 0.0 if exact else 1e-6):
            yield Difference(path, stored, own)
    elif isinstance(own, str) and own == TEXT:
        return
    elif not callable(own) and stored != own:
        yield Difference(path, stored, own)


def _close(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * 1e-9) or (
        math.isnan(first) and math.isnan(second)
    )

"""Notices that a script wrote to a tensor, without reading its values.

Private: autograd counts in-place writes in `_version`. A write through `.data` escapes that count, so a watched
tensor becomes an instance of a subclass that remembers what `.data` gave out. Nothing else about it changes.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


@dataclass
class Watch:
    version: int
    aliases: list[Tensor] = field(default_factory=list)
    written_through_data: bool = False
    # The script may keep what `.data` gave it, and write to that at any time.
    has_aliases: bool = False
    gradient_read: bool = False

    def was_written(self, tensor: Tensor) -> bool:
        self.drop_aliases()
        return self.written_through_data or tensor._version != self.version

    def drop_aliases(self) -> None:
        self.written_through_data |= any(not alias.is_inference() and alias._version for alias in self.aliases)
        self.aliases.clear()

    def reset(self, tensor: Tensor) -> None:
        self.version, self.written_through_data = tensor._version, False
        self.aliases.clear()


_watches = WeakTensorKeyDictionary()


def _watch_if_from_script(tensor: Tensor) -> Watch | None:
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return None if caller.startswith(("deepspeed.", "disttrain.")) else _watches.get(tensor)


def _get_data(tensor: Tensor) -> Tensor:
    alias: Tensor = _DATA.__get__(tensor)
    if found := _watch_if_from_script(tensor):
        found.aliases.append(alias)
        found.has_aliases = True
    return alias


def _set_data(tensor: Tensor, value: Tensor) -> None:
    # `model.to(device)` assigns each parameter to itself.
    if (found := _watch_if_from_script(tensor)) and value is not tensor:
        found.written_through_data = True
    elif found := _watches.get(tensor):
        found.drop_aliases()  # They would keep the memory that ZeRO-3 is freeing.
    _DATA.__set__(tensor, value)


def _get_grad(tensor: Tensor) -> Any:
    if found := _watch_if_from_script(tensor):
        found.gradient_read = True
    return _GRAD.__get__(tensor)


class WatchedParameter(nn.Parameter):
    data = property(_get_data, _set_data)
    grad = property(_get_grad, _GRAD.__set__, _GRAD.__delete__)


class WatchedTensor(Tensor):
    # Private: as for nn.Parameter, results are plain tensors.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(_get_data, _set_data)


def watch(tensor: Tensor) -> Watch:
    """Start afresh. Of another subclass, only the writes that autograd counts are seen."""
    if type(tensor) is nn.Parameter:
        tensor.__class__ = WatchedParameter
    elif type(tensor) is Tensor:
        tensor.__class__ = WatchedTensor
    found = _watches[tensor] = Watch(tensor._version)
    return found

"""Tensors that are on the wrong side once the trainer has moved a batch to its device.

A script that runs on the CPU never says where a tensor belongs. Its loss may keep class weights on the host, and its
batch may hold lengths that torch takes only there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from disttrain.nested import leaves, map_tensors


class MovingOperands(TorchFunctionMode):
    """Repeats an operation that fails on a mix of host and device tensors, with all of them on the device.

    Moving them beforehand would break the operations that want some on the host, such as `ctc_loss`.
    """

    # Over all instances, since an outer one may move what an inner one was to notice.
    moves = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError):
            if (moved := _moved(function, args, kwargs)) is None:
                raise
        MovingOperands.moves += 1
        return function(*moved[0], **moved[1])


def _moved(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    devices = {leaf.device for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)}
    device = next((found for found in devices if found.type != "cpu"), None)
    name = getattr(function, "__name__", "")
    if device is not None and name in ("numpy", "__array__"):
        return (args[0].cpu(), *args[1:]), kwargs
    if device is None or len(devices) != 2:
        return None
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    written = kwargs.get("out", args[0] if in_place else None)
    if any(isinstance(leaf, Tensor) and leaf.is_cpu for leaf in leaves(written)):
        return None  # The result would go to a copy, and be lost.
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), (args, kwargs))


class HostOperands:
    """Looks at every operation of a function's first call, and at later ones only if that needed it."""

    def __init__(self) -> None:
        self._needs_no_help: Any = None

    @contextmanager
    def moved_for(self, function: Any) -> Iterator[None]:
        if function is self._needs_no_help:
            yield
            return
        before = MovingOperands.moves
        with MovingOperands():
            yield
        if MovingOperands.moves == before:
            self._needs_no_help = function

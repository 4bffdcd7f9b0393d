"""The operations that would have filled a tensor, and their replay."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from disttrain.compat.torch_internals import tree_leaves, tree_map_only
from disttrain.runtime import rng

_HOST = torch.device("cpu")
# A clone may lie on the way, as when peft copies resized embeddings for `modules_to_save`.
_RESIZING = (torch.ops.aten.clone, torch.ops.aten.copy_, torch.ops.aten.cat, torch.ops.aten.constant_pad_nd)


@dataclass(eq=False)
class Memory:
    """A storage that has not been written to. `last` is the newest of the operations that should have."""

    size_in_bytes: int
    last: RecordedOp | None = field(default=None, repr=False)


@dataclass(frozen=True)
class View:
    """A tensor in such a storage."""

    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, memory: Memory) -> View:
        return cls(memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def covers_its_memory(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize == self.memory.size_in_bytes

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=_HOST).set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Block:
    """One use of `empty_weights`."""

    torch_seed: int = field(default_factory=torch.initial_seed)


@dataclass(eq=False)
class Draw:
    """The seed of a random operation."""

    block: Block
    # Its place among the block's draws.
    number: int
    # From torch's generator at the time of the call.
    seed: int
    # Whether a trainer's seed may no longer replace that: the block has seeded torch, or the values are in use.
    is_fixed: bool


@dataclass(eq=False)
class RecordedOp:
    position: int
    function: Callable[..., Any]
    # (args, kwargs), with a `View` for each tensor that has no values yet.
    arguments: Any
    # One per leaf of the result: a `View` for a new tensor, else None.
    results: list[View | None]
    # The last writers of all that it reads.
    needs: list[RecordedOp]
    draw: Draw | None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)


@dataclass(frozen=True)
class Load:
    """Takes the place of the last operation on a tensor that a file holds."""

    view: View
    read: Callable[[], Tensor]


Loads = Mapping[RecordedOp, Load]


def history_of(memory: Memory, loads: Loads) -> list[RecordedOp]:
    """All that leads to the contents of `memory`, in order."""
    found: set[RecordedOp] = set()
    waiting = [] if memory.last is None else [memory.last]
    while waiting:
        if (operation := waiting.pop()) not in found:
            found.add(operation)
            waiting += [] if operation in loads else operation.needs
    return sorted(found, key=lambda operation: operation.position)


def draws_of(memory: Memory, loads: Loads) -> list[Draw]:
    return [step.draw for step in history_of(memory, loads) if step.draw is not None and step not in loads]


def before_resizing(view: View, shape: tuple[int, ...]) -> View | None:
    """The tensor of another `shape` that `view` took its first elements from, as resized embeddings do."""
    memory, stride = view.memory, torch.empty(shape, device="meta").stride()
    for operation in reversed(history_of(view.memory, {})):
        if getattr(operation.function, "overloadpacket", None) not in _RESIZING:
            continue
        operands: list[Any] = [leaf for leaf in tree_leaves(operation.arguments) if isinstance(leaf, (View, Tensor))]
        target = operation.results[0] or operands.pop(0)
        old = operands[0]
        if isinstance(old, View) and target.memory is memory and (target.offset, old.offset) == (0, 0):
            whole = View(old.memory, old.dtype, shape, stride, 0)
            if old.stride == stride and whole.covers_its_memory:
                return whole
            memory = old.memory
    return None


@torch.no_grad()
def replay(memory: Memory, loads: Loads) -> UntypedStorage:
    """The contents of `memory`. A floating-point element that nothing wrote is NaN."""
    storages: dict[Memory, UntypedStorage] = {}

    def tensor_of(view: View) -> Tensor:
        if view.memory not in storages:
            # Bytes of all ones are NaN in every floating-point type.
            filled = torch.full((view.memory.size_in_bytes,), 255, dtype=torch.uint8, device=_HOST)
            storages[view.memory] = filled.untyped_storage()
        return view.on(storages[view.memory])

    with rng.preserved(_HOST):
        for operation in history_of(memory, loads):
            if (load := loads.get(operation)) is not None:
                tensor_of(load.view).copy_(load.read())
                continue
            args, kwargs = tree_map_only(View, tensor_of, operation.arguments)
            if (draw := operation.draw) is not None:
                draw.is_fixed = True
                rng.seed_torch(draw.seed)
            with _default_dtype(operation.default_dtype):
                results = tree_leaves(operation.function(*args, **kwargs))
            for view, result in zip(operation.results, results, strict=True):
                if view is None:
                    continue
                size = result.untyped_storage().nbytes()
                if View.of(result, view.memory) == view and size == view.memory.size_in_bytes:
                    storages[view.memory] = result.untyped_storage()
                else:
                    tensor_of(view).copy_(result)
    return tensor_of(View(memory, torch.uint8, (0,), (1,), 0)).untyped_storage()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

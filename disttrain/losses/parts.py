"""Cutting a prediction and its target into samples, and joining two of them, whatever their types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from disttrain import nested
from disttrain.data.sizes import is_list_of_like_items


class UnknownLayout(Exception):
    """It is not clear where the samples lie."""


@dataclass
class Outputs:
    y_pred: Any
    y: Any
    samples: int

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Outputs":
        y_pred, y = (nested.map_all_tensors(function, value) for value in (self.y_pred, self.y))
        return Outputs(y_pred, y, self.samples)

    def tensors(self) -> list[Tensor]:
        return list(nested.tensors((self.y_pred, self.y)))

    def numel(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors())


@dataclass(frozen=True)
class Layout:
    """One way in which the samples may lie in the outputs."""

    rows: int
    # Where an array has `rows` on several axes, the first of these counts.
    axes: tuple[int, ...]
    lists_are_rows: bool

    def cut(self, outputs: Outputs, start: int, stop: int) -> Outputs:
        def convert(item: Any) -> Any:
            if isinstance(item, PackedSequence):
                return pack_sequence(unpack_sequence(item)[start:stop], enforce_sorted=False)
            if isinstance(item, (Tensor, np.ndarray)):
                return self._cut_array(item, start, stop) if item.ndim else item
            if isinstance(item, torch.Size):
                # A distribution keeps the shape of its batch.
                return (
                    self._cut_array(torch.empty(item, device="meta"), start, stop).shape if self.rows in item else item
                )
            is_rows = is_list_of_like_items(item) and len(item) == self.rows
            if is_rows and (self.lists_are_rows or isinstance(item[0], nested.SCALARS)):
                return item[start:stop]
            return nested.DESCEND

        return Outputs(nested.rebuild(convert, outputs.y_pred), nested.rebuild(convert, outputs.y), stop - start)

    def _cut_array(self, array: Any, start: int, stop: int) -> Any:
        for axis in self.axes:
            if axis < array.ndim and array.shape[axis] == self.rows:
                return array[(*[slice(None)] * axis, slice(start, stop))]
        raise UnknownLayout


def layouts_of(outputs: Outputs) -> Iterator[Layout]:
    """The likeliest first. Several may fit, as when a batch has as many samples as time steps."""
    for axes in ((0, 1), (1, 0)):
        yield Layout(outputs.samples, axes, lists_are_rows=False)
    yield Layout(outputs.samples, (0, 1), lists_are_rows=True)
    if isinstance(outputs.y, Tensor) and outputs.y.ndim > 2 and outputs.y.shape[-1] == outputs.samples:
        yield Layout(outputs.samples, (0, 1, outputs.y.ndim - 1), lists_are_rows=False)
    # There is one row per token or node. Only a plain target is sure to hold no index into the other rows.
    if isinstance(outputs.y, Tensor) and outputs.y.ndim and outputs.samples not in outputs.y.shape[:2]:
        yield Layout(len(outputs.y), (0,), lists_are_rows=False)


def has_a_row_per_sample(outputs: Outputs, lists_are_rows: bool) -> bool:
    """If not, a target may hold indices into the rows of its batch, as edges or boxes do."""

    def without_rows(item: Any) -> Any:
        return None if is_list_of_like_items(item) and len(item) == outputs.samples else nested.DESCEND

    if lists_are_rows:
        outputs = Outputs(outputs.y_pred, nested.rebuild(without_rows, outputs.y), outputs.samples)
    return all(outputs.samples in tensor.shape[:2] for tensor in outputs.tensors() if tensor.ndim)


def joined(first: Outputs, second: Outputs, lists_are_rows: bool, any_axis: bool) -> Outputs:
    """One batch of two. Along the first axis, or with `any_axis` along the first that is as long as the batches."""

    def axis_of(value: Tensor, other: Tensor) -> int:
        lengths = list(zip(value.shape, other.shape, strict=True))
        wanted = first.samples, second.samples
        return lengths.index(wanted) if any_axis and wanted in lengths else 0

    def join(value: Any, other: Any) -> Any:
        if isinstance(value, PackedSequence):
            return pack_sequence([*unpack_sequence(value), *unpack_sequence(other)], enforce_sorted=False)
        if isinstance(value, Tensor):
            return torch.cat([value, other], axis_of(value, other)) if value.ndim else value
        if isinstance(value, np.ndarray):
            return np.concatenate([value, other])
        if isinstance(value, torch.Size):
            return torch.Size([value[0] + other[0], *value[1:]]) if value[:1] == (first.samples,) else value
        is_rows = is_list_of_like_items(value) and (len(value), len(other)) == (first.samples, second.samples)
        if is_rows and (lists_are_rows or isinstance(value[0], nested.SCALARS)):
            return value + other
        if (others := nested.members(other)) is None:
            return value
        partners = iter(others)
        return nested.rebuild(lambda item: nested.DESCEND if item is value else join(item, next(partners)), value)

    return Outputs(join(first.y_pred, second.y_pred), join(first.y, second.y), first.samples + second.samples)

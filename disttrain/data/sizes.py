"""Finds how many samples a batch holds.

A batch's shapes only suggest that: `[a, b]` is two samples or two inputs, and a first axis may be time. So the number
of samples that were collated decides, unless the batch shows that some were dropped or multiplied.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from disttrain import nested
from disttrain.errors import ConfigurationError, require_count
from disttrain.wording import shown

STATE_THE_SIZE = "Pass size_fn=lambda batch: ..., which returns the number of samples in a batch."
# A model rarely has more inputs of one kind than this, so a longer list is taken for one item per sample.
_MOST_INPUTS = 4

Shape = tuple[int, ...]


@dataclass(slots=True)
class Origin:
    """The samples from which a batch was made. It may hold more or fewer."""

    samples: int
    # Of the first tensor in the longest sample, if there is one.
    shape: Shape | None = None
    # torch's own collate function keeps every sample.
    is_stacked: bool = False
    # Of the first tensors of all samples together, to tell how much of the batch is padding.
    elements: int = 0


class Collated(NamedTuple):
    batch: Any
    origin: Origin | None


class Collate:
    """Wraps a collate function to note what it was given, which is the best evidence of a batch's size."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, samples: Any, requested: int | None = None) -> Collated:
        """`requested` is the number of indices. A data set's `__getitems__` may answer them with a finished batch."""
        if self.function is default_collate:
            origin = Origin(len(samples), is_stacked=True)
        elif requested is None or (isinstance(samples, list) and len(samples) == requested):
            shapes = list(filter(None, map(first_shape, samples)))
            origin = Origin(len(samples), max(shapes, default=None), elements=sum(map(math.prod, shapes)))
        else:
            origin = Origin(requested)
        return Collated(self.function(samples), origin)


def origin_of(batch: Any, samples: int) -> Origin:
    """Describe a batch of a known size, from which a function of the user's is about to make another."""
    shape = first_shape(batch)
    if shape is not None and samples in shape[:2]:
        axis = shape.index(samples)
        return Origin(samples, shape[:axis] + shape[axis + 1 :])
    return Origin(samples)


def first_shape(value: Any, depth: int = 4) -> Shape | None:
    """Return the shape of the first array that has an axis. This runs for each sample, so it gives up early."""
    if isinstance(value, (Tensor, np.ndarray)):
        return _shape_of(value) or None
    is_tokens = isinstance(value, list) and value and isinstance(value[0], nested.SCALARS)
    if depth and not is_tokens:
        for member in (nested.members(value) or [])[:16]:
            if shape := first_shape(member, depth - 1):
                return shape
    return None


def _shape_of(array: Tensor | np.ndarray) -> Shape:
    if isinstance(array, Tensor) and array.is_nested:
        return (array.size(0),)
    return tuple(array.shape)


class Size(NamedTuple):
    samples: int
    # False for a guess.
    is_known: bool = True


class _Shapes:
    """The shapes in a batch. With `lists_are_rows`, a list of like items counts as an array of them."""

    def __init__(self, parts: Sequence[Any], lists_are_rows: bool) -> None:
        self._lists_are_rows = lists_are_rows
        self.shapes: list[Shape] = []
        # The sizes that objects give of themselves.
        self.stated: list[int] = []
        # Whether a list that counted as an array had items of several shapes.
        self.is_ragged = False
        # The first axis of each part's first array.
        self.leading: list[int] = []
        # Where each part's shapes end.
        self.ends: list[int] = []
        for part in parts:
            before = len(self.shapes)
            self._objects: set[int] = set()
            self._add(part, 0)
            self.leading += [shape[0] for shape in self.shapes[before : before + 1]]
            self.ends.append(len(self.shapes))

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, (Tensor, np.ndarray)):
            if value.ndim:
                self.shapes.append(_shape_of(value))
        elif isinstance(value, nested.SCALARS) or id(value) in self._objects or depth == nested.DEEPEST_OBJECT:
            return
        elif (stated := _stated_size(value)) is not None:
            self.stated.append(stated)
        elif self._lists_are_rows and is_list_of_like_items(value):
            self.shapes.append((len(value),))
            self.is_ragged |= len(set(map(first_shape, value))) > 1
        else:
            if nested.is_visited_once(value, depth):
                self._objects.add(id(value))
            if not isinstance(value, nested.CONTAINERS):
                depth += 1
            for member in nested.members(value) or []:
                self._add(member, depth)

    def agreed(self, axis: int = 0) -> int | None:
        """The length that all arrays have along `axis`, if there is one."""
        lengths = {shape[axis] if len(shape) > axis else None for shape in self.shapes}
        return lengths.pop() if len(lengths) == 1 else None


class Sizer:
    """Finds the size of batches. With `pairs`, a batch of two parts is known to be an input and a target."""

    def __init__(self, size_fn: Callable[[Any], Any] | None = None, pairs: bool = False) -> None:
        if size_fn is not None and not callable(size_fn):
            raise ConfigurationError(f"size_fn must be a function of the batch, but is {shown(size_fn)}.")
        self.size_fn, self._pairs = size_fn, pairs
        # Data that is None throughout may be meant so, for a `prepare_batch` that makes up its own batches.
        self.data_has_samples = False
        self.learn(())

    def learn(self, batches: Iterable[Any]) -> None:
        """Begin with new data. Some of its batches may decide what one alone leaves open."""
        self._lists_are_rows: bool | None = None
        self._first_ambiguous: tuple[int, int] | None = None
        for batch in batches:
            self.of_batch(batch)

    def of_batch(self, batch: Any, origin: Origin | None = None) -> Size:
        has_nothing = is_empty(batch)
        if has_nothing and (origin is not None or self._pairs):
            return Size(0)
        if self.size_fn is not None and not has_nothing:
            return Size(require_count("size_fn's result", _as_number(self.size_fn(batch)), 0))
        if origin is not None and origin.is_stacked:
            return Size(origin.samples)
        is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
        if is_pair and (self._pairs or (origin is None and isinstance(batch, tuple))):
            return self.of_parts(batch, origin)
        return self.of_parts([batch], origin)

    def of_parts(self, parts: Sequence[Any], origin: Origin | None) -> Size:
        first, last = parts[0], parts[-1]
        if len(parts) == 2 and type(first) is type(last) is Tensor and first.ndim and last.ndim:
            rows = first.size(0)
            if rows == last.size(0) and (origin is None or origin.samples == rows):
                return Size(rows)
        if (starts := document_starts(first)) is not None and len(first["position_ids"]) == 1:
            # A sample of the data set may itself be a row of several documents.
            return Size(min(len(starts), origin.samples) if origin else len(starts))
        arrays = _Shapes(parts, lists_are_rows=False)
        if arrays.stated:
            return Size(origin.samples if origin and origin.samples in arrays.stated else arrays.stated[0])
        lists = _Shapes(parts, lists_are_rows=True)
        # One sample that holds lists of several arrays was a whole batch, of which its index says nothing.
        is_pre_batched = origin is not None and origin.samples == 1 and arrays.shapes[:1] == [origin.shape]
        if origin is None or (is_pre_batched and lists.shapes != arrays.shapes and (lists.agreed() or 0) > 1):
            return self._from_shapes(parts, arrays, lists)
        return Size(_confirm(origin, arrays, lists))

    def _from_shapes(self, parts: Sequence[Any], arrays: _Shapes, lists: _Shapes) -> Size:
        rows, items = arrays.agreed(), lists.agreed()
        if not lists.shapes:
            return Size(1, all(isinstance(leaf, (*nested.SCALARS, Tensor)) for leaf in nested.leaves(parts)))
        if items is not None and len(arrays.leading) < len(lists.leading):
            return Size(items)  # One part, such as the labels, has a length only as a list.
        if rows is not None and items not in (None, rows):
            return self._rows_or_items(rows, lists)
        if rows is not None:
            return Size(rows)
        if items is not None:
            self._lists_are_rows = True
            return Size(items)
        if (size := _shared_by_input_and_target(arrays, lists)) is not None:
            return Size(size)
        return Size((arrays.shapes or lists.shapes)[0][0], is_known=False)

    def _rows_or_items(self, rows: int, lists: _Shapes) -> Size:
        """Decide whether lists of equally long arrays hold several inputs or several samples."""
        items = lists.shapes[0][0]
        likely = items > _MOST_INPUTS or (items == 1 and len(lists.shapes) > 1)
        if self._first_ambiguous is None:
            self._first_ambiguous = rows, items
        elif items != self._first_ambiguous[1]:
            self._lists_are_rows = True
        elif rows != self._first_ambiguous[0] and self._lists_are_rows is None:
            self._lists_are_rows = likely
        if self._lists_are_rows is None:
            return Size(items if likely else rows, is_known=lists.is_ragged or items == 1)
        return Size(items if self._lists_are_rows else rows)


def _confirm(origin: Origin, arrays: _Shapes, lists: _Shapes) -> int:
    """Return the number of samples that were collated, unless the batch shows another."""
    expected, sample = origin.samples, origin.shape
    rows, items = arrays.agreed(), lists.agreed()
    if rows == expected or not expected:
        return rows or expected
    first = arrays.shapes[0] if arrays.shapes else ()
    if rows is not None and first[1:] == sample:
        return rows
    # The list has one item per sample. A longer list of equally long arrays is the parts of a finished batch.
    if items is not None and lists.shapes != arrays.shapes and (rows is None or items <= expected):
        gained_an_axis = sample is not None and len(first) > len(sample)
        if not gained_an_axis:
            return items
    is_multiplied = rows is not None and rows % expected == 0 and len(first) > 1 and first[1] > expected
    if len(first) > 1 and first[:1] + first[2:] == sample and first[1:] != sample and not is_multiplied:
        return first[1]  # The first dimension is time.
    is_padded = sample and len(first) == len(sample) + 1 and first[2:] == sample[1:] and first[1] >= sample[0]
    if rows is not None and is_padded and rows % expected == 0:
        return rows  # Several padded rows per sample, whose width is `expected` by chance.
    if arrays.agreed(axis=1) == expected and (sample is None or len(first) > len(sample)):
        return expected
    if rows is not None:
        return rows
    shared = _shared_by_input_and_target(arrays, lists)
    if sample is not None and (shared, *sample) in arrays.shapes and (expected, *sample) not in arrays.shapes:
        return shared or expected  # The stacked samples outweigh an array that is `expected` long by chance.
    # Samples that were joined end to end can be `expected` long only by chance.
    is_joined = sample is not None and lists.shapes[:1] == [first] and first[1:] == sample[1:]
    others = [shape for found in (lists, arrays) for shape in found.shapes[1 if is_joined else 0 :]]
    if shared is None or any(shape[0] == expected for shape in others):
        return expected
    return shared


def _shared_by_input_and_target(arrays: _Shapes, lists: _Shapes) -> int | None:
    """Find the size of a batch that also holds arrays of other lengths, such as class weights."""
    for inputs in (arrays, lists):
        for targets in (lists, arrays):
            if len(inputs.leading) == len(targets.leading) == 2 and inputs.leading[0] == targets.leading[1]:
                return inputs.leading[0]
    shapes = arrays.shapes
    if len(shapes) > 1 and all(shapes[-1][0] in shape[:2] for shape in shapes):
        return shapes[-1][0]
    if arrays.agreed(axis=1) is not None:
        return arrays.agreed(axis=1)
    if len(arrays.leading) == 2 and any(shape[0] == arrays.leading[1] for shape in shapes[: arrays.ends[0]]):
        return arrays.leading[1]
    return None


def _stated_size(value: Any) -> int | None:
    """Return the size that a packed sequence, a batch of graphs or a class of the user's states."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    size = getattr(value, "batch_size", None)
    # Settings that travel with a batch may have a batch size too, but hold no tensor.
    return size if isinstance(size, int) and size >= 0 and nested.first_tensor(value) is not None else None


def may_be_padding_free(batch: Any) -> bool:
    """Transformers tells a row's documents apart by `position_ids` that start again, if there is no attention mask."""
    is_mapping = type(batch) not in (Tensor, tuple, list) and isinstance(batch, Mapping)
    return is_mapping and "position_ids" in batch and batch.get("attention_mask") is None


def document_starts(batch: Any) -> list[int] | None:
    """Return where the documents of a padding-free batch's first row begin. None for any other batch."""
    positions = batch["position_ids"] if may_be_padding_free(batch) else None
    if not isinstance(positions, Tensor) or positions.ndim != 2 or not positions.numel():
        return None
    return (positions[0] == positions[0, 0]).nonzero().flatten().tolist()


def is_list_of_like_items(value: Any) -> bool:
    if not isinstance(value, (tuple, list)) or hasattr(value, "_fields"):
        return False
    return len(set(map(_kind, value))) == 1


def _kind(item: Any) -> Any:
    if isinstance(item, (Tensor, np.ndarray)):
        return item.ndim, item.dtype
    if isinstance(item, Mapping):
        return frozenset(item)
    if isinstance(item, (tuple, list)) and item and not isinstance(item[0], nested.SCALARS):
        return type(item), _kind(item[0])
    return numbers.Number if isinstance(item, numbers.Number) else type(item)


def is_empty(batch: Any) -> bool:
    """Whether this is None, or holds nothing else. Collate functions return that when no sample could be read."""
    if isinstance(batch, dict):
        batch = list(batch.values())
    return batch is None or (isinstance(batch, (tuple, list)) and all(map(is_empty, batch)))


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # People raise whatever they like for a length that is unknown.
        return None


def _as_number(result: Any) -> Any:
    return result.item() if isinstance(result, Tensor) and result.numel() == 1 else result

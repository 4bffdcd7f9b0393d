"""Tells whether two runs or two ranks have the same data, without loading any: that may be slow, or augment at random.

A data set is looked at by its columns, the attributes with one entry per sample: indices, paths, labels or tensors.
One may be a cache or a set of seeds, so two data sets differ only if all of their columns do.
"""

import math
import numbers
import re
import sys
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from disttrain import nested
from disttrain.data.sizes import length_of

# A column is a checksum of whole numbers or of texts, a projection of its other numbers, and their norm.
Column = list[float]
# By the place of each data set among those that wrap each other: its length, and its columns by name.
Contents = dict[str, tuple[int, dict[str, Column]]]

_MOST_DATA_SETS, _ROWS, _ROWS_OF_NUMBERS, _PER_TENSOR, _LEAVES_PER_ROW = 32, 16, 2**14, 256, 64
# Machines may round differently as they prepare the same data.
_TOLERANCE = 1e-4
# Machines may keep the same file in different folders, or sign its URL anew.
_FOLDER_OR_QUERY = re.compile(r"^\S*[/\\]|\?\S*=\S*$")
# The data sets that have been read in this process. Their attributes may have followed this rank's own samples.
_were_read: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class BatchChecksum(NamedTuple):
    """The checksum of a batch, and of each of its parts that varies between samples, as a mask of ones does not."""

    whole: int | None = None
    parts: list[int | None] | None = None

    @classmethod
    def of(cls, batch: Any) -> "BatchChecksum":
        members = nested.members(batch) if isinstance(batch, nested.CONTAINERS) else None
        parts = members if members and len(members) <= _LEAVES_PER_ROW else []
        return cls(nested.fingerprint(batch), [nested.fingerprint(part) if _varies(part) else None for part in parts])

    def differs_from(self, other: "BatchChecksum") -> bool:
        """Whether the samples differ. If any part is equal, such as the labels, only the augmentation does."""
        pairs = zip(self.parts or (), other.parts or (), strict=False)
        return differ(self.whole, other.whole) and not any(own is not None and own == part for own, part in pairs)


class Difference(NamedTuple):
    """In what two fingerprints differ."""

    size: bool
    # The class name of a data set that has the same length, but other samples.
    samples: str | None
    order: bool
    first_batch: bool


@dataclass
class Fingerprint:
    """What one rank knows of its data. None stands for unknown, and differs from nothing."""

    samples: int | None = None
    columns: Contents | None = None
    # Whether the run has left the columns as the script made them. If not, they may change from epoch to epoch.
    is_static: bool | None = None
    # How the open pass begins: a checksum of its first indices or, for data without indices, of its first batch.
    first_indices: int | None = None
    first_batch: BatchChecksum = BatchChecksum()  # noqa: RUF009

    def compare(self, other: "Fingerprint") -> Difference:
        return Difference(
            size=differ(self.samples, other.samples),
            samples=_with_other_samples(self.columns, other.columns),
            order=differ(self.first_indices, other.first_indices),
            first_batch=self.first_batch.differs_from(other.first_batch),
        )


def differ(first: int | None, second: int | None) -> bool:
    """Whether both are known, and not equal."""
    return first is not None and second is not None and first != second


def contents_of(dataset: Any, sampler: Any = None, for_other_ranks: bool = False) -> Contents:
    """Summarise the columns of a data set, and of the data sets that it wraps."""
    contents: Contents = {}
    parts = list(islice(_parts_of(dataset, "data", set()), _MOST_DATA_SETS))
    if type(sampler) is SubsetRandomSampler:
        parts.append(("sampler", sampler))
    for place, part in parts:
        holds_only_samples = type(part) in (Subset, SubsetRandomSampler, TensorDataset, list, tuple)
        if for_other_ranks and not holds_only_samples and hasattr(part, "__weakref__"):
            if id(part) in _were_read:
                continue
            _were_read[id(part)] = part
        if length := length_of(part):
            columns = {key: found for name, rows in _columns_of(part, length) for key, found in _summaries(name, rows)}
            contents[f"{place} ({type(part).__name__})"] = length, columns
    return contents


def _with_other_samples(first: Contents | None, second: Contents | None) -> str | None:
    """Return the class name of a data set that has the same length in both, but other samples."""
    for place, (length, columns) in (first or {}).items():
        other_length, others = (second or {}).get(place, (0, {}))
        shared = [name for name in columns if name in others]
        if length == other_length and shared and all(_columns_differ(columns[name], others[name]) for name in shared):
            return place.rpartition("(")[2].rstrip(")")
    return None


def are_alike(first: Contents | None, second: Contents | None) -> bool:
    lengths = [{place: length for place, (length, _) in (contents or {}).items()} for contents in (first, second)]
    return lengths[0] == lengths[1] and _with_other_samples(first, second) is None


def _columns_differ(first: Column, second: Column) -> bool:
    return first[0] != second[0] or abs(first[1] - second[1]) > _TOLERANCE * max(first[2], second[2])


def _parts_of(dataset: Any, place: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(dataset) in seen or isinstance(dataset, IterableDataset):
        return
    seen.add(id(dataset))
    yield place, dataset
    for name, value in getattr(dataset, "__dict__", {}).items():
        members = list(value[:_MOST_DATA_SETS]) if type(value) in (list, tuple) else [value]
        for number, member in enumerate(members):
            if isinstance(member, Dataset) or _is_a_table(member):
                yield from _parts_of(member, f"{place}.{name}.{number}", seen)
        if type(dataset) is Subset and name == "dataset" and type(value) in (list, tuple):
            yield f"{place}.{name}", value


def _is_a_table(value: Any) -> bool:
    """Whether this is a data set of Hugging Face's `datasets`."""
    return isinstance(value, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ()))


def _columns_of(part: Any, length: int) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield the name of each column, and some of its entries."""
    rows = _spread(length, _ROWS)
    if type(part) in (TensorDataset, list, tuple):
        yield "samples", [part[row] for row in rows]
    elif _is_a_table(part):
        # In this format, no transform runs and no image is decoded.
        yield "samples", part.with_format("arrow")[rows].to_pylist()
    else:
        for name, value in _attributes_of(part):
            is_a_frame = type(value).__module__.startswith("pandas") and hasattr(value, "iloc")
            if not (is_a_frame or isinstance(value, (list, tuple, range, np.ndarray, Tensor))):
                continue
            if length_of(value) != length or (type(part) is Subset and name != "indices"):
                continue
            if type(part) is not Subset and not is_a_frame and _counts_the_rows(value, rows):
                continue
            if is_a_frame:
                yield name, value.iloc[rows].to_numpy().tolist()
            elif isinstance(value, (np.ndarray, Tensor)) and value.ndim == 1 and _is_plain(value):
                yield name, value[_spread(length, _ROWS_OF_NUMBERS)].tolist()
            else:
                # Folds that leave out few samples differ in few places.
                chosen = _spread(length, _ROWS_OF_NUMBERS) if type(value[0]) is int else rows
                yield name, [value[row] for row in chosen]


def _attributes_of(part: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes, and the entries of any that is a small dict, as a tokenizer returns one."""
    for name, value in getattr(part, "__dict__", {}).items():
        if isinstance(value, Mapping) and len(value) <= _MOST_DATA_SETS:
            yield from ((f"{name}[{key}]", item) for key, item in value.items() if isinstance(key, str))
        else:
            yield name, value


def _spread(length: int, most: int) -> list[int]:
    rows: list[int] = np.linspace(0, length - 1, min(length, most)).astype(int).tolist()
    return rows


def _counts_the_rows(column: Any, rows: list[int]) -> bool:
    """Whether a column only numbers the rows, and so is the same for any data."""
    is_flat = getattr(column, "ndim", 1) == 1 and (not isinstance(column, (np.ndarray, Tensor)) or _is_plain(column))
    return is_flat and all(_is_a_number(column[row]) and column[row] == row for row in rows)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and not value.ndim)


def _is_plain(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biuf"
    return array.layout == torch.strided and not (array.is_nested or array.is_meta or array.is_complex())


def _summaries(name: str, rows: Sequence[Any]) -> Iterator[tuple[str, Column]]:
    """Summarise a column's numbers and its texts apart, since a sample's name may be this process's own."""
    if any(row is None for row in rows):
        return  # It is filled as the samples are read.
    whole, real, texts = _values_in(rows)
    if len(set(whole)) > 1 or len(set(real)) > 1:
        values = np.nan_to_num(np.array(real, np.float64), posinf=0, neginf=0)
        projection = float(values @ np.sin(np.arange(len(values)) ** 2 + 1.0))
        yield name, [zlib.crc32(str(whole).encode()), projection, math.hypot(*values)]
    if len(set(texts)) > 1:
        yield f"{name} (texts)", [zlib.crc32(ascii(texts).encode()), 0.0, 0.0]


def _values_in(rows: Sequence[Any]) -> tuple[list[int], list[float], list[str]]:
    if all(type(row) is int for row in rows):
        return list(rows), [], []
    if all(type(row) is float for row in rows):
        return [], list(rows), []
    whole: list[int] = []
    real: list[float] = []
    texts = []
    for leaf in (leaf for row in rows for leaf in islice(nested.leaves(row), _LEAVES_PER_ROW)):
        if isinstance(leaf, (np.ndarray, Tensor)) and _is_plain(leaf):
            flat = leaf.reshape(-1)
            found = flat[:: max(1, len(flat) // _PER_TENSOR)].tolist()
            (real if found and isinstance(found[0], float) else whole).extend(found)
        elif isinstance(leaf, numbers.Integral):
            whole.append(int(leaf))
        elif isinstance(leaf, numbers.Real):
            real.append(float(leaf))
        elif isinstance(leaf, (str, PurePath)):
            texts.append(_FOLDER_OR_QUERY.sub("", str(leaf)[-1000:]))
    return whole, real, texts


def _varies(part: Any) -> bool:
    is_array = isinstance(part, (Tensor, np.ndarray)) and _is_plain(part) and part.ndim > 0
    if not is_array and not isinstance(part, (tuple, list)):
        return False
    rows = (nested.fingerprint(part[row]) for row in _spread(len(part), _ROWS))
    first = next(rows, None)
    return any(row != first for row in rows)

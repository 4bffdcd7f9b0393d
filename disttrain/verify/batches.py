"""Finds, counts, cuts and joins the samples of a batch, independently of how the trainer does.

The best source is the script's own data set and collate function (`Samples`). Without those, every axis that could be
that of the samples is a candidate (`SampleAxes`).
"""

import inspect
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.batches import input_and_target
from disttrain.data.indexed import IndexedSource
from disttrain.data.sizes import Collate
from disttrain.runtime import rng
from disttrain.runtime.pickling import Pickler
from disttrain.supervised.trainer import Trainer

# What one pass over a loader may keep. Later batches are known only as wholes.
_MOST_SAMPLES, _MOST_BYTES = 2**14, 2**28
# The axis of a tensor; a plan for each part of a container; or one of the two words below.
Plan = int | dict[Any, Any] | str
ITEMS, SAME = "one item per sample", "the same in every batch"
# Numbers are not among them: one that is equal in all batches may well be their size.
_SETTINGS = (type(None), bool, str, torch.dtype, torch.device)
_MOST_PLANS = 16
# An object may refer back to its owner, so a walk needs an end.
_DEEPEST = 8


@dataclass
class Samples:
    """A batch's samples. They are kept as a pickle, since a collate function may change them."""

    data: bytes
    collate: Callable[[list[Any]], Any]

    def copy(self) -> list[Any]:
        return list(pickle.loads(self.data))

    def sizes(self) -> list[int]:
        """Return how many samples the batch can be said to have, the likeliest first.

        A collate function may drop or multiply what it is given. So it gets each sample twice, to see
        which axes and lists grow, and by how much.
        """
        given = len(self.copy())
        once = lengths(self.collate(self.copy()))
        twice = lengths(self.collate([s for pair in zip(self.copy(), self.copy(), strict=True) for s in pair]))
        grown = {place: length for place, length in once.items() if twice.get(place, 0) > length}
        # In a list that grew, the items have moved.
        growing = {place: n for place, n in grown.items() if not any(place[:i] in grown for i in range(len(place)))}
        if not growing:
            return []
        growths = [twice[place] - length for place, length in growing.items()]
        kept = given if given in growths else sum(self._keeps(sample, growing) for sample in self.copy()) or given
        # A sample may become several rows, or share one. Counting the input's rows is defensible then.
        rows = next(iter(growing.values()))
        return list(dict.fromkeys([kept, rows, *(growth for growth in growths if growth % kept == 0)]))

    def _keeps(self, sample: Any, places: Iterable[Any]) -> bool:
        try:
            alone = lengths(self.collate([sample]))
        except Exception:  # Nothing is left to stack.
            return False
        return any(alone.get(place) for place in places)


def pair_of(trainer: Trainer, batch: Any) -> tuple[Any, Any]:
    """Return the input and the target, by the script's `prepare_batch`."""
    if (prepare := trainer.step.objective.adapter.prepare_batch) is not None:
        offered = {"device": torch.device("cpu"), "non_blocking": False}
        taken = inspect.signature(prepare).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values()):
            offered = {name: value for name, value in offered.items() if name in taken}
        batch = prepare(batch, **offered)
    x, y = input_and_target(batch) if isinstance(batch, Mapping) else batch
    return x, y


class SampleFinder:
    """Finds a batch's samples: by its indices, or else because it saw a DataLoader collate them."""

    def __init__(self) -> None:
        # By the batch's id. Holding the batch keeps that id its own.
        self._seen: dict[int, tuple[Any, Samples]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Patch DataLoader to keep its samples. This reaches streams, `list(loader)`, and a loader in an iterable."""
        iterate = DataLoader.__iter__

        def watched(loader: DataLoader[Any]) -> Any:
            if loader.batch_sampler is None:
                return iterate(loader)
            collate = loader.collate_fn
            with patch.object(loader, "collate_fn", _KeepingSamples(collate)):
                return _Batches(iterate(loader), collate, self._seen)

        with patch.object(DataLoader, "__iter__", watched):
            yield

    def find(self, trainer: Trainer, micro: MicroBatch, data_pass: int) -> tuple[Samples | None, list[int]]:
        """Return the samples, if collating them gives this batch again, and their `sizes`."""
        # The data set may work only inside a worker, or hold something that cannot be copied.
        with rng.preserved(trainer.backend.device), suppress(Exception):
            loaded = self._candidate(trainer, micro, data_pass)
            # Nothing grows if the data set hands out whole batches, and the collate function only unwraps one.
            if loaded is not None and _gives(trainer, loaded, micro) and (sizes := loaded.sizes()):
                return loaded, sizes
        return None, []

    def _candidate(self, trainer: Trainer, micro: MicroBatch, data_pass: int) -> Samples | None:
        source = trainer.iterator.source
        if not isinstance(source, IndexedSource):
            return self._seen[id(micro.batch)][1] if id(micro.batch) in self._seen else None
        if source.loader.batch_sampler is None:
            return None
        samples = source.fetcher.samples(source.seed_of(data_pass, micro.position), micro.indices)
        if not isinstance(samples, list) or len(samples) != len(micro.indices):
            return None
        return Samples(pickled(samples), source.loader.collate_fn)


def _gives(trainer: Trainer, loaded: Samples, micro: MicroBatch) -> bool:
    batch = loaded.collate(loaded.copy())
    if nested.fingerprint(batch) == nested.fingerprint(micro.batch):
        return True
    # prepare_batch may have taken the target out of the batch.
    return nested.fingerprint(pair_of(trainer, batch)) == nested.fingerprint((micro.x, micro.y))


class _KeepingSamples:
    """A collate function that sends the samples along with their batch, also out of a worker."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self._samples = self._bytes = 0

    def __call__(self, samples: Any) -> tuple[Any, bytes]:
        kept = b""
        if isinstance(samples, list) and self._samples < _MOST_SAMPLES and self._bytes < _MOST_BYTES:
            with suppress(Exception):
                kept = pickled(samples)
            self._samples, self._bytes = self._samples + len(samples), self._bytes + len(kept)
        return self._collate(samples), kept


class _Batches:
    """A loader's iterator, less the samples that `_KeepingSamples` added."""

    def __init__(self, pairs: Any, collate: Callable[[Any], Any], seen: dict[int, tuple[Any, Samples]]) -> None:
        self._pairs, self._collate, self._seen = pairs, collate, seen

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._pairs)

    def __next__(self) -> Any:
        result, kept = next(self._pairs)
        batch, collate = result, self._collate
        if isinstance(collate, Collate):
            # The trainer reads a stream through a wrapper of its own around the script's collate function.
            batch, collate = result.batch, collate.function
        if kept:
            self._seen[id(batch)] = batch, Samples(kept, collate)
        return result


@dataclass
class SampleAxes:
    """One way in which batches could hold their samples, and how many each would then have."""

    sizes: tuple[int, ...]
    plan: Plan

    def join(self, batches: list[Any]) -> Any:
        return _join(self.plan, batches)

    def first(self, batch: Any, samples: int) -> Any:
        return _first(self.plan, batch, samples)


def possible_axes(batches: list[Any]) -> list[SampleAxes]:
    """Return those that the shapes allow: every part of a batch must have the same number of samples."""
    found = [lengths(batch) for batch in batches]
    candidates = dict.fromkeys(tuple(batch.get(place, 0) for batch in found) for place in found[0])
    return [SampleAxes(sizes, plan) for sizes in candidates if all(sizes) for plan in _plans(batches, sizes)]


def _plans(values: list[Any], sizes: tuple[int, ...], depth: int = 0) -> list[Plan]:
    first = values[0]
    if depth > _DEEPEST or any(type(value).__name__ != type(first).__name__ for value in values):
        return []
    if isinstance(first, _SETTINGS):
        return [SAME] if all(value == first for value in values) else []
    if isinstance(first, (Tensor, np.ndarray)):
        axes = range(min(value.ndim for value in values))
        return [axis for axis in axes if tuple(value.shape[axis] for value in values) == sizes]
    if isinstance(first, PackedSequence) or _is_graph_batch(first):
        return [ITEMS] if tuple(lengths(value)[()] for value in values) == sizes else []
    plans: list[Plan] = []
    fields = [_parts(value) for value in values]
    keys = list(fields[0])
    if keys and all(set(found) == set(keys) for found in fields):
        choices = [_plans([found[key] for found in fields], sizes, depth + 1) for key in keys]
        chosen = itertools.islice(itertools.product(*choices), _MOST_PLANS)
        plans += [dict(zip(keys, choice, strict=True)) for choice in chosen]
    # A batch's outermost two items are its input and its target.
    is_pair = depth == 0 and set(sizes) == {2}
    if type(first) in (list, tuple) and tuple(map(len, values)) == sizes and not is_pair:
        plans.append(ITEMS)
    return plans


def _join(plan: Plan, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(plan, dict):
        parts = [_parts(value) for value in values]
        return nested.with_members(first, [_join(plan[key], [found[key] for found in parts]) for key in parts[0]])
    if isinstance(plan, int):
        return torch.cat(values, plan) if isinstance(first, Tensor) else np.concatenate(values, plan)
    return first if plan == SAME else _of_items(first, [item for value in values for item in _items(value)])


def _first(plan: Plan, value: Any, samples: int) -> Any:
    if isinstance(plan, dict):
        return nested.with_members(value, [_first(plan[key], part, samples) for key, part in _parts(value).items()])
    if isinstance(plan, int):
        rows = value[(slice(None),) * plan + (slice(samples),)]
        return rows.contiguous() if isinstance(rows, Tensor) else rows
    return value if plan == SAME else _of_items(value, _items(value)[:samples])


def _items(value: Any) -> list[Any]:
    if isinstance(value, PackedSequence):
        return unpack_sequence(value)
    return list(value.to_data_list() if _is_graph_batch(value) else value)


def _of_items(like: Any, items: list[Any]) -> Any:
    if isinstance(like, PackedSequence):
        return pack_sequence(items, enforce_sorted=False)
    if _is_graph_batch(like):
        # A batch's own class is made on the fly from `Batch` and the graphs' class.
        batch_class = next(kind for kind in type(like).__mro__ if "from_data_list" in vars(kind))
        return batch_class.from_data_list(items)  # type: ignore[attr-defined]
    return type(like)(items)


def _parts(value: Any) -> Mapping[Any, Any]:
    return nested.parts(value) or {}


def _is_graph_batch(value: Any) -> bool:
    """Whether it is PyTorch Geometric's `Batch`, which disttrain does not import."""
    return hasattr(type(value), "to_data_list") and hasattr(type(value), "from_data_list")


def lengths(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], int]:
    """Return the length of every axis and every list in a batch, by where it is."""
    if isinstance(value, (Tensor, np.ndarray)):
        return {(*path, "axis", axis): length for axis, length in enumerate(value.shape)}
    if isinstance(value, PackedSequence):
        return {path: int(value.batch_sizes[0])}
    if _is_graph_batch(value):
        return {path: value.num_graphs}
    found: dict[tuple[Any, ...], int] = {}
    for key, part in _parts(value).items() if len(path) < _DEEPEST else ():
        found |= lengths(part, (*path, key))
    if isinstance(value, (tuple, list)) and not hasattr(value, "_fields"):
        found[path] = len(value)
    return found


def pickled(value: Any) -> bytes:
    """Pickle a value, for a copy that no collate function or model can write to."""
    return _Pickler.dumps(value)


def copied(value: Any) -> Any:
    try:
        return pickle.loads(pickled(value))
    except Exception:  # An object's own __reduce__ may raise anything.
        return nested.map_tensors(Tensor.clone, value)


class _Pickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy is much faster on many small samples.
        if type(value) is Tensor:
            with suppress(TypeError, RuntimeError):
                return torch.from_numpy, (value.numpy().copy(),)
        return super().reducer_override(value)

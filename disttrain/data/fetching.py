"""Makes a batch from indices, under the batch's own seed, in the rank's process or in a loader's worker."""

import random
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from disttrain import nested
from disttrain.compat import numpy_internals
from disttrain.data.sizes import Collate, Collated, Origin
from disttrain.runtime import rng

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# A transform within a list of transforms, within a data set that two others wrap, is within this.
_DEEPEST, _WIDEST = 7, 64
# torch cannot select rows of every type, such as uint16.
_SELECTABLE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_SELECTABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Fetcher:
    """Loads batches. It is the data set of our workers, and so passes attributes on to the user's data set."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> None:
        vars(self).update(_dataset=dataset, collate=Collate(collate_fn), _batched=batched, _generators=None)

    def __getitem__(self, request: tuple[int | None, Any]) -> Collated:
        seed, indices = request
        if self._batched and self.collate.function is default_collate and (rows := _rows_of(self._dataset, indices)):
            return Collated(rows, Origin(len(indices), is_stacked=True))
        samples = self.samples(seed, indices)
        if self._batched:
            return self.collate(samples, len(indices))
        # Without a batch size, a sampler may still hand the data set a whole batch of indices.
        return Collated(self.collate.function(samples), Origin(len(indices)) if isinstance(indices, list) else None)

    def samples(self, seed: int | None, indices: Any) -> Any:
        if seed is not None:
            rng.seed_all(seed)
            if self._generators is None:
                # They are looked for late, since a worker has its own copy, and may make them as it starts.
                vars(self)["_generators"] = _generators_in(self._dataset)
            if self._generators:
                with _seeded(self._generators, seed):
                    return self._samples(indices)
        return self._samples(indices)

    def _samples(self, indices: Any) -> Any:
        if not self._batched:
            return self._dataset[indices]
        if many := getattr(self._dataset, "__getitems__", None):
            return many(indices)
        return [self._dataset[index] for index in indices]

    def draws_nothing(self) -> bool:
        dataset = self._dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) in (TensorDataset, list) and self.collate.function is default_collate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _rows_of(dataset: Any, indices: Any) -> list[Tensor] | None:
    """Collate samples of a TensorDataset as torch would, in one operation per tensor. None for other data."""
    if type(indices) is not list or not indices:
        return None
    while type(dataset) is Subset and type(dataset.indices) in (list, range):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return None
    if set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    index = torch.frombuffer(array("q", indices), dtype=torch.int64)
    # With more dimensions, the result may take over a memory format such as channels_last.
    rows = [tensor.index_select(0, index) for tensor in dataset.tensors]
    return [part.contiguous() if part.ndim > 2 else part for part in rows]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in _SELECTABLE


def _generators_in(dataset: Any) -> list[Any]:
    """Find the random generators that a data set and its transforms keep for themselves."""
    found, seen, waiting = [], set(), [(dataset, 0)]
    while waiting:
        value, depth = waiting.pop()
        if id(value) in seen or isinstance(value, (*nested.SCALARS, type, torch.Tensor, np.ndarray)):
            continue
        seen.add(id(value))
        if type(value) in _GENERATORS:
            found.append(value)
        elif depth < _DEEPEST and len(seen) < _WIDEST**2:
            members = value if type(value) in (list, tuple) else _attributes_of(value)
            waiting += [(member, depth + 1) for member in members[:_WIDEST]]
    return found


def _attributes_of(value: Any) -> list[Any]:
    is_open = callable(value) or hasattr(type(value), "__getitem__")
    attributes = getattr(value, "__dict__", None) if is_open else None
    return list(attributes.values()) if isinstance(attributes, dict) else []


@contextmanager
def _seeded(generators: list[Any], seed: int) -> Iterator[None]:
    """Seed the generators for a batch, and then restore them, so that other draws do not depend on this rank."""
    with ExitStack() as undo:
        for number, generator in enumerate(generators):
            own = rng.derive(seed, "own generator", number)
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(own).state
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
                generator.seed(own)
            else:
                undo.callback(generator.set_state, generator.get_state(legacy=False))
                bits = numpy_internals.bit_generator_class(generator)(own)
                generator.set_state(np.random.RandomState(bits).get_state(legacy=False))
        yield

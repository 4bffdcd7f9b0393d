"""The samples behind a batch, from the script's own data set and collate function."""

import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.batches import input_and_target
from disttrain.data.indexed import IndexedSource
from disttrain.data.sizes import Collate
from disttrain.runtime import rng
from disttrain.supervised.trainer import Trainer
from disttrain.verify.structure import frozen, lengths

# What one pass over a loader may keep. Later batches are known only as wholes.
_MOST_SAMPLES, _MOST_BYTES = 2**14, 2**28


@dataclass
class Loaded:
    """A batch's samples. They are kept as a pickle, since a collate function may change them."""

    pickled: bytes
    collate: Callable[[list[Any]], Any]

    def samples(self) -> list[Any]:
        return list(pickle.loads(self.pickled))

    def sizes(self) -> list[int]:
        """How many samples the batch can be said to have; the likeliest first.

        A collate function may drop or multiply what it is given. So it gets each sample twice, to see
        which axes and lists grow, and by how much.
        """
        given = len(self.samples())
        once = lengths(self.collate(self.samples()))
        twice = lengths(self.collate([s for pair in zip(self.samples(), self.samples(), strict=True) for s in pair]))
        grown = {place: length for place, length in once.items() if twice.get(place, 0) > length}
        # In a list that grew, the items have moved.
        growing = {place: n for place, n in grown.items() if not any(place[:i] in grown for i in range(len(place)))}
        if not growing:
            return []
        growths = [twice[place] - length for place, length in growing.items()]
        kept = given if given in growths else sum(self._keeps(sample, growing) for sample in self.samples()) or given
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
    """The input and the target, by the script's `prepare_batch`."""
    if (prepare := trainer.step.objective.adapter.prepare_batch) is not None:
        offered = {"device": torch.device("cpu"), "non_blocking": False}
        taken = inspect.signature(prepare).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values()):
            offered = {name: value for name, value in offered.items() if name in taken}
        batch = prepare(batch, **offered)
    x, y = input_and_target(batch) if isinstance(batch, Mapping) else batch
    return x, y


class Loaders:
    """Finds a batch's samples: by its indices, or else because it saw a DataLoader collate them."""

    def __init__(self) -> None:
        # By the batch's id. Holding the batch keeps that id its own.
        self._seen: dict[int, tuple[Any, Loaded]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """This reaches streams, `list(loader)`, and a loader inside an iterable of the script's own."""
        iterate = DataLoader.__iter__

        def watched(loader: DataLoader[Any]) -> Any:
            if loader.batch_sampler is None:
                return iterate(loader)
            collate = loader.collate_fn
            with patch.object(loader, "collate_fn", _KeepingSamples(collate)):
                return _Batches(iterate(loader), collate, self._seen)

        with patch.object(DataLoader, "__iter__", watched):
            yield

    def find(self, trainer: Trainer, micro: MicroBatch, data_pass: int) -> tuple[Loaded | None, list[int]]:
        """The samples, if collating them gives this batch again; and their `Loaded.sizes`."""
        # The data set may work only inside a worker, or hold something that cannot be copied.
        with rng.preserved(trainer.backend.device), suppress(Exception):
            loaded = self._candidate(trainer, micro, data_pass)
            # Nothing grows if the data set hands out whole batches, and the collate function only unwraps one.
            if loaded is not None and _gives(trainer, loaded, micro) and (sizes := loaded.sizes()):
                return loaded, sizes
        return None, []

    def _candidate(self, trainer: Trainer, micro: MicroBatch, data_pass: int) -> Loaded | None:
        source = trainer.iterator.source
        if not isinstance(source, IndexedSource):
            return self._seen[id(micro.batch)][1] if id(micro.batch) in self._seen else None
        if source.loader.batch_sampler is None:
            return None
        samples = source.fetcher.samples(source.seed_of(data_pass, micro.position), micro.indices)
        if not isinstance(samples, list) or len(samples) != len(micro.indices):
            return None
        return Loaded(frozen(samples), source.loader.collate_fn)


def _gives(trainer: Trainer, loaded: Loaded, micro: MicroBatch) -> bool:
    batch = loaded.collate(loaded.samples())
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
        pickled = b""
        if isinstance(samples, list) and self._samples < _MOST_SAMPLES and self._bytes < _MOST_BYTES:
            with suppress(Exception):
                pickled = frozen(samples)
            self._samples, self._bytes = self._samples + len(samples), self._bytes + len(pickled)
        return self._collate(samples), pickled


class _Batches:
    """A loader's iterator, less the samples that `_KeepingSamples` added."""

    def __init__(self, pairs: Any, collate: Callable[[Any], Any], seen: dict[int, tuple[Any, Loaded]]) -> None:
        self._pairs, self._collate, self._seen = pairs, collate, seen

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._pairs)

    def __next__(self) -> Any:
        result, pickled = next(self._pairs)
        batch, collate = result, self._collate
        if isinstance(collate, Collate):
            # The trainer reads a stream through a wrapper of its own around the script's collate function.
            batch, collate = result.batch, collate.function
        if pickled:
            self._seen[id(batch)] = batch, Loaded(pickled, collate)
        return result

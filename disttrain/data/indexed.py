"""A DataLoader over a map-style dataset: all ranks walk the sampler, and each loads only its own batches."""

import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from disttrain import comm, rng
from disttrain.data import order
from disttrain.data.base import Source
from disttrain.data.window import MicroBatch
from disttrain.data.workers import WorkerStart


class IndexedSource(Source):
    def __init__(self, loader: DataLoader[Any], seed: int, declared_sharded: bool) -> None:
        super().__init__(seed)
        self.loader = loader
        batched = loader.batch_sampler is not None
        self.sampler: Any = order.without_distribution(_sampler_of(loader))
        self.batch_size = getattr(self.sampler, "batch_size", None)
        shards_itself = any((getattr(layer, "num_replicas", None) or 1) > 1 for layer in order.layers(self.sampler))
        self.shared = not shards_itself and (not declared_sharded or self.sampler is not _sampler_of(loader))
        if shards_itself and not declared_sharded:
            comm.warn(
                "The loader's sampler shards the data itself, so it is not sharded again. Samples that it repeats "
                "to even out the ranks count twice; with a plain sampler each counts once."
            )
        self.fetcher = Fetcher(loader.dataset, loader.collate_fn, batched)
        self._requests = _Requests()
        self._workers = self._worker_loader() if loader.num_workers or loader.pin_memory else None

    def __len__(self) -> int:
        return len(self.sampler)

    def identity(self) -> str:
        try:
            return f"{len(self)} batches from {len(self.loader.dataset)} samples"  # type: ignore[arg-type]
        except TypeError:
            return "a loader of unknown length"

    def seed_of(self, data_pass: int, position: int) -> int:
        return rng.derive(self.seed, "load", data_pass, position)

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        planned = self._plan(data_pass, start)
        if self._workers is None:
            draws = not self.fetcher.draws_nothing()
            for micro in planned:
                micro.batch = self.fetcher[self.seed_of(data_pass, micro.position) if draws else None, micro.indices]
                yield micro
            return
        in_flight: deque[MicroBatch] = deque()

        def requests() -> Iterator[tuple[int, Any]]:
            for micro in planned:
                in_flight.append(micro)
                yield self.seed_of(data_pass, micro.position), micro.indices

        self._requests.make = requests
        for batch in self._workers:
            micro = in_flight.popleft()
            micro.batch = batch
            yield micro

    def _plan(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        rank, size = comm.world.rank, comm.world.size
        if not self.shared:
            for number, indices in enumerate(self._index_batches(data_pass, start // size)):
                yield MicroBatch(None, start + number * size + rank, indices)
            return
        batches = self._index_batches(data_pass, start)
        for first in count(start, size):
            turn = list(islice(batches, size))
            if len(turn) <= rank:
                return
            yield MicroBatch(None, first + rank, turn[rank], order_checksum=_checksum(turn[0]) if size > 1 else 0)

    def _index_batches(self, data_pass: int, skip: int) -> Iterator[Any]:
        if hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(data_pass)
        return order.index_batches(self.sampler, self.seed, data_pass, skip)

    def _worker_loader(self) -> DataLoader[Any]:
        loader = self.loader
        return DataLoader(
            self.fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=WorkerStart(loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )


class Fetcher:
    """Loads one batch under its own seed. A worker that asks for its dataset gets this stand-in."""

    def __init__(self, dataset: Any, collate_fn: Any, batched: bool) -> None:
        vars(self).update(_dataset=dataset, _collate=collate_fn, _batched=batched)

    def __getitem__(self, request: tuple[int | None, Any]) -> Any:
        return self._collate(self.samples(*request))

    def samples(self, seed: int | None, indices: Any) -> Any:
        if seed is not None:
            rng.seed_all(seed)
        if not self._batched:
            return self._dataset[indices]
        if many := getattr(self._dataset, "__getitems__", None):
            return many(indices)
        return [self._dataset[index] for index in indices]

    def draws_nothing(self) -> bool:
        dataset = self._dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) in (TensorDataset, list) and self._collate is default_collate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _Requests:
    """One sampler for all passes, so that persistent workers persist."""

    make: Any = tuple

    def __iter__(self) -> Iterator[Any]:
        return iter(self.make())


def _unchanged(batch: Any) -> Any:
    return batch


def _sampler_of(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _checksum(indices: Any) -> int:
    try:
        return zlib.crc32(array("q", [indices] if isinstance(indices, int) else indices))
    except (TypeError, OverflowError):  # Indices of a kind that has no form common to all processes.
        return 0

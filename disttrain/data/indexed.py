"""A DataLoader over a map-style dataset: the order follows from the seed, and each rank loads its own batches."""

import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from disttrain.data import order
from disttrain.data.base import Source
from disttrain.data.contents import Contents, contents_of
from disttrain.data.fetching import Fetcher, WidthTrial
from disttrain.data.read_ahead import deepen
from disttrain.data.window import MicroBatch
from disttrain.data.workers import iterate, loader_like
from disttrain.runtime import comm, rng


class IndexedSource(Source):
    def __init__(self, loader: DataLoader[Any], seed: int, declared_sharded: bool) -> None:
        super().__init__(seed)
        self.loader = loader
        batched = loader.batch_sampler is not None
        self.sampler: Any = order.without_distribution(_sampler_of(loader))
        self.batch_size = getattr(self.sampler, "batch_size", None)
        self.states_batch_size = self.batch_size is not None
        self.dataset = loader.dataset
        shards_itself = any((getattr(layer, "num_replicas", None) or 1) > 1 for layer in order.layers(self.sampler))
        self.shared = not shards_itself and (not declared_sharded or self.sampler is not _sampler_of(loader))
        if shards_itself and not declared_sharded:
            self.refusal = (
                "The loader's sampler shards the data itself, so its batches depend on the number of ranks, and "
                "samples that it repeats to even them out count twice. Use a plain sampler, or pass "
                "disttrain.sharded(loader)."
            )
        self.fetcher = Fetcher(loader.dataset, loader.collate_fn, batched)
        self._requests = _Requests()
        self._worker_seeds = torch.Generator()
        self._workers = None
        if loader.num_workers or loader.pin_memory:
            settings = {"sampler": self._requests, "collate_fn": _unchanged, "generator": self._worker_seeds}
            self._workers = loader_like(loader, self.fetcher, batch_size=None, **settings)
        self._order: order.Order | None = None

    def layers(self) -> list[Any]:
        return [self.loader.dataset, *order.layers(self.sampler)]

    def length(self) -> int | None:
        return order.length_of(self.sampler)

    def found_length(self) -> int:
        return 0 if self._order is None else self._order.found_length

    def sample_count(self) -> int | None:
        return order.length_of(self.loader.dataset)

    def ends_short(self) -> bool:
        sampler = self.sampler
        if type(sampler) is not BatchSampler or sampler.drop_last:
            return False
        return (order.length_of(sampler.sampler) or 0) % sampler.batch_size != 0

    def identity(self) -> str:
        if self.length() is None:
            return "a loader of unknown length"
        return f"{self.length()} batches from {self.sample_count()} samples"

    def first_indices(self) -> int | None:
        return None if self._order is None else checksum_of(self._order.opening)

    def contents(self, for_other_ranks: bool = False) -> Contents:
        return contents_of(self.loader.dataset, getattr(self.sampler, "sampler", self.sampler), for_other_ranks)

    def seed_of(self, data_pass: int, position: int) -> int:
        return rng.derive(self.seed, "load", data_pass, position)

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        return self._load(self._plan(data_pass, start), data_pass)

    def _load(self, planned: Iterator[MicroBatch | WidthTrial], data_pass: int) -> Iterator[MicroBatch]:
        fetch = self._fetch_here if self._workers is None else self._fetch_in_workers
        for request, result in fetch(planned, data_pass):
            if isinstance(request, WidthTrial):
                self.width_trial = result
            else:
                request.batch, request.origin = result
                yield request

    def _key(self, request: MicroBatch | WidthTrial, data_pass: int, draws: bool = True) -> Any:
        if isinstance(request, WidthTrial):
            return request
        return self.seed_of(data_pass, request.position) if draws else None, request.indices

    def _fetch_here(self, planned: Iterator[Any], data_pass: int) -> Iterator[tuple[Any, Any]]:
        draws = not self.fetcher.draws_nothing()
        for request in planned:
            yield request, self.fetcher[self._key(request, data_pass, draws)]

    def _fetch_in_workers(self, planned: Iterator[Any], data_pass: int) -> Iterator[tuple[Any, Any]]:
        assert self._workers is not None
        in_flight: deque[Any] = deque()
        all_are_requested = False

        def keys() -> Iterator[Any]:
            nonlocal all_are_requested
            for request in planned:
                in_flight.append(request)
                yield self._key(request, data_pass)
            all_are_requested = True

        self._requests.make = keys
        # A data set may seed a generator of its own from `get_worker_info().seed`.
        self._worker_seeds.manual_seed(rng.derive(self.seed, "workers", data_pass, comm.world.rank))
        results, is_deep = iterate(self._workers), False
        for result in results:
            request = in_flight.popleft()
            if not is_deep and isinstance(request, MicroBatch):
                is_deep = True
                deepen(results, result, self.batches_per_rank)
            if all_are_requested and not in_flight:
                # The feed stops at a pass's last batch, but the workers end only when asked for one more.
                next(results, None)
            yield request, result

    def _plan(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        rank, size = comm.world.rank, comm.world.size
        if not self.shared:
            for number, indices in enumerate(self._index_batches(data_pass, start // size)):
                yield MicroBatch(None, start + number * size + rank, indices)
            return
        batches = self._index_batches(data_pass, start)
        for first in count(start, size):
            if (turn := batches.next_turn(rank, size)) is None:
                return
            of_rank_0, own = turn
            yield MicroBatch(None, first + rank, own, order_checksum=checksum_of(of_rank_0) if size > 1 else 0)

    def _index_batches(self, data_pass: int, skip: int) -> order.Order:
        self.set_epoch(data_pass)
        self._order = order.index_batches(self.sampler, self.seed, data_pass, skip)
        return self._order

    def rewind(self) -> None:
        super().rewind()
        self._order = None


class _Requests:
    """One sampler for all passes, so that persistent workers persist."""

    make: Any = tuple

    def __iter__(self) -> Iterator[Any]:
        return iter(self.make())


def _unchanged(batch: Any) -> Any:
    return batch


def _sampler_of(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def checksum_of(indices: Any) -> int:
    try:
        return zlib.crc32(array("q", [indices] if isinstance(indices, int) else indices))
    except (TypeError, OverflowError):  # Indices of a kind that has no form common to all processes.
        return 0

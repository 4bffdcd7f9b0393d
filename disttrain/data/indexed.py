"""The source for a DataLoader over a map-style data set."""

import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from disttrain.data import order
from disttrain.data.batches import MicroBatch
from disttrain.data.fetching import Fetcher
from disttrain.data.fingerprints import Fingerprint, contents_of
from disttrain.data.sizes import length_of
from disttrain.data.sources import Source
from disttrain.data.workers import iterate, loader_like, prefetch_a_window
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks


class IndexedSource(Source):
    """Derives the order of a pass from the seed, so that each rank loads only its own batches."""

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
        self._is_sharded_undeclared = shards_itself and not declared_sharded
        self.fetcher = Fetcher(loader.dataset, loader.collate_fn, batched)
        self._requests = _Requests()
        self._worker_seeds = torch.Generator()
        self._workers: DataLoader[Any] | None = None
        if loader.num_workers or loader.pin_memory:
            settings = {"sampler": self._requests, "collate_fn": _unchanged, "generator": self._worker_seeds}
            self._workers = loader_like(loader, self.fetcher, batch_size=None, **settings)
        self._order: order.Order | None = None

    def start(self, data_pass: int, checks: Checks) -> None:
        if self._is_sharded_undeclared:
            checks.stop(
                "data",
                "The loader's sampler shards the data itself, so its batches depend on the number of ranks, and "
                "samples that it repeats to even them out count twice. Use a plain sampler, or pass "
                "disttrain.sharded(loader).",
            )

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        return self._load(self._plan(data_pass, start), data_pass)

    def _plan(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches with their indices, but without data."""
        batches, (rank, ranks) = self._index_batches(data_pass, start), self.readers()
        for first in count(start, comm.world.size):
            if (turn := batches.next_turn(rank, ranks)) is None:
                return
            of_rank_0, own = turn
            checksum = checksum_of(of_rank_0) if ranks > 1 else 0
            yield MicroBatch(None, first + comm.world.rank, own, order_checksum=checksum)

    def _index_batches(self, data_pass: int, start: int) -> order.Order:
        self.set_epoch(data_pass)
        self._order = order.index_batches(self.sampler, self.seed, data_pass, start // self.shards)
        return self._order

    def _load(self, planned: Iterator[MicroBatch], data_pass: int) -> Iterator[MicroBatch]:
        if self._workers is not None:
            yield from self._load_in_workers(self._workers, planned, data_pass)
            return
        draws = not self.fetcher.draws_nothing()
        for micro in planned:
            seed = self.seed_of(data_pass, micro.position) if draws else None
            micro.batch, micro.origin = self.fetcher[seed, micro.indices]
            yield micro

    def _load_in_workers(
        self, workers: DataLoader[Any], planned: Iterator[MicroBatch], data_pass: int
    ) -> Iterator[MicroBatch]:
        in_flight: deque[MicroBatch] = deque()
        all_are_requested = False

        def requests() -> Iterator[tuple[int, Any]]:
            nonlocal all_are_requested
            for micro in planned:
                in_flight.append(micro)
                yield self.seed_of(data_pass, micro.position), micro.indices
            all_are_requested = True

        self._requests.make = requests
        # A data set may seed a generator of its own from `get_worker_info().seed`.
        self._worker_seeds.manual_seed(rng.derive(self.seed, "workers", data_pass, comm.world.rank))
        results = iterate(workers)
        for number, result in enumerate(results):
            micro = in_flight.popleft()
            micro.batch, micro.origin = result
            if number == 0:
                prefetch_a_window(results, result, self.batches_per_rank)
            if all_are_requested and not in_flight:
                # Nobody reads beyond a pass's last batch, but the workers end only when asked for one more.
                next(results, None)
            yield micro

    def seed_of(self, data_pass: int, position: int) -> int:
        return rng.derive(self.seed, "load", data_pass, position)

    def load_samples(self, indices: list[Any], collate_fn: Callable[[Any], Any]) -> Any:
        """Return `collate_fn` of these samples, for a check. It reseeds the global generators.

        If the loader has workers, this starts one more for the purpose, since some data sets work only in a worker.
        """
        fetcher, request = Fetcher(self.dataset, collate_fn, batched=True), (0, indices)
        if not self.loader.num_workers:
            return fetcher[request].batch
        once = {"sampler": [request], "num_workers": 1, "persistent_workers": False, "pin_memory": False}
        (result,) = iterate(loader_like(self.loader, fetcher, batch_size=None, collate_fn=_unchanged, **once))
        return result.batch

    def rewind(self) -> None:
        super().rewind()
        self._order = None

    def layers(self) -> list[Any]:
        return [self.loader.dataset, *order.layers(self.sampler)]

    def length(self) -> int | None:
        return length_of(self.sampler)

    def found_length(self) -> int:
        return 0 if self._order is None else self._order.found_length

    def ends_short(self) -> bool:
        sampler = self.sampler
        if type(sampler) is not BatchSampler or sampler.drop_last:
            return False
        return (length_of(sampler.sampler) or 0) % sampler.batch_size != 0

    def describe(self) -> str:
        if self.length() is None:
            return "a loader of unknown length"
        return f"{self.length()} batches from {self.sample_count()} samples"

    def fingerprint(self, for_other_ranks: bool = False) -> Fingerprint:
        return Fingerprint(
            columns=contents_of(self.dataset, getattr(self.sampler, "sampler", self.sampler), for_other_ranks),
            first_indices=None if self._order is None else checksum_of(self._order.first_indices),
        )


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

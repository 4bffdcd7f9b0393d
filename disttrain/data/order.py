"""The order of a pass over a map-style dataset, which follows from the run's seed and the pass's number."""

import copy
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from disttrain.data.sizes import length_of
from disttrain.runtime import rng

# A sampler may draw lazily, so it is read in runs of this many batches, each under its own seed.
_RUN_LENGTH = 256
_FIRST_INDICES = 64


def layers(sampler: Any) -> list[Any]:
    """Return a batch sampler and the sampler inside it."""
    return [sampler, getattr(sampler, "sampler", None)]


def without_distribution(sampler: Any) -> Any:
    """Undo a DistributedSampler. Each window keeps its samples, and the repeated ones drop out."""
    if type(sampler) is BatchSampler and type(sampler.sampler) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.sampler = without_distribution(sampler.sampler)
    elif type(sampler) is DistributedSampler:
        sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    return sampler


def index_batches(sampler: Any, seed: int, data_pass: int, skip: int) -> "Order":
    """Return the indices of each batch of the pass, less the first `skip` batches."""
    for layer in layers(sampler):
        if isinstance(getattr(layer, "generator", None), torch.Generator):
            layer.generator.manual_seed(rng.derive(seed, "order", data_pass))
    rng.seed_all(rng.derive(seed, "order", data_pass))
    return Order(sampler, seed, data_pass, skip)


class Order(Iterator[Any]):
    """Yields batches of indices, and notes what reading the sampler shows."""

    def __init__(self, sampler: Any, seed: int, data_pass: int, skip: int) -> None:
        # The pass's first indices, by which a resume recognises it.
        self.first_indices: list[Any] = []
        # The number of batches, known once the sampler has been read to the end that its `len` states.
        self.found_length = 0
        self._whole: Any = _whole_order(sampler.sampler) if type(sampler) is BatchSampler else None
        if self._whole is None:
            self._batches = islice(self._walk(sampler, _runs(iter(sampler), seed, data_pass)), skip, None)
        else:
            self._size = sampler.batch_size
            # Where each remaining batch starts in the whole order.
            self._starts = range(skip * self._size, len(sampler) * self._size, self._size)
            self.first_indices = list(self._whole[:_FIRST_INDICES])

    def __next__(self) -> Any:
        if (turn := self.next_turn(0, 1)) is None:
            raise StopIteration
        return turn[0]

    def next_turn(self, rank: int, ranks: int) -> tuple[Any, Any] | None:
        """Take `ranks` batches, and return the first and this rank's. None if the pass ends before this rank's."""
        if self._whole is None:
            turn = list(islice(self._batches, ranks))
            return (turn[0], turn[rank]) if rank < len(turn) else None
        # Listing the other ranks' indices too would take milliseconds at a thousand ranks.
        starts, self._starts = self._starts[:ranks], self._starts[ranks:]
        if rank >= len(starts):
            return None
        first = self._batch_at(starts[0])
        return first, self._batch_at(starts[rank]) if rank else first

    def _batch_at(self, start: int) -> list[int]:
        part = self._whole[start : start + self._size]
        return list(part) if isinstance(part, range) else part.tolist()

    def _walk(self, sampler: Any, runs: Iterator[list[Any]]) -> Iterator[Any]:
        stated, read = length_of(sampler), 0
        for run in runs:
            if not read:
                indices = (batch if isinstance(batch, list) else [batch] for batch in run)
                self.first_indices = list(islice(chain.from_iterable(indices), _FIRST_INDICES))
            if stated is not None and read < stated <= read + len(run):
                # A bucketing sampler's `len` is an estimate. One that goes on for twice as long is endless, and
                # its `len` is meant as the length of an epoch.
                most = stated // _RUN_LENGTH + 2
                rest = list(islice(runs, most))
                run = [*run, *chain.from_iterable(rest)]
                if len(rest) < most:
                    self.found_length = read + len(run)
            read += len(run)
            yield from run


def _whole_order(sampler: Any) -> Any:
    """Return what torch's usual samplers would yield, in a form that a resume can jump into."""
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) is DistributedSampler and sampler.num_replicas == 1 and len(sampler) == len(sampler.dataset):  # type: ignore[arg-type]
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        return _shuffled(len(sampler), generator) if sampler.shuffle else range(len(sampler))
    if type(sampler) is not RandomSampler or sampler.replacement or len(sampler) != len(sampler.data_source):
        return None
    generator = sampler.generator or torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return _shuffled(len(sampler), generator)


def _shuffled(samples: int, generator: torch.Generator) -> Any:
    # The permutation is the same in either type.
    return torch.randperm(samples, generator=generator, dtype=torch.int32 if samples < 2**31 else torch.int64).numpy()


def _runs(batches: Iterator[Any], seed: int, data_pass: int) -> Iterator[list[Any]]:
    for run in count():
        if run:
            rng.seed_all(rng.derive(seed, "order", data_pass, run))
        # Each batch is copied, since a sampler may refill one list.
        taken = [list(batch) if type(batch) is list else batch for batch in islice(batches, _RUN_LENGTH)]
        yield taken
        if len(taken) < _RUN_LENGTH:
            return

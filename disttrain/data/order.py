"""The order of a pass over a map-style dataset, which follows from the run's seed and the pass's number."""

import copy
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from disttrain import rng

# A sampler may draw lazily, so it is read in runs of this many batches, each under its own seed.
_RUN_LENGTH = 256


def layers(sampler: Any) -> list[Any]:
    """A batch sampler, and the sampler inside it."""
    return [sampler, getattr(sampler, "sampler", None)]


def without_distribution(sampler: Any) -> Any:
    """Undo a DistributedSampler. Each window keeps its samples, and the repeated ones drop out."""
    if type(sampler) is BatchSampler and type(sampler.sampler) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.sampler = without_distribution(sampler.sampler)
    elif type(sampler) is DistributedSampler:
        sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    return sampler


def index_batches(sampler: Any, seed: int, data_pass: int, skip: int) -> Iterator[Any]:
    """The indices of each batch of the pass, less the first `skip` batches."""
    for layer in layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(data_pass)
        if isinstance(getattr(layer, "generator", None), torch.Generator):
            layer.generator.manual_seed(rng.derive(seed, "order", data_pass))
    rng.seed_all(rng.derive(seed, "order", data_pass))
    if type(sampler) is BatchSampler and (order := _whole_order(sampler.sampler)) is not None:
        size = sampler.batch_size
        parts = (order[first : first + size] for first in range(skip * size, len(sampler) * size, size))
        return (list(part) if isinstance(part, range) else part.tolist() for part in parts)
    return _walk(iter(sampler), seed, data_pass, skip)


def _whole_order(sampler: Any) -> Any:
    """What the samplers of `shuffle=False` and `shuffle=True` would yield, in a form that a resume can jump into."""
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) is not RandomSampler or sampler.replacement or len(sampler) != len(sampler.data_source):
        return None
    generator = sampler.generator or torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return torch.randperm(len(sampler), generator=generator).numpy()


def _walk(batches: Iterator[Any], seed: int, data_pass: int, skip: int) -> Iterator[Any]:
    for run in count():
        if run:
            rng.seed_all(rng.derive(seed, "order", data_pass, run))
        # Copied, since a sampler may refill one list.
        taken = [list(batch) if type(batch) is list else batch for batch in islice(batches, _RUN_LENGTH)]
        yield from taken[max(0, skip - run * _RUN_LENGTH) :]
        if len(taken) < _RUN_LENGTH:
            return

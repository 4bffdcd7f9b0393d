"""Choosing how a rank gets its share of the user's data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from disttrain import comm, nested
from disttrain.data.base import Source
from disttrain.data.indexed import IndexedSource
from disttrain.data.streams import StreamSource
from disttrain.data.window import MicroBatch
from disttrain.errors import ConfigurationError


class _Sharded:
    def __init__(self, data: Iterable[Any]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)


def sharded(data: Iterable[Any]) -> Iterable[Any]:
    """Declare that each rank's `data` is already its own share: `trainer.run(sharded(stream))`."""
    return _Sharded(data)


class ListSource(Source):
    def __init__(self, batches: Sequence[Any], seed: int) -> None:
        super().__init__(seed)
        self.batches = batches
        self.batch_size = nested.sample_count(batches[0]) if len(batches) else None

    def __len__(self) -> int:
        return len(self.batches)

    def identity(self) -> str:
        checksum = nested.fingerprint(self.batches[0]) if len(self.batches) else 0
        return f"{len(self)} batches, the first with checksum {checksum}"

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        for position in range(start + comm.world.rank, len(self.batches), comm.world.size):
            yield MicroBatch(self.batches[position], position)


def source_for(data: Any, seed: int) -> Source:
    declared = isinstance(data, _Sharded)
    data = data.data if declared else data
    if type(data).__module__.startswith("accelerate."):
        raise ConfigurationError(
            "The loader was prepared by Accelerate, which repeats samples to even out the ranks. Pass the plain loader."
        )
    if not isinstance(data, Iterable) or isinstance(data, (str, Mapping, torch.Tensor)):
        raise ConfigurationError(
            f"data must be a DataLoader or another iterable of batches, but is a {type(data).__name__}. "
            "Put a dataset in a DataLoader."
        )
    plain_loader = isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__
    if plain_loader and not isinstance(data.dataset, IterableDataset):  # type: ignore[attr-defined]
        return IndexedSource(data, seed, declared)  # type: ignore[arg-type]
    if isinstance(data, (list, tuple, range)) and not declared:
        return ListSource(data, seed)
    # The length of a stream is a hint at best: workers each end on a short batch.
    sized = isinstance(data, Sized) and not isinstance(getattr(data, "dataset", data), IterableDataset)
    return StreamSource(data, seed, declared, trust_length=sized)

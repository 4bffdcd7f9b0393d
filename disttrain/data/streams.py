"""Data that can only be read in order."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from disttrain import comm, nested, rng
from disttrain.data.base import Source
from disttrain.data.window import MicroBatch
from disttrain.data.workers import WorkerStart

# How many batches the ranks compare to learn whether a stream shards itself.
_PROBE_LENGTH = 8


@dataclass(slots=True)
class _Item:
    batch: Any
    # The stream's own state just before this batch. After its last batch, it may have reset itself already.
    state: Any


class StreamSource(Source):
    """If all ranks read the same stream, each keeps every n-th batch. If not, each keeps all of its own."""

    def __init__(self, data: Iterable[Any], seed: int, declared_sharded: bool, trust_length: bool) -> None:
        super().__init__(seed)
        if type(data) is DataLoader and data.num_workers:
            data = copy.copy(data)
            data.worker_init_fn = WorkerStart(data.worker_init_fn)
        self.data: Any = data
        self.batch_size = getattr(data, "batch_size", None)
        self.shared = not declared_sharded
        self._undecided = not declared_sharded and comm.world.size > 1
        self._trust_length = trust_length
        # Workers hold copies of the dataset, so its own state says nothing of them.
        holders = [data] if getattr(data, "num_workers", 0) else [data, getattr(data, "dataset", None)]
        self._stateful = next((h for h in holders if hasattr(h, "state_dict") and hasattr(h, "load_state_dict")), None)
        self._state: Any = None
        self._restored = False
        self._probed: tuple[int, Iterator[_Item]] | None = None

    def __len__(self) -> int:
        return len(self.data) if self._trust_length else super().__len__()

    def start(self) -> None:
        if not self._undecided and self.batch_size is not None:
            return
        items = self._read(0, 0)
        ahead = list(islice(items, _PROBE_LENGTH if self._undecided else 1))
        self._probed = self.seed, chain(ahead, items)
        if self.batch_size is None:
            sizes = comm.gather_objects("compare batch sizes", nested.sample_count(ahead[0].batch) if ahead else 0)
            self.batch_size = max(sizes) or None
        if self._undecided:
            self._undecided = False
            seen = comm.gather_objects("compare the streams", [nested.fingerprint(item.batch) for item in ahead])
            self.shared = all(checksums == seen[0] for checksums in seen)
            if not self.shared:
                comm.warn(
                    "The stream gives each rank other batches, so it is taken as already sharded. If it is, pass "
                    "disttrain.sharded(data). If it only shuffles differently, seed it alike on all ranks, or "
                    "each sample counts once per rank."
                )

    def state(self) -> Any:
        return self._state

    def restore(self, state: Any) -> None:
        self._state, self._restored = state, self._stateful is not None and state is not None

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        rank, size = comm.world.rank, comm.world.size
        items = self._from(data_pass, start if self.shared else start // size)
        for first in count(start, size):
            turn = list(islice(items, size if self.shared else 1))
            self.read_so_far = first + len(turn) if turn and self.shared else self.read_so_far
            if turn:
                self._state = turn[-1].state
            if len(turn) <= (rank if self.shared else 0):
                return
            if self.shared and size > 1:
                yield MicroBatch(turn[rank].batch, first + rank, order_checksum=nested.fingerprint(turn[0].batch))
            else:
                yield MicroBatch(turn[0].batch, first + rank)

    def _from(self, data_pass: int, skip: int) -> Iterator[_Item]:
        probed, self._probed = self._probed, None
        if self._restored and self._stateful is not None:
            self._restored = False
            self._stateful.load_state_dict(self._state)
            if skip:
                return islice(self._read(data_pass, skip - 1), 1, None)
            # The state is that of the last batch of the pass before; let the stream finish that pass.
            for _ in self._read(max(data_pass - 1, 0), 0):
                pass
        elif probed is not None and data_pass == 0 and (probed[0] == self.seed or isinstance(self.data, Iterator)):
            return islice(probed[1], skip, None)
        return islice(self._read(data_pass, 0), skip, None)

    def _read(self, data_pass: int, first: int) -> Iterator[_Item]:
        for layer in (self.data, getattr(self.data, "dataset", None), getattr(self.data, "sampler", None)):
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(data_pass)  # type: ignore[union-attr]
        if isinstance(getattr(self.data, "generator", None), torch.Generator):
            self.data.generator.manual_seed(rng.derive(self.seed, "order", data_pass))
        rng.seed_all(rng.derive(self.seed, "order", data_pass))
        batches = iter(self.data)
        for position in count(first):
            rng.seed_all(rng.derive(self.seed, "load", data_pass, position))
            before = None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield _Item(batch, before)

"""The source for data that can only be read in order."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch

from disttrain import nested
from disttrain.data.batches import MicroBatch
from disttrain.data.fingerprints import BatchChecksum, differ
from disttrain.data.sizes import Collate, Collated, Origin, Sizer, is_empty, length_of
from disttrain.data.sources import Source, StreamState
from disttrain.data.workers import PassSeeds, is_plain_loader, iterate, loader_like, prefetch_a_window
from disttrain.errors import RankMismatchError
from disttrain.runtime import comm, progress, rng
from disttrain.runtime.checks import Checks

# How many batches the ranks compare to learn whether a stream shards itself.
_PROBE_LENGTH = 8
_OTHER_STREAMS = (
    "The stream gives each rank other batches. If it is split among the ranks already, pass disttrain.sharded(data). "
    "If each rank only shuffles or augments it in its own way, each sample would count once per rank: give it one seed "
    "on all ranks."
)
_CANNOT_RESUME = (
    "The stream gives other batches than before the checkpoint, both from its saved state and from the start of the "
    "epoch, so samples would be repeated or lost. Seed it, and keep all that it needs in its state_dict."
)


class _Item(NamedTuple):
    batch: Any
    origin: Origin | None
    # From before this batch, since after its last one a stream may have reset itself already.
    stream_state: StreamState | None


class _Probe(NamedTuple):
    """A pass that `start` has begun to read."""

    seed: int
    data_pass: int
    first_batch: BatchChecksum
    items: Iterator[_Item]


class StreamSource(Source):
    """Reads a stream. If all ranks have the same one, each keeps every n-th batch. If not, each keeps all its own."""

    def __init__(
        self, data: Iterable[Any], seed: int, sizer: Sizer, declared_sharded: bool, trust_length: bool
    ) -> None:
        super().__init__(seed)
        self.data: Any = data
        self.batch_size = getattr(data, "batch_size", None)
        self.states_batch_size = self.batch_size is not None
        self.shared = not declared_sharded
        self._sizer, self._trust_length = sizer, trust_length
        self._undecided = not declared_sharded and comm.world.size > 1
        self._batches: Any = _with_origins(data) if is_plain_loader(data) else data
        self._pass_seeds = None
        if is_plain_loader(data) and getattr(data, "persistent_workers", False):
            loader: Any = self._batches
            loader.worker_init_fn = self._pass_seeds = PassSeeds(loader.worker_init_fn)
        # Workers hold copies of the dataset, so its own state says nothing of them.
        holders = [data] if getattr(data, "num_workers", 0) else [data, getattr(data, "dataset", None)]
        self._stateful = next((h for h in holders if hasattr(h, "state_dict") and hasattr(h, "load_state_dict")), None)
        self._restored = False
        self._probed: _Probe | None = None
        self._initial_state = self._state()

    def layers(self) -> list[Any]:
        return [self.data, getattr(self.data, "dataset", None), getattr(self.data, "sampler", None)]

    def length(self) -> int | None:
        return length_of(self.data) if self._trust_length else None

    def start(self, data_pass: int, checks: Checks) -> None:
        """Read the first batches if the batch size is unknown, or whether the ranks have the same stream."""
        if not self._undecided and self.batch_size is not None:
            return
        items = self._read(data_pass, 0)
        first = list(islice(items, _PROBE_LENGTH if self._undecided else 1))
        while 0 < len(first) < _PROBE_LENGTH and is_empty(first[-1].batch) and (item := next(items, None)):
            first.append(item)
        self._probed = _Probe(self.seed, data_pass, self._first_batch, chain(first, items))
        if self.batch_size is None:
            batches = [item.batch for item in first if not is_empty(item.batch)]
            self._sizer.learn(batches)
            size = self._sizer.of_batch(batches[0]).samples if batches else 0
            self.batch_size = max(comm.gather_objects("compare batch sizes", size)) or None
        if self._undecided:
            checksums = [nested.fingerprint(item.batch) for item in first]
            if any(found != checksums for found in comm.gather_objects("compare the streams", checksums)):
                checks.stop("data", _OTHER_STREAMS, RankMismatchError)
                self.shared = False
            self._undecided = False

    def peek(self, data_pass: int) -> None:
        if self._stateful is not None:
            self._load(self._initial_state)
        next(self._read(data_pass, 0), None)

    def restore(self, stream_state: StreamState | None) -> None:
        self.stream_state, self._restored = stream_state, self._stateful is not None

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        items, (rank, ranks) = self._from(data_pass, start // self.shards), self.readers()
        for first in count(start, comm.world.size):
            turn = list(islice(items, ranks))
            if turn:
                self.stream_state = turn[-1].stream_state
                self.read_so_far = first + len(turn) if self.shared else 0
            if len(turn) <= rank:
                return
            checksum = nested.fingerprint(turn[0].batch) if ranks > 1 else 0
            yield MicroBatch(
                turn[rank].batch, first + comm.world.rank, origin=turn[rank].origin, order_checksum=checksum
            )

    def _from(self, data_pass: int, skip: int) -> Iterator[_Item]:
        """Read a pass, less its first `skip` batches."""
        probed, self._probed = self._probed, None
        restored, self._restored = self._restored, False
        if restored and self.stream_state is not None and skip:
            return self._after(self.stream_state, data_pass, skip)
        if restored and self.stream_state is not None:
            # The state is that of the last batch of the pass before; let the stream finish that pass.
            self._load(self.stream_state.state)
            deque(self._read(max(data_pass - 1, 0), 0), maxlen=0)
        elif probed and ((probed.seed, probed.data_pass) == (self.seed, data_pass) or isinstance(self.data, Iterator)):
            self._first_batch = probed.first_batch
            return islice(probed.items, skip, None)
        elif restored:
            self._load(self._initial_state)
        return islice(self._read(data_pass, 0), skip, None)

    def _after(self, stream_state: StreamState, data_pass: int, skip: int) -> Iterator[_Item]:
        """Go on from a stream's own state, if that gives the same batch again. A shuffle buffer is often missing."""

        def read_up_to_the_position(state: Any, first: int) -> tuple[Iterator[_Item], StreamState | None]:
            self._load(state)
            items = self._read(data_pass, first)
            last = next(islice(items, skip - 1 - first, None), None)
            return items, None if last is None else last.stream_state

        items, from_the_state = read_up_to_the_position(stream_state.state, skip - 1)
        if from_the_state and not differ(stream_state.checksum.whole, from_the_state.checksum.whole):
            return items
        comm.announce("the stream's own state does not bring it back to where it was, so the epoch is read again")
        items, from_the_start = read_up_to_the_position(self._initial_state, 0)
        is_known = stream_state.checksum.whole is not None
        if from_the_start and is_known and not stream_state.checksum.differs_from(from_the_start.checksum):
            return items
        self._first_batch = BatchChecksum()
        if not from_the_state or stream_state.checksum.differs_from(from_the_state.checksum):
            self.fault = _CANNOT_RESUME
        return read_up_to_the_position(stream_state.state, skip - 1)[0]

    def _state(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def _load(self, state: Any) -> None:
        assert self._stateful is not None
        self._stateful.load_state_dict(copy.deepcopy(state))

    def _read(self, data_pass: int, first: int) -> Iterator[_Item]:
        self.set_epoch(data_pass)
        if isinstance(getattr(self.data, "generator", None), torch.Generator):
            self.data.generator.manual_seed(rng.derive(self.seed, "order", data_pass))
        rng.seed_all(rng.derive(self.seed, "order", data_pass))
        if self._pass_seeds is not None:
            own = rng.derive(self.seed, "workers", data_pass, 0 if self.shared else comm.world.rank)
            self._pass_seeds.seed.fill_(own if data_pass else -1)
        batches, depth = iterate(self._batches), 0
        for position in count(first):
            rng.seed_all(rng.derive(self.seed, "load", data_pass, position))
            before = self._state()
            progress.beat()
            try:
                batch = next(batches)
            except StopIteration:
                return
            # The first batches are read before the window's size is known.
            wanted = self.batches_per_rank * self.readers()[1]
            if wanted > depth and self._batches is not self.data:
                depth = wanted
                prefetch_a_window(batches, batch, wanted)
            origin = Origin(self.data.batch_size) if self.states_batch_size else None
            if isinstance(batch, Collated):
                batch, origin = batch
            if position == 0:
                self._first_batch = BatchChecksum.of(batch)
            yield _Item(batch, origin, None if before is None else StreamState(before, BatchChecksum.of(batch)))


def _with_origins(loader: Any) -> Iterable[Any]:
    collate = loader.collate_fn if loader.batch_size is None else Collate(loader.collate_fn)
    settings = {"batch_size": loader.batch_size, "drop_last": loader.drop_last, "generator": loader.generator}
    return loader_like(loader, loader.dataset, collate_fn=collate, **settings)

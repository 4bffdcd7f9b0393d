"""Cuts the data into windows that all ranks agree on."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from disttrain import comm
from disttrain.data.sources import source_for
from disttrain.data.window import MicroBatch, Window
from disttrain.errors import CheckpointError, ConfigurationError, RankMismatchError

_SAME_DATA = "Give every rank the same data in the same order, or pass disttrain.sharded(data) if each has its own."


class Feed:
    """`measure(batch, data_pass)` fills in a batch's `samples` and `count` as it is read."""

    def __init__(self, data: Any, seed: int, measure: Callable[[MicroBatch, int], None]) -> None:
        self.data = data
        self.source = source_for(data, seed)
        self.batches_per_rank = 1
        self._measure = measure
        self._spare: MicroBatch | None = None
        self.rewind()

    def rewind(self) -> None:
        self._go_to(0, 0)
        self._source_state: Any = None

    def _go_to(self, data_pass: int, position: int) -> None:
        self.data_pass, self.position = data_pass, position
        self._batches: Iterator[MicroBatch] | None = None
        # Read, but not yet handed out, because a rank asked to stop.
        self._waiting: list[MicroBatch] | None = None

    def start(self) -> None:
        """Check the data on all ranks, before a run."""
        source = self.source
        if self._batches is None:
            source.start()
        try:
            length: int | None = len(source)
        except TypeError:
            length = None
        identity = source.identity() if source.shared and comm.world.size > 1 else "its own share"
        identities, lengths = zip(*comm.gather_objects("compare the data", (identity, length)), strict=True)
        if len(set(identities)) > 1 or (source.shared and len(set(lengths)) > 1):
            found = identities if len(set(identities)) > 1 else [f"{n} batches" for n in lengths]
            raise RankMismatchError(f"The ranks have different data ({comm.describe_ranks(found)}). {_SAME_DATA}")
        # The positions in one pass, if known.
        self.length = None if None in lengths else max(lengths) * (1 if source.shared else comm.world.size)
        if self.length == 0:
            raise ConfigurationError("The data has no batches. Check the dataset, and drop_last with its batch size.")

    def windows_per_pass(self) -> int | None:
        return None if self.length is None else math.ceil(self.length / (comm.world.size * self.batches_per_rank))

    def pass_is_over(self) -> bool:
        return self.length is not None and self.position >= self.length

    def next_pass(self) -> None:
        self._go_to(self.data_pass + 1, 0)

    def next_window(self, local_stop: int) -> tuple[Window | None, int]:
        """Return the next window, or None at the end of a pass, and the highest of the ranks' stop codes."""
        local = self._read()
        samples, count = sum(micro.samples for micro in local), sum(micro.count for micro in local)
        checksum = local[0].order_checksum if local else 0
        message = (local_stop, len(local), samples, count, checksum, self.source.read_so_far, self._spare is None)
        everyone = comm.exchange("go on to the next batches", message)
        stops, lengths, sample_counts, counts, checksums, progress, lacking = zip(*everyone, strict=True)
        if any(stops):
            return None, int(max(stops))
        self._waiting = None
        longest, total = int(max(lengths)), int(sum(lengths))
        orders = {checksum for checksum, length in zip(checksums, lengths, strict=True) if length}
        if len(orders) > 1 or len(set(progress)) > 1:
            raise RankMismatchError(
                f"The ranks read different data near batch {self.position}, perhaps from a sampler or stream with "
                f"an unseeded generator of its own. {_SAME_DATA}"
            )
        if not total:
            if self.position == 0:
                raise ConfigurationError(
                    f"The data gave no batches in pass {self.data_pass + 1}. It is empty, or a generator that can "
                    "be read only once; pass a DataLoader or a list."
                )
            return None, 0
        if any(lacking):
            # A rank that never had a batch borrows one to use as its filler.
            lent = comm.broadcast_object("lend a filler", self._spare, source=lengths.index(longest))
            self._spare = self._spare or lent
        if len(local) < longest:
            assert self._spare is not None
            local += [dataclasses.replace(self._spare, is_filler=True, samples=0, count=0.0)] * (longest - len(local))
        self.position += total if self.source.shared else longest * comm.world.size
        self._source_state = self.source.state()
        return Window(local, total, int(sum(sample_counts)), math.fsum(counts), self.data_pass), 0

    def _read(self) -> list[MicroBatch]:
        if self._waiting is None:
            # Kept only if the reading succeeds: a generator that raised would look like the end of the data.
            batches, self._batches = self._batches or self.source.open(self.data_pass, self.position), None
            local = list(islice(batches, self.batches_per_rank))
            for micro in local:
                self._measure(micro, self.data_pass)
                self._spare = micro
            self._batches, self._waiting = batches, local
        return self._waiting

    def state_dict(self) -> dict[str, Any]:
        """Call on all ranks."""
        states = comm.gather_objects("save the data position", self._source_state)
        return {
            "pass": self.data_pass,
            "position": self.position,
            "length": self.length,
            "batch_size": self.source.batch_size,
            "shared": self.source.shared,
            "streams": states[:1] if self.source.shared else states,
        }

    def load_state_dict(self, state: dict[str, Any], pass_is_done: bool) -> None:
        """With `pass_is_done`, only the number of the pass matters: `next_pass` comes next."""
        source, position, streams = self.source, state["position"], state["streams"]
        same_split = state["shared"] == source.shared and (source.shared or len(streams) == comm.world.size)
        if not pass_is_done and position:
            if not same_split:
                raise CheckpointError(
                    "The checkpoint was saved within an epoch of data that shards itself, so it resumes only on the "
                    "same number of ranks. Use that number, or a checkpoint from the end of an epoch."
                )
            position = self._converted(state)
        self._go_to(state["pass"], position)
        self._source_state = streams[0 if source.shared else comm.world.rank] if same_split else None
        source.restore(self._source_state)

    def _converted(self, state: dict[str, Any]) -> int:
        """A stored position, in batches of today's size."""
        old, new = state["batch_size"], self.source.batch_size
        if old is None or new is None or old == new:
            if None not in (state["length"], self.length) and state["length"] != self.length:
                raise CheckpointError(
                    f"The checkpoint was saved within an epoch of {state['length']} batches, but the data now has "
                    f"{self.length}. Use the same data, or load only the weights."
                )
            return int(state["position"])
        if state["position"] == state["length"] and self.length is not None:
            return self.length
        position, rest = divmod(state["position"] * old, new)
        if rest or not self.source.shared:
            raise CheckpointError(
                f"The checkpoint stopped after {state['position']} batches of {old}, which batches of {new} cannot "
                f"continue. Use batch size {old}."
            )
        return int(position)

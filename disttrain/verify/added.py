"""The updates that verify adds after the script's own: a short window, and an uneven one.

A script's first windows tend to be full and even, where a wrong weight or a filler cannot show.
"""

import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from disttrain.data import MicroBatch
from disttrain.runtime import comm
from disttrain.verify.batches import ITEMS, SAME, SampleAxes, Samples, pickled, possible_axes
from disttrain.verify.record import AddedWindow


@dataclass
class _Kept:
    position: int
    samples: bytes | None
    batch: bytes | None
    claimed_size: int


class FirstBatches:
    """The script's first batches, from all ranks. Added batches are parts of these, so their samples fit together."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []
        self._latest: MicroBatch | None = None
        self.collate: Callable[[list[Any]], Any] | None = None

    def note(self, batches: list[MicroBatch], loaded: list[Samples | None]) -> None:
        """Keep some of a window's batches. Call on all ranks, before a window's first forward pass."""
        self.collate = self.collate or next((found.collate for found in loaded if found is not None), None)
        self._latest = batches[-1] if batches else self._latest
        if len(self._kept) > 2 * comm.world.size:
            return
        local = [
            _Kept(micro.position, found.data if found else None, _pickled_or_none(micro.batch), micro.samples)
            for micro, found in zip(batches[:3], loaded, strict=False)
        ]
        everyone = comm.gather_objects("share the first batches", local)
        self._kept += sorted(itertools.chain(*everyone), key=lambda kept: kept.position)

    def refill(self, fillers: list[MicroBatch]) -> None:
        """Make fillers repeat this rank's latest batch, as in a real run.

        On new data they borrow another rank's, and a batch that counts twice leaves a mean as it is.
        """
        if (latest := self._latest) is not None:
            fillers[:] = [replace(filler, batch=latest.batch, x=latest.x, y=latest.y) for filler in fillers]

    def windows(self, global_batches: int, with_fillers: bool) -> list[AddedWindow] | str:
        """Return the windows to add, or why there are none. They are small, so that the plain check fits in memory."""
        collated = not all(kept.samples for kept in self._kept)
        if not self._kept or (collated and not all(kept.batch for kept in self._kept)):
            return "the script's batches cannot be pickled"
        try:
            return self._cut(collated, global_batches, with_fillers)
        except Exception as error:  # The batches' own classes may raise anything.
            return f"cutting the script's batches raised {type(error).__name__}"

    def _cut(self, collated: bool, global_batches: int, with_fillers: bool) -> list[AddedWindow]:
        ranks = comm.world.size
        batches = [pickle.loads((kept.batch if collated else kept.samples) or b"") for kept in self._kept]
        if collated:
            # Where the shapes allow several axes, cutting along the trainer's puts its choice to the test.
            # The plain check finds the axis by itself.
            claimed, uncut = tuple(kept.claimed_size for kept in self._kept), SampleAxes((0,) * len(batches), SAME)
            axes = min(possible_axes(batches), key=lambda axes: axes.sizes != claimed, default=uncut)
        else:
            axes = SampleAxes(tuple(map(len, batches)), ITEMS)

        def window(kind: str, length: int) -> AddedWindow:
            added = AddedWindow(kind, [], collated, [])
            for position in range(length):
                batch, size = batches[position % len(batches)], axes.sizes[position % len(batches)]
                if kind == "uneven" and (length - position) % 2 == 1 and size > 1:
                    size = _smaller(size)
                    batch = axes.first(batch, size)
                added.batches.append(pickled(batch))
                added.sizes.append(size)
            return added

        windows = []
        if with_fillers and global_batches > 1:
            length = ranks + 1 if global_batches > 2 * ranks else max(1, ranks - 1)
            windows.append(window("short", length))
        length = min(global_batches, max(3, 2 * ranks))
        if with_fillers and ranks > 1 and length > 2:
            length -= 1
        windows.append(window("uneven", length))
        return windows


def data_of(window: AddedWindow, collate: Callable[[list[Any]], Any] | None, batch_size: int | None) -> Any:
    """Return what the trainer is to read. With `batch_size`, the samples are dealt into batches of that size."""
    batches = [pickle.loads(batch) for batch in window.batches]
    if window.collated:
        return batches
    samples = list(itertools.chain(*batches))
    ends = [*range(batch_size, len(samples), batch_size), len(samples)] if batch_size else None
    edges = itertools.pairwise([0, *(ends or itertools.accumulate(window.sizes))])
    return DataLoader(samples, batch_sampler=[list(range(*edge)) for edge in edges], collate_fn=collate)  # type: ignore[arg-type]


def _smaller(size: int) -> int:
    """Return about a third, but two if possible, since BatchNorm and `squeeze()` fail on one sample."""
    return max(size // 3, 2) if size > 2 else 1


def _pickled_or_none(batch: Any) -> bytes | None:
    try:
        return pickled(batch)
    except Exception:  # An object's own __reduce__ may raise anything.
        return None

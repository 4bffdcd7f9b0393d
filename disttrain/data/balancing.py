"""`balanced`: cuts each of the loader's windows into micro-batches with little padding, and deals them to the ranks.

The cut never depends on the number of ranks, so that every layout draws the same dropout masks and augmentations.
"""

import bisect
import copy
import functools
import heapq
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from disttrain import nested
from disttrain.data.batches import MicroBatch
from disttrain.data.indexed import IndexedSource, checksum_of
from disttrain.data.sizes import length_of
from disttrain.data.sources import Sharded
from disttrain.data.workers import is_plain_loader
from disttrain.errors import ConfigurationError, require_positive
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks
from disttrain.wording import shown

_BISECTIONS = 16


@dataclass(eq=False)
class Balanced:
    """What `balanced` returns. To anything but a trainer, this is the plain loader."""

    loader: DataLoader[Any]
    lengths: np.ndarray
    max_tokens: float | None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def require_a_length_per_sample(self) -> None:
        if (samples := length_of(self.loader.dataset)) != len(self.lengths):
            raise ConfigurationError(
                f"balanced has {len(self.lengths)} lengths, but the loader's data set has {samples} samples. Give one "
                "for each index of that data set: for a Subset or a split, only those of its own samples."
            )


def balanced(loader: Iterable[Any], lengths: Any, *, max_tokens: float | None = None) -> Iterable[Any]:
    """Keep each update's samples, and regroup them into micro-batches with little padding and equal work per rank.

    The update is that of the plain loader, up to the random numbers of dropout and augmentation. It is not if the
    model or the loss depends on the padded width or on the other samples of a micro-batch; a check then stops the run.

    Args:
        loader: A DataLoader with a `batch_size`, whose collate function pads each batch to its longest sample.
        lengths: `lengths[i]` is the length of `loader.dataset[i]`, in tokens or any other unit.
        max_tokens: No micro-batch has more tokens than this, padding included. Default: an update has as many
            micro-batches as the loader would give it, and none is larger than the largest of those.

    Example:
        lengths = [len(x) for x, _ in train_loader.dataset]
        trainer.run(disttrain.balanced(train_loader, lengths))
    """
    if isinstance(loader, Sharded):
        return Sharded(balanced(loader.data, lengths, max_tokens=max_tokens))
    if not isinstance(loader, DataLoader) or not is_plain_loader(loader) or isinstance(loader.dataset, IterableDataset):
        kind = "stream's DataLoader" if is_plain_loader(loader) else type(loader).__name__
        raise ConfigurationError(
            "balanced chooses samples by their index, so its first argument must be a plain DataLoader over a "
            f"map-style data set, but is a {kind}. It cannot regroup a stream, a list of batches, or a loader that "
            "Accelerate has prepared."
        )
    if type(loader.batch_sampler) is not BatchSampler or length_of(loader) is None:
        raise ConfigurationError(
            "balanced needs a loader with a batch_size and a length. Give it those and no batch_sampler, and pass "
            "max_tokens= for batches of varying size."
        )
    data = Balanced(loader, _as_lengths(lengths), None)
    data.require_a_length_per_sample()
    if max_tokens is not None:
        longest = float(data.lengths.max(initial=0))
        # A budget that no window reaches is as good as an infinite one, and can be halved.
        data.max_tokens = min(require_positive("max_tokens", max_tokens), max(longest, 1) * 2**40)
        if longest > max_tokens:
            raise ConfigurationError(
                f"max_tokens is {max_tokens:g}, but sample {data.lengths.argmax()} alone has the length {longest:g}. "
                "Raise max_tokens; or truncate the samples, and their lengths too."
            )
    return data


def _as_lengths(lengths: Any) -> np.ndarray:
    try:
        found = np.asarray(lengths.cpu() if isinstance(lengths, torch.Tensor) else lengths)
    except ValueError:  # The samples themselves, which are ragged.
        found = np.asarray(None)
    if found.ndim != 1 or found.dtype.kind not in "iuf":
        raise ConfigurationError(
            "lengths must be a list, array or tensor with one number of at least 0 per sample, such as "
            f'[len(sample["input_ids"]) for sample in dataset], but is {shown(lengths)}.'
        )
    if not (is_sound := np.isfinite(found) & (found >= 0)).all():
        index = is_sound.argmin()
        raise ConfigurationError(
            f"lengths must have one number of at least 0 per sample, but [{index}] is {found[index]}."
        )
    return np.ascontiguousarray(found)


class _Share(NamedTuple):
    """This rank's part of a window."""

    batches: list[MicroBatch]
    # How many of the loader's own batches this rank would have read.
    positions: int


class BalancedSource(IndexedSource):
    """Regroups each window. Positions count the loader's own batches, so a run resumes with or without `balanced`."""

    regroups = True

    def __init__(self, data: Balanced, seed: int, declared_sharded: bool) -> None:
        super().__init__(data.loader, seed, declared_sharded)
        self._data = data
        self._shares: Iterator[_Share] = iter(())
        self._cost = _tokens_of if _joins_samples(self.loader.collate_fn) else cost_of
        # What a row costs beside its length, as an image beside its caption does. In the unit of the lengths.
        self._row_cost = math.inf

    def start(self, data_pass: int, checks: Checks) -> None:
        super().start(data_pass, checks)
        if self._data.max_tokens is None and self._cost is cost_of:
            # One rank measures, since all must make the same cut.
            self._row_cost = comm.broadcast_object("size the samples", 0.0 if comm.world.rank else self._measure_row())

    def _measure_row(self) -> float:
        """Return the part of a collated sample that does not grow with its length. Infinite if that cannot be told."""
        lengths = self._data.lengths
        if not len(lengths) or lengths.min() == lengths.max():
            return math.inf
        short, long = int(lengths.argmin()), int(lengths.argmax())
        with rng.preserved(torch.device("cpu")):
            try:
                small, large = self.load_samples([short, long], functools.partial(_sizes_of, self.loader.collate_fn))
            except Exception:  # A collate function need not work on one sample, and so is given none.
                return math.inf
        per_token = (large - small) / (float(lengths[long]) - float(lengths[short]))
        return max(0.0, small / per_token - float(lengths[short])) if per_token > 0 else math.inf

    def describe(self) -> str:
        lengths = zlib.crc32(self._data.lengths.data)
        return f"{super().describe()}, balanced by lengths with checksum {lengths}, max_tokens {self._data.max_tokens}"

    def set_epoch(self, data_pass: int) -> None:
        super().set_epoch(data_pass)
        self._data.require_a_length_per_sample()

    def open(self, data_pass: int, start: int) -> Iterator[MicroBatch]:
        # The workers are given the batches of windows that `take` has not reached yet.
        self._shares, to_load = itertools.tee(self._regroup(data_pass, start))
        return self._load((micro for share in to_load for micro in share.batches), data_pass)

    def take(self, batches: Iterator[MicroBatch]) -> tuple[list[MicroBatch], int]:
        share = next(self._shares, _Share([], 0))
        return list(itertools.islice(batches, len(share.batches))), share.positions

    def rewind(self) -> None:
        super().rewind()
        self._shares = iter(())

    def _regroup(self, data_pass: int, start: int) -> Iterator[_Share]:
        assert self.batch_size is not None
        world, per_rank = comm.world, self.batches_per_rank
        rank, ranks = self.readers()
        loaders_batches = self._index_batches(data_pass, start)
        for number in itertools.count():
            if not (window := list(itertools.islice(loaders_batches, per_rank * ranks))):
                return
            indices = list(itertools.chain.from_iterable(window))
            found = self._data.lengths[indices].astype(np.float64)
            places, cut = self._cut(found, len(window))
            lengths = found[places].tolist()
            shares = deal([self._cost(rows, lengths) for rows in cut], ranks, self.ranks_in_step)
            first = start + number * per_rank * world.size + (0 if self.shared else world.rank * per_rank)
            batches = [
                MicroBatch(
                    None,
                    first * self.batch_size + rows.start,
                    [indices[places[row]] for row in rows],
                    order_checksum=checksum_of(window[0]) if ranks > 1 else 0,
                    places=[first * self.batch_size + place for place in places[rows.start : rows.stop]],
                    lengths=lengths[rows.start : rows.stop],
                )
                # The shares rotate, so that the longest samples do not always land on one rank.
                for rows in map(cut.__getitem__, shares[(rank - number) % ranks])
            ]
            yield _Share(batches, len(window[rank::ranks]))

    def _cut(self, found: np.ndarray, batches: int) -> tuple[list[int], list[range]]:
        """Return an order of the window's samples, and its micro-batches. Each has its longest sample first."""
        size, places = self.batch_size, np.argsort(-found, kind="stable").tolist()
        lengths = found[places].tolist()
        assert size is not None
        if self._data.max_tokens is not None:
            return places, cut_by_budget(lengths, self._data.max_tokens, batches, self._cost)
        if self._cost is cost_of:
            return places, cut_like_the_loader(lengths, size, self._row_cost)
        cut = _cut_evenly(lengths, sum(lengths), batches, _tokens_of)
        plain = [range(first, min(first + size, len(found))) for first in range(0, len(found), size)]
        if max(_tokens_of(rows, lengths) for rows in cut) <= max(found[rows].sum() for rows in plain):
            return places, cut
        return sorted(places, key=lambda place: place // size), plain


def _sizes_of(collate_fn: Callable[[Any], Any], samples: list[Any]) -> list[int]:
    return [nested.elements(collate_fn([copy.deepcopy(sample)])) for sample in samples]


def _joins_samples(collate_fn: Any) -> bool:
    """Whether this is Transformers' collator for padding-free batches, or TRL's in that mode."""
    is_flattening = any(kind.__name__ == "DataCollatorWithFlattening" for kind in type(collate_fn).__mro__)
    return is_flattening or getattr(collate_fn, "padding_free", False) is True


# These take lengths in falling order. A micro-batch is a range of those.
Cost = Callable[[range, Sequence[float]], float]


def cost_of(rows: range, lengths: Sequence[float]) -> float:
    """The tokens of a padded micro-batch."""
    return len(rows) * lengths[rows.start]


def _tokens_of(rows: range, lengths: Sequence[float]) -> float:
    """The tokens of a padding-free one."""
    return sum(lengths[rows.start : rows.stop])


def cut_by_size(samples: int, size: int) -> list[range]:
    """Cut micro-batches of `size` samples. If one is short, it gets the longest samples."""
    return [range(max(0, stop - size), stop) for stop in reversed(range(samples, 0, -size))]


def cut_like_the_loader(lengths: Sequence[float], size: int, row_cost: float) -> list[range]:
    """Cut as many micro-batches as a loader with this batch size, of equal cost and none above the loader's largest."""
    cut = cut_by_size(len(lengths), size)
    if row_cost == math.inf:
        return cut
    costs = [length + row_cost for length in lengths]
    # The slack keeps rounding from pushing a row out.
    return _cut_evenly(costs, max(cost_of(rows, costs) for rows in cut) * (1 + 1e-12), len(cut), cost_of)


def cut_by_budget(lengths: Sequence[float], budget: float, batches: int, cost: Cost = cost_of) -> list[range]:
    """Cut micro-batches of about equal cost within `budget`. `batches` is how many the loader would have made."""
    count = min(_dividing_evenly(len(_filled(lengths, budget, cost)), batches), len(lengths))
    return _cut_evenly(lengths, budget, count, cost)


def _cut_evenly(lengths: Sequence[float], budget: float, count: int, cost: Cost) -> list[range]:
    """Cut `count` micro-batches, by the least budget up to `budget` that needs no more."""
    too_small = 0.0
    for _ in range(_BISECTIONS):
        middle = (too_small + budget) / 2
        if len(_filled(lengths, middle, cost)) <= count:
            budget = middle
        else:
            too_small = middle
    cut = _filled(lengths, budget, cost)
    while len(cut) < count:
        costliest = max((rows for rows in cut if len(rows) > 1), key=lambda rows: cost(rows, lengths))
        at, half = cut.index(costliest), len(costliest) // 2
        cut[at : at + 1] = costliest[:half], costliest[half:]
    return cut


def _filled(lengths: Sequence[float], budget: float, cost: Cost) -> list[range]:
    cut, start = [], 0
    totals = [0.0, *itertools.accumulate(lengths)] if cost is _tokens_of else None
    while start < len(lengths):
        if totals is not None:
            rows = bisect.bisect_right(totals, totals[start] + budget) - 1 - start
        else:
            rows = int(budget // lengths[start]) if lengths[start] else len(lengths)
        cut.append(range(start, min(start + max(rows, 1), len(lengths))))
        start = cut[-1].stop
    return cut


def _dividing_evenly(fewest: int, batches: int) -> int:
    """Return the next divisor or multiple of `batches`, which the number of ranks divides on every layout."""
    if fewest > batches:
        return batches * math.ceil(fewest / batches)
    return next(count for count in range(fewest, batches + 1) if batches % count == 0)


def deal(costs: Sequence[float], ranks: int, in_step: bool) -> list[list[int]]:
    """Return each rank's micro-batches, by number and costliest first. Their counts differ by one at most.

    With `in_step` the ranks meet at every micro-batch, so those of one turn must be alike. Else only totals matter.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    each, extra = divmod(len(costs), ranks)
    # The rank at the top gets the next one: by its turn, its load and its number.
    waiting = [(0, 0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        _, load, rank = heapq.heappop(waiting)
        while len(shares[rank]) == each and not extra:
            _, load, rank = heapq.heappop(waiting)
        extra -= len(shares[rank]) == each
        shares[rank].append(number)
        if len(shares[rank]) <= each:
            heapq.heappush(waiting, (len(shares[rank]) if in_step else 0, load + costs[number], rank))
    return shares

"""Histograms of sharded tensors, counted on the leading bits of their floats.

Floats of one sign sort as their bits do, so a shift finds a value's bin with no search and no rounding.
The edges follow from the global range alone, so the ranks' counts merge by a sum.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disttrain.runtime import comm
from disttrain.shards import Shard
from disttrain.shards.moments import Moments, Scanner, merge_moments, pieces, stays_on_device
from disttrain.shards.norms import stored_values

# Keeps the sign, the exponent and four bits of the mantissa: 16 bins per doubling.
_COARSEST_SHIFT = 19
_KEYS_PER_SIGN = 2 ** (31 - _COARSEST_SHIFT)
# 32 doublings at the coarsest shift. Smaller magnitudes share the bin around zero.
_BINS_PER_SIGN = _ZERO_BIN = 512
_BINS = 2 * _BINS_PER_SIGN + 1
# A narrow range gets between half this many bins and this many.
_NARROW_BINS = 256
_MAGNITUDE = 2**31 - 1
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class Histogram:
    moments: Moments
    # Each bin's upper edge. The first bin starts at the minimum; a run of empty bins is one bin.
    limits: np.ndarray
    counts: np.ndarray


def global_histograms(groups: Sequence[Sequence[Shard]]) -> list[Histogram]:
    """One histogram per group of shards, in four collectives however many there are."""
    most = max((sum(shard.spec.numel for shard in group) for group in groups), default=0)
    counts = np.zeros((len(groups), _BINS), np.int32 if most < 2**31 else np.int64)
    scanner, local, own_bins = Scanner(), [], []
    # On the host, wide bins are counted in the pass that finds the range. Few tensors need a second.
    for group, row in zip(groups, counts, strict=True):
        keys = _KeyCounter(scanner, _COARSEST_SHIFT, 0, 2 * _KEYS_PER_SIGN)
        local.append(scanner.scan(group, keys.add))
        own_bins.append(_WideBins(local[-1]))
        own_bins[-1].fill(row, keys.counts)
    scanner.finish()
    moments, bins = merge_moments(local), list[_WideBins | _NarrowBins]()
    for group, found, wide, row in zip(groups, moments, own_bins, counts, strict=True):
        if narrow := _NarrowBins.fitting(found):
            narrow.recount(row, [shard for shard in group if not stays_on_device(shard)], scanner)
        bins.append(narrow or wide.widened(row, found))
    _count_on_devices(groups, bins, counts)
    # What no bin has taken is zero, or too small for one.
    counts[:, _ZERO_BIN] += np.array([own.count for own in local], counts.dtype) - counts.sum(1, counts.dtype)
    comm.reduce_(torch.from_numpy(counts))
    keep = counts > 0
    # An empty bin stays if its upper edge is the lower edge of a filled one.
    keep[:, :-1] |= keep[:, 1:]
    limits = [chosen.limits() for chosen in bins]
    return [_compact(*found) for found in zip(moments, limits, counts, keep, strict=True)]


def _count_on_devices(
    groups: Sequence[Sequence[Shard]], bins: Sequence["_WideBins | _NarrowBins"], counts: np.ndarray
) -> None:
    """Add the values that lie on a device to `counts`, with one wait. `bincount` would wait for every piece."""
    total = torch.from_numpy(counts)
    tables: dict[torch.device, Tensor] = {}
    for number, (group, chosen) in enumerate(zip(groups, bins, strict=True)):
        for shard in group:
            if shard.data is None or not (shard.spec.owned and shard.spec.length and stays_on_device(shard)):
                continue
            device = shard.data.device
            if device not in tables:
                tables[device] = torch.zeros_like(total, device=device)
            row = tables[device][number]
            for piece in pieces(stored_values(shard.data), shard.scale):
                assert isinstance(piece, Tensor)
                bits = piece.clamp(-_LARGEST, _LARGEST).float().view(torch.int32)
                # The bin around zero is worked out from the others, so it can take what belongs in none.
                indices = chosen.indices(bits).where(piece.isfinite(), _ZERO_BIN)
                row.index_add_(0, indices, row.new_ones(1).expand(len(piece)))
    for table in tables.values():
        total += table.cpu()


class _KeyCounter:
    """How many values have each of `size` keys from `first` on, a key being the unsigned bits above `shift`."""

    def __init__(self, scanner: Scanner, shift: int, first: int, size: int) -> None:
        self._scratch, self._shift, self._first = scanner.scratch.view(np.uint32), shift, first
        self.counts = np.zeros(size, np.int64)

    def add(self, piece: np.ndarray) -> None:
        single = piece if piece.itemsize == 4 else piece.clip(-_LARGEST, _LARGEST).astype(np.float32)
        keys = np.right_shift(single.view(np.uint32), self._shift, out=self._scratch[: len(piece)])
        bits = torch.from_numpy((keys - self._first if self._first else keys).view(np.int32))
        # NumPy's would first widen the keys to 64 bits.
        found = torch.bincount(bits).numpy()
        self.counts[: len(found)] += found


class _WideBins:
    """Equally many bins per doubling on both sides of zero, up to the largest magnitude."""

    def __init__(self, moments: Moments) -> None:
        largest = _bits(max(-moments.minimum, moments.maximum))
        self._stop = max((largest >> _COARSEST_SHIFT) + 1, _BINS_PER_SIGN + 1)
        self._start = self._stop - _BINS_PER_SIGN

    def fill(self, row: np.ndarray, by_key: np.ndarray) -> None:
        row[:_ZERO_BIN] = by_key[_KEYS_PER_SIGN + self._stop - 1 : _KEYS_PER_SIGN + self._start - 1 : -1]
        row[_ZERO_BIN + 1 :] = by_key[self._start : self._stop]

    def widened(self, row: np.ndarray, moments: Moments) -> "_WideBins":
        """Return the bins of the global range, and move this rank's counts into them."""
        wider = _WideBins(moments)
        if wider._stop != self._stop:
            by_sign = np.zeros((2, _KEYS_PER_SIGN), row.dtype)
            by_sign[:, self._start : self._stop] = row[_ZERO_BIN + 1 :], row[_ZERO_BIN - 1 :: -1]
            wider.fill(row, by_sign.ravel())
        return wider

    def indices(self, bits: Tensor) -> Tensor:
        from_zero = ((bits & _MAGNITUDE) >> _COARSEST_SHIFT).sub_(self._start - 1).clamp_(min=0)
        return torch.where(bits < 0, _ZERO_BIN - from_zero, _ZERO_BIN + from_zero)

    def limits(self) -> np.ndarray:
        return _wide_limits(self._start, self._stop)


class _NarrowBins:
    """Finer bins, for values of one sign that lie close together, such as a norm layer's weights."""

    def __init__(self, smallest: int, largest: int, shift: int, negative: bool) -> None:
        self._start, self._stop = smallest >> shift, (largest >> shift) + 1
        self._shift, self._negative = shift, negative

    @classmethod
    def fitting(cls, moments: Moments) -> "_NarrowBins | None":
        if not moments.count or moments.minimum <= 0 <= moments.maximum:
            return None
        smallest, largest = sorted((_bits(moments.minimum), _bits(moments.maximum)))
        shift = ((largest - smallest) // _NARROW_BINS).bit_length()
        return cls(smallest, largest, shift, moments.maximum < 0) if shift < _COARSEST_SHIFT else None

    def recount(self, row: np.ndarray, group: Sequence[Shard], scanner: Scanner) -> None:
        size, sign = self._stop - self._start, self._negative << (31 - self._shift)
        keys = _KeyCounter(scanner, self._shift, sign + self._start, size)
        scanner.scan(group, keys.add)
        row[:] = 0
        row[:size] = keys.counts[::-1] if self._negative else keys.counts

    def indices(self, bits: Tensor) -> Tensor:
        keys = (bits & _MAGNITUDE) >> self._shift
        return self._stop - 1 - keys if self._negative else keys - self._start

    def limits(self) -> np.ndarray:
        edges = _edges(self._start, self._stop, self._shift)
        return -edges[-2::-1] if self._negative else edges[1:]


def _bits(value: float) -> int:
    """The bits of the value's magnitude as a float32."""
    return int.from_bytes(struct.pack(">f", min(abs(value), _LARGEST)))


def _edges(start: int, stop: int, shift: int) -> np.ndarray:
    return (np.arange(start, stop + 1, dtype=np.int32) << shift).view(np.float32).astype(np.float64)


@functools.lru_cache(maxsize=256)
def _wide_limits(start: int, stop: int) -> np.ndarray:
    edges = _edges(start, stop, _COARSEST_SHIFT)
    return np.concatenate([-edges[-2::-1], edges])


def _compact(moments: Moments, limits: np.ndarray, counts: np.ndarray, keep: np.ndarray) -> Histogram:
    if not moments.count:
        return Histogram(moments, np.empty(0), np.empty(0))
    (kept,) = keep.nonzero()
    kept = kept if counts[kept[0]] else kept[1:]
    limits = limits[kept]
    # Only float64 values, which are binned as float32, can lie beyond their bin.
    if limits[0] < moments.minimum or (len(limits) > 1 and limits[-2] > moments.maximum):
        limits = limits.clip(moments.minimum, moments.maximum)
    limits[-1] = moments.maximum
    return Histogram(moments, limits, counts[kept])

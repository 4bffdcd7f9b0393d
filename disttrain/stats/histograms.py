"""Histograms of sharded tensors, counted on the leading bits of their floats.

Floats of one sign sort as their bits do, so a shift finds a value's bin with no search and no rounding.
The edges follow from the global range alone, so the ranks' counts merge by a sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disttrain import comm
from disttrain.shards import Shard
from disttrain.stats.moments import LocalValues, Moments, global_moments

# Keeps the sign, the exponent and four bits of the mantissa: 16 bins per doubling.
_COARSEST_SHIFT = 19
_KEYS_PER_SIGN = 2 ** (31 - _COARSEST_SHIFT)
# 32 doublings at the coarsest shift. Smaller magnitudes share the bin around zero.
_BINS_PER_SIGN = 512
_BINS = 2 * _BINS_PER_SIGN + 1
# A narrow range gets between half this many bins and this many.
_NARROW_BINS = 256
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class Histogram:
    moments: Moments
    # Each bin's upper edge. The first bin starts at the minimum; a run of empty bins is one bin.
    limits: list[float]
    counts: list[float]


def global_histograms(groups: Sequence[Sequence[Shard]]) -> list[Histogram]:
    """One histogram per group of shards, in four collectives however many there are."""
    local = [LocalValues(group) for group in groups]
    moments = global_moments(local)
    bins = [_choose_bins(found) for found in moments]
    counts = comm.reduce_(_count(local, bins, max((found.count for found in moments), default=0))).numpy()
    return [_compact(*found) for found in zip(moments, bins, counts, strict=True)]


class _WideBins:
    """Equally many bins per doubling on both sides of zero, up to the largest magnitude."""

    def __init__(self, largest_bits: int) -> None:
        self._stop = max((largest_bits >> _COARSEST_SHIFT) + 1, _BINS_PER_SIGN + 1)
        self._start = self._stop - _BINS_PER_SIGN

    def count_keys(self, bits: Tensor) -> Tensor:
        # Negative values come first, by magnitude; then the positive ones.
        return torch.bincount((bits >> _COARSEST_SHIFT).add_(_KEYS_PER_SIGN), minlength=2 * _KEYS_PER_SIGN)

    def fill(self, row: Tensor, keys: Tensor) -> None:
        by_sign = keys.view(2, _KEYS_PER_SIGN)
        row[:_BINS_PER_SIGN] = by_sign[0, self._start : self._stop].flip(0)
        row[_BINS_PER_SIGN] = by_sign[:, : self._start].sum()
        row[_BINS_PER_SIGN + 1 :] = by_sign[1, self._start : self._stop]

    def limits(self) -> np.ndarray:
        edges = _edges(self._start, self._stop, _COARSEST_SHIFT)
        return np.concatenate([-edges[-2::-1], edges])


class _NarrowBins:
    """Finer bins, for values of one sign that lie close together, such as a norm layer's weights."""

    def __init__(self, smallest_bits: int, largest_bits: int, shift: int, negative: bool) -> None:
        self._start, self._stop = smallest_bits >> shift, (largest_bits >> shift) + 1
        self._shift, self._negative = shift, negative

    def count_keys(self, bits: Tensor) -> Tensor:
        keys = (bits & 0x7FFFFFFF).bitwise_right_shift_(self._shift).sub_(self._start)
        return torch.bincount(keys, minlength=self._stop - self._start)

    def fill(self, row: Tensor, keys: Tensor) -> None:
        row[: len(keys)] = keys.flip(0) if self._negative else keys

    def limits(self) -> np.ndarray:
        edges = _edges(self._start, self._stop, self._shift)
        return -edges[-2::-1] if self._negative else edges[1:]


_Bins = _WideBins | _NarrowBins


def _edges(start: int, stop: int, shift: int) -> np.ndarray:
    return (np.arange(start, stop + 1, dtype=np.int32) << shift).view(np.float32).astype(np.float64)


def _choose_bins(moments: Moments) -> _Bins:
    ends = (moments.minimum, moments.maximum)
    smallest, largest = sorted(int(np.float32(min(abs(end), _LARGEST)).view(np.int32)) for end in ends)
    if moments.count and (moments.minimum > 0 or moments.maximum < 0):
        shift = ((largest - smallest) // _NARROW_BINS).bit_length()
        if shift < _COARSEST_SHIFT:
            return _NarrowBins(smallest, largest, shift, negative=moments.maximum < 0)
    return _WideBins(largest)


def _count(groups: Sequence[LocalValues], bins: Sequence[_Bins], most: int) -> Tensor:
    shape, dtype = (len(groups), _BINS), torch.int32 if most < 2**31 else torch.int64
    table = None
    for index, (group, scheme) in enumerate(zip(groups, bins, strict=True)):
        keys = None
        for piece in group:
            if piece.dtype != torch.float32:
                piece = piece.clamp(-_LARGEST, _LARGEST).float()
            found = scheme.count_keys(piece.view(torch.int32))
            keys = found if keys is None else keys.add_(found)
        if keys is not None:
            table = torch.zeros(shape, dtype=dtype, device=keys.device) if table is None else table
            scheme.fill(table[index], keys)
    table = torch.zeros(shape, dtype=dtype) if table is None else table.cpu()
    # A group that holds a zero has wide bins.
    table[:, _BINS_PER_SIGN] += torch.tensor([group.implied_zeros for group in groups], dtype=dtype)
    return table


def _compact(moments: Moments, bins: _Bins, counts: np.ndarray) -> Histogram:
    if not moments.count:
        return Histogram(moments, [], [])
    keep = counts > 0
    first = keep.argmax()
    # An empty bin stays if its upper edge is the lower edge of a filled one.
    keep[first:-1] |= counts[first + 1 :] > 0
    kept = keep.nonzero()[0]
    limits = np.minimum(np.maximum(bins.limits()[kept], moments.minimum), moments.maximum)
    limits[-1] = moments.maximum
    return Histogram(moments, limits.tolist(), counts[kept].astype(np.float64).tolist())

"""Count, range and sums of sharded tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disttrain import comm
from disttrain.shards import Shard
from disttrain.stats.norms import chunks, read_scalars, stored_values

# On CPU a piece and its float64 copy stay in the cache; on a GPU fewer launches matter more.
_CPU_PIECE, _DEVICE_PIECE = 2**16, 2**21


@dataclass(slots=True)
class Moments:
    """All but `nonfinite` describe the finite values."""

    count: int
    nonfinite: int
    minimum: float
    maximum: float
    total: float
    squares: float

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    def variance(self, correction: int) -> float:
        if self.count <= correction:
            return math.nan
        if self.minimum == self.maximum:
            return 0.0
        return max(0.0, self.squares - self.total * self.mean) / (self.count - correction)


def pieces(values: Tensor, scale: float = 1.0) -> Iterator[Tensor]:
    """A dense tensor's true values in flat runs of float32, or of float64 if it holds that."""
    if not values.numel():
        return
    for piece in chunks(values, _CPU_PIECE if values.is_cpu else _DEVICE_PIECE):
        if piece.is_complex():
            piece = piece.abs()
        if piece.dtype not in (torch.float32, torch.float64):
            piece = piece.float()
        yield piece if scale == 1 else piece / scale


class LocalValues:
    """The elements of a group of shards that this rank answers for."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        owned = [shard for shard in shards if shard.place.owned]
        self._stored = [(stored_values(s.data.detach()), s.scale) for s in owned if s.data is not None]
        self.size = sum(shard.place.length for shard in owned)
        # The elements of absent gradients, and those that sparse ones leave out.
        self.implied_zeros = self.size - sum(values.numel() for values, _ in self._stored)
        self.all_finite = True

    def __iter__(self) -> Iterator[Tensor]:
        for values, scale in self._stored:
            for piece in pieces(values, scale):
                piece = piece if self.all_finite else piece[piece.isfinite()]
                if piece.numel():
                    yield piece


def global_moments(groups: Sequence[LocalValues]) -> list[Moments]:
    """Each group's moments over all ranks, in three collectives however many groups there are."""
    rows = _measure(groups)
    # Looking for NaN and inf costs more than the sums do, so it is done only where the sums show some.
    suspects = [index for index, row in enumerate(rows) if not math.isfinite(row[4] + row[5])]
    for index in suspects:
        groups[index].all_finite = False
    for index, row in zip(suspects, _measure([groups[index] for index in suspects]), strict=True):
        rows[index] = row
    return merge_moments(rows)


def merge_moments(rows: Sequence[Sequence[float]]) -> list[Moments]:
    """Merge every rank's rows of (-minimum, maximum, count, nonfinite, total, squares)."""
    comm.meet(f"compute the moments of {len(rows)} tensors")
    table = torch.from_numpy(np.array(rows, dtype=np.float64).reshape(-1, 6))
    ranges = comm.reduce_(table[:, :2].contiguous(), "MAX").numpy().tolist()
    sums = comm.reduce_(table[:, 2:].contiguous()).numpy().tolist()
    return [
        Moments(int(count), int(nonfinite), -negated_minimum, maximum, total, squares)
        for (negated_minimum, maximum), (count, nonfinite, total, squares) in zip(ranges, sums, strict=True)
    ]


def _measure(groups: Sequence[LocalValues]) -> list[list[float]]:
    scalars: list[Tensor] = []
    sizes: list[list[int]] = []
    for group in groups:
        sizes.append([])
        for piece in group:
            wide = (piece.cpu() if piece.is_mps else piece).double()
            scalars += (*torch.aminmax(piece), wide.sum(), wide.dot(wide))
            sizes[-1].append(piece.numel())
    read = iter(read_scalars(scalars))
    rows = []
    for group, lengths in zip(groups, sizes, strict=True):
        low, high = (0.0, 0.0) if group.implied_zeros else (math.inf, -math.inf)
        total = squares = 0.0
        for _ in lengths:
            low, high = min(low, next(read)), max(high, next(read))
            total, squares = total + next(read), squares + next(read)
        count = sum(lengths) + group.implied_zeros
        rows.append([-low, high, count, group.size - count, total, squares])
    return rows

"""Count, range and sums of sharded tensors.

Tensors on the host go through NumPy, whose calls cost a fraction of torch's; the others stay on their device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disttrain.runtime import comm
from disttrain.runtime.devices import has_float64, read_together
from disttrain.shards import Shard
from disttrain.shards.norms import chunks, stored_values

# On the host a piece and its float64 copy stay in the cache; on a GPU fewer launches matter more.
HOST_PIECE, DEVICE_PIECE = 2**16, 2**21
# BLAS starts threads of its own for a longer dot product, and they would compete with torch's.
_DOT_LENGTH = 2**11
# A dot product with ones is NumPy's fastest sum. Unlike NumPy, torch aligns its memory to cache lines.
_ONES = torch.ones(_DOT_LENGTH, dtype=torch.float64, device="cpu").numpy()

Piece = np.ndarray | Tensor


@dataclass(slots=True)
class Moments:
    """All but `nonfinite` describe the finite values."""

    count: int = 0
    nonfinite: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    total: float = 0.0
    squares: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    def add(self, count: int, low: float, high: float, total: float = 0.0, squares: float = 0.0) -> None:
        self.count += count
        self.minimum, self.maximum = min(self.minimum, low), max(self.maximum, high)
        self.total += total
        self.squares += squares

    def variance(self, correction: int) -> float:
        if self.count <= correction:
            return math.nan
        if self.minimum == self.maximum:
            return 0.0
        return max(0.0, self.squares - self.total * self.mean) / (self.count - correction)


def pieces(values: Tensor, scale: float = 1.0) -> Iterator[Piece]:
    """A dense tensor's true values in flat runs of float32, or of float64 if it holds that."""
    values = values.detach() if values.requires_grad else values
    values = values if has_float64(values.device) else values.cpu()
    if values.is_cpu and values.dtype == torch.float32 and scale == 1:
        flat = values.numpy().ravel("K")
        for start in range(0, flat.size, HOST_PIECE):
            yield flat[start : start + HOST_PIECE]
    elif values.numel():
        for piece in chunks(values, HOST_PIECE if values.is_cpu else DEVICE_PIECE):
            if piece.dtype != torch.float64:
                piece = (piece.abs() if piece.is_complex() else piece).float()
            piece = piece if scale == 1 else piece / scale
            yield piece.numpy() if piece.is_cpu else piece


def stays_on_device(shard: Shard) -> bool:
    return shard.data is not None and not shard.data.is_cpu and has_float64(shard.data.device)


class Scanner:
    """Reads the elements that this rank owns, each once."""

    def __init__(self) -> None:
        # Reused, since fresh memory for each piece would cost more than the arithmetic. Visitors may overwrite it.
        self.scratch = torch.empty(HOST_PIECE, dtype=torch.float64, device="cpu").numpy()
        # For each piece on a device: the moments that it belongs to, its length, and its own moments.
        self._unread: list[tuple[Moments, int, Tensor]] = []

    def scan(
        self, shards: Sequence[Shard], visit: Callable[[np.ndarray], None] | None = None, into: Moments | None = None
    ) -> Moments:
        """Return the local moments. Those of values on a device are added to them by `finish`.

        `visit` is shown the finite values on the host while they are in the cache. It is not shown the zeros of an
        absent gradient, nor those that a sparse one leaves out.
        """
        moments = into or Moments()
        for shard in shards:
            if not shard.spec.owned:
                continue
            zeros = shard.spec.length
            for piece in () if shard.data is None else pieces(stored_values(shard.data), shard.scale):
                zeros -= len(piece)
                if isinstance(piece, Tensor):
                    self._unread.append((moments, len(piece), _on_device(piece)))
                    continue
                finite = self._add(moments, piece)
                if visit is not None and len(finite):
                    visit(finite)
            if zeros:
                moments.add(zeros, 0.0, 0.0)
        return moments

    def finish(self) -> None:
        """Wait for the device once, however many pieces it has scanned."""
        unread, self._unread = self._unread, []
        rows = read_together([row for _, _, row in unread])
        for (moments, length, _), (count, *values) in zip(unread, rows, strict=True):
            moments.nonfinite += length - int(count)
            moments.add(int(count), *values)

    def _add(self, moments: Moments, piece: np.ndarray) -> np.ndarray:
        low, high, total, squares = self._on_host(piece)
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = piece[np.isfinite(piece)]
            moments.nonfinite += len(piece) - len(finite)
            return self._add(moments, finite) if len(finite) else finite
        moments.add(len(piece), low, high, total, squares)
        return piece

    def _on_host(self, piece: np.ndarray) -> Sequence[float]:
        size = len(piece)
        low, high = float(np.minimum.reduce(piece)), float(np.maximum.reduce(piece))
        if not (math.isfinite(low) and math.isfinite(high)):
            return low, high, 0.0, 0.0
        wide = self.scratch[:size]
        wide[:] = piece
        total = squares = 0.0
        if rest := size % _DOT_LENGTH:
            wide, tail = wide[:-rest], wide[-rest:]
            total, squares = float(tail.dot(_ONES[:rest])), float(tail.dot(tail))
        if size >= _DOT_LENGTH:
            rows = wide.reshape(-1, _DOT_LENGTH)
            total += sum(np.vecdot(rows, _ONES).tolist())
            squares += sum(np.vecdot(rows, rows).tolist())
        return low, high, total, squares


def _on_device(piece: Tensor) -> Tensor:
    """The count, range, sum and squares of the finite values. Picking those out would wait for the device."""
    finite = piece.isfinite()
    low, high = piece.where(finite, math.inf).amin(), piece.where(finite, -math.inf).amax()
    wide = piece.where(finite, 0.0).double()
    return torch.stack([finite.sum(), low, high, wide.sum(), wide.dot(wide)])


def global_moments(groups: Sequence[Sequence[Shard]]) -> list[Moments]:
    """Each group's moments over all ranks."""
    scanner = Scanner()
    local = [scanner.scan(group) for group in groups]
    scanner.finish()
    return merge_moments(local)


def merge_moments(local: list[Moments]) -> list[Moments]:
    """Merge the ranks' moments in three collectives, however many tensors there are."""
    if comm.world.size == 1:
        return local
    comm.meet(f"merge the moments of {len(local)} tensors")
    ranges = np.array([(-m.minimum, m.maximum) for m in local], np.float64)
    sums = np.array([(m.count, m.nonfinite, m.total, m.squares) for m in local], np.float64)
    comm.reduce_(torch.from_numpy(ranges), "MAX")
    comm.reduce_(torch.from_numpy(sums))
    return [
        Moments(int(count), int(nonfinite), minimum=-negated_low, maximum=high, total=total, squares=squares)
        for (negated_low, high), (count, nonfinite, total, squares) in zip(ranges.tolist(), sums.tolist(), strict=True)
    ]

"""Count, range and sums of sharded tensors.

Tensors on the host go through NumPy, whose calls cost a fraction of torch's; the others stay on their device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disttrain import comm
from disttrain.shards import Place, Shard
from disttrain.stats.norms import chunks, stored_values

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

    def variance(self, correction: int) -> float:
        if self.count <= correction:
            return math.nan
        if self.minimum == self.maximum:
            return 0.0
        return max(0.0, self.squares - self.total * self.mean) / (self.count - correction)


def whole_shard(tensor: Tensor, name: str = "", owned: bool = True) -> Shard:
    return Shard(Place(name, tuple(tensor.shape), 0, tensor.numel(), owned), tensor)


def pieces(values: Tensor, scale: float = 1.0) -> Iterator[Piece]:
    """A dense tensor's true values in flat runs of float32, or of float64 if it holds that."""
    values = values.detach() if values.requires_grad else values
    values = values.cpu() if values.is_mps else values  # Apple GPUs have no float64.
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


class Scanner:
    """Reads the elements that this rank answers for, each once."""

    def __init__(self) -> None:
        # Reused, since fresh memory for each piece would cost more than the arithmetic. Visitors may overwrite it.
        self.scratch = torch.empty(HOST_PIECE, dtype=torch.float64, device="cpu").numpy()

    def scan(
        self, shards: Sequence[Shard], visit: Callable[[Piece], None] | None = None, into: Moments | None = None
    ) -> Moments:
        """Return the local moments, and show `visit` the finite values while they are in the cache.

        It is not shown the zeros of an absent gradient, nor those that a sparse one leaves out.
        """
        moments = into or Moments()
        for shard in shards:
            if not shard.place.owned:
                continue
            zeros = shard.place.length
            for piece in () if shard.data is None else pieces(stored_values(shard.data), shard.scale):
                zeros -= len(piece)
                piece = self._add(moments, piece)
                if visit is not None and len(piece):
                    visit(piece)
            if zeros:
                moments.count += zeros
                moments.minimum, moments.maximum = min(moments.minimum, 0.0), max(moments.maximum, 0.0)
        return moments

    def _add(self, moments: Moments, piece: Piece) -> Piece:
        low, high, total, squares = self._on_host(piece) if isinstance(piece, np.ndarray) else _on_device(piece)
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = piece[np.isfinite(piece)] if isinstance(piece, np.ndarray) else piece[piece.isfinite()]
            moments.nonfinite += len(piece) - len(finite)
            return self._add(moments, finite) if len(finite) else finite
        moments.count += len(piece)
        moments.minimum, moments.maximum = min(moments.minimum, low), max(moments.maximum, high)
        moments.total += total
        moments.squares += squares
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


def _on_device(piece: Tensor) -> Sequence[float]:
    wide = piece.double()
    return torch.stack([*torch.aminmax(wide), wide.sum(), wide.dot(wide)]).tolist()


def global_moments(groups: Sequence[Sequence[Shard]]) -> list[Moments]:
    """Each group's moments over all ranks."""
    scanner = Scanner()
    return merge_moments([scanner.scan(group) for group in groups])


def merge_moments(local: list[Moments]) -> list[Moments]:
    """Three collectives, however many tensors there are."""
    if comm.world.size == 1:
        return local
    comm.meet(f"merge the moments of {len(local)} tensors")
    ranges = np.array([(-m.minimum, m.maximum) for m in local], np.float64)
    sums = np.array([(m.count, m.nonfinite, m.total, m.squares) for m in local], np.float64)
    comm.reduce_(torch.from_numpy(ranges), "MAX")
    comm.reduce_(torch.from_numpy(sums))
    return [
        Moments(int(count), int(nonfinite), -negated_low, high, total, squares)
        for (negated_low, high), (count, nonfinite, total, squares) in zip(ranges.tolist(), sums.tolist(), strict=True)
    ]

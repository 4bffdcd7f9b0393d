"""The one description of a partitioned tensor that all backends share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True, frozen=True)
class ShardSpec:
    """Where a rank's elements lie in a parameter: `start` to `start + length` of its flat form."""

    name: str
    shape: tuple[int, ...]
    start: int
    length: int
    # Of the ranks that hold copies of an element, exactly one owns it: that one counts and saves it.
    owned: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True)
class Shard:
    """A rank's part of a weight, gradient or optimizer state. Writing to `data` changes the original."""

    spec: ShardSpec
    # None for an absent gradient, which counts as zeros.
    data: Tensor | None
    # The true values are data / scale. Only ZeRO's fp16 gradients have one: unscaled, they would underflow.
    scale: float = 1.0


def whole_shard(tensor: Tensor, name: str = "", owned: bool = True) -> Shard:
    """A whole tensor as one shard, which shares its memory."""
    return Shard(ShardSpec(name, tuple(tensor.shape), 0, tensor.numel(), owned), tensor.detach())


def locate(lengths: Sequence[int], rank: int, numel: int) -> tuple[int, bool]:
    """Return a rank's start and whether it owns its part, given every rank's length.

    Parts follow each other in rank order, and begin again from 0 in each further replica.
    """
    if numel == 0:
        return 0, rank == 0
    before = sum(lengths[:rank])
    return before % numel, before < numel


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a flat range into rectangular blocks, in flat order, as (offsets, sizes)."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield (index, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for offsets, sizes in boxes(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start = index * row + end


def blocks(shard: Shard, limit: int | None = None) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Views of a shard as rectangular blocks of its tensor, each with its offsets and of at most `limit` elements."""
    spec, data = shard.spec, shard.data
    if data is None:
        return
    is_small = limit is None or spec.length <= limit
    if spec.length == spec.numel and (is_small or not data.is_contiguous()):
        # Only a whole tensor may be non-contiguous, and then it has its shape already.
        yield (0,) * len(spec.shape), data.view(spec.shape)
        return
    flat, done, stop = data.view(-1), 0, spec.start + spec.length
    step = limit or max(spec.length, 1)
    for start in range(spec.start, stop, step):
        for offsets, sizes in boxes(spec.shape, start, min(start + step, stop)):
            yield offsets, flat.narrow(0, done, math.prod(sizes)).view(sizes)
            done += math.prod(sizes)


def copy_part(whole: Tensor, shard: Shard) -> None:
    """Fill a shard with its elements of a whole tensor."""
    if shard.data is not None:
        spec = shard.spec
        shard.data.copy_(whole.reshape(-1)[spec.start : spec.start + spec.length].view(shard.data.shape))

"""Cutting a window's samples into micro-batches with little padding, and dealing those to the ranks.

The cut never depends on the number of ranks, so that every layout draws the same dropout masks and augmentations.
All functions take lengths in falling order. A micro-batch is a range of those, and costs its rows times its first.
"""

import heapq
import math
from collections.abc import Sequence

_BISECTIONS = 16


def cost_of(rows: range, lengths: Sequence[float]) -> float:
    return len(rows) * lengths[rows.start]


def cut_by_size(samples: int, size: int) -> list[range]:
    """If one micro-batch is short, it gets the longest samples."""
    return [range(max(0, stop - size), stop) for stop in reversed(range(samples, 0, -size))]


def cut_by_budget(lengths: Sequence[float], budget: float, batches: int) -> list[range]:
    """Micro-batches of about equal cost within `budget`. `batches` is how many the loader would have made."""
    count = min(_dividing_evenly(len(_filled(lengths, budget)), batches), len(lengths))
    too_small = 0.0
    for _ in range(_BISECTIONS):
        middle = (too_small + budget) / 2
        if len(_filled(lengths, middle)) <= count:
            budget = middle
        else:
            too_small = middle
    cut = _filled(lengths, budget)
    while len(cut) < count:
        costliest = max((rows for rows in cut if len(rows) > 1), key=lambda rows: cost_of(rows, lengths))
        at, half = cut.index(costliest), len(costliest) // 2
        cut[at : at + 1] = costliest[:half], costliest[half:]
    return cut


def _filled(lengths: Sequence[float], budget: float) -> list[range]:
    cut, start = [], 0
    while start < len(lengths):
        rows = max(1, int(budget // lengths[start])) if lengths[start] else len(lengths)
        cut.append(range(start, min(start + rows, len(lengths))))
        start += rows
    return cut


def _dividing_evenly(fewest: int, batches: int) -> int:
    """The next divisor or multiple of `batches`, which the number of ranks divides on every layout."""
    if fewest > batches:
        return batches * math.ceil(fewest / batches)
    return next(count for count in range(fewest, batches + 1) if batches % count == 0)


def deal(costs: Sequence[float], ranks: int, in_step: bool) -> list[list[int]]:
    """Each rank's micro-batches, by number and costliest first. Their counts differ by one at most.

    With `in_step` the ranks meet at every micro-batch, so those of one turn must be alike. Else only totals matter.
    """
    hands: list[list[int]] = [[] for _ in range(ranks)]
    each, extra = divmod(len(costs), ranks)
    # The rank at the top gets the next one: by its turn, its load and its number.
    waiting = [(0, 0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        _, load, rank = heapq.heappop(waiting)
        while len(hands[rank]) == each and not extra:
            _, load, rank = heapq.heappop(waiting)
        extra -= len(hands[rank]) == each
        hands[rank].append(number)
        if len(hands[rank]) <= each:
            heapq.heappush(waiting, (len(hands[rank]) if in_step else 0, load + costs[number], rank))
    return hands

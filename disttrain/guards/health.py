"""Judges by the loss up to which update the weights were healthy, so that a checkpoint from before is kept.

A false alarm costs one checkpoint's space and a missed one may cost the run, so it is quick to doubt and slow to trust.
"""

import math
import statistics
from collections import deque
from collections.abc import Collection
from typing import Any

_RECENT, _WARMUP, _TO_RECOVER = 20, 5, 5
_SIGMAS, _SIGMAS_TO_RECOVER = 8.0, 2.0
# Below this share of the mean, a spread is too small to judge by: a flat curve would make any step a spike.
_LEAST_SPREAD = 0.05


def mean_and_limit(values: Collection[float], sigmas: float) -> tuple[float, float]:
    """A curve's recent mean, and the value that counts as far above it."""
    mean = math.fsum(values) / len(values)
    deviation = math.dist(tuple(values), (mean,) * len(values)) / math.sqrt(len(values))
    return mean, mean + sigmas * max(deviation, _LEAST_SPREAD * abs(mean))


class Health:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._recent: deque[float] = deque(maxlen=_RECENT)
        # The lowest limit so far, since a loss that creeps up would take a recent one along.
        self._limit = math.inf
        self._last_good = 0
        # The latest losses since the first bad one. None while the run is healthy.
        self._doubtful: list[float] | None = None

    @property
    def healthy_until(self) -> float:
        # An update's loss vouches for the weights before its step.
        return math.inf if self._doubtful is None else self._last_good - 1

    def observe(self, iteration: int, loss: float) -> None:
        """`loss` is NaN for an update that was skipped for a fault."""
        if self._doubtful is None and loss <= self._limit:
            self._last_good = iteration
            self._recent.append(loss)
            if len(self._recent) >= _WARMUP:
                self._limit = min(self._limit, mean_and_limit(self._recent, _SIGMAS)[1])
            return
        self._doubtful = [*(self._doubtful or []), loss][-_TO_RECOVER:]
        if len(self._doubtful) == _TO_RECOVER and self._are_back(self._doubtful):
            self._doubtful, self._last_good = None, iteration

    def _are_back(self, losses: list[float]) -> bool:
        if not all(loss <= self._limit for loss in losses):
            return False
        return not self._recent or statistics.fmean(losses) <= mean_and_limit(self._recent, _SIGMAS_TO_RECOVER)[1]

    def state_dict(self) -> dict[str, Any]:
        counters = {"limit": self._limit, "last_good": self._last_good}
        return counters | {"recent": list(self._recent), "doubtful": self._doubtful}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._limit, self._last_good = state["limit"], state["last_good"]
        self._recent, self._doubtful = deque(state["recent"], _RECENT), state["doubtful"]

"""A loss over all the data."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from disttrain import nested
from disttrain.data.counting import TargetCounter
from disttrain.metrics.base import Metric, in_float64, predictions_and_targets


class Loss(Metric):
    """What `loss_fn` would give on all the data as one batch. `count_fn` is as for the trainer."""

    summed = ("total", "count")

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any],
        output_transform: Callable[[Any], Any] | None = None,
        count_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        self._loss_fn = loss_fn
        self._counter = TargetCounter(loss_fn, count_fn)
        super().__init__(output_transform)

    def reset(self) -> None:
        self.total: Any = 0.0
        self.count = 0.0

    def update(self, output: Any) -> None:
        y_pred, y = predictions_and_targets(self, output)
        count = 1.0 if self._counter.adds_up else self._counter(y, nested.sample_count(y_pred))
        if not count:
            return
        if isinstance(self._loss_fn, nn.Module) and (first := next(nested.tensors(y_pred), None)) is not None:
            self._loss_fn.to(first.device)
        loss = self._loss_fn(y_pred, y)
        self.total = self.total + in_float64(loss["loss"] if isinstance(loss, Mapping) else loss) * count
        self.count += count

    def compute(self) -> float:
        if self._counter.adds_up:
            return float(self.total)
        return float(self.total) / self.count if self.count else math.nan

"""A metric that needs all predictions at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disttrain.metrics.base import Metric, predictions_and_targets


class EpochMetric(Metric):
    """Keeps an epoch's outputs on the host, for a value that needs all of them at once.

    Args:
        compute_fn: `(y_pred, y) ->` the value. It gets all samples, in the data's order.
        output_transform: `engine.state.output ->` what the metric sees.

    Example:
        EpochMetric(lambda y_pred, y: y_pred.max(1).values.median()).attach(evaluator, "median score")
    """

    def __init__(
        self, compute_fn: Callable[[Tensor, Tensor], Any], output_transform: Callable[[Any], Any] | None = None
    ) -> None:
        self._compute_fn = compute_fn
        super().__init__(output_transform)

    def reset(self) -> None:
        self.predictions: list[Tensor] = []
        self.targets: list[Tensor] = []

    def update(self, output: Any) -> None:
        y_pred, y = predictions_and_targets(self, output)
        self.predictions.append(y_pred.to("cpu", copy=True))
        self.targets.append(y.to("cpu", copy=True))

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor

    def compute(self) -> Any:
        return self._compute_fn(torch.cat(self.predictions), torch.cat(self.targets))

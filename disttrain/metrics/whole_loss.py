"""What `Loss` is for a `global_loss`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.sizes import Origin, Sizer
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.losses.global_loss import GlobalLoss
from disttrain.losses.joining import Joiner
from disttrain.losses.terms import TOTAL, with_total
from disttrain.metrics.base import Metric, predictions_and_targets
from disttrain.models.loss_parameters import move_loss


class WholeLoss(Metric):
    """Keeps an epoch's outputs on the host, and gives them to the loss as one batch, in the data's order."""

    def __init__(
        self, loss_fn: GlobalLoss, output_transform: Callable[[Any], Any] | None = None, count_fn: Any = None
    ) -> None:
        if count_fn is not None:
            raise ConfigurationError("global_loss sees all the data at once, so it needs no count_fn. Leave it out.")
        self._loss_fn, self._sizer = loss_fn.function, Sizer()
        self._model: nn.Module | None = None
        super().__init__(output_transform)

    def reset(self) -> None:
        self.batches: list[tuple[Any, Any, int]] = []

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        self._model = getattr(engine, "model", None)
        y_pred, y = predictions_and_targets(self, super()._select(engine, micro, output))
        return {"y_pred": y_pred, "y": y, "samples": micro.samples if micro.size_is_known else None}

    def update(self, output: Any) -> None:
        pair = predictions_and_targets(self, output)
        known = output.get("samples") if isinstance(output, dict) else None
        samples = self._sizer.of_parts(pair, known and Origin(known)).samples
        y_pred, y = nested.map_all_tensors(lambda tensor: tensor.to("cpu", copy=True), pair)
        self.batches.append((y_pred, y, samples))

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor

    def compute(self) -> float:
        if not self.batches:
            return torch.nan
        predictions, targets, samples = zip(*self.batches, strict=True)
        joiner = Joiner(samples)
        pair = nested.to_device((joiner.join(predictions, "y_pred"), joiner.join(targets, "y")), self._device)
        if isinstance(self._loss_fn, nn.Module):
            move_loss(self._loss_fn, self._model, self._device)
        return float(with_total(self._loss_fn(*pair))[TOTAL])

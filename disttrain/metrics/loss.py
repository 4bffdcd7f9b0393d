"""A loss over all the data."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.collating import Origin
from disttrain.data.counting import TargetCounter
from disttrain.data.sizes import Sizer
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.losses import LossProbe
from disttrain.losses.own_loss import own_loss
from disttrain.metrics.base import Metric, in_float64, predictions_and_targets
from disttrain.models.loss_parameters import move_loss
from disttrain.runtime import comm
from disttrain.runtime.placement import HostOperands

# How many of a rank's first batches are probed.
_PROBED_BATCHES = 4


class Loss(Metric):
    """What a loss would give on all the data as one batch.

    Args:
        loss_fn: `(y_pred, y) ->` a mean. Default: the `loss` that the model returns.
        output_transform: `engine.state.output ->` what the metric sees.
        count_fn: `y ->` the number of items that the loss averaged over.

    Example:
        Loss(loss_fn).attach(evaluator, "loss")
    """

    summed = ("total", "count")

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        count_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        if loss_fn is None and output_transform is not None:
            raise ConfigurationError(
                "Loss() reads the model's output itself. Drop output_transform, or pass a loss_fn."
            )
        self._loss_fn = own_loss if loss_fn is None else loss_fn
        self._count_fn = count_fn
        self._counter = TargetCounter(self._loss_fn, count_fn)
        self._sizer = Sizer()
        needs_probe = loss_fn is not None and not self._counter.knows_the_loss
        self._probe = LossProbe(self._loss_fn, self._counter) if needs_probe else None
        self._probed = 0
        self._for_the_loss, self._for_the_count = HostOperands(), HostOperands()
        # The engine and the batch that `update` is called for, unless the user calls it.
        self._engine: Engine | None = None
        self._origin: Origin | None = None
        super().__init__(output_transform)

    def reset(self) -> None:
        self.total: Any = 0.0
        self.count: Any = 0.0
        self._batches = 0

    def attach(self, engine: Engine, name: str) -> None:
        """Store the result under `engine.state.metrics[name]` at the end of each epoch."""
        if self._loss_fn is own_loss:
            self._counter = engine.step.count_own_loss(self._count_fn)
        super().attach(engine, name)

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        self._engine, self._origin = engine, Origin(micro.samples) if micro.size_is_known else None
        return own_loss(micro.y_pred) if self._loss_fn is own_loss else super()._select(engine, micro, output)

    def update(self, output: Any) -> None:
        if self._loss_fn is own_loss:
            self._add_own_loss(output)
        else:
            self._add(output)

    def _add_own_loss(self, loss: Tensor) -> None:
        engine, self._engine = self._engine, None
        if engine is None:
            raise ConfigurationError("Loss() without a loss_fn cannot count a batch by itself. Attach it to an engine.")
        count = 1.0 if self._counter.adds_up else self.batch_count
        if count:
            self.total, self.count = self.total + in_float64(loss).reshape(()) * count, self.count + count

    def _add(self, output: Any) -> None:
        y_pred, y = predictions_and_targets(self, output)
        origin, self._origin = self._origin, None
        samples = self._sizer.of_parts((y_pred, y), origin).samples
        first = next(nested.tensors(y_pred), None)
        on_device = first is not None and not first.is_cpu
        count = self._count(y, samples, on_device)
        if not isinstance(count, Tensor) and not count:
            return
        if isinstance(self._loss_fn, nn.Module) and first is not None and not self._batches:
            move_loss(self._loss_fn, getattr(self._engine, "model", None), first.device)
        self._batches += 1
        engine, self._engine = self._engine, None
        if self._probe and engine and engine.step.checks.wants("loss") and self._probed < _PROBED_BATCHES:
            self._probed += 1
            self._probe.examine(y_pred, y, samples, getattr(engine, "model", None))
        with self._for_the_loss.moved_for(self._loss_fn) if on_device else nullcontext():
            loss = self._loss_fn(y_pred, y)
        weighted = in_float64(loss["loss"] if isinstance(loss, Mapping) else loss) * count
        if isinstance(count, Tensor):
            weighted = weighted.where(count != 0, 0.0)  # The mean of no targets is NaN.
        self.total, self.count = self.total + weighted, self.count + count

    def _count(self, y: Any, samples: int, on_device: bool) -> float | Tensor:
        if self._counter.adds_up:
            return 1.0
        if not on_device:
            return self._counter(y, samples)
        with self._for_the_count.moved_for(self._counter):
            count = self._counter.on_device(y, samples)
        return in_float64(count) if isinstance(count, Tensor) else count

    def end_epoch(self, engine: Engine) -> None:
        super().end_epoch(engine)
        if self._probe is None or not engine.step.checks.wants("loss"):
            return
        found = comm.gather_objects(f"check the metric {self.name}", (self._batches, self._probe.complaint))
        if sum(batches for batches, _ in found) > 1:
            self._probe = None
            if complaint := next((complaint for _, complaint in found if complaint), None):
                engine.step.checks.tell(
                    "loss", f"The metric {self.name!r} depends on how the data is batched. {complaint}"
                )

    def compute(self) -> float:
        if self._counter.adds_up:
            return float(self.total)
        if not math.isfinite(count := float(self.count)):
            raise ConfigurationError(f"count_fn must return a finite number from 0 up, and did not for {self.name!r}.")
        return float(self.total) / count if count else math.nan

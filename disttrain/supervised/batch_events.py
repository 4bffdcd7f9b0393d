"""What training does around each micro-batch's passes: events, checks, the loss's totals and metrics."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.engine import Loop
from disttrain.events import Events
from disttrain.metrics.averages import TrainingPair
from disttrain.supervised.assumptions import Assumptions
from disttrain.supervised.passes import PassObserver
from disttrain.supervised.totals import LossAccumulator


class BatchEvents(PassObserver):
    def __init__(
        self,
        loop: Loop,
        assumptions: Assumptions,
        losses: LossAccumulator,
        output_transform: Callable[..., Any] | None,
    ) -> None:
        self._loop, self._assumptions, self._losses = loop, assumptions, losses
        self._output_transform = output_transform
        # The current batch's target as it was counted, if the loss is to be probed with it.
        self._target: Any = None

    def around_forward(self, waiting: MicroBatch) -> AbstractContextManager[object]:
        self._loop.state.batch, self._loop.state.micro_batch = waiting.batch, waiting
        return self._assumptions.watching()

    def after_forward(self, index: int, micro: MicroBatch) -> None:
        self._loop.state.micro_batch = micro
        self._fire(Events.FORWARD_COMPLETED, micro)
        self._target = self._assumptions.keep_target(index, micro)

    def around_loss(self) -> AbstractContextManager[object]:
        return self._assumptions.watching()

    def after_loss(self, index: int, micro: MicroBatch) -> None:
        self._fire(Events.LOSS_COMPUTED, micro)
        self._assumptions.before_backward(index, micro)

    def after_backward(self, index: int, micro: MicroBatch, terms: dict[str, Tensor]) -> None:
        self._fire(Events.BACKWARD_COMPLETED, micro)
        if micro.weight:
            self._losses.add(index, terms | {"loss": micro.loss}, micro)
        self._show_to_metrics(micro)
        target, self._target = self._target, None
        self._assumptions.probe_loss(index, micro, target)

    def _fire(self, event: Events, micro: MicroBatch) -> None:
        """Handlers never learn of a filler."""
        if micro.is_filler:
            self._loop.pass_over_event(event)
        else:
            self._loop.fire_event(event)

    def _show_to_metrics(self, micro: MicroBatch) -> None:
        output: Any = None
        micro.y_pred, micro.loss = nested.detached(micro.y_pred), micro.loss.detach()
        if self._output_transform is None:
            output = TrainingPair((micro.y_pred, micro.y))
        elif not micro.is_filler:
            output = self._loop.state.output = self._output_transform(micro.x, micro.y, micro.y_pred, micro.loss)
        self._loop.show_to_metrics(micro, output)

"""Averages over an epoch, and over recent updates."""

import math
from collections.abc import Callable
from typing import Any

from disttrain.data import MicroBatch
from disttrain.data.sizes import STATE_THE_SIZE
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.metrics.base import Metric, in_float64
from disttrain.metrics.foreign import as_metric
from disttrain.runtime import comm
from disttrain.wording import shown


class Average(Metric):
    """The mean of a value. One number is a batch's mean; a tensor has one row per sample.

    On a trainer without an `output_transform`, the value is the loss.

    Args:
        output_transform: `engine.state.output ->` what the metric sees.

    Example:
        Average(lambda output: output[0].max(1).values).attach(evaluator, "top score")
    """

    summed = ("total", "count")
    _sees_updates = False

    def reset(self) -> None:
        self.total: Any = 0.0
        self.count = 0.0
        self._weighed_by_a_guess = self._size_is_a_guess = False

    @property
    def reads_outputs(self) -> bool:
        return self._output_transform is not None

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        # An update's loss need not be a mean of its batches' losses.
        self._sees_updates = isinstance(output, TrainingPair) and not self.reads_outputs and engine.step.combines_losses
        if not self._sees_updates:
            super().observe(engine, micro, output)

    def end_iteration(self, engine: Engine) -> None:
        state = engine.state
        if self._sees_updates and state.targets and comm.world.rank == 0:
            self.total = self.total + in_float64(state.loss * state.targets)
            self.count += state.targets

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        self._size_is_a_guess = not micro.size_is_known and micro.count == micro.samples
        return super()._select(engine, micro, micro.loss if isinstance(output, TrainingPair) else output)

    def update(self, output: Any) -> None:
        if isinstance(output, (tuple, dict)):
            raise ConfigurationError("Average needs a number or a tensor. Pick one with an output_transform.")
        values = in_float64(output)
        if values.ndim:
            self.total, self.count = self.total + values.sum(0), self.count + len(values)
        elif self.batch_count:
            self.total, self.count = self.total + values * self.batch_count, self.count + self.batch_count
            self._weighed_by_a_guess |= self._size_is_a_guess

    def end_epoch(self, engine: Engine) -> None:
        super().end_epoch(engine)
        if comm.merge(f"check the metric {self.name}", [self._weighed_by_a_guess], [max])[0]:
            engine.step.checks.stop(
                "batch_size",
                f"The metric {self.name!r} weighs each batch by its size, which these batches do not show. "
                f"{STATE_THE_SIZE}",
            )

    def compute(self) -> Any:
        if not self.count:
            return math.nan
        mean = self.total / self.count
        return mean if mean.ndim else float(mean)


class TrainingPair(tuple[Any, Any]):
    """`(y_pred, y)` from a trainer without an `output_transform`, whose output is otherwise the loss."""


class RunningAverage(Metric):
    """An exponential average, stored after every applied update. With no argument, it is that of the trainer's loss.

    Args:
        src: The metric to average. Default: an `Average`.
        alpha: The weight that the earlier value keeps.
        output_transform: For that default `Average`.
        epoch_bound: Whether each epoch starts afresh.

    Example:
        RunningAverage(alpha=0.9).attach(trainer, "smooth loss")
    """

    def __init__(
        self,
        src: Any = None,
        alpha: float = 0.98,
        output_transform: Callable[[Any], Any] | None = None,
        epoch_bound: bool = True,
    ) -> None:
        if not 0 < alpha <= 1:
            raise ConfigurationError(f"alpha must be above 0 and at most 1, but is {shown(alpha)}.")
        if src is not None and output_transform is not None:
            raise ConfigurationError("RunningAverage takes src or output_transform. Give src its own transform.")
        self._source = Average(output_transform) if src is None else as_metric(src)
        self._alpha, self._epoch_bound = alpha, epoch_bound
        super().__init__()

    def reset(self) -> None:
        self.value: Any = None
        self._source.reset()

    @property
    def reads_outputs(self) -> bool:
        return bool(getattr(self._source, "reads_outputs", True))

    def state_holders(self) -> list[Any]:
        return [self, *self._source.state_holders()]

    def start_epoch(self) -> None:
        if self._epoch_bound:
            self.reset()

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        self._source.observe(engine, micro, output)

    def end_iteration(self, engine: Engine) -> None:
        if engine.state.skip_reason is None:
            self._source.end_iteration(engine)
            self._blend(self._source.compute_over_ranks())
        self._source.reset()
        self.is_partial = False  # It does not stand for a whole epoch.
        self.end_epoch(engine)

    def update(self, output: Any) -> None:
        self._source.update(output)
        self._blend(self._source.compute())
        self._source.reset()

    def _blend(self, latest: Any) -> None:
        self.value = latest if self.value is None else self.value * self._alpha + latest * (1 - self._alpha)

    def compute(self) -> Any:
        return math.nan if self.value is None else self.value

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

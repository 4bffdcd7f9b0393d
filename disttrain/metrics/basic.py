"""Accuracy, averages, and a metric on all of an epoch's outputs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disttrain.data import MicroBatch
from disttrain.data.sizes import STATE_THE_SIZE
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.metrics.base import Metric, TrainingPair, in_float64, predictions_and_targets
from disttrain.metrics.foreign import as_metric
from disttrain.runtime import comm
from disttrain.wording import shown


class Accuracy(Metric):
    """The share of right predictions, from scores with the classes on dimension 1 or labels shaped like the targets.

    Of an output such as Transformers', it takes the `logits` if they have one row per sample.

    Args:
        output_transform: `engine.state.output ->` what the metric sees. Default: `(y_pred, y)` as it comes.
        ignore_index: Targets of this value are not counted.

    Example:
        Accuracy().attach(evaluator, "accuracy")
    """

    summed, _may_write = ("correct", "counted"), False
    _not_settings = ("_got_scores",)

    def __init__(self, output_transform: Callable[[Any], Any] | None = None, ignore_index: int | None = -100) -> None:
        self._ignore_index = ignore_index
        super().__init__(output_transform)

    def reset(self) -> None:
        self.correct: Any = 0
        self.counted: Any = 0
        self._got_scores: Any = False

    def update(self, output: Any) -> None:
        y_pred, y = predictions_and_targets(self, output)
        if type(y_pred) is not Tensor and isinstance(y_pred, Mapping):
            y_pred = _scores_of_a_classifier(y_pred, y)
        if y_pred.ndim == y.ndim + 1 and y_pred.shape[:1] + y_pred.shape[2:] == y.shape:
            y_pred = y_pred.argmax(1) if y_pred.shape[1] > 1 else y_pred.squeeze(1)
        if y_pred.shape != y.shape:
            raise ConfigurationError(
                f"Accuracy got predictions of shape {list(y_pred.shape)} for targets of shape {list(y.shape)}. "
                "Move the classes to dimension 1 with an output_transform."
            )
        if y_pred.is_floating_point():
            self._got_scores = self._got_scores | (y_pred != y_pred.round()).any()
            if y_pred.is_cpu:  # On a device, looking now would wait for it in every batch.
                self._refuse_scores()
        self._add(y_pred, y.long() if y.dtype != torch.int64 and not y.is_floating_point() else y)

    def _add(self, y_pred: Any, y: Any) -> None:
        count: Any = torch.count_nonzero
        if y_pred.is_cpu and y.is_cpu and y_pred.dtype == y.dtype == torch.int64:
            # On so few numbers, NumPy is several times as fast.
            y_pred, y, count = y_pred.numpy(), y.numpy(), lambda found: int(np.count_nonzero(found))
        counted = y == y if self._ignore_index is None else y != self._ignore_index
        self.correct, self.counted = self.correct + count((y_pred == y) & counted), self.counted + count(counted)

    def _refuse_scores(self) -> None:
        if self._got_scores:
            self._got_scores = False
            raise ConfigurationError(
                "Accuracy got one score per target, not labels. Apply your threshold in an output_transform."
            )

    def compute(self) -> float:
        self._refuse_scores()
        return int(self.correct) / int(self.counted) if self.counted else math.nan


def _scores_of_a_classifier(output: Mapping[str, Any], y: Any) -> Tensor:
    """Logits per token are left to the user, since only some models shift them against their labels."""
    logits = output.get("logits")
    if not isinstance(logits, Tensor) or logits.ndim != 2 or not isinstance(y, Tensor):
        raise ConfigurationError(
            f"Accuracy got an output with the keys {list(output)}, and no logits with one row and one label per "
            "sample. For a tagger, pass output_transform=lambda output: (output[0].logits.argmax(-1), output[1])."
        )
    return logits


class Average(Metric):
    """The mean of a value. One number is a batch's mean; a tensor has one row per sample.

    On a trainer without an `output_transform`, the value is the loss.

    Args:
        output_transform: `engine.state.output ->` what the metric sees.

    Example:
        Average(lambda output: output[0].max(1).values).attach(evaluator, "top score")
    """

    summed, _may_write = ("total", "count"), False
    _not_settings = ("_sees_updates", "_weighed_by_a_guess", "_size_is_a_guess")
    # Whether it averages the trainer's loss of each update, and not that of each batch.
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


class EpochMetric(Metric):
    """Keeps an epoch's outputs on the host, for a value that needs all of them at once.

    Args:
        compute_fn: `(y_pred, y) ->` the value. It gets all samples, in the data's order.
        output_transform: `engine.state.output ->` what the metric sees.

    Example:
        EpochMetric(lambda y_pred, y: y_pred.max(1).values.median()).attach(evaluator, "median score")
    """

    _may_write = False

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

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor

    def compute(self) -> Any:
        return self._compute_fn(torch.cat(self.predictions), torch.cat(self.targets))

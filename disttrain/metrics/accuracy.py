"""The share of right predictions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from disttrain.errors import ConfigurationError
from disttrain.metrics.base import Metric, predictions_and_targets


class Accuracy(Metric):
    """The share of right predictions, from scores with the classes on dimension 1 or labels shaped like the targets.

    Of an output such as Transformers', it takes the `logits` if they have one row per sample.

    Args:
        output_transform: `engine.state.output ->` what the metric sees. Default: `(y_pred, y)` as it comes.
        ignore_index: Targets of this value are not counted.

    Example:
        Accuracy().attach(evaluator, "accuracy")
    """

    summed = ("correct", "counted")

    def __init__(self, output_transform: Callable[[Any], Any] | None = None, ignore_index: int | None = -100) -> None:
        self._ignore_index = ignore_index
        super().__init__(output_transform)

    def reset(self) -> None:
        self.correct: Any = 0
        self.counted: Any = 0
        self._got_scores: Any = False

    def update(self, output: Any) -> None:
        y_pred, y = predictions_and_targets(self, output)
        if isinstance(y_pred, Mapping):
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
        counted = y == y if self._ignore_index is None else y.long() != self._ignore_index
        self.correct = self.correct + ((y_pred == y) & counted).sum()
        self.counted = self.counted + counted.sum()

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

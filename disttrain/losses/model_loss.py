"""The loss that a model computes itself."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from disttrain.errors import ConfigurationError
from disttrain.losses.terms import TOTAL


def model_loss(y_pred: Any, y: Any = None) -> dict[str, Tensor]:
    """Stands in for `loss_fn`. Beside the loss, it returns the model's other losses, such as a router's."""
    others = {}
    if isinstance(y_pred, Mapping):
        loss = y_pred.get(TOTAL)
        numbers = {name: value for name, value in y_pred.items() if is_a_number(value)}
        if loss is None and numbers and len(numbers) == len(y_pred):
            return numbers
        others = {name: value for name, value in numbers.items() if TOTAL in str(name)}
    elif hasattr(y_pred, TOTAL):
        loss = y_pred.loss
    else:
        # Transformers puts it first with return_dict=False. An output with a dimension is a prediction.
        first = y_pred[0] if isinstance(y_pred, (tuple, list)) and y_pred else y_pred
        loss = first if isinstance(first, Tensor) and not first.ndim else None
    if not isinstance(loss, Tensor):
        found = f"the keys {list(y_pred)}" if isinstance(y_pred, Mapping) else f"a {type(y_pred).__name__}"
        raise ConfigurationError(
            f"There is no loss_fn, and the model returned {found}, without a `loss`. Put its targets in the batch, "
            'which Transformers calls "labels", or pass a loss_fn.'
        )
    if loss.numel() != 1:
        raise ConfigurationError(
            f"The model's `loss` has the shape {list(loss.shape)}, but must be one number. Return the mean."
        )
    return others | {TOTAL: loss}


def is_a_number(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()

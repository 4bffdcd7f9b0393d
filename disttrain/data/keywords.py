"""Batches that are dicts, as Transformers' collators make them."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from disttrain.errors import ConfigurationError


class Keywords(dict[str, Any]):
    """An input whose items are the model's keyword arguments. Any other dict is passed as one argument."""


def input_and_target(batch: Mapping[str, Any]) -> tuple[Keywords, Any]:
    """The model gets the labels too. Without any under that name, as with spans, the target is the whole batch."""
    x = Keywords(batch)
    return x, x.get("labels", x)


def call_model(model: Any, x: Any) -> Any:
    return model(**x) if isinstance(x, Keywords) else model(x)


def require_accepted(model: nn.Module, x: Keywords) -> None:
    try:
        signature = inspect.signature(model.forward)
    except ValueError:  # A traced module has none.
        return
    try:
        signature.bind(**x)
    except TypeError as error:
        raise ConfigurationError(
            f"A batch that is a dict is passed as model(**batch), but {type(model).__name__} does not take the keys "
            f"{list(x)}: {error}. Rename or drop keys, or pass a prepare_batch that returns the pair (x, y)."
        ) from None

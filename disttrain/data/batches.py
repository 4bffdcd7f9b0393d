"""Micro-batches, windows, and batches that are dicts, as Transformers' collators make them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from disttrain.data.sizes import Origin
from disttrain.errors import ConfigurationError


@dataclass(slots=True)
class MicroBatch:
    """One batch on one rank. Handlers find the current one at `engine.state.micro_batch`."""

    batch: Any
    # Its number in this pass over the unsharded data, from 0. Under `balanced`, that of its first sample.
    position: int
    # Dataset indices, where the data has them.
    indices: Any = None
    # Stands in on a rank that has no batch left, so that collectives stay matched. Counts for nothing.
    is_filler: bool = False
    samples: int = 0
    # The number of items that the loss averages over.
    count: float = 0.0
    # Its share of the update.
    weight: float = 0.0
    x: Any = None
    y: Any = None
    y_pred: Any = None
    loss: Any = None
    # Equal on ranks that read the data in the same order.
    order_checksum: int = 0
    origin: Origin | None = None
    # False if `samples` is a guess.
    size_is_known: bool = True
    # If each term of the loss has a denominator of its own: its items here, which add up to `count`, and its weight.
    term_counts: dict[str, float] | None = None
    term_weights: dict[str, float] | None = None
    # Under `balanced`: each sample's number in the pass as the loader ordered it, and its stated length.
    places: list[int] | None = None
    lengths: list[float] | None = None


@dataclass(slots=True)
class Window:
    """The batches of one iteration: this rank's own, and the totals of all ranks."""

    # Equally long on every rank.
    local_batches: list[MicroBatch]
    global_batches: int
    global_samples: int
    global_count: float
    # Completed passes over the data before this window.
    data_pass: int
    # The samples before a collate function or `prepare_batch` dropped or multiplied any.
    collated_samples: int = 0
    sizes_are_known: bool = True
    # How long this rank waited for the others to have their batches.
    waited_seconds: float = 0.0
    lack_of_room: float = 0.0


class Keywords(dict[str, Any]):
    """An input whose items are the model's keyword arguments. Any other dict is passed as one argument."""


def input_and_target(batch: Mapping[str, Any]) -> tuple[Keywords, Any]:
    """Split a dict. The model gets the labels too. Without a key "labels", the target is the whole batch."""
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

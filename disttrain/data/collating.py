"""Notes what a collate function was given, which is the best evidence of a batch's size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from disttrain import nested


@dataclass(slots=True)
class Origin:
    """The samples from which a batch was made. It may hold more or fewer."""

    samples: int
    # Of the first tensor in the longest sample, if there is one.
    shape: tuple[int, ...] | None = None
    # torch's own collate function keeps every sample.
    is_stacked: bool = False
    # Of the first tensors of all samples together, to tell how much of the batch is padding.
    elements: int = 0


class Collated(NamedTuple):
    batch: Any
    origin: Origin | None


class Collate:
    """Stands in for a loader's collate function."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, samples: Any, requested: int | None = None) -> Collated:
        """`requested` is the number of indices. A data set's `__getitems__` may answer them with a finished batch."""
        if self.function is default_collate:
            origin = Origin(len(samples), is_stacked=True)
        elif requested is None or (isinstance(samples, list) and len(samples) == requested):
            shapes = list(filter(None, map(first_shape, samples)))
            origin = Origin(len(samples), max(shapes, default=None), elements=sum(map(math.prod, shapes)))
        else:
            origin = Origin(requested)
        return Collated(self.function(samples), origin)


def origin_of(batch: Any, samples: int) -> Origin:
    """For a batch of a known size, from which a function of the user's is about to make another."""
    shape = first_shape(batch)
    if shape is not None and samples in shape[:2]:
        axis = shape.index(samples)
        return Origin(samples, shape[:axis] + shape[axis + 1 :])
    return Origin(samples)


def first_shape(value: Any, depth: int = 4) -> tuple[int, ...] | None:
    """The shape of the first tensor or array that has an axis. This runs for each sample, so it gives up early."""
    if isinstance(value, (Tensor, np.ndarray)):
        return shape_of(value) or None
    is_tokens = isinstance(value, list) and value and isinstance(value[0], nested.SCALARS)
    if depth and not is_tokens:
        for member in (nested.members(value) or [])[:16]:
            if shape := first_shape(member, depth - 1):
                return shape
    return None


def shape_of(array: Tensor | np.ndarray) -> tuple[int, ...]:
    if isinstance(array, Tensor) and array.is_nested:
        return (array.size(0),)
    return tuple(array.shape)

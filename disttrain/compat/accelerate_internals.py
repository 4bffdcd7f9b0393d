"""Accelerate's private names."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator
from torch import nn


def is_prepared(module: nn.Module) -> bool:
    """Whether the module has the mark that `Accelerator.prepare` leaves, also where it adds no wrapper."""
    return bool(vars(module).get("_is_accelerate_prepared"))


@contextmanager
def only_model(accelerator: Accelerator, model: nn.Module) -> Iterator[None]:
    """Hide the other models from `clip_grad_norm_`, which compares lists of parameters and raises at any other's."""
    everything, accelerator._models = accelerator._models, [model]
    try:
        yield
    finally:
        accelerator._models = everything

"""Forward passes that only measure, and leave no trace."""

import dataclasses
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.models.snapshot import Holder, Snapshot
from disttrain.runtime import rng


@contextmanager
def dry_run(backend: Any, holders: Collection[Holder]) -> Iterator[Snapshot]:
    """Run without gradients, and then put back the generators and `holders`.

    All ranks must make the same calls inside, since a sharded model communicates as it runs.
    """
    snapshot = Snapshot(holders)
    with ExitStack() as stack:
        stack.enter_context(rng.preserved(backend.device))
        stack.enter_context(torch.no_grad())
        # The real pass gives the model's warnings, and checkpointing would complain of the missing gradients.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(snapshot.restore)
        stack.callback(backend.reshard)
        yield snapshot


def with_copies(micro: MicroBatch, device: torch.device) -> MicroBatch:
    """The model and the loss may write to a batch, and off a device they are given the window's own."""
    if device.type != "cpu" and all(tensor.is_cpu for tensor in nested.tensors((micro.x, micro.y))):
        return micro
    x, y = nested.map_all_tensors(Tensor.clone, (micro.x, micro.y))
    return dataclasses.replace(micro, x=x, y=x if micro.y is micro.x else y)


@contextmanager
def in_eval_mode(model: nn.Module, but: Collection[nn.Module] = ()) -> Iterator[bool]:
    """Dropout and BatchNorm would make a sample's output depend on its batch. Yields whether any mode has changed."""
    training = [module for module in model.modules() if module.training and module not in but]
    for module in training:
        module.training = False
    try:
        yield bool(training)
    finally:
        for module in training:
            module.training = True

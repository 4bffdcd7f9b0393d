"""What training minimises: how a batch is counted, how it becomes a prediction, and how that becomes a loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from disttrain.backends.model import DistributedModel, LossFn
from disttrain.backends.parts import Borrowed
from disttrain.data import MicroBatch, Window
from disttrain.data.counting import TargetCounter
from disttrain.engine import Loop
from disttrain.errors import ConfigurationError
from disttrain.runtime.placement import HostOperands
from disttrain.supervised.recipe import Recipe


class Objective:
    """The objective that the user's callbacks and `loss_fn` describe."""

    def __init__(self, recipe: Recipe, loss_fn: LossFn, counter: TargetCounter) -> None:
        self.recipe, self.loss_fn, self.counter = recipe, loss_fn, counter
        self._host_operands = HostOperands()

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        """On the host: split the batch, and count the items that its loss will average over."""
        self.recipe.split(micro, seed, data_pass)
        if not micro.is_filler:
            micro.count = self.counter(micro.y, micro.samples)

    def confirm_counts(self, loop: Loop, backend: DistributedModel | Borrowed, window: Window, joined: bool) -> None:
        """All ranks call this before a window runs. `joined` says whether its losses are added to other batches'."""

    def weigh(self, window: Window) -> None:
        """Give each batch its share of the update, once all ranks have counted."""
        adds_up = self.counter.adds_up
        for micro in window.local_batches:
            if adds_up:
                micro.weight = 0.0 if micro.is_filler else 1.0
            else:
                micro.weight = micro.count / window.global_count if micro.count else 0.0

    def forward(self, backend: DistributedModel, micro: MicroBatch) -> MicroBatch:
        """Return a copy of `micro` on the device, with `y_pred`."""
        return self.recipe.predict(backend, micro)

    def terms(self, backend: DistributedModel, micro: MicroBatch) -> dict[str, Tensor]:
        """The named terms of a batch's loss, with their total under "loss"."""
        if backend.device.type == "cpu":
            return _named_scalars(backend.compute_loss(self.loss_fn, micro.y_pred, micro.y))
        return _named_scalars(backend.compute_loss(self._loss_on_device, micro.y_pred, micro.y))

    def _loss_on_device(self, y_pred: Any, y: Any) -> Any:
        with self._host_operands.moved_for(self.loss_fn):
            return self.loss_fn(y_pred, y)


def _named_scalars(result: Any) -> dict[str, Tensor]:
    """Check what `loss_fn` returned, and give it as named zero-dimensional tensors."""
    if isinstance(result, Tensor) and not result.ndim:
        return {"loss": result}
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms:
        raise ConfigurationError(f'loss_fn returned the terms {list(terms)}. Put their total under "loss".')
    for name, term in terms.items():
        if isinstance(term, (int, float)):
            term = torch.tensor(float(term))
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = f"has the shape {list(term.shape)}" if isinstance(term, Tensor) else f"is a {type(term).__name__}"
            raise ConfigurationError(f"loss_fn must return a scalar, but its {name!r} {found}. Return the mean.")
        terms[name] = term.reshape(())
    return terms

"""How many items a loss averages over."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from disttrain.errors import ConfigurationError

_CLASS_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)
_PER_SAMPLE_LOSSES = (nn.CTCLoss, nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss)


class TargetCounter:
    """Counts on the host, where the window waits, so that counting never waits for a GPU."""

    def __init__(self, loss_fn: Callable[..., Any], count_fn: Callable[[Any], Any] | None = None) -> None:
        for name, function in (("loss_fn", loss_fn), ("count_fn", count_fn or len)):
            if not callable(function) or isinstance(function, type):
                raise ConfigurationError(f"{name} must be a function or a module instance, but is {function!r}.")
        inner = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        keywords = loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}

        def setting(name: str, default: Any) -> Any:
            return keywords.get(name, getattr(inner, name, default))

        reduction = setting("reduction", "mean")
        if reduction == "none":
            raise ConfigurationError('loss_fn has reduction="none", but must return one number. Use "mean" or "sum".')
        # A summed loss needs no weights: the batches' losses add up.
        self.adds_up = reduction == "sum"
        self._count_fn = count_fn
        self._per_sample = reduction == "batchmean" or isinstance(inner, _PER_SAMPLE_LOSSES)
        self._classes = isinstance(inner, (nn.CrossEntropyLoss, nn.NLLLoss)) or inner in _CLASS_LOSSES
        ignored = setting("ignore_index", -100)
        self._ignore_index = ignored if isinstance(ignored, int) else -100
        weight = setting("weight", None) if self._classes else None
        self._class_weights = None if weight is None else weight.detach().cpu().double().numpy()
        # torch's own losses need no probe, unless a subclass or a count_fn changes the picture.
        is_torch_s = getattr(inner, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional")
        self.knows_the_loss = is_torch_s and count_fn is None

    def counts_samples(self, y: Any) -> bool:
        return self._count_fn is None and not self.adds_up and not isinstance(y, Tensor)

    def describe(self, y: Any) -> str:
        if self._count_fn is not None:
            return "what count_fn returns"
        return "the samples" if self.counts_samples(y) else "the elements of y, less those that are -100"

    def __call__(self, y: Any, samples: int) -> float:
        if self._count_fn is not None:
            return _checked(self._count_fn(y))
        if not isinstance(y, Tensor):
            return samples
        if self._per_sample:
            return len(y) if y.ndim else 1
        if y.is_floating_point() or y.is_complex():
            # Class probabilities: one item per row, whatever the class weights.
            return y.numel() / y.shape[min(1, y.ndim - 1)] if self._classes else y.numel()
        if y.dtype == torch.bool:
            return y.numel()
        labels = y.numpy(force=True)
        counted = labels != self._ignore_index
        if self._class_weights is None:
            return int(np.count_nonzero(counted))
        return float(self._class_weights[labels[counted]].sum())


def _checked(count: Any) -> float:
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        number = -1.0
    if not 0 <= number < float("inf"):
        raise ConfigurationError(f"count_fn must return one finite number of at least 0, but returned {count!r}.")
    return number

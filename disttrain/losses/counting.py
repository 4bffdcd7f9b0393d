"""How many items a loss averages over."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.runtime.devices import in_widest_float
from disttrain.wording import shown

_CLASS_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)
_PER_SAMPLE_LOSSES = (nn.CTCLoss, nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss)
# Up to this many, a list counts faster than NumPy.
_FEW_LABELS = 128


class TargetCounter:
    """Counts on the host, where the window waits, so that counting never waits for a GPU."""

    def __init__(self, loss_fn: Callable[..., Any], count_fn: Callable[[Any], Any] | None = None) -> None:
        for name, function in (("loss_fn", loss_fn), ("count_fn", count_fn or len)):
            if not callable(function) or isinstance(function, type):
                raise ConfigurationError(f"{name} must be a function or a module instance, but is {shown(function)}.")
        inner = self._inner = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        self._keywords = loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}
        if self._setting("reduction") == "none":
            raise ConfigurationError('loss_fn has reduction="none", but must return one number. Use "mean" or "sum".')
        self.count_fn, self.has_count_fn = count_fn, count_fn is not None
        # Whether count_fn returns a dict. None until it has been called.
        self.is_by_term: bool | None = None if count_fn is not None else False
        self._classes = isinstance(inner, (nn.CrossEntropyLoss, nn.NLLLoss)) or inner in _CLASS_LOSSES
        # The class weights that were last copied from a device, and the settings at that time.
        self._copied: tuple[Any, Any, np.ndarray] | None = None
        # torch's own losses need no probe, unless a subclass or a count_fn changes the picture.
        is_torch_s = getattr(inner, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional")
        self.knows_the_loss = is_torch_s and count_fn is None

    def _setting(self, name: str) -> Any:
        """Read at each use, since a script may change its loss between epochs."""
        return self._keywords[name] if name in self._keywords else getattr(self._inner, name, None)

    @property
    def adds_up(self) -> bool:
        """A summed loss needs no weights: the batches' losses add up."""
        return bool(self._setting("reduction") == "sum")

    def settings(self) -> tuple[Any, ...]:
        """Differs once the loss would count otherwise. It reads no tensor."""
        if self.has_count_fn:
            return (self.adds_up,)
        weight = self._weight()
        return (
            self.adds_up,
            self._ignore_index(),
            id(weight),
            None if weight is None else torch_internals.version_of(weight),
        )

    def _ignore_index(self) -> int:
        ignored = self._setting("ignore_index")
        return ignored if isinstance(ignored, int) else -100

    def _weight(self) -> Tensor | None:
        if not self._classes:
            return None
        is_module = isinstance(self._inner, nn.Module) and not self._keywords
        return torch_internals.buffer_of(self._inner, "weight") if is_module else self._setting("weight")

    def _class_weights(self) -> np.ndarray | None:
        if (weight := self._weight()) is None:
            return None
        if weight.is_cpu:
            return np.asarray(weight.detach().double())
        if self._copied is None or self._copied[1] != self.settings():
            # The tensor is kept, so that no other gets its id.
            self._copied = weight, self.settings(), weight.detach().cpu().double().numpy()
        return self._copied[2]

    def counts_samples(self, y: Any) -> bool:
        return self.count_fn is None and not self.adds_up and not isinstance(y, Tensor)

    def describe(self, y: Any) -> str:
        if self.count_fn is not None:
            return "what count_fn returns"
        if self.counts_samples(y):
            return "the samples"
        if self._class_weights() is not None:
            return "the class weights of y's labels"
        return f"the elements of y, less those that are {self._ignore_index()}"

    def __call__(self, y: Any, samples: int) -> float | dict[str, float]:
        """One number, or one for each term of the loss."""
        if self.count_fn is not None:
            return self._from_count_fn(y, _checked)
        if (count := self._from_the_shape(y, samples)) is not None:
            return count
        ignored, class_weights = self._ignore_index(), self._class_weights()
        if class_weights is None and y.ndim == 1 and (size := y.numel()) <= _FEW_LABELS:
            return size - y.tolist().count(ignored)
        labels = y.numpy(force=True)
        counted = labels != ignored
        return int(np.count_nonzero(counted)) if class_weights is None else float(class_weights[labels[counted]].sum())

    def _from_count_fn(self, y: Any, convert: Callable[[Any], Any]) -> Any:
        assert self.count_fn is not None
        found = self.count_fn(y)
        is_by_term = isinstance(found, Mapping)
        if self.is_by_term not in (None, is_by_term):
            raise ConfigurationError("count_fn returns a dict for some batches and a number for others. Keep to one.")
        self.is_by_term = is_by_term
        return {name: convert(count) for name, count in found.items()} if is_by_term else convert(found)

    def on_device(self, y: Any, samples: int) -> float | Tensor | dict[str, float | Tensor]:
        """The count of targets that have left the host. It stays with them, and is NaN if `count_fn`'s is negative."""
        if self.count_fn is not None:
            return self._from_count_fn(y, _checked_on_device)
        if (count := self._from_the_shape(y, samples)) is not None:
            return count
        labels = y.long()
        counted = labels != self._ignore_index()
        if (weight := self._weight()) is None:
            return counted.sum()
        weight = in_widest_float(weight.detach().to(y.device, non_blocking=not y.is_cpu))
        return weight[labels.where(counted, 0)].where(counted, 0).sum()

    def _from_the_shape(self, y: Any, samples: int) -> float | None:
        """None if the count depends on the labels."""
        if not isinstance(y, Tensor):
            return samples
        if isinstance(self._inner, _PER_SAMPLE_LOSSES) or self._setting("reduction") == "batchmean":
            return len(y) if y.ndim else 1
        if y.is_floating_point() or y.is_complex():
            # Class probabilities: one item per row, whatever the class weights.
            return y.numel() / y.shape[min(1, y.ndim - 1)] if self._classes else y.numel()
        return y.numel() if y.dtype == torch.bool else None


def _checked_on_device(count: Any) -> float | Tensor:
    if not isinstance(count, Tensor) or count.is_cpu or count.numel() != 1:
        return _checked(count)
    return torch.where(count >= 0, in_widest_float(count), math.nan).reshape(())


def _checked(count: Any) -> float:
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        number = -1.0
    if not 0 <= number < float("inf"):
        raise ConfigurationError(
            "count_fn must return one finite number of at least 0, or a dict of them by term, but returned "
            f"{shown(count)}."
        )
    return number

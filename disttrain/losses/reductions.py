"""Watches one forward pass, to see what the model's own loss is divided by.

A loss is taken apart into terms, each a sum over the batch's items divided by a number. The watch slows every
operation and reads from the device, so it is for passes that are run only to be measured.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from disttrain import nested

_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_ELEMENT_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "gaussian_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss", "hinge_embedding_loss"),
    "margin_ranking_loss",
}
# These have one item per row of their first argument.
_ROW_LOSSES = {
    *("cosine_embedding_loss", "triplet_margin_loss", "multi_margin_loss", "multilabel_margin_loss"),
    "multilabel_soft_margin_loss",
}
_LOSSES = _CLASS_LOSSES | _ELEMENT_LOSSES | _ROW_LOSSES | {"ctc_loss"}
_COPIES = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "clone", "contiguous", "detach"),
    *("view", "view_as", "reshape", "squeeze", "unsqueeze", "neg", "nan_to_num"),
}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "stack"}
_PRODUCTS = {"mul", "rmul", "imul"}
_QUOTIENTS = {"div", "idiv", "truediv", "itruediv", "true_divide"}
_READS = {"item", "int", "float"}


@dataclass(frozen=True)
class Term:
    # What the sum over its items is divided by, constant factors included. NaN if it is no such sum.
    divisor: float
    # Whether one of torch's functions took the mean, or it was divided afterwards.
    is_mean: bool = False
    # Whether the divisor was seen to come from the values of a tensor, other than by counting labels.
    follows_values: bool = False
    # Whether it is a sum of class weights.
    is_weighted: bool = False


_UNKNOWN = Term(math.nan)


class Reductions(TorchFunctionMode):
    """Enter it around the forward pass of `batch`, and then ask for `terms_of` the loss."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        # The labels that a loss was told to ignore.
        self.ignored: set[int] = set()
        self._terms = WeakIdKeyDictionary()
        # The tensors that depend on the batch, each with whether a mask chose its elements.
        self._from_batch = WeakIdKeyDictionary(dict.fromkeys(nested.tensors(batch), False))
        self._numbers_read: set[float] = set()

    def terms_of(self, loss: Tensor) -> list[Term]:
        return list(self._terms.get(loss) or [_UNKNOWN])

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "").strip("_")
        if name in _READS and isinstance(result, (int, float)):
            self._numbers_read.add(result)
        inputs = [tensor for tensor in _tensors([*args, *kwargs.values()]) if tensor in self._from_batch]
        if not inputs:
            return result
        is_chosen = _selects(name, args) or any(self._from_batch[tensor] for tensor in inputs)
        terms = self._terms_after(name, args, kwargs, inputs, result) if isinstance(result, Tensor) else None
        for tensor in _tensors([args[0] if name == "setitem" else result]):
            self._from_batch[tensor] = is_chosen
        if terms is not None:
            self._terms[result] = terms
        return result

    def _terms_after(
        self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], result: Tensor
    ) -> list[Term] | None:
        """None if the result is still an array of items."""
        if name in _LOSSES and kwargs.get("reduction") != "none":
            return [self._of_a_loss(name, args, kwargs)]
        if all(tensor in self._terms for tensor in inputs) and (result.numel() == 1 or name == "stack"):
            return self._of_arithmetic(name, args, inputs)
        if result.ndim:
            return None
        if name in ("sum", "mean"):
            return [self._of_a_reduction(inputs[0], inputs[0].numel() if name == "mean" else None)]
        return [_UNKNOWN]

    def _of_a_reduction(self, items: Tensor, count: int | None) -> Term:
        return Term(1 if count is None else count, count is not None, self._from_batch.get(items, False))

    def _of_a_loss(self, name: str, args: Any, kwargs: Any) -> Term:
        """torch.nn.functional hands a mode its tensors by position, and its settings by name."""
        scores, reduction = args[0], kwargs.get("reduction")
        is_legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        has_weights = name in ("mse_loss", "l1_loss", "huber_loss") and kwargs.get("weight") is not None
        if reduction is None or is_legacy or has_weights:
            return _UNKNOWN
        if reduction == "sum":
            return self._of_a_reduction(scores, None)
        target = args[1]
        if name in _CLASS_LOSSES and not target.is_floating_point():
            return self._of_labels(target, kwargs["ignore_index"], kwargs["weight"])
        if name == "ctc_loss":
            return Term(scores.shape[1] if scores.ndim == 3 else 1, is_mean=True)
        if name in _CLASS_LOSSES:
            count = target.numel() // target.shape[min(1, target.ndim - 1)]
        elif name in _ROW_LOSSES or reduction == "batchmean":
            count = len(scores) if scores.ndim > (name in _ROW_LOSSES) else 1
        else:
            count = math.prod(torch.broadcast_shapes(scores.shape, target.shape))
        return self._of_a_reduction(target if target in self._from_batch else scores, count)

    def _of_labels(self, labels: Tensor, ignored: int, class_weights: Tensor | None) -> Term:
        self.ignored.add(ignored)
        on_host = labels.cpu().long()
        counted = on_host[on_host != ignored]
        if class_weights is None:
            return self._of_a_reduction(labels, len(counted))
        return Term(class_weights.cpu().double()[counted].sum().item(), is_mean=True, is_weighted=True)

    def _of_arithmetic(self, name: str, args: Any, inputs: list[Tensor]) -> list[Term]:
        """All of `inputs` are single numbers, or a stack of them."""
        first = self._terms[inputs[0]]
        if name in _COPIES or (name == "getitem" and inputs[0].numel() == 1):
            return list(first)
        if name in _SUMS:
            return [term for tensor in inputs for term in self._terms[tensor]]
        if name in ("sum", "mean"):
            if first == [_UNKNOWN] and not inputs[0].ndim:
                # This is the one item of a batch, after `squeeze()`.
                return [self._of_a_reduction(inputs[0], 1 if name == "mean" else None)]
            return _divided(first, inputs[0].numel() if name == "mean" else 1)
        if name in _PRODUCTS and len(inputs) == 1 and len(args) == 2:
            factor = args[1] if args[0] is inputs[0] else args[0]
            if isinstance(factor, Tensor):
                return list(first)  # A learnt or stored coefficient is the same for all batches.
            return _divided(first, 1 / abs(factor)) if factor else []
        if name in _QUOTIENTS and len(args) == 2 and args[0] is inputs[0]:
            divisor = args[1]
            follows_values = isinstance(divisor, Tensor) or divisor in self._numbers_read
            return [
                replace(term, is_mean=True, follows_values=term.follows_values or follows_values)
                for term in _divided(first, abs(float(divisor)))
            ]
        return [_UNKNOWN]


def _divided(terms: list[Term], divisor: float) -> list[Term]:
    return [replace(term, divisor=term.divisor * divisor) for term in terms]


def _selects(name: str, args: Any) -> bool:
    """Whether the shape of this operation's result depends on the values of a tensor."""
    if name == "getitem":
        return any(index.dtype == torch.bool for index in _tensors(args[1:]))
    return name in ("masked_select", "nonzero", "argwhere", "unique") or (name == "where" and len(args) == 1)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors(value)

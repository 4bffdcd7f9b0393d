"""Checks the terms that a model has already reduced to one number, such as Transformers' `loss`.

No probe can cut those. But in one large batch each item of a mean or sum weighs the same, so the real backward pass
must give the items of all batches the same weight too. This only watches that pass.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from disttrain import nested

# Private: autograd's names for its operations, and their `_saved_reduction`. tests/losses/test_own_terms.py pins them.
_REDUCTIONS = ("MeanBackward", "SumBackward")
_CLASS_LOSSES = ("NllLossBackward", "NllLoss2DBackward")
_ELEMENT_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "SoftMarginLoss")
_MEAN = 1

ITEMS_DIFFER = (
    "The model computes a part of the loss itself, and its items weigh {ratio:.3g} times as much in one batch as in "
    "another, so it does not average over what is counted ({counted}). If that is the whole loss, leave loss_fn "
    "out. Else pass count_fn=lambda y: ..., which returns that term's denominator; if terms have different ones, "
    "divide them all by the same."
)


@dataclass
class Term:
    """One number among the outputs of one batch."""

    value: float
    tolerance: float = 1e-3
    # For each reduction behind it, in the order of the backward pass, the weight of one item. NaN if they differ.
    weights: list[float] = field(default_factory=list)


def watch_terms(y_pred: Any, watched: set[Any]) -> list[Term]:
    """Call before the backward pass, which fills in the weights. Empty `watched` after it."""
    terms = []
    for tensor in nested.tensors(y_pred):
        if not tensor.ndim and tensor.grad_fn is not None and tensor.is_floating_point():
            terms.append(Term(tensor.item()))
            _watch(tensor.grad_fn, terms[-1], watched)
    return terms


def _watch(node: Any, term: Term, watched: set[Any]) -> None:
    if node in watched:
        return
    watched.add(node)
    name, reduction, earlier = node.name(), getattr(node, "_saved_reduction", None), node.next_functions

    @torch.no_grad()
    def after(passed: Any, received: Any) -> None:
        if not received or (upstream := received[0]) is None or not upstream.is_floating_point():
            return
        term.tolerance = max(term.tolerance, 4 * torch.finfo(upstream.dtype).eps)
        for gradient, (source, _) in zip(passed, earlier, strict=False):
            if gradient is None or source is None or not source.next_functions:
                continue
            if not gradient.ndim or source.name().startswith("Stack"):
                _watch(source, term, watched)  # This is still arithmetic on single numbers.
            elif not upstream.ndim:
                term.weights.append(_weight_of_an_item(name, reduction, gradient, upstream))
                return

    node.register_hook(after)


def _weight_of_an_item(name: str, reduction: int | None, gradient: Tensor, upstream: Tensor) -> float:
    if not gradient.numel():
        return math.nan
    if name.startswith(_REDUCTIONS):
        return abs(gradient[(0,) * gradient.ndim].item())
    if name.startswith(_ELEMENT_LOSSES):
        return abs(upstream.item()) / (gradient.numel() if reduction == _MEAN else 1)
    if name.startswith(_CLASS_LOSSES):
        # Each row's gradient is its weight, at its label. Class weights make them differ.
        rows = gradient.sum(min(1, gradient.ndim - 1)).abs()
        weights = rows[rows > 0].unique()
        return weights.item() if len(weights) == 1 else math.nan
    return math.nan


def largest_ratio(batches: list[list[Term]], has_count_fn: bool) -> float | None:
    """How far apart the weights of the same item are in an update's batches, if that is more than rounding."""
    ratios = []
    for found in zip(*batches, strict=False):
        # A penalty on the weights has no items of the batch.
        if len({term.value for term in found}) == 1 or len({len(term.weights) for term in found}) > 1:
            continue
        # Several reductions may be a loop over the samples, which the user's count then describes.
        if has_count_fn and len(found[0].weights) > 1:
            continue
        for weights in zip(*(term.weights for term in found), strict=True):
            if all(0 < weight < math.inf for weight in weights):
                ratio = max(weights) / min(weights)
                if ratio > 1 + max(term.tolerance for term in found):
                    ratios.append(ratio)
    return max(ratios, default=None)

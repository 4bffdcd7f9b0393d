"""Walking autograd graphs."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_NEAR = 5


def nodes_behind(outputs: Iterable[Tensor], known: Container[Any] = ()) -> Iterator[Any]:
    """Yield each operation that led to `outputs`, stopping at `known` ones and at parameters."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or node in known or not node.next_functions:
            continue
        seen.add(node)
        yield node
        waiting.extend(earlier for earlier, _ in node.next_functions)


def readers(output: Tensor) -> dict[Any, list[Any]]:
    """Map each operation and each leaf's node behind `output` to the operations that read its result."""
    if output.grad_fn is None:
        return {}
    found: dict[Any, list[Any]] = {output.grad_fn: []}
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        for earlier, _ in node.next_functions:
            if earlier in found:
                found[earlier].append(node)
            elif earlier is not None:
                found[earlier] = [node]
                waiting.append(earlier)
    return found


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Any], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factor for gradient in context.gradients)


def with_gradients(value: Tensor, outputs: Sequence[Tensor], gradients: Sequence[Tensor | float]) -> Tensor:
    """`value`, as if it had these gradients with respect to `outputs`."""
    return _GivenGradients.apply(value, list(gradients), *outputs)


def silence(loss: Tensor, but: Container[Any] = (), keeps_finite: bool = False) -> None:
    """Make the backward pass from `loss`, which starts from zero, give exact zeros while it visits every parameter.

    A weight of 0 is not enough: the mean over no targets is NaN, and NaN times 0 is NaN. The operations in `but` and
    behind them are left alone. `keeps_finite` lets a gradient pass that comes from elsewhere, such as another rank.
    """

    def silenced(gradient: Tensor) -> Tensor:
        return (
            gradient.nan_to_num(0.0, 0.0, 0.0)
            if keeps_finite and not gradient.is_sparse
            else torch.zeros_like(gradient)
        )

    for node in nodes_behind([loss], but):
        node.register_hook(lambda passed, _: tuple(None if g is None else silenced(g) for g in passed))


def visiting(loss: Tensor, other: Tensor, shared: Iterable[Tensor]) -> Tensor:
    """`loss`, whose backward pass also sends zeros from `other` to `shared`, of which both were computed."""
    near = newest = {tensor.grad_fn for tensor in shared if tensor.grad_fn is not None}
    # A shared tensor may be a cast or a multiple of the one that `other` has read.
    for _ in range(_NEAR):
        newest = {earlier for node in newest for earlier, _ in node.next_functions if earlier is not None}
        near = near | newest
    if other.grad_fn is None or other.grad_fn in near:
        return loss
    silence(other, near)
    return with_gradients(loss.detach(), [loss, other], [1.0, 0.0])

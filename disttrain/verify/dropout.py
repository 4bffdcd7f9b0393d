"""Switching dropout off, while the rest of the model stays in training mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_attention = nn.functional.scaled_dot_product_attention


@contextmanager
def functions_without_dropout() -> Iterator[None]:
    """Covers torch's dropout modules and MultiheadAttention too, since they call these functions."""
    with ExitStack() as patches:
        for name in _FUNCTIONS:
            patches.enter_context(patch.object(nn.functional, name, _keep))
        patches.enter_context(patch.object(torch, "dropout", _keep_all))
        patches.enter_context(patch.object(nn.functional, "scaled_dot_product_attention", _attend))
        yield


def clear_rates(model: nn.Module) -> None:
    """For rates that go straight to a kernel: those of RNNs, and those that fused attention reads from a module."""
    for module in model.modules():
        if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
            module.dropout = 0.0
        elif isinstance(module, nn.Dropout):
            module.p = 0.0


# The signatures are spelled out so that TorchScript can still compile their callers.


def _keep(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return input if inplace else input.clone()


def _keep_all(input: Tensor, p: float, train: bool) -> Tensor:
    return input.clone()


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return _attention(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)

"""torch's multi-tensor kernels, which launch once for a whole list. They have no public names."""

import torch
from torch import Tensor


def fused_norms(tensors: list[Tensor], p: float, dtype: torch.dtype | None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, p, dtype=dtype))


def fused_multiply_(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)

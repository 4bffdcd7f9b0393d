"""torch's multi-tensor kernels, which launch once for a whole list."""

import torch
from torch import Tensor

# Private: these kernels have no public names. tests/backends/test_private_apis.py pins them.


def fused_norms(tensors: list[Tensor], p: float, dtype: torch.dtype | None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, p, dtype=dtype))


def fused_multiply_(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)

"""Whole tensors that no backend looks after: giving them memory, and keeping them equal on all ranks."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from disttrain.compat import torch_internals
from disttrain.runtime import comm

_ABSENT, _DENSE, _SPARSE = range(3)


def replace_memory(parameter: nn.Parameter, memory: Tensor) -> None:
    """Give a parameter other memory. Unlike `Module.to_empty`, this keeps ties, hooks and optimizers' references."""
    torch_internals.swap_memory(parameter, nn.Parameter(memory, parameter.requires_grad))


def reserve(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Give a meta parameter memory without values. On the host, that costs nothing until it is written to."""
    like = torch.empty_like(parameter, dtype=dtype)
    # torch.empty would write to all of it under deterministic algorithms.
    storage = torch.UntypedStorage(like.untyped_storage().nbytes(), device=device)
    memory = torch.empty(0, dtype=like.dtype, device=device).set_(storage, 0, like.shape, like.stride())
    replace_memory(parameter, memory)


@torch.no_grad()
def copy_from_first_rank(tensors: list[Tensor], device: torch.device) -> None:
    """Overwrite `tensors` with rank 0's, a few megabytes per collective. All ranks give the same shapes."""
    bundles: dict[torch.dtype, list[list[Tensor]]] = defaultdict(lambda: [[]])
    filled: dict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if tensor.layout != torch.strided:
            tensor.copy_(comm.broadcast_object("share a sparse tensor", tensor.cpu()))
            continue
        if not tensor.numel():
            continue
        if filled[tensor.dtype] > 2**22:
            bundles[tensor.dtype].append([])
            filled[tensor.dtype] = 0
        bundles[tensor.dtype][-1].append(_without_repeats(tensor))
        filled[tensor.dtype] += tensor.numel()
    for bundle in (bundle for of_one_type in bundles.values() for bundle in of_one_type):
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bundle])
        torch.distributed.broadcast(flat.view(torch.uint8), src=0)
        for tensor, values in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, but the elements that it repeats can."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def sum_gradients(parameters: list[nn.Parameter], device: torch.device) -> None:
    """Sum the gradients over the ranks. A parameter that no rank has used keeps no gradient."""
    mine = [_ABSENT if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters]
    kinds = comm.merge("reduce the gradients beside the backend's", mine, [max] * len(mine))
    used = [(parameter, kind) for parameter, kind in zip(parameters, kinds, strict=True) if kind != _ABSENT]
    if not used:
        return
    local = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
    flat = torch.cat([gradient.reshape(-1).to(device) for gradient in local])
    torch.distributed.all_reduce(flat)
    for (parameter, kind), values in zip(used, flat.split([p.numel() for p, _ in used]), strict=True):
        gradient = values.view(parameter.shape).to(parameter)
        parameter.grad = gradient.to_sparse(1) if kind == _SPARSE else gradient

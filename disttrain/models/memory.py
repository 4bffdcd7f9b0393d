"""Moving a parameter to or from the meta device, without making a new one."""

import torch
from torch import Tensor, nn


def replace_memory(parameter: nn.Parameter, memory: Tensor) -> None:
    """Ties, hooks and an optimizer's references stay. `Module.to_empty` would break them all."""
    # Private: a tensor's hooks, and the core of torch.utils.swap_tensors. That function itself refuses a tensor
    # with a weak reference, as nn.LSTM keeps, and also swaps the attributes.
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(parameter, nn.Parameter(memory, parameter.requires_grad))
    for name, found in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if found:
            setattr(parameter, name, found)


def reserve(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Give a meta parameter memory without values. On the host, that costs nothing until it is written to."""
    like = torch.empty_like(parameter, dtype=dtype)
    # torch.empty would write to all of it under deterministic algorithms.
    storage = torch.UntypedStorage(like.untyped_storage().nbytes(), device=device)
    memory = torch.empty(0, dtype=like.dtype, device=device).set_(storage, 0, like.shape, like.stride())
    replace_memory(parameter, memory)

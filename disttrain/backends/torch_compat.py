"""Where DDP and FSDP differ between the supported releases of torch.

Private: FSDP2's state and its groups of parameters, as in `fsdp/units.py`. tests/backends/test_fsdp_passes.py pins
them, on each release.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from disttrain.errors import ConfigurationError
from disttrain.runtime.torch_compat import release

_DDP_ARGUMENTS = inspect.signature(nn.parallel.DistributedDataParallel.__init__).parameters
NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers": False
}


def refuse_integer_parameters(parameters: Mapping[str, nn.Parameter]) -> None:
    """An older FSDP2 first makes each shard trainable. Scalars are never sharded."""
    if release() >= (2, 12):
        return
    for name, parameter in parameters.items():
        if parameter.ndim and not (parameter.is_floating_point() or parameter.is_complex()):
            raise ConfigurationError(
                f"Before torch 2.12, FSDP2 cannot shard {name}, which is {parameter.dtype}. Make it a buffer, upgrade "
                "torch, or use DDP."
            )


def parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def reduce_unused_parameters(state: Any) -> None:
    """Have a unit reduce zeros for the parameters that this rank's pass left out."""
    module = state._modules[0]
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in parameter_groups(state):
        _add_zeros_before_reducing(group)


def _add_zeros_before_reducing(group: Any) -> None:
    post_backward = group.post_backward

    def with_zeros(*arguments: Any) -> None:
        if group.reduce_grads:
            for member in group.fsdp_params:
                whole = getattr(member, "_unsharded_param", None)
                if whole is None or not whole.requires_grad:
                    continue
                if whole.grad is None and member.unsharded_accumulated_grad is None:
                    whole.grad = torch.zeros_like(whole)
        post_backward(*arguments)

    group.post_backward = with_zeros


def end_unfinished_units(root: Any) -> None:
    """A unit of several modules stays in its forward pass until the last of them has run."""
    if hasattr(root, "_force_complete_incomplete_states"):
        root._force_complete_incomplete_states(None)
        return
    for state in reversed(root._state_ctx.all_states):
        if state is not root and state._modules_to_run_forward:
            state._post_forward(None, None, None)
            state._modules_to_run_forward.clear()


def start_gradient(shard: torch.Tensor, *_: Any) -> None:
    """Before autograd gives one of FSDP2's shards a gradient, which only some ranks may do.

    Older releases gather a first gradient whose rows do not divide among the ranks. Adding to zeros is local.
    """
    if shard.grad is None:
        shard.grad = torch.zeros_like(shard)

"""The private names of DDP, and those of FSDP that are needed without importing it, which is slow.

The rest of FSDP's are in `fsdp/compat.py`. tests/backends/test_private_apis.py pins them.
"""

import inspect
from typing import Any

from torch import Tensor, nn

_DDP_ARGUMENTS = inspect.signature(nn.parallel.DistributedDataParallel.__init__).parameters
# Newer releases of torch have renamed this argument.
NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers": False
}
# Private: the attribute under which FSDP1 keeps the module that it wraps.
FSDP1_WRAPPED_MODULE = "_fsdp_wrapped_module"
# Private: FSDP's mark on a module, by which torch.compile expects sharded parameters there.
FSDP_MANAGED_MODULE = "_is_fsdp_managed_module"


def ddp_reduces_this_pass(module: nn.Module) -> bool:
    # Private: the flag that `no_sync` clears has no documented getter.
    return bool(module.require_backward_grad_sync)


def is_flat_parameter(parameter: Tensor) -> bool:
    """Whether FSDP1 has added this parameter to a unit, to hold all of the unit's weights."""
    return getattr(parameter, "_is_flat_param", False)  # Private: there is no public test.


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 has moved this parameter's values into a flat parameter."""
    return getattr(parameter, "_fsdp_flattened", False)  # Private: there is no public test.

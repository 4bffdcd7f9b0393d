"""Two ranks on one device, which NCCL refuses and gloo may allow."""

import os
import traceback

import torch
import torch.distributed as dist


def share_the_first_device(layout):
    """Starts the default group. Returns why torch itself cannot run the layout this way, or None."""
    # Accelerate and DeepSpeed take this for the device's index.
    os.environ["LOCAL_RANK"] = "0"
    # Under a plain "gloo", a device mesh would make itself a group over NCCL.
    dist.init_process_group(f"cpu:gloo,{layout.device}:gloo")
    whole, part = torch.ones(2 * layout.ranks, device=layout.device), torch.ones(2, device=layout.device)
    try:
        dist.broadcast(whole, 0)
        dist.all_reduce(whole)
        if layout.is_sharded:
            dist.reduce_scatter_tensor(part, whole)
            dist.all_gather_into_tensor(whole, part)
    except RuntimeError:
        return traceback.format_exc()
    return None

"""Whether the launch fits the devices that the ranks find."""

import inspect
import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.wording import counted


class DeviceInfo(NamedTuple):
    """Where one rank computes."""

    host: str
    device_type: str
    number: int
    # Tells GPUs apart where each rank is shown only its own, as number 0.
    serial: str
    visible_devices: int


def has_collectives(device: torch.device) -> bool:
    """Apple's MPS has none: torch names gloo for it, which cannot read its memory."""
    return dist.Backend.default_device_backend_map.get(device.type, "gloo") != "gloo"


def device_info(device: torch.device) -> DeviceInfo:
    if device.type == "cpu":
        return DeviceInfo(socket.gethostname(), "cpu", 0, "", 0)
    module = torch.get_device_module(device)
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    properties = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
    return DeviceInfo(
        socket.gethostname(), device.type, index, str(getattr(properties, "uuid", "")), module.device_count()
    )


def refuse_missing_gpus() -> None:
    """SLURM and `gpu_ids` name a job's GPUs in this variable. To train on the CPU instead would waste them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if (named[:1].isdigit() or named.startswith(("GPU-", "MIG-"))) and not torch.accelerator.is_available():
        built_for_gpus = torch.version.cuda or torch.version.hip
        fix = "Check the driver with nvidia-smi" if built_for_gpus else "Install a build of torch for GPUs"
        raise ConfigurationError(
            f"CUDA_VISIBLE_DEVICES is {named!r}, but torch {torch.__version__} finds no GPU on {socket.gethostname()}. "
            f"{fix}. To train on CPU ranks, set CUDA_VISIBLE_DEVICES to nothing."
        )


def refuse_missing_bf16(device: torch.device) -> None:
    if not _has_bf16(device, emulated=True):
        raise ConfigurationError(
            f"The config asks for bf16, which {device} of {socket.gethostname()} does not have. "
            "Set mixed_precision to fp16 or 'no'."
        )


def warn_of_emulated_bf16(device: torch.device) -> None:
    if not _has_bf16(device, emulated=False):
        comm.warn(f"{device} only emulates bf16, which is slow. On this GPU, set mixed_precision to fp16.")


def _has_bf16(device: torch.device, emulated: bool) -> bool:
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if ask is None:
        return True
    # torch asks the current device, and may make a tensor there.
    with torch.accelerator.device_index(device.index):
        knows_emulation = "including_emulation" in inspect.signature(ask).parameters
        return bool(ask(including_emulation=emulated) if knows_emulation else ask())


def check_devices(ranks: Sequence[DeviceInfo], may_share: bool) -> None:
    if len({rank.device_type for rank in ranks}) > 1:
        places = comm.describe_ranks([f"{rank.device_type} on {rank.host}" for rank in ranks])
        raise ConfigurationError(
            f"The ranks found different kinds of device ({places}). Give every machine its GPUs, or hide them all "
            "by setting CUDA_VISIBLE_DEVICES to nothing."
        )
    crowded, ranks_on_it = Counter(ranks).most_common(1)[0]
    if ranks_on_it > 1 and crowded.device_type != "cpu" and not may_share:
        there = [rank for rank in ranks if rank.host == crowded.host]
        gpus = len(set(there))
        raise ConfigurationError(
            f"{crowded.host} runs {len(there)} ranks on {counted(gpus, 'GPU')}, but each rank needs its own. "
            f"Pass --num_processes {gpus * len({rank.host for rank in ranks})}, or use the scripts in launch/, which "
            "count the GPUs. To train on CPU ranks, set CUDA_VISIBLE_DEVICES to nothing."
        )


def idle_gpus(ranks: Sequence[DeviceInfo]) -> str | None:
    """A note for the user, if a machine has GPUs that no rank computes on."""
    used = Counter(rank.host for rank in set(ranks))
    for rank in ranks:
        if used[rank.host] < rank.visible_devices:
            return (
                f"the ranks use {used[rank.host]} of the {rank.visible_devices} GPUs of {rank.host}; to use all, "
                f"pass --num_processes {rank.visible_devices * len(used)}"
            )
    return None

"""What a rank's device can hold and compute, how its results reach the host, and what to say when it is full."""

import functools
import inspect
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from disttrain import nested
from disttrain.runtime import comm, progress

_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The makers' figures for dense matrix products in 16 bits, in TFLOP/s. The first whose words are all in a name holds.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H800 NVL": 835,
    "H800 PCIE": 756,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "MI300X": 1307,
}
_OUT_OF_MEMORY = "disttrain ran out of memory"
# The host's allocator and some of a GPU's libraries raise a plain RuntimeError.
_SIGNS = ("can't allocate memory", "not enough memory", "out of memory", "_STATUS_ALLOC_FAILED")
_MOST_SHAPES = 6

# What a device can do


def memory_of(device: torch.device) -> int | None:
    """Return the total bytes, free or not, so that every start decides alike. Ranks on the CPU share the host's."""
    if device.type != "cpu":
        return getattr(properties_of(device), "total_memory", None)
    total = min([psutil.virtual_memory().total, *_limits_of_control_groups()])
    return int(total // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@functools.cache
def _limits_of_control_groups() -> list[int]:
    """Those of a container or a batch job, in either version of cgroups. Every group above ours has its own."""
    files = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(path.lstrip("/"))
            files += [_CONTROL_GROUPS / controllers / folder / name for folder in (own, *own.parents)]
    texts = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(text) for text in texts if text.isdigit()]


class MemoryUse(NamedTuple):
    """In bytes, of this process."""

    used: int
    peak: int
    # How much more it could get.
    free: int


def memory_use(device: torch.device) -> MemoryUse | None:
    """None if the device does not say. It never waits for the device."""
    if device.type == "cpu":
        return _use_of_the_host()
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    (free, total), used = module.mem_get_info(device), torch.accelerator.memory_allocated(device)
    most = free + torch.accelerator.memory_reserved(device)
    if hasattr(module, "get_per_process_memory_fraction"):
        most = min(most, int(total * module.get_per_process_memory_fraction(device)))
    return MemoryUse(used, torch.accelerator.max_memory_allocated(device), most - used)


def _use_of_the_host() -> MemoryUse | None:
    if sys.platform == "win32":
        return None
    import resource

    own, ranks = psutil.Process().memory_info(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = min(psutil.virtual_memory().available // ranks, (memory_of(torch.device("cpu")) or 0) - own.rss)
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, addresses - own.vms)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return MemoryUse(own.rss, peak, free)


def peak_flops_of(device: torch.device, precision: str) -> float | None:
    if device.type == "cpu" or precision not in ("bf16", "fp16"):
        return None
    return peak_flops_by_name(getattr(properties_of(device), "name", ""))


def peak_flops_by_name(name: str) -> float | None:
    words = set(re.split(r"[\s-]+", name.upper()))
    # A slice of a GPU. The name of a virtual one ends in its gigabytes and a letter, as in A100-4C.
    if words & {"MIG", "GRID", "VF"} or re.search(r"-\d+[ABCQ]$", name.upper()):
        return None
    return next((peak * 1e12 for model, peak in _PEAKS.items() if words.issuperset(model.split())), None)


def properties_of(device: torch.device) -> object:
    module = torch.get_device_module(device)
    return module.get_device_properties(device.index) if hasattr(module, "get_device_properties") else None


def has_collectives(device: torch.device) -> bool:
    """Whether ranks can communicate on this device. For Apple's MPS torch names gloo, which cannot read it."""
    return dist.Backend.default_device_backend_map.get(device.type, "gloo") != "gloo"


def has_bf16(device: torch.device, emulated: bool) -> bool:
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if ask is None:
        return True
    # torch asks the current device, and may make a tensor there.
    with torch.accelerator.device_index(device.index):
        knows_emulation = "including_emulation" in inspect.signature(ask).parameters
        return bool(ask(including_emulation=emulated) if knows_emulation else ask())


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Apple GPUs have none."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def in_widest_float(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64 if has_float64(tensor.device) else torch.float32)


# Reading results on the host


def read_flat(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The elements of each tensor in float64, with one wait for each device that holds any."""
    positions: dict[torch.device, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions[tensor.device].append(position)
    arrays: list[Any] = [None] * len(tensors)
    for group in positions.values():
        flat = [in_widest_float(tensors[position].detach().as_subclass(Tensor)).reshape(-1) for position in group]
        joined, stop = torch.cat(flat).cpu().double().numpy(), 0
        for position, part in zip(group, flat, strict=True):
            start, stop = stop, stop + len(part)
            arrays[position] = joined[start:stop]
    return arrays


def read_together(tensors: Sequence[Tensor]) -> list[Any]:
    """The `tolist()` of tensors of one shape, with one wait for each device that holds any."""
    if tensors and all(tensor.is_cpu for tensor in tensors):
        return torch.stack(list(tensors)).tolist()
    positions: dict[torch.device, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions[tensor.device].append(position)
    values: list[Any] = [None] * len(tensors)
    for group in positions.values():
        for position, value in zip(group, torch.stack([tensors[i] for i in group]).tolist(), strict=True):
            values[position] = value
    return values


def read_along(numbers: Sequence[Any], others: Sequence[Tensor]) -> tuple[list[Any], list[np.ndarray]]:
    """`read_together` of single numbers and `read_flat` of the others, with the same one wait."""
    if not others:
        return read_together(numbers), []
    # There may be thousands of numbers, so those of one device are stacked first.
    if len({number.device for number in numbers}) == 1:
        stacked, *arrays = read_flat([torch.stack(list(numbers)), *others])
        return stacked.tolist(), arrays
    arrays = read_flat([*numbers, *others])
    return [float(array[0]) for array in arrays[: len(numbers)]], arrays[len(numbers) :]


# Running out of memory


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def explaining_out_of_memory(advise: Callable[[], str], phase: str | None = None) -> Iterator[None]:
    """Add a note to an allocator's error: where it happened, and what would help. The innermost block does so.

    The error keeps its type and its message, by which scripts and Accelerate's `find_executable_batch_size` know it.
    `phase` is the rank's current one by default.
    """
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error) and not any(_OUT_OF_MEMORY in note for note in getattr(error, "__notes__", ())):
            runs = progress.now.runs
            iteration = runs[-1].state.iteration if runs and phase is None else 0
            where = f"in {phase or progress.now.phase}" + (f" of iteration {iteration}" if iteration else "")
            error.add_note(f"{_OUT_OF_MEMORY} on rank {comm.world.rank}, {where}. {advise()}")
        raise


def shapes_in(batch: Any) -> str:
    shapes = [str(list(tensor.shape)) for tensor in nested.tensors(batch) if tensor.ndim and not tensor.is_nested]
    return ", ".join(shapes[:_MOST_SHAPES]) + (", ..." if len(shapes) > _MOST_SHAPES else "") or "no tensor"

"""One rank of many, on torch's fake process group. Its collectives return at once, and leave this rank's own values.

So the numbers that such a run computes are wrong, and only its costs count.
"""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

# Private: importing it registers the backend "fake". Pinned by tests/runtime/test_scale.py.
import torch.testing._internal.distributed.fake_pg  # noqa: F401
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from benchmarks.traffic import counting_traffic
from disttrain import create_accelerator
from disttrain.checkpoint import dcp_format
from disttrain.checkpoint.saving import PendingSave, Saver
from disttrain.compat import torch_versions
from disttrain.runtime import comm

_FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}
_seconds_of_simulation = 0.0


class _WithoutReduction(nn.parallel.DistributedDataParallel):
    """DDP's own reduction needs a result from the group, and the fake one has none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_comm_hook(None, noop_hook)


def _keep_own_part(output: Tensor, input: Tensor, **_: Any) -> None:
    """The fake group of older releases leaves a reduce-scatter's output unwritten."""
    output.copy_(input.view(dist.get_world_size(), -1)[dist.get_rank()])


def become_a_rank(rank: int, size: int, fsdp: bool) -> None:
    """For the rest of this process. It runs DDP or FSDP2."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", CUDA_VISIBLE_DEVICES="", **(_FSDP if fsdp else {}))
    dist.init_process_group("fake", rank=rank, world_size=size, store=dist.HashStore())
    comm.new_host_group = lambda: dist.new_group(backend="fake")
    nn.parallel.DistributedDataParallel = _WithoutReduction
    if torch_versions.release() < (2, 13):
        dist.reduce_scatter_tensor = _keep_own_part
    commit = Saver._commit

    def commit_for_all(saver: Saver, snapshot: PendingSave, everyone: list[Any]) -> None:
        _stand_in_for_the_other_writers(saver, snapshot, everyone)
        commit(saver, snapshot, everyone)

    Saver._commit = commit_for_all
    create_accelerator()
    assert (comm.world.rank, comm.world.size) == (rank, size)


def _stand_in_for_the_other_writers(saver: Saver, snapshot: PendingSave, everyone: list[Any]) -> None:
    """Rank 0 has received copies of its own plan. Move each to its rank's rows, and give it a file."""
    global _seconds_of_simulation
    began = time.process_time()
    for rank, (blocks, _) in enumerate(everyone[1:], 1):
        (saver._folder.unfinished(snapshot.position) / dcp_format.file_of_rank(rank)).write_bytes(b"")
        sharded = (block for block in blocks if block.sizes != block.shape)
        blocks[:] = [block._replace(offsets=(rank * block.sizes[0], *block.offsets[1:])) for block in sharded]
    _seconds_of_simulation += time.process_time() - began


def cpu_seconds() -> float:
    """Of all threads of this process. Other processes on the machine do not add to it."""
    return time.process_time() - _seconds_of_simulation


@dataclass
class Cost:
    seconds: float = 0.0
    # What was added to the resident memory, at its peak.
    memory: int = 0
    calls: int = 0
    bytes: int = 0


@contextmanager
def measuring(trace: bool) -> Iterator[Cost]:
    """Tracing gives all but the time, which it would distort. It needs Linux."""
    cost = Cost()
    if not trace:
        began = cpu_seconds()
        yield cost
        cost.seconds = cpu_seconds() - began
        return
    # Memory that earlier rounds freed would be used again, unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_memory()
    with counting_traffic() as traffic:
        yield cost
    cost.memory, cost.calls, cost.bytes = max(0, _peak_memory() - before), traffic.calls, traffic.bytes


def _peak_memory() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

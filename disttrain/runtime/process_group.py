"""The default process group and the launcher's store: time-outs, restarts, and a channel for messages."""

import functools
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from disttrain.compat import torch_internals
from disttrain.runtime import comm

# What NCCL and DeepSpeed take when nobody says. It is too short for our ranks to wait for a large save.
_UNASKED_TIMEOUT = timedelta(minutes=10)


class StoreChannel:
    """JSON values in the launcher's store. It needs neither a process group nor the other ranks' main threads."""

    def __init__(self, store: dist.Store, name: str, rank: int, size: int) -> None:
        self._store, self.rank, self.size = dist.PrefixStore(f"disttrain/{name}", store), rank, size
        # All ranks together make at most 2,000 requests a second while they wait.
        self._poll_seconds = max(0.02, size / 2000)
        self.rounds = 0

    def put(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def get(self, key: str) -> Any:
        """Return the value, or None if no rank has put one."""
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def gather(self, value: Any, seconds: float, summarize: Callable[[list[Any]], Any] = list) -> Any:
        """Return every rank's `value`, with None for those that do not come within `seconds` of the first.

        All ranks get the same result, also one that comes late. One rank reads the values and applies `summarize`, so
        that the store does not serve a read per pair of ranks.
        """
        prefix, self.rounds = f"round-{self.rounds}", self.rounds + 1
        self.put(f"{prefix}/{self.rank}", value)
        arrived = self.add(f"{prefix}/arrived", 1)
        # The last rank to come makes the result. If it stays away the first does, or any other if that one has died.
        if arrived == self.size:
            seconds = 0
        elif arrived > 1:
            seconds += 1
        deadline = time.monotonic() + seconds
        # The store's own wait would fill the terminal when its time is up.
        while not self._store.check([f"{prefix}/result"]):
            if time.monotonic() >= deadline:
                result = summarize([self.get(f"{prefix}/{rank}") for rank in range(self.size)])
                return json.loads(self._store.compare_set(f"{prefix}/result", "", json.dumps(result)))
            time.sleep(self._poll_seconds)
        return json.loads(self._store.get(f"{prefix}/result"))


def is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def collectives_entered() -> int:
    """By this rank, in the groups of the backend and of the script. Any thread may ask."""
    if not is_started():
        return 0
    total = 0
    for group in torch_internals.process_groups():
        with suppress(RuntimeError):  # Not every kind of group counts.
            if group.group_desc != comm.GROUP_NAME:
                total += torch_internals.collectives_entered(group)
    return total


def counts_launches() -> bool:
    """NCCL counts a collective when it launches the kernel, so the ranks' counts may be equal in one that hangs."""
    backends = dist.get_backend_config().split(",") if is_started() and dist.get_world_size() > 1 else []
    return any(not backend.endswith("gloo") for backend in backends)


def open_channel(name: str, timeout: timedelta | None = None) -> StoreChannel | None:
    """Connect to a store that all ranks reach. None if there are no others, or only the group's start finds them."""
    if is_started():
        has_peers = dist.get_world_size() > 1 and dist.get_backend() != "fake"
        return (
            StoreChannel(torch_internals.default_store(), name, dist.get_rank(), dist.get_world_size())
            if has_peers
            else None
        )
    if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        store, rank, size = _launcher_store(timeout or comm.TIMEOUT)
        return StoreChannel(store, name, rank, size)
    return None


@functools.cache  # The cache also keeps the store alive where rank 0 is its server.
def _launcher_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    return dist.PrefixStore(f"attempt-{_attempt()}", store), rank, size


def _attempt() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def restart_arguments(timeout: timedelta | None) -> dict[str, Any]:
    """For `init_process_group`, so that restarted ranks do not read the addresses which the dead ones left."""
    if not _attempt() or is_started():
        return {}
    store, rank, size = _launcher_store(timeout or comm.TIMEOUT)
    return {"store": store, "rank": rank, "world_size": size}


def backend_for(device: torch.device) -> str | None:
    """The started group's backend for tensors on `device`."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(",")).get(device.type)


def chosen_timeout(starter_has_short_default: bool) -> timedelta | None:
    """The started group's time-out, unless it is the short one that nobody asked for.

    NCCL has that default, and so may the library that started the group.
    """
    if not is_started() or dist.get_backend() == "fake":
        return None
    timeout = torch_internals.timeout_of(dist.group.WORLD)
    has_short_default = starter_has_short_default or dist.get_backend() == "nccl"
    return None if has_short_default and timeout == _UNASKED_TIMEOUT else timeout

"""End a rank in order, so that it exits with its script's own status.

A gloo thread frees a collective's tensors after the caller has moved on, and needs the GIL for that. Python ends a
thread that asks for the GIL while the interpreter ends, which inside a C++ destructor aborts the process.

`destroy_process_group()` does not help: a group's threads live as long as any mesh, reducer or engine refers to it.
It is also left to the script because under NCCL it can wait for other ranks, and nothing here does.
"""

import atexit
import functools
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch.distributed as dist

from disttrain.runtime import comm, watchdog

# Private: torch offers no way to wait for these threads. Pinned by tests/runtime/test_exit_status.py.
_WORKER_NAME = "pt_gloo_runloop"
# Longer than the 5 ms after which a thread that waits for the GIL wakes to ask again.
_PAUSE_SECONDS = 0.02
_BLIND_PAUSE_SECONDS = 0.5
# A thread of the script may run collectives without end.
_LIMIT_SECONDS = 30.0


@dataclass
class _Worker:
    running: bool
    context_switches: int


def register() -> None:
    """Shut down when the interpreter exits, before it ends its threads."""
    if dist.is_available() and dist.is_initialized():
        _register_once()


@functools.cache
def _register_once() -> None:
    atexit.register(_shut_down, os.getpid())


def _shut_down(pid: int) -> None:
    if os.getpid() != pid:
        return  # A forked child inherits this hook, but none of the threads.
    watchdog.stop()
    _wait_for_gloo_workers()
    comm.disconnect()


def _wait_for_gloo_workers() -> None:
    """Wait until all have slept through a pause in which the GIL was free, so none is about to ask for it."""
    if sys.platform != "linux":
        time.sleep(_BLIND_PAUSE_SECONDS)  # Other systems do not show their threads' states.
        return
    deadline = time.monotonic() + _LIMIT_SECONDS
    workers = _gloo_workers()
    while workers and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        before, workers = workers, _gloo_workers()
        if workers == before and not any(worker.running for worker in workers.values()):
            return


def _gloo_workers() -> dict[int, _Worker]:
    workers = {}
    for entry in psutil.Process().threads():
        with suppress(psutil.Error, NotImplementedError):  # The thread has ended, or a sandbox hides its counters.
            thread = psutil.Process(entry.id)
            if thread.name() == _WORKER_NAME:
                workers[entry.id] = _Worker(thread.status() != psutil.STATUS_SLEEPING, sum(thread.num_ctx_switches()))
    return workers

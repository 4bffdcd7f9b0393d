"""End this rank when another dies of an exception, wherever this one is blocked.

A rank inside an NCCL collective or a slow handler would otherwise wait for the launcher's SIGKILL.
"""

import atexit
import functools
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from torch.distributed import distributed_c10d

from disttrain import comm

_KEY = "disttrain/failed-rank"
_POLL_SECONDS = 1.0
# Ranks that raise the same error by themselves get this long to do so.
_GRACE_SECONDS = 3.0


def start() -> None:
    if comm.world.size > 1:
        _start_once()


@functools.cache
def _start_once() -> None:
    # Private: torch has no public way to the store of the default group. Pinned by tests/test_stopping.py.
    store: Any = distributed_c10d._get_default_store()
    print_traceback = sys.excepthook

    def report(*exception: Any) -> None:
        print_traceback(*exception)
        sys.stderr.flush()
        if not issubclass(exception[0], KeyboardInterrupt):
            with suppress(RuntimeError):
                store.set(_KEY, str(comm.world.rank))

    sys.excepthook = report
    # A connection of its own, so that polling never waits behind the main thread.
    pipe = store.clone()
    stop = threading.Event()
    thread = threading.Thread(target=_watch, args=(pipe, stop), name="disttrain-watchdog", daemon=True)
    thread.start()
    # A daemon thread that is inside torch while the interpreter ends aborts the process.
    atexit.register(thread.join, _POLL_SECONDS)
    atexit.register(stop.set)


def _watch(store: Any, stop: threading.Event) -> None:
    with suppress(RuntimeError):  # The store goes away with its host.
        while not store.check([_KEY]):
            if stop.wait(_POLL_SECONDS):
                return
        failed = store.get(_KEY).decode()
        if not stop.wait(_GRACE_SECONDS):
            print(f"disttrain: rank {comm.world.rank} ends because rank {failed} failed.", file=sys.stderr, flush=True)
            os._exit(1)

"""End this rank when another dies of an exception, wherever this one is blocked.

A rank inside an NCCL collective or a slow handler would otherwise wait for the launcher's SIGKILL.
"""

import os
import sys
import threading
from contextlib import suppress
from typing import Any

from disttrain.runtime import comm, messages, process_group

_KEY = "disttrain/failed-rank"
_POLL_SECONDS = 1.0
# Ranks that raise the same error by themselves get this long to do so.
_GRACE_SECONDS = 3.0
# How long an ending rank waits for a store that is slow to answer.
_JOIN_SECONDS = 30.0

_stopping = threading.Event()
_thread: threading.Thread | None = None


def start() -> None:
    global _thread
    if comm.world.size == 1 or _thread is not None:
        return
    store = process_group.default_store()
    print_traceback = sys.excepthook

    def report(*exception: Any) -> None:
        print_traceback(*exception)
        sys.stderr.flush()
        if not issubclass(exception[0], KeyboardInterrupt):
            with suppress(RuntimeError):
                store.set(_KEY, str(comm.world.rank))

    sys.excepthook = report
    # A connection of its own, so that polling never waits behind the main thread.
    _thread = threading.Thread(target=_watch, args=(store.clone(),), name="disttrain-watchdog", daemon=True)
    _thread.start()


def stop() -> None:
    """A daemon thread that is inside torch while the interpreter ends aborts the process."""
    _stopping.set()
    if _thread is not None:
        _thread.join(_JOIN_SECONDS)


def _watch(store: Any) -> None:
    with suppress(RuntimeError):  # The store goes away with its host.
        while not store.check([_KEY]):
            if _stopping.wait(_POLL_SECONDS):
                return
        failed = store.get(_KEY).decode()
        if not _stopping.wait(_GRACE_SECONDS):
            messages.logger.error("rank %d ends because rank %s failed.", comm.world.rank, failed)
            os._exit(1)

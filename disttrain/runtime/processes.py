"""Names a process so that another one can find it again. A pid alone may since have been reused."""

import functools
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

_LAUNCHERS = re.compile(r"\baccelerate([ -]|\.commands\.)launch\b|\bdisttrain\.launch\b")


def describe_own() -> dict[str, Any]:
    return _describe(psutil.Process())


@functools.cache
def launcher() -> dict[str, Any] | None:
    """Describe this process's first parent if it is a launcher. A shell, in contrast, may end before its script."""
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        if parent and ("TORCHELASTIC_RUN_ID" in os.environ or _LAUNCHERS.search(" ".join(parent.cmdline()[:4]))):
            return _describe(parent)
    return None


def _describe(process: psutil.Process) -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": process.pid, "started": process.create_time()}


def find(described: Mapping[str, Any]) -> psutil.Process | None:
    """Return the process, or None if it is on another machine or has ended."""
    if described["host"] == socket.gethostname():
        with suppress(psutil.Error):
            process = psutil.Process(described["pid"])
            if abs(process.create_time() - described["started"]) < 1 and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None

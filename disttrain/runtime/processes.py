"""Names a process so that another one can find it again. A pid alone may since have gone to a stranger."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil


def describe_own() -> dict[str, Any]:
    process = psutil.Process()
    return {"host": socket.gethostname(), "pid": process.pid, "started": process.create_time()}


def find(described: Mapping[str, Any]) -> psutil.Process | None:
    """None if it is on another machine, or has ended."""
    if described["host"] == socket.gethostname():
        with suppress(psutil.Error):
            process = psutil.Process(described["pid"])
            if abs(process.create_time() - described["started"]) < 1 and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None

"""Notices, or refuses, collectives that the user's model or loss makes by itself."""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from disttrain.compat.torch_internals import TorchDispatchMode, wrapping_collectives
from disttrain.runtime import backend_code, comm

# The packages that lie between the script's function and the process group.
_LIBRARIES = ("torch", "accelerate", "disttrain", "contextlib", "typing_extensions", "warnings")


class CollectiveRefused(Exception):
    pass


@contextmanager
def noting_collectives(note: Callable[[str], None]) -> Iterator[None]:
    """Call `note` with the name of each function in this thread that communicates, other than the backend's."""
    thread = threading.get_ident()

    def spy(method: Any) -> Any:
        @functools.wraps(method)
        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            is_ours = backend_code.is_running() or group is comm.world.group
            if threading.get_ident() == thread and not is_ours:
                note(_name_of_caller())
            return method(group, *args, **kwargs)

        return call

    with wrapping_collectives(spy):
        yield


def _name_of_caller() -> str:
    """Name the script's innermost running function, for a message."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = (frame for frame in frames if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES)
    return next((frame.f_code.co_qualname for frame in own), "The script")


class refusing_collectives(TorchDispatchMode):
    """Raises before any collective is sent, so that the other ranks never wait for this one."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            raise CollectiveRefused
        return function(*args, **(kwargs or {}))

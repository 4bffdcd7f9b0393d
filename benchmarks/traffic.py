"""Counts the bytes that disttrain's own collectives hand to their process groups. The calls are only observed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from disttrain import nested

# The methods of a process group in which the functions of one release of torch or another end.
# Each takes what it fills first.
_METHODS = ("send", "recv", "broadcast", "allreduce", "allgather", "all_gather_single", "_allgather_base", "gather")


@dataclass
class Traffic:
    calls: int = 0
    # Each buffer counts once, however often gloo passes it on.
    bytes: int = 0


@contextmanager
def counting_traffic() -> Iterator[Traffic]:
    traffic = Traffic()

    def spy(method: Any) -> Callable[..., Any]:
        def call(group: Any, buffers: Any, *args: Any, **kwargs: Any) -> Any:
            if _called_by_comm():
                traffic.calls += 1
                traffic.bytes += sum(tensor.nbytes for tensor in nested.tensors(buffers))
            return method(group, buffers, *args, **kwargs)

        return call

    with ExitStack() as undo:
        for name in vars(dist.ProcessGroup).keys() & _METHODS:
            undo.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
            setattr(dist.ProcessGroup, name, spy(getattr(dist.ProcessGroup, name)))
        yield traffic


def _called_by_comm() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "disttrain.runtime.comm":
        frame = frame.f_back
    return frame is not None

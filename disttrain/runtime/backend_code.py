"""Tells a backend's own work from the script's, where both reach the same hook.

A backend communicates, assigns a parameter's `.data` and reads its `.grad` as a matter of course, while the same act
by the script must be noticed. So the backend's functions are marked, and set a flag for as long as they run.
"""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _PerThread(threading.local):
    depth = 0


_thread = _PerThread()


def is_running() -> bool:
    """Whether this thread is inside a marked function."""
    return _thread.depth > 0


def marked(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function as a backend's own code."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        _thread.depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            _thread.depth -= 1

    vars(call)["is_backend_code"] = True
    return call


def mark_methods(instance: object, *names: str) -> None:
    """Mark methods of one object that another library has made for our model."""
    for name in names:
        if not hasattr(method := getattr(instance, name), "is_backend_code"):
            setattr(instance, name, marked(method))

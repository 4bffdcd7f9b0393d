"""Running compiled models uncompiled, since compiled code would skip hooks that were added later."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_stance = ExitStack()
_users = 0


@contextmanager
def forced() -> Iterator[None]:
    """Blocks may overlap in any order. With `set_stance` alone, the last to end could restore the forced stance."""
    global _users
    # Nothing is compiled unless this slow module has been imported.
    if not _users and "torch._dynamo" in sys.modules:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _stance.close()

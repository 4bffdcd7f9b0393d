"""Adds to an allocator's error where it happened, and what would help.

The error keeps its type and its message, by which scripts and Accelerate's `find_executable_batch_size` know it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from disttrain import nested
from disttrain.runtime import comm, progress

_OPENING = "disttrain ran out of memory"
# The host's allocator and some of a GPU's libraries raise a plain RuntimeError.
_SIGNS = ("can't allocate memory", "not enough memory", "out of memory", "_STATUS_ALLOC_FAILED")
_MOST_SHAPES = 6


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def explained(advise: Callable[[], str], phase: str | None = None) -> Iterator[None]:
    """The innermost block explains. `phase` is the rank's current one by default."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not any(_OPENING in note for note in getattr(error, "__notes__", ())):
            runs = progress.now.runs
            update = f" of iteration {runs[-1].iteration}" if runs and runs[-1].iteration and phase is None else ""
            where = f"on rank {comm.world.rank}, in {phase or progress.now.phase}{update}"
            error.add_note(f"{_OPENING} {where}. {advise()}")
        raise


def shapes_in(batch: Any) -> str:
    shapes = [str(list(tensor.shape)) for tensor in nested.tensors(batch) if tensor.ndim and not tensor.is_nested]
    return ", ".join(shapes[:_MOST_SHAPES]) + (", ..." if len(shapes) > _MOST_SHAPES else "") or "no tensor"

"""A window's batches are all in memory at once. This keeps that within the system's limits."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from disttrain import nested
from disttrain.data.window import MicroBatch
from disttrain.errors import ConfigurationError
from disttrain.runtime import progress

# Per rank and update, of data that does not say how long it is.
MOST_BATCHES = 2**16
_MOST_BYTES_OF_A_VAST_WINDOW = 2**29
_MOST_OPEN_FILES = 64


def fit_to_hold(batches: Iterator[MicroBatch], per_window: int) -> Iterator[MicroBatch]:
    """Each tensor from a loader's worker keeps a file open, so those of a large window are copied."""
    copies = None if per_window > 1 else False
    for micro in batches:
        if copies is None and micro.batch is not None:
            copies = per_window * sum(map(_is_shared, nested.leaves(micro.batch, in_objects=True))) > _MOST_OPEN_FILES
        if copies:
            micro.batch = nested.map_all_tensors(_private_copy, micro.batch)
        progress.beat()
        yield micro


def _is_shared(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and value.is_shared()


def _private_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if _is_shared(tensor) else tensor


def read_a_vast_window(batches: Iterator[MicroBatch], size: int, length: int | None) -> list[MicroBatch]:
    """A huge accumulation is a way to say "the whole epoch", which an endless stream does not have."""
    if length is not None:
        return list(islice(batches, size))
    window, held = [], 0
    for micro in batches:
        window.append(micro)
        held += sum(getattr(leaf, "nbytes", 0) for leaf in nested.leaves(micro.batch, in_objects=True))
        if len(window) > MOST_BATCHES or held > _MOST_BYTES_OF_A_VAST_WINDOW:
            raise ConfigurationError(
                f"An update is to take {size:,} batches on each rank, from data of unknown length, and holds them all "
                f"in memory. The limit is {MOST_BATCHES:,}. Lower gradient_accumulation_steps or global_batch_size."
            )
    return window

"""Keeps a loader's workers busy with the next window while this one computes.

A window is read whole before its first pass. By themselves, workers would load two batches each and then idle.
"""

import math
import os
import shutil
from collections.abc import Iterator
from typing import Any

from disttrain import nested

MOST_BYTES = 2**29
# Each tensor that waits keeps a file open in its worker, and the usual limit is 1,024.
MOST_TENSORS_PER_WORKER = 256
_SHARED_MEMORY = "/dev/shm"


def deepen(batches: Iterator[Any], first: Any, wanted: int) -> None:
    """Have a loader's iterator keep `wanted` batches under way, as far as batches like `first` fit in the limits."""
    # Private: `prefetch_factor` is fixed before any batch has shown its size. Pinned by tests/data/test_ahead.py.
    iterator: Any = batches
    if not hasattr(iterator, "_try_put_index"):
        return  # It has no workers, and a thread would share the global generators.
    workers, before = iterator._num_workers, iterator._prefetch_factor
    if wanted <= workers * before:
        return
    held = [leaf for leaf in nested.leaves(first, in_objects=True) if hasattr(leaf, "nbytes")]
    size = sum(leaf.nbytes for leaf in held if not getattr(leaf, "is_sparse", False))
    fitting = min(MOST_TENSORS_PER_WORKER // max(len(held), 1), _room() // (workers * max(size, 1)))
    iterator._prefetch_factor = max(before, min(math.ceil(wanted / workers), fitting))
    for _ in range(workers * (iterator._prefetch_factor - before)):
        iterator._try_put_index()


def _room() -> int:
    """Batches wait in shared memory, of which a container may have 64 MB for all its ranks."""
    if not os.path.isdir(_SHARED_MEMORY):
        return MOST_BYTES
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MOST_BYTES, shutil.disk_usage(_SHARED_MEMORY).free // (4 * ranks))

"""Loader workers of our own, with the settings of the user's loader: starting, seeding and keeping them busy."""

import gc
import math
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from disttrain import nested
from disttrain.compat import torch_internals
from disttrain.data.batches import MicroBatch
from disttrain.runtime import progress, rng

# The limits of what is prefetched. Each tensor that waits keeps a file open in its worker, of usually 1,024 at most.
MOST_BYTES, _MOST_TENSORS_PER_WORKER = 2**29, 256
# A window that would keep more files open than this is copied out of shared memory.
_MOST_OPEN_FILES = 64
_SHARED_MEMORY = "/dev/shm"
_queues: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_plain_loader(data: Any) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def loader_like(loader: DataLoader[Any], dataset: Any, **settings: Any) -> DataLoader[Any]:
    """Make a loader like the user's, so that one engine can read the data while another is halfway through it."""
    names = "num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers"
    settings = {name: getattr(loader, name) for name in names} | settings
    return DataLoader(dataset, worker_init_fn=WorkerStart(loader.worker_init_fn), **settings)


def iterate(data: Iterable[Any]) -> Iterator[Any]:
    """Call `iter`, and keep the workers' queues alive as long as the iterator.

    The garbage collector would close the queues first, and torch would then wait 5 seconds for each worker.
    """
    iterator = iter(data)
    if queues := torch_internals.index_queues(iterator):
        _queues[iterator] = queues
    return iterator


class PassSeeds:
    """A `worker_init_fn` that seeds a stream's persistent workers for each pass.

    torch seeds them only when they start, so a pass would depend on those before it, which a resume does not read.
    """

    def __init__(self, start: Callable[[int], None]) -> None:
        self._start = start
        # Negative in the first pass, which torch has seeded.
        self.seed = torch.tensor(-1).share_memory_()

    def __call__(self, worker: int) -> None:
        self._start(worker)
        dataset = cast(Any, get_worker_info()).dataset
        plain = type(dataset)

        def seeded(stream: Any) -> Any:
            if self.seed >= 0:
                rng.seed_all(rng.derive(int(self.seed), "worker", worker))
            return plain.__iter__(stream)

        # This is the worker's own copy.
        dataset.__class__ = type(plain.__name__, (plain,), {"__iter__": seeded, "__slots__": ()})


class WorkerStart:
    """A `worker_init_fn` that keeps a worker alive through a stop signal, since its rank must finish the update.

    Launchers signal a rank's process group, and SLURM signals every process of a job.
    """

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self.users_own = users_own
        self.rank_pid = os.getpid()

    def __call__(self, worker: int) -> None:
        gc.freeze()  # A fork inherits the rank's garbage, which may hold other workers that are not its to end.
        if hasattr(signal, "sigwaitinfo"):
            stops = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
            signal.pthread_sigmask(signal.SIG_BLOCK, stops)
            threading.Thread(target=self._end_when_the_rank_says, args=(stops,), daemon=True).start()
        elif hasattr(os, "setpgid"):
            os.setpgid(0, 0)
        if self.users_own is not None:
            self.users_own(worker)

    def _end_when_the_rank_says(self, stops: set[signal.Signals]) -> None:
        while signal.sigwaitinfo(stops).si_pid != self.rank_pid:
            pass
        os._exit(0)


def prefetch_a_window(batches: Iterator[Any], first: Any, wanted: int) -> None:
    """Have a loader's iterator keep `wanted` batches under way, as far as batches like `first` fit in the limits.

    A window is read whole before its first pass. By themselves, workers would load two batches each and then idle.
    """
    if (prefetching := torch_internals.prefetching_of(batches)) is None:
        return  # It has no workers, and a thread would share the global generators.
    workers, before = prefetching
    if wanted <= workers * before:
        return
    held = [leaf for leaf in nested.leaves(first, in_objects=True) if hasattr(leaf, "nbytes")]
    size = sum(leaf.nbytes for leaf in held if not getattr(leaf, "is_sparse", False))
    fitting = min(_MOST_TENSORS_PER_WORKER // max(len(held), 1), _free_bytes() // (workers * max(size, 1)))
    torch_internals.prefetch_more(batches, max(before, min(math.ceil(wanted / workers), fitting)))


def _free_bytes() -> int:
    """Return this rank's part of the shared memory, where batches wait. A container may have only 64 MB."""
    if not os.path.isdir(_SHARED_MEMORY):
        return MOST_BYTES
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MOST_BYTES, shutil.disk_usage(_SHARED_MEMORY).free // (4 * ranks))


def with_few_open_files(batches: Iterator[MicroBatch], per_window: int) -> Iterator[MicroBatch]:
    """Copy the batches of a large window, since each tensor from a loader's worker keeps a file open."""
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

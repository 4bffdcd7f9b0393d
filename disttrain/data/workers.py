"""Loader workers of our own, with the settings of the user's loader."""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

_queues: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_plain_loader(data: Any) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def loader_like(loader: DataLoader[Any], dataset: Any, **settings: Any) -> DataLoader[Any]:
    """Each engine gets its own, so that one can read the data while another is halfway through it."""
    return DataLoader(
        dataset,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=WorkerStart(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        **settings,
    )


def iterate(data: Iterable[Any]) -> Iterator[Any]:
    """`iter`, for workers that the garbage collector ends with their engine.

    It would close their queues first, and torch would then wait 5 seconds for each worker.
    """
    iterator = iter(data)
    # Private: nothing else gives the queues. Pinned by tests/data/test_ahead.py.
    if queues := getattr(iterator, "_index_queues", None):
        _queues[iterator] = queues
    return iterator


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

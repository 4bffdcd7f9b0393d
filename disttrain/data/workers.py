"""Keeps a loader's workers alive through a stop signal: their rank needs them to finish its update."""

import os
import signal
import threading
from collections.abc import Callable


class WorkerStart:
    """A `worker_init_fn`. Launchers signal a rank's process group; SLURM signals every process of a job."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self.users_own = users_own
        self.rank_pid = os.getpid()

    def __call__(self, worker: int) -> None:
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

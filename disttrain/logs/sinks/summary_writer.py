"""torch's `SummaryWriter`, with its events sent to a function. Pinned by tests/logs/test_tensorboard_logger.py.

Left alone it opens a second event file, and TensorBoard follows only the newest file of a run.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter


class RedirectedWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def __init__(self, log_dir: str, write: Callable[[Any], None], flush: Callable[[], None]) -> None:
        self._redirected = FileWriter.__new__(FileWriter)
        # Private: the object to which a FileWriter hands its events.
        sink: Any = SimpleNamespace(add_event=write, get_logdir=lambda: log_dir, flush=flush, close=flush)
        self._redirected.event_writer = sink
        super().__init__(log_dir)

    # Private: every add_* method gets its FileWriter here.
    def _get_file_writer(self) -> FileWriter:
        if self.all_writers is None:
            self.file_writer, self.all_writers = self._redirected, {self.log_dir: self._redirected}
        return self._redirected

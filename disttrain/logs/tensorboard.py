"""The logger that writes a run folder for TensorBoard."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from disttrain.engine import Engine
from disttrain.logs.logger import Logger
from disttrain.logs.sinks.accelerate_trackers import AccelerateSink
from disttrain.logs.sinks.tensorboard import TensorboardSink
from disttrain.paths import location
from disttrain.runtime import verifying
from disttrain.supervised import Trainer


class TensorboardLogger(Logger):
    """Writes event files. Create it and attach its handlers on every rank; rank 0 alone writes.

    Closing the logger detaches its handlers.

    Args:
        log_dir: The run's folder, or a URL. It also gets the trainer's incident records.
        trackers: Whether scalars also go to the trackers that `accelerator.init_trackers` has started.
        also: A `WandBLogger` or an `MLflowLogger`, or a list. They get the same values, which are measured once.

    Example:
        with TensorboardLogger("runs/a") as logger:
            logger.watch(trainer)
            logger.attach_output_handler(evaluator, Events.COMPLETED, tag="validation", metric_names="all")
            trainer.run(train_loader, max_epochs=3)
    """

    def __init__(
        self, log_dir: str | os.PathLike[str], *, trackers: bool = True, also: Logger | Sequence[Logger] = ()
    ) -> None:
        self.log_dir = location("log_dir", log_dir)
        self._events = TensorboardSink(self.log_dir)
        self._writer: Any = None
        super().__init__([self._events, AccelerateSink()] if trackers else [self._events], also)

    @property
    def writer(self) -> Any:
        """A `torch.utils.tensorboard.SummaryWriter` into the same file. On other ranks its methods do nothing."""
        if self._writer is None:
            # It is imported on demand, since it loads TensorFlow where that is installed.
            from disttrain.logs.sinks.summary_writer import RedirectedWriter

            if not verifying.writes_logs():
                return _SilentWriter()
            self._writer = RedirectedWriter(str(self.log_dir), self._events.write_event, self._events.flush)
        return self._writer

    def close(self) -> None:
        """Detach the handlers, and close the event file. Leaving a `with` block does the same."""
        if self._writer is not None:
            self._writer.close()
        super().close()

    def _add_engine(self, engine: Engine) -> None:
        super()._add_engine(engine)
        if isinstance(engine, Trainer) and engine.run_dir is None:
            engine.run_dir = self.log_dir
            self._undo.callback(setattr, engine, "run_dir", None)


class _SilentWriter:
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

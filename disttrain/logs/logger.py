"""The logger that handlers write to."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator

from disttrain.engine import Engine, RemovableEventHandle
from disttrain.errors import ConfigurationError, require_count
from disttrain.events import Events, EventSpec, expand
from disttrain.logs.capture import Capture, Probe, keep_in_checkpoints
from disttrain.logs.probes.outputs import OptimizerParamsHandler, OutputHandler
from disttrain.logs.probes.selection import Whitelist
from disttrain.logs.probes.signals import CHARTS, CLOSED_SECTIONS, TrainingSignals, interval
from disttrain.logs.probes.tensors import GradsHistHandler, GradsScalarHandler, WeightsHistHandler, WeightsScalarHandler
from disttrain.logs.probes.update_ratio import UpdateRatioHandler
from disttrain.logs.record import Record
from disttrain.logs.sinks.charts import layout_event
from disttrain.logs.sinks.tensorboard import RunLog
from disttrain.paths import local_path
from disttrain.supervised import Evaluator, Trainer


@dataclass
class _Handle(RemovableEventHandle):
    undo: ExitStack

    def remove(self) -> None:
        self.undo.close()


class TensorboardLogger:
    """Writes event files to `log_dir`. Create it and attach its handlers on every rank; rank 0 alone writes.

        with TensorboardLogger("runs/a") as logger:
            logger.watch(trainer)
            logger.attach_output_handler(evaluator, Events.COMPLETED, tag="validation", metric_names="all")
            trainer.run(train_loader, max_epochs=3)

    Scalars also go to the trackers that `accelerator.init_trackers` has started, unless `trackers` is False.
    Closing the logger detaches its handlers.
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, trackers: bool = True) -> None:
        self.log_dir = local_path("log_dir", log_dir)
        self._log = RunLog(self.log_dir)
        self._trackers = trackers
        self._accelerator: Accelerator | None = None
        self._engines: list[Engine] = []
        self._undo = ExitStack()
        self._writer: Any = None

    def attach(
        self, engine: Engine, log_handler: Any, event_name: EventSpec, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Run a logging handler on the event. Your own is called as `log_handler(engine, logger, event)`."""
        events = expand(event_name)
        self._join(engine)
        with ExitStack() as undo:
            if isinstance(log_handler, Probe):
                Capture(engine, log_handler, event_name, functools.partial(self._write_now, engine), undo)
            else:
                for when in events:
                    undo.enter_context(engine.add_event_handler(when, log_handler, self, when.event, *args, **kwargs))
            return _Handle(engine, log_handler, event_name, self._undo.enter_context(undo.pop_all()))

    def attach_output_handler(
        self, engine: Engine, event_name: EventSpec, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Attach an `OutputHandler` with these arguments."""
        return self.attach(engine, OutputHandler(*args, **kwargs), event_name)

    def attach_opt_params_handler(
        self, engine: Engine, event_name: EventSpec, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Attach an `OptimizerParamsHandler` with these arguments."""
        return self.attach(engine, OptimizerParamsHandler(*args, **kwargs), event_name)

    def watch(
        self,
        trainer: Trainer,
        *,
        scalars_every: int | None = 1,
        norms_every: int | None = 25,
        histograms_every: int | None = 250,
        depth: int | None = None,
        whitelist: Whitelist = None,
    ) -> RemovableEventHandle:
        """Log the cheap signals, at the first update, the last, and the given intervals. None turns one off.

        Args:
            scalars_every: The loss, gradient norm, learning rates and skipped updates.
            norms_every: Norms and update ratios per parameter; clipped share, loss scale, speed and memory.
            histograms_every: Histograms of gradients and weights.
            depth: Log per module this many levels down, not per parameter.
            whitelist: The parameters to log, as for `WeightsScalarHandler`.
        """
        if not isinstance(trainer, Trainer):
            raise ConfigurationError(
                f"watch needs the result of create_supervised_trainer, but got a {type(trainer).__name__}."
            )
        intervals = {"scalars_every": scalars_every, "norms_every": norms_every, "histograms_every": histograms_every}
        scalars_due, norms_due, histograms_due = (
            interval(trainer, None if every is None else require_count(name, every))
            for name, every in intervals.items()
        )
        kinds: list[tuple[Any, Callable[..., bool]]] = []
        if norms_every:
            kinds += [(kind, norms_due) for kind in (GradsScalarHandler, WeightsScalarHandler, UpdateRatioHandler)]
        if histograms_every:
            kinds += [(kind, histograms_due) for kind in (GradsHistHandler, WeightsHistHandler)]
        handlers = [(kind(trainer.model, whitelist=whitelist, depth=depth), due) for kind, due in kinds]
        self._join(trainer)
        write, completed = functools.partial(self._write_now, trainer), Events.ITERATION_COMPLETED
        with ExitStack() as undo:
            undo.enter_context(trainer.add_event_handler(Events.STARTED, self._lay_out))
            TrainingSignals(trainer, write, scalars_due, norms_due, undo)
            for handler, due in handlers:
                if isinstance(handler, Probe):
                    Capture(trainer, handler, completed, write, undo, due)
                else:
                    undo.enter_context(trainer.add_event_handler(completed(event_filter=due), handler, self))
            return _Handle(trainer, self.watch, completed, self._undo.enter_context(undo.pop_all()))

    @property
    def writer(self) -> Any:
        """A `torch.utils.tensorboard.SummaryWriter` into the same file. On other ranks its methods do nothing."""
        if self._writer is None:
            # Imported on demand: it loads TensorFlow where that is installed.
            from disttrain.logs.sinks.summary_writer import RedirectedWriter

            if not self._log.writes:
                return _SilentWriter()
            self._writer = RedirectedWriter(str(self._log.folder), self._log.write, self._log.flush)
        return self._writer

    def write(self, record: Record, step: int) -> None:
        """For disttrain's handlers. Yours use `writer`."""
        if not self._log.writes or not (record.scalars or record.histograms):
            return
        self._log.write(record.to_event(step))
        if self._trackers and record.scalars and self._accelerator is not None and self._accelerator.trackers:
            self._accelerator.log(record.scalars, step=step)

    def close(self) -> None:
        self._undo.close()
        if self._writer is not None:
            self._writer.close()
        self._log.close()

    def __enter__(self) -> TensorboardLogger:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write_now(self, engine: Engine, record: Record) -> None:
        self.write(record, engine.global_step)

    def _lay_out(self, trainer: Engine) -> None:
        self._log.write(layout_event(CHARTS, CLOSED_SECTIONS, trainer.global_step))

    def _join(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise ConfigurationError(f"The first argument must be a disttrain engine, but is {engine!r}.")
        if engine in self._engines:
            return
        self._log.open()
        self._engines.append(engine)
        self._undo.callback(self._engines.remove, engine)
        if len(self._engines) == 1 or isinstance(engine, Trainer):
            self._accelerator = engine.accelerator
            self._log.follow(engine)
        if isinstance(engine, Evaluator):
            return
        expect_start = functools.partial(self._log.expect_start, engine)
        engine.before_start.append(expect_start)
        self._undo.callback(engine.before_start.remove, expect_start)
        self._undo.enter_context(engine.add_event_handler(Events.STARTED, self._log.catch_up))
        keep_in_checkpoints(engine, "log", self._log, self._undo)
        if isinstance(engine, Trainer) and engine.run_dir is None:
            engine.run_dir = self.log_dir
            self._undo.callback(setattr, engine, "run_dir", None)


class _SilentWriter:
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

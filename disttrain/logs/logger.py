"""The logger, which attaches probes to engines and hands their records to its sinks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from disttrain.checkpoint.lock import InUse
from disttrain.engine import Engine, RemovableEventHandle
from disttrain.errors import ConfigurationError, require_count, require_positive
from disttrain.events import Events, EventSpec, InnerEvents, Priority, expand
from disttrain.logs.capture import Capture
from disttrain.logs.probes.base import Probe
from disttrain.logs.probes.outputs import OptimizerParamsHandler, OutputHandler
from disttrain.logs.probes.selection import Whitelist
from disttrain.logs.probes.signals import TrainingSignals, interval
from disttrain.logs.probes.tensors import GradsHistHandler, GradsScalarHandler, WeightsHistHandler, WeightsScalarHandler
from disttrain.logs.probes.update_ratio import UpdateRatioHandler
from disttrain.logs.record import Record
from disttrain.logs.settings import settings_of
from disttrain.logs.sinks.base import Sink
from disttrain.runtime import verifying
from disttrain.supervised import Trainer
from disttrain.wording import shown


@dataclass
class _Handle(RemovableEventHandle):
    undo: ExitStack

    def remove(self) -> None:
        self.undo.close()


class Logger:
    """Writes what its handlers measure to each of `sinks`. Create it on every rank; rank 0 alone writes."""

    # Whether it may be passed as another logger's `also`.
    is_a_tracker = False

    def __init__(self, sinks: Sequence[Sink], also: Logger | Sequence[Logger] = ()) -> None:
        others = [also] if isinstance(also, Logger) else also
        if not isinstance(others, (list, tuple)) or not all(getattr(other, "is_a_tracker", False) for other in others):
            raise ConfigurationError(
                f"also takes a WandBLogger, an MLflowLogger or a list of them, but is {shown(also)}."
            )
        self._sinks: list[Sink] = [*sinks, *(sink for other in others for sink in other._sinks)]
        self._engines: list[Engine] = []
        self._undo = ExitStack()

    def attach(
        self, engine: Engine, log_handler: Any, event_name: EventSpec, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Run a logging handler on an event. Returns a handle whose `remove()` detaches it.

        Args:
            engine: The trainer, an evaluator or a plain Engine.
            log_handler: One of disttrain's, or your own, which is called as `log_handler(engine, logger, event)`.
            event_name: An event, perhaps with filters, or several joined with `|`.
            args, kwargs: Further arguments for your own handler.

        Example:
            logger.attach(trainer, GradsScalarHandler(model), Events.ITERATION_COMPLETED(every=10))
        """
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
        """Attach `OutputHandler(*args, **kwargs)` to `engine`, at `event_name`."""
        return self.attach(engine, OutputHandler(*args, **kwargs), event_name)

    def attach_opt_params_handler(
        self, engine: Engine, event_name: EventSpec, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Attach `OptimizerParamsHandler(*args, **kwargs)` to `engine`, at `event_name`."""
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
        peak_flops: float | None = None,
    ) -> RemovableEventHandle:
        """Log the cheap signals, at the first update, the last, and the given intervals. None turns one off.

        Args:
            trainer: The result of `create_supervised_trainer`.
            scalars_every: The loss, gradient norm, learning rates and skipped updates.
            norms_every: Norms and update ratios per parameter; clipped share, loss scale, speed and memory.
            histograms_every: Histograms of gradients and weights.
            depth: Log per module this many levels down, not per parameter.
            whitelist: The parameters to log, as for `WeightsScalarHandler`.
            peak_flops: One device's peak in FLOP/s, for the utilisation. Default: known for common GPUs in 16 bits.

        Example:
            logger.watch(trainer, norms_every=10, histograms_every=None)
        """
        if not isinstance(trainer, Trainer):
            raise ConfigurationError(
                f"watch needs the result of create_supervised_trainer, but got a {type(trainer).__name__}."
            )
        if peak_flops is not None and require_positive("peak_flops", peak_flops) < 1e6:
            raise ConfigurationError(f"peak_flops is in FLOP/s, such as 312e12 for 312 TFLOP/s, but is {peak_flops}.")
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
            TrainingSignals(trainer, write, scalars_due, norms_due, undo, peak_flops)
            for handler, due in handlers:
                if isinstance(handler, Probe):
                    Capture(trainer, handler, completed, write, undo, due)
                else:
                    undo.enter_context(trainer.add_event_handler(completed(event_filter=due), handler, self))
            return _Handle(trainer, self.watch, completed, self._undo.enter_context(undo.pop_all()))

    def write(self, record: Record, step: int) -> None:
        """Hand `record` to the sinks, as the values of `step`. All ranks may call this."""
        if (record.scalars or record.histograms) and verifying.writes_logs():
            for sink in self._sinks:
                sink.write(record, step)

    def close(self) -> None:
        """Detach the handlers, and close the sinks. Leaving a `with` block does the same."""
        self._undo.close()
        for sink in self._sinks:
            sink.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write_now(self, engine: Engine, record: Record) -> None:
        self.write(record, engine.global_step)

    def _lay_out(self, trainer: Engine) -> None:
        if verifying.writes_logs():
            for sink in self._sinks:
                sink.lay_out_charts(trainer.global_step)

    def _describe(self, trainer: Trainer) -> None:
        if verifying.writes_logs():
            settings = settings_of(trainer)
            for sink in self._sinks:
                sink.describe(settings, trainer.global_step)

    def _withdraw_if_refused(self, engine: Engine) -> None:
        def on_exit(_: Any, error: BaseException | None, __: Any) -> None:
            if error is not None and isinstance(error.__cause__, InUse):
                for sink in self._sinks:
                    sink.withdraw()

        engine.resources.push(on_exit)

    def _join(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise ConfigurationError(f"The first argument must be a disttrain engine, but is {shown(engine)}.")
        if engine not in self._engines:
            self._add_engine(engine)

    def _add_engine(self, engine: Engine) -> None:
        if verifying.writes_logs():
            for sink in self._sinks:
                sink.open()
        leads = not self._engines or isinstance(engine, Trainer)
        self._engines.append(engine)
        self._undo.callback(self._engines.remove, engine)
        for sink in self._sinks:
            sink.join(engine, leads, self._undo)
        if engine.step.continues:
            first = InnerEvents.PREPARED(priority=Priority.FIRST)
            self._undo.enter_context(engine.add_event_handler(first, self._withdraw_if_refused))
        if isinstance(engine, Trainer):
            self._undo.enter_context(engine.add_event_handler(Events.STARTED(priority=Priority.LATE), self._describe))

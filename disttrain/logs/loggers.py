"""The loggers for TensorBoard, Weights & Biases and MLflow. All take the same handlers."""

import importlib
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.logs.logger import Logger
from disttrain.logs.sinks.mlflow_run import MLflowSink
from disttrain.logs.sinks.tensorboard import TensorboardSink
from disttrain.logs.sinks.trackers import AccelerateSink, WandBSink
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


class WandBLogger(Logger):
    """Logs scalars and histograms to a run of its own, which a resume continues. Create it on every rank.

    Args:
        also: Further trackers, as for `TensorboardLogger`.
        kwargs: For `wandb.init`, such as `project`, `name`, `config` and `mode`.

    Example:
        with WandBLogger(project="digits", mode="offline") as logger:
            logger.watch(trainer)
    """

    is_a_tracker = True

    def __init__(self, *, also: Logger | Sequence[Logger] = (), **kwargs: Any) -> None:
        wandb = _import_client("wandb", "WandBLogger")
        try:
            inspect.signature(wandb.init).bind(**kwargs)
        except TypeError as error:  # Later, in the thread, it would look like an outage.
            raise ConfigurationError(f"WandBLogger passes its arguments to wandb.init, which {error}.") from None
        super().__init__([WandBSink(wandb, kwargs)], also)


class MLflowLogger(Logger):
    """Logs scalars to a run of its own, which a resume continues. Create it on every rank.

    Args:
        tracking_uri: The server or store. Default: MLflow's own, such as `MLFLOW_TRACKING_URI`.
        experiment: Its name. It is created if need be. Default: MLflow's own, as from `mlflow.set_experiment`.
        run_name: The name of a new run.
        run_id: A run that exists, to log to in place of a new one. Default: `MLFLOW_RUN_ID`.
        also: Further trackers, as for `TensorboardLogger`.

    Example:
        with MLflowLogger(experiment="digits") as logger:
            logger.watch(trainer)
    """

    is_a_tracker = True

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
        also: Logger | Sequence[Logger] = (),
    ) -> None:
        mlflow = _import_client("mlflow", "MLflowLogger")
        uri = None if tracking_uri is None else str(tracking_uri)
        super().__init__([MLflowSink(mlflow, uri, experiment, run_name, run_id)], also)


def _import_client(package: str, logger: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ConfigurationError(
            f"{logger} needs the package {package}: {error}. Run `pip install {package}`."
        ) from error

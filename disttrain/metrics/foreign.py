"""Metrics of torchmetrics and Ignite. Each rank sees all batches, so their own reduction is switched off."""

import importlib
from typing import Any

from disttrain import nested
from disttrain.backends.ignite_metrics import ignite_as_one_process
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.metrics.base import Metric


def as_metric(metric: Any) -> Metric:
    """Adapt another library's metric: `as_metric(torchmetrics.MeanSquaredError()).attach(trainer, "mse")`."""
    if isinstance(metric, Metric):
        return metric
    packages = {kind.__module__.partition(".")[0] for kind in type(metric).__mro__}
    if "torchmetrics" in packages:
        return _TorchMetric(metric)
    if "ignite" in packages:
        return _IgniteMetric(metric)
    raise ConfigurationError(f"{metric!r} is no metric of disttrain, torchmetrics or Ignite. Subclass Metric.")


def _never() -> bool:
    return False


class _TorchMetric(Metric):
    def __init__(self, metric: Any) -> None:
        self._metric = metric
        for part in metric.modules():
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = _never
                part.persistent(True)
        super().__init__()

    def reset(self) -> None:
        self._metric.reset()

    def update(self, output: Any) -> None:
        if (first := next(nested.tensors(output), None)) is not None:
            self._metric.to(first.device)
        self._metric.update(*(output if isinstance(output, (tuple, list)) else [output]))

    def compute(self) -> Any:
        return self._metric.compute()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._metric.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._metric.load_state_dict(state)


class _IgniteMetric(Metric):
    """Drives the metric from an Ignite engine of its own, which composed metrics such as F1 rely on."""

    def __init__(self, metric: Any) -> None:
        self._ignite: Any = importlib.import_module("ignite.engine")
        self._metric = metric
        self._host = self._ignite.Engine(lambda engine, batch: batch)
        metric.attach(self._host, "result")
        super().__init__()

    def _fire(self, event: Any) -> None:
        with ignite_as_one_process():
            self._host.fire_event(event)

    def reset(self) -> None:
        self._host.state.metrics = {}
        self._fire(self._ignite.Events.EPOCH_STARTED)

    def update(self, output: Any) -> None:
        self._host.state.output = tuple(output) if isinstance(output, tuple) else output
        self._fire(self._ignite.Events.ITERATION_COMPLETED)
        self._host.state.output = None

    def compute(self) -> Any:
        self._fire(self._ignite.Events.EPOCH_COMPLETED)
        return self._host.state.metrics["result"]

    def attach(self, engine: Engine, name: str) -> None:
        super().attach(engine, name)
        # Ignite's own state dict is per rank, so it could not cross layouts.
        del engine.stateful[f"metric {name}"]

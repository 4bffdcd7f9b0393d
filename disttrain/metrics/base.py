"""The base class, which keeps graphs out of metrics and makes them right across ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from disttrain import nested
from disttrain.checkpoint.serialization import is_serializable
from disttrain.data import MicroBatch
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.metrics.settings import settings_of
from disttrain.runtime import comm
from disttrain.runtime.devices import has_float64

# In a state from a device: the attributes that the metric kept on the host.
_ON_HOST = "$on_host"


class TrainingPair(tuple[Any, Any]):
    """`(y_pred, y)` from a trainer without an `output_transform`, whose output is otherwise the loss."""


class Metric:
    """Subclass with `reset`, `update(output)` and `compute`. `update` gets detached tensors, under `no_grad`.

    By default every rank is shown every rank's batches, which is right for any metric. If the state is
    only sums, name them in `summed`: each rank then sees its own batches, and the sums are added up.

    Args:
        output_transform: `engine.state.output ->` what `update` gets.

    Example:
        class MeanError(Metric):
            summed = ("total", "count")

            def reset(self):
                self.total, self.count = 0.0, 0

            def update(self, output):
                y_pred, y = output
                self.total += (y_pred - y).abs().sum()
                self.count += y.numel()

            def compute(self):
                return float(self.total / self.count)

        MeanError(lambda output: (output[0].argmax(1), output[1])).attach(evaluator, "error")
    """

    summed: ClassVar[tuple[str, ...]] = ()
    name = ""
    is_partial = False
    # Its class and arguments, noted when it is attached. A resume does not give it the state of another metric.
    attached_as: Mapping[str, Any] = MappingProxyType({})
    # The target count of the batch that `update` is looking at.
    batch_count: float = 1.0
    _device = torch.device("cpu")
    # Whether `update` may write to what it is given.
    _may_write: Any = True
    # Attributes that change while the metric is used, and so are left out of `attached_as`. Subclasses add their own.
    _not_settings: ClassVar[tuple[str, ...]] = ("name", "attached_as", "batch_count", "is_partial", "_device")

    def __init__(self, output_transform: Callable[[Any], Any] | None = None) -> None:
        self._output_transform = output_transform
        self.reset()

    def __init_subclass__(cls) -> None:
        if "update" in vars(cls):
            cls.update = _without_graph(vars(cls)["update"])  # type: ignore[method-assign]
            # A subclass that changes `update` may keep more than its parent's sums.
            cls.summed = vars(cls).get("summed", ())
            cls._may_write = vars(cls).get("_may_write", True)

    def reset(self) -> None:
        """Forget all batches. Called at the start of each epoch."""
        raise NotImplementedError

    def update(self, output: Any) -> None:
        """Take in one batch's `output`."""
        raise NotImplementedError

    def compute(self) -> Any:
        """Return the value of the batches since `reset`."""
        raise NotImplementedError

    def attach(self, engine: Engine, name: str) -> None:
        """Store the result under `engine.state.metrics[name]` at the end of each epoch."""
        self.name = name
        self.attached_as = settings_of(self)
        self._device = engine.accelerator.device
        # Replacing by name lets a notebook cell run twice.
        engine.meters[:] = [meter for meter in engine.meters if meter.name != name and meter is not self] + [self]
        engine.stateful[f"metric {name}"] = self

    def state_holders(self) -> list[Any]:
        """The objects that hold its state. Two engines must not use one of them at the same time."""
        return [self]

    def start_epoch(self) -> None:
        self.reset()

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        shown = [] if micro.is_filler else [(self._select(engine, micro, output), micro.count)]
        if not self.summed and comm.world.size > 1:
            # The tensors are cloned, since pickle would send a view's whole storage.
            local = nested.map_tensors(torch.clone, nested.to_device(shown, torch.device("cpu")))
            # The rank goes along, so that equal batches stay separate objects: `update` may change them in place.
            everyone = comm.gather_objects(f"update the metric {self.name}", (comm.world.rank, local))
            shown = nested.to_device([item for _, items in everyone for item in items], engine.accelerator.device)
        for value, self.batch_count in shown:
            self.update(value)

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        transform = getattr(self, "_output_transform", None)
        if transform is None:
            selected = nested.detached(output)
        else:
            with torch.no_grad():
                selected = transform(nested.detached(output))
        # An edit such as `logits /= temperature` must not reach the later metrics.
        return copies_of(selected) if self._may_write and self not in engine.meters[-1:] else selected

    def end_iteration(self, engine: Engine) -> None:
        pass

    def end_epoch(self, engine: Engine) -> None:
        self._publish(engine, self.compute_over_ranks())

    def compute_over_ranks(self) -> Any:
        with self._sums_of_all_ranks(), torch.no_grad():
            return self.compute()

    def _publish(self, engine: Engine, result: Any) -> None:
        result = nested.map_tensors(lambda tensor: tensor.item() if tensor.ndim == 0 else tensor, result)
        engine.state.metrics[self.name] = result
        if isinstance(result, Mapping):  # Ignite also stores each entry under its own key.
            engine.state.metrics.update({key: value for key, value in result.items() if key != self.name})

    @contextmanager
    def _sums_of_all_ranks(self) -> Iterator[None]:
        local = {name: getattr(self, name) for name in self.summed}
        if local and comm.world.size > 1:
            on_host = nested.to_device(local, torch.device("cpu"))
            vars(self).update(comm.merge_objects(f"sum the metric {self.name}", on_host, _add_by_name))
        try:
            yield
        finally:
            vars(self).update(local)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums, or else every attribute that is plain data. Call on all ranks."""
        own = {name: value for name, value in vars(self).items() if name not in ("attached_as", "is_partial")}
        plain = [name for name, value in own.items() if is_serializable(value)]
        names = self.summed or plain
        on_host = [name for name in names if any(tensor.is_cpu for tensor in nested.tensors(getattr(self, name)))]
        with self._sums_of_all_ranks():
            state = {name: getattr(self, name) for name in names}
        return state if self._device.type == "cpu" else state | {_ON_HOST: on_host}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        before = dict(vars(self))
        self.reset()
        # What `reset` makes anew is state, and some of that may have been no plain data.
        made = [name for name, value in vars(self).items() if value is not before.get(name)]
        self.is_partial |= not self.summed and any(name not in state for name in made)
        if not self.summed or comm.world.rank == 0:
            on_host = state.get(_ON_HOST, ())
            for name in state.keys() - {_ON_HOST}:
                # A checkpoint's tensors are on the host, and `update` will add the device's to them.
                vars(self)[name] = state[name] if name in on_host else nested.map_tensors(self._to_device, state[name])

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype == torch.float64 and not has_float64(self._device) else tensor.to(self._device)


def copies_of(output: Any) -> Any:
    return nested.map_tensors(lambda tensor: tensor.clone() if tensor.ndim else tensor, output)


def _add_by_name(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Add the ranks' sums. One may also be a dict of sums, of which a rank need not have all."""
    sums = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        found = [part[name] for part in parts if name in part]
        sums[name] = _add_by_name(found) if type(found[0]) is dict else sum(found)
    return sums


def _without_graph(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def guarded(self: Metric, output: Any) -> None:
        if torch.is_grad_enabled() or not _is_a_plain_pair(output):
            with torch.no_grad():
                update(self, nested.detached(output))
        else:
            update(self, output)

    return guarded


def _is_a_plain_pair(output: Any) -> bool:
    """As an evaluator gives it: two tensors, without a graph."""
    if type(output) is not tuple or len(output) != 2:
        return False
    y_pred, y = output
    return type(y_pred) is type(y) is torch.Tensor and not (y_pred.requires_grad or y.requires_grad)


def predictions_and_targets(metric: Metric, output: Any) -> tuple[Any, Any]:
    if type(output) is not tuple and isinstance(output, Mapping) and {"y_pred", "y"} <= output.keys():
        return output["y_pred"], output["y"]
    if not isinstance(output, (tuple, list)) or len(output) != 2:
        raise ConfigurationError(
            f"{type(metric).__name__} needs (y_pred, y), but got a {type(output).__name__}. Give it an "
            "output_transform that returns that pair."
        )
    return output[0], output[1]


def in_float64(values: Any) -> torch.Tensor:
    """Convert a value for a sum that must not drift. Apple GPUs have no float64, so theirs move to the host."""
    tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=torch.float64)
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()

"""Metrics, outputs and the optimizer's settings as scalars."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError, require_count
from disttrain.events import Events
from disttrain.logs import tags
from disttrain.logs.probes.base import Reading
from disttrain.logs.record import Record
from disttrain.logs.tags import tag_for
from disttrain.runtime import comm
from disttrain.supervised import Trainer
from disttrain.wording import shown

_AFTER_THE_STEP = list(Events)[list(Events).index(Events.STEP_COMPLETED) :]


class OutputHandler(Reading):
    """Logs an engine's metrics, output or state as `<tag>/<name>`.

    Args:
        tag: Goes in front of every tag.
        metric_names: Keys of `state.metrics`, or "all". With nothing else to log, "all" is the default.
        output_transform: `state.output ->` a number or a dict of them. A trainer's output is its global loss,
            unless it has an `output_transform` of its own: then it is from rank 0's last batch.
        global_step_transform: `(engine, event) -> step`, in place of the trainer's iteration.
        state_attributes: Names of attributes of `state`, such as "grad_norm".

    Example:
        logger.attach(evaluator, OutputHandler("validation", metric_names=["accuracy"]), Events.COMPLETED)
    """

    needs_all_ranks = False

    def __init__(
        self,
        tag: str,
        metric_names: Sequence[str] | str | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        global_step_transform: Callable[[Engine, Any], int] | None = None,
        state_attributes: Sequence[str] | None = None,
    ) -> None:
        if metric_names is None and output_transform is None and state_attributes is None:
            metric_names = "all"
        if metric_names != "all":
            _require_names('metric_names must be "all" or', metric_names)
        _require_names("state_attributes must be", state_attributes)
        for name, value in {"output": output_transform, "global_step": global_step_transform}.items():
            if value is not None and not callable(value):
                raise ConfigurationError(f"{name}_transform must be a function, but is {shown(value)}.")
        self.tag, self.metric_names, self.state_attributes = tag, metric_names, state_attributes
        self.output_transform, self.global_step_transform = output_transform, global_step_transform

    def read(self, engine: Engine, event_name: Any) -> Record:
        return Record(self.scalars(engine))

    def step(self, engine: Engine, event_name: Any) -> int:
        if self.global_step_transform is None:
            return engine.global_step
        return require_count("global_step_transform's result", self.global_step_transform(engine, event_name), 0)

    def scalars(self, engine: Engine) -> dict[str, float]:
        state, found = engine.state, {}
        names = state.metrics if self.metric_names == "all" else self.metric_names
        for name in names or ():
            if name in state.metrics:
                found[name] = state.metrics[name]
            else:
                comm.warn(f"There is no metric {name!r} to log yet; the engine has {list(state.metrics)}.")
        # A rank that ran only a filler has no output.
        if self.output_transform is not None and (state.output is not None or comm.world.rank == 0):
            output = self.output_transform(state.output)
            found |= output if isinstance(output, Mapping) else {"output": output}
        for name in self.state_attributes or ():
            if not hasattr(state, name):
                raise ConfigurationError(f"The state has no attribute {name!r} to log. It has {list(vars(state))}.")
            found[name] = getattr(state, name)
        return dict(_flatten(self.tag, found))


class OptimizerParamsHandler(Reading):
    """Logs a setting of each parameter group as `<param_name>/group_<n>`.

    The learning rate at a step is the one that the update used, also once the scheduler has moved on.

    Args:
        optimizer: The optimizer whose groups are read.
        param_name: The setting, such as "weight_decay".
        tag: Goes in front of every tag.

    Example:
        logger.attach(trainer, OptimizerParamsHandler(optimizer), Events.ITERATION_COMPLETED)
    """

    needs_all_ranks = False

    def __init__(self, optimizer: Optimizer, param_name: str = "lr", tag: str | None = None) -> None:
        groups = getattr(optimizer, "param_groups", None)
        if not isinstance(groups, Sequence):
            raise ConfigurationError(f"optimizer must be a torch optimizer, but is a {type(optimizer).__name__}.")
        for group in groups:
            if param_name not in group:
                known = [name for name in group if name != "params"]
                raise ConfigurationError(f"The optimizer has no setting {param_name!r}. Choose from {known}.")
        self.optimizer, self.param_name, self.tag = optimizer, param_name, tag

    def read(self, engine: Engine, event_name: Any) -> Record:
        values = [group[self.param_name] for group in self.optimizer.param_groups]
        optimizers = engine.step.optimizers.plain if isinstance(engine, Trainer) else []
        if self.param_name == "lr" and self.optimizer in optimizers and event_name in _AFTER_THE_STEP:
            first = sum(len(earlier.param_groups) for earlier in optimizers[: optimizers.index(self.optimizer)])
            used = engine.state.learning_rates[first : first + len(values)]
            values = [None if math.isnan(rate) else rate for rate in used] or values
        by_group = {tags.group(index): value for index, value in enumerate(values)}
        return Record(dict(_flatten(tag_for(self.tag, self.param_name), by_group)))


def _require_names(demand: str, names: Any) -> None:
    if names is not None and not (isinstance(names, (list, tuple)) and all(isinstance(n, str) for n in names)):
        raise ConfigurationError(f"{demand} a list of names, but is {shown(names)}.")


def _flatten(tag: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim <= 1:
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{tag}/{key}" if tag else str(key), item)
    elif isinstance(value, numbers.Real):
        yield tag, float(value)
    elif value is not None:
        comm.warn(f"{tag} is left out of the log: it is a {type(value).__name__}, not a number or a row of numbers.")

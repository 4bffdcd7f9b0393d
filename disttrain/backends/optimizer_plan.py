"""Checks a trainer's optimizers before the model is changed, and afterwards gives each the `Updater` that it needs."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.model import DistributedModel
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.optimizer_kind import needs_whole_tensors
from disttrain.backends.optimizers import Optimizers, Updater, WholeState, refuse_overlap
from disttrain.backends.parameters import Parameters, held_by
from disttrain.backends.sharded_optimizers import Idle, OwnerUpdater, ShardUpdater
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

_REQUIRES_CLOSURE = re.compile(r"assert (callable\()?closure(?! is None)|if (closure is None|not closure):\s+raise")


class OptimizerPlan:
    """The optimizers, and how each will step.

    `may_have_lost_layers` accepts optimizers that an earlier trainer of a replicated model had.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        info: ModelInfo,
        loss_fn: object,
        sharded: bool,
        checks: Checks,
        may_have_lost_layers: bool = False,
    ) -> None:
        self._optimizers = optimizers
        self._of_loss = held_by(optimizers, loss_fn, info.model)
        if not may_have_lost_layers:
            _check_parameters(optimizers, info.parameters(), self._of_loss)
        self.note_state(info)
        self._require_same_on_all_ranks()
        shapes = info.shapes | {name: tuple(parameter.shape) for name, parameter in self._of_loss.items()}
        self._need_whole_tensors = [
            sharded
            and needs_whole_tensors(optimizer, [[len(shapes[n]) for n in names] for names in before.groups], checks)
            for optimizer, before in zip(optimizers, self._before, strict=True)
        ]

    def note_state(self, info: ModelInfo) -> None:
        known = info.parameters() | self._of_loss
        self._before = [WholeState.of(optimizer, known) for optimizer in self._optimizers]

    def _require_same_on_all_ranks(self) -> None:
        kinds = " and ".join(type(optimizer).__name__ for optimizer in self._optimizers)
        everyone = comm.gather_objects("compare the optimizers", kinds)
        if len(set(everyone)) > 1:
            raise RankMismatchError(
                f"The ranks built different optimizers ({comm.describe_ranks(everyone)}). Build the same on every rank."
            )

    def build(self, backend: DistributedModel, own_class: type[Updater], came_later: bool) -> Optimizers:
        """Hand the optimizers to the distributed model.

        `own_class` is the backend's updater. `came_later` says that they were built on the distributed model.
        """
        parameters = Parameters(backend, self._of_loss)
        classes: list[type[Updater]] = []
        for before, needs_whole in zip(self._before, self._need_whole_tensors, strict=True):
            is_mixed = any(parameters.is_outside_the_backend(name) for names in before.groups for name in names)
            is_one_of_several = backend.takes_one_optimizer and len(self._optimizers) > 1
            if needs_whole:
                classes.append(OwnerUpdater)
            elif (backend.sharded and is_mixed) or is_one_of_several:
                classes.append(ShardUpdater)
            else:
                classes.append(own_class)
        last = None
        if backend.takes_one_optimizer and classes != [own_class]:
            names = [name for before in self._before for names in before.groups for name in names]
            last = own_class(parameters, Idle([backend.parameters[n] for n in names if n not in self._of_loss]), None)
        members = [
            kind(parameters, optimizer, None if came_later else before)
            for kind, optimizer, before in zip(classes, self._optimizers, self._before, strict=True)
        ]
        return Optimizers(parameters, members, last)


def as_list(given: Any) -> list[Optimizer]:
    """The trainer's `optimizer` argument, which may be one or several."""
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    if not optimizers:
        raise ConfigurationError("The list of optimizers is empty. Pass at least one.")
    for optimizer in optimizers:
        kinds = _class_names(optimizer)
        if not isinstance(optimizer, Optimizer) or "AcceleratedOptimizer" in kinds:
            raise ConfigurationError(f"optimizer must be a plain, unprepared torch optimizer, but is a {kinds[0]}.")
        if _needs_a_closure(optimizer):
            raise ConfigurationError(
                f"{kinds[0]} needs a closure, to evaluate the loss again within its step. Use Engine(process_function)."
            )
    return optimizers


def _needs_a_closure(optimizer: Optimizer) -> bool:
    """Whether `step` requires a closure. Some give it a default, and then insist on it, as SAM does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is None or closure.default is closure.empty:
        return closure is not None
    with suppress(OSError, TypeError):  # It has no source.
        return _REQUIRES_CLOSURE.search(inspect.getsource(type(optimizer).step)) is not None
    return False


def _class_names(optimizer: Any) -> list[str]:
    return [kind.__name__ for kind in type(optimizer).__mro__]


def _check_parameters(
    optimizers: Sequence[Optimizer], of_model: Mapping[str, nn.Parameter], of_loss: Mapping[str, nn.Parameter]
) -> None:
    names = {id(parameter): name for name, parameter in {**of_model, **of_loss}.items()}
    held = [[p for group in optimizer.param_groups for p in group["params"]] for optimizer in optimizers]
    for parameters in held:
        if foreign := sum(id(parameter) not in names for parameter in parameters):
            raise ConfigurationError(
                f"{foreign} of the optimizer's {len(parameters)} parameters do not belong to the model, nor to a "
                "loss_fn that is a torch.nn.Module. Build the optimizer from the parameters of those two."
            )
    refuse_overlap(optimizers, [[names[id(parameter)] for parameter in parameters] for parameters in held])
    trainable = [names[id(parameter)] for parameters in held for parameter in parameters if parameter.requires_grad]
    if not trainable:
        raise ConfigurationError("All of the optimizer's parameters are frozen. Unfreeze at least one.")
    if set(trainable) <= of_loss.keys():
        raise ConfigurationError("Only parameters of the loss would train, and none of the model. Move them into it.")


def fill_empty_state(optimizer: Optimizer) -> None:
    """Give values to the state that Adagrad made, as it was built, from parameters on the meta device."""
    for state in optimizer.state.values():
        for key, value in state.items():
            if not isinstance(value, Tensor) or not value.is_meta:
                continue
            if key != "sum" or "initial_accumulator_value" not in optimizer.defaults:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} made its state {key!r} from a parameter that has no values yet. Build "
                    "the model without empty_weights(), or use an optimizer that makes its state in the first step."
                )
            # One number stands for all, until the state is placed or sharded.
            start = optimizer.defaults["initial_accumulator_value"]
            state[key] = torch.full((), start, dtype=value.dtype).expand(value.shape)

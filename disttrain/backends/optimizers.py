"""Which optimizers a backend can step."""

import inspect
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.optimizer_kind import Classification, OptimizerKind, needs_of
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

# The optimizers of all trainers. They may step shards, which differ between ranks by design.
trainers_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

_INSISTS = re.compile(r"assert (callable\()?closure(?! is None)|if (closure is None|not closure):\s+raise")
# By name, for those that cannot be tried out.
_ELEMENTWISE = {"FusedAdam", "DeepSpeedCPUAdam", "Lion", "SGD", "Adam", "AdamW"}
_NEED_WHOLE_TENSORS = {"Adafactor", "Muon", "SparseAdam", "Lamb", "FusedLamb", "LARS", "Shampoo"}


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
    """Some give it a default, and then insist on it, as SAM does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is None or closure.default is closure.empty:
        return closure is not None
    with suppress(OSError, TypeError):  # It has no source.
        return _INSISTS.search(inspect.getsource(type(optimizer).step)) is not None
    return False


def _class_names(optimizer: Any) -> list[str]:
    return [kind.__name__ for kind in type(optimizer).__mro__]


def check_parameters(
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


def refuse_overlap(optimizers: Sequence[Optimizer], names: Sequence[Sequence[str]]) -> None:
    holders: dict[str, int] = {}
    for index, held in enumerate(names):
        for name in held:
            if (first := holders.setdefault(name, index)) != index:
                both = " and ".join(f"{i + 1} ({type(optimizers[i]).__name__})" for i in (first, index))
                raise ConfigurationError(
                    f"{name} is in the optimizers {both}, and would be stepped twice. Give each parameter to one; a "
                    "tied weight has several names."
                )


def needs_whole_tensors(optimizer: Optimizer, dimensions: list[list[int]], checks: Checks) -> bool:
    """For a sharded backend, on all ranks. Refuses an optimizer that neither shards nor whole tensors can serve."""
    verdict = needs_of(optimizer, dimensions) if comm.world.rank == 0 else Classification(OptimizerKind.ELEMENTS)
    (needs, doubt), kinds = comm.broadcast_object("try the optimizer", verdict), _class_names(optimizer)
    tried = f"A copy of it could not be tried on small tensors on the CPU: {doubt}."
    if needs is OptimizerKind.EVERYTHING:
        raise ConfigurationError(
            f"{kinds[0]} couples its tensors: the step of one depends on the others, or on its place among them, and "
            "no rank of a sharded model has them all. If that comes from a clipping of its own, switch it off and pass "
            "max_grad_norm to the trainer. Otherwise use DDP."
        )
    if doubt and needs is OptimizerKind.TENSORS:
        checks.stop(
            "optimizers",
            f"{kinds[0]} will see each tensor whole, but on one rank only. That gives the one-process update unless "
            f"the step of one tensor depends on another; `disttrain verify` checks it. {tried}",
        )
    elif doubt and _NEED_WHOLE_TENSORS.intersection(kinds):
        raise ConfigurationError(
            f"{kinds[0]} needs whole tensors, and may not work when it is given them one by one. {tried} Use its "
            "version for a single device, or DDP."
        )
    elif doubt and not _ELEMENTWISE.intersection(kinds):
        checks.stop(
            "optimizers",
            f"{kinds[0]} will see shards, not whole tensors. That gives the one-process update only if it treats "
            f"each element alone; `disttrain verify` checks it. {tried}",
        )
    return needs is OptimizerKind.TENSORS


def fill_empty_state(optimizer: Optimizer) -> None:
    """Adagrad makes its state as it is built, which for a parameter without values has none either."""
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

"""Which optimizers a backend can step."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.errors import ConfigurationError
from disttrain.runtime import comm

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD", "Adagrad", "Adadelta"}
_ELEMENTWISE |= {"FusedAdam", "DeepSpeedCPUAdam", "Lion", "SGDScheduleFree", "AdamWScheduleFree", "RAdamScheduleFree"}
_NEED_WHOLE_TENSORS = {"Adafactor", "Muon", "SparseAdam", "Lamb", "FusedLamb", "LARS", "Shampoo"}


def check_optimizer(model: nn.Module, optimizer: Optimizer, sharded: bool) -> None:
    kinds = [kind.__name__ for kind in type(optimizer).__mro__]
    if not isinstance(optimizer, Optimizer) or "AcceleratedOptimizer" in kinds:
        raise ConfigurationError(f"optimizer must be a plain, unprepared torch optimizer, but is a {kinds[0]}.")
    if "LBFGS" in kinds:
        raise ConfigurationError("LBFGS evaluates the loss several times per step. Use Engine(process_function).")
    known = {id(parameter) for parameter in model.parameters()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if foreign := sum(id(parameter) not in known for parameter in held):
        raise ConfigurationError(
            f"{foreign} of the optimizer's {len(held)} parameters do not belong to the model. Build the optimizer "
            "from this model's parameters, and move any that the loss owns into the model."
        )
    if not any(parameter.requires_grad for parameter in held):
        raise ConfigurationError("All of the optimizer's parameters are frozen. Unfreeze at least one.")
    if sharded and _NEED_WHOLE_TENSORS.intersection(kinds):
        raise ConfigurationError(
            f"{kinds[0]} needs whole tensors, and would give another update on shards. Use DDP, or an optimizer "
            "that treats each element alone, such as AdamW."
        )
    if sharded and not _ELEMENTWISE.intersection(kinds):
        comm.warn(
            f"{kinds[0]} will see shards, not whole tensors. That gives the one-process update only if it treats "
            "each element alone; `disttrain verify` checks it."
        )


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

"""Muon iterates in bfloat16, which magnifies the last digit of a gradient to several tenths of a percent."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode


def widen_muon(optimizers: Sequence[Optimizer]) -> bool:
    """From now on, have any Muon among them compute in its gradients' own type. Returns whether there is one."""
    muons = [found for found in optimizers if any("Muon" in kind.__name__ for kind in type(found).__mro__)]
    for optimizer in muons:
        stack = ExitStack()
        optimizer.register_step_pre_hook(lambda *_, stack=stack: stack.enter_context(_NoBfloat16()) and None)
        optimizer.register_step_post_hook(lambda *_, stack=stack: stack.close())
    return bool(muons)


class _NoBfloat16(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cast = function is Tensor.to and any(value is torch.bfloat16 for value in (*args[1:], *kwargs.values()))
        return args[0].clone() if is_cast or function is Tensor.bfloat16 else function(*args, **kwargs)

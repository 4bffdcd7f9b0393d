"""Casts a model's inputs and buffers to match its weights, which are all that DeepSpeed casts to 16 bits."""

from typing import Any

import torch
from torch import nn

from disttrain.backends.precision import AutocastForward, run_in
from disttrain.compat import torch_internals
from disttrain.compat.torch_internals import power_iteration_vectors, uncompiled
from disttrain.nested import map_tensors


def cast(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


class _CastingForward(AutocastForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), self._dtype)
        return run_in(self._dtype, self._device, self.__wrapped__, *args, **kwargs)


def cast_at_the_edges(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    model = uncompiled(model)
    _CastingForward.install(model, dtype, device)
    for module in model.modules():
        for name in power_iteration_vectors(module):
            setattr(module, name, getattr(module, name).to(dtype))
        if getattr(module, "track_running_stats", False) and not isinstance(module, torch.jit.ScriptModule):
            # In 16 bits, a statistic would stop following small changes. torch then wants float32 weights too.
            module.running_mean, module.running_var = module.running_mean.float(), module.running_var.float()
            if _widen_weights not in torch_internals.forward_pre_hooks(module).values():
                module.register_forward_pre_hook(_widen_weights)
                module.register_forward_hook(_drop_wide_weights, always_call=True)


@torch.compiler.disable
def _widen_weights(module: nn.Module, _: Any) -> None:
    vars(module).update({name: weight.float() for name, weight in module.named_parameters(recurse=False)})


@torch.compiler.disable
def _drop_wide_weights(module: nn.Module, *_: Any) -> None:
    for name, _weight in module.named_parameters(recurse=False):
        vars(module).pop(name, None)

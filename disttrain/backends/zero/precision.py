"""DeepSpeed casts the weights to 16 bits, but neither the inputs nor the buffers that are used with them."""

from typing import Any

import torch
from torch import nn

from disttrain.backends.model_info import uncompiled
from disttrain.backends.precision import AutocastForward, LossScale, run_in
from disttrain.models.stateful_layers import power_iteration_vectors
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
            if _widen_weights not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_widen_weights)
                module.register_forward_hook(_drop_wide_weights, always_call=True)


@torch.compiler.disable
def _widen_weights(module: nn.Module, _: Any) -> None:
    vars(module).update({name: weight.float() for name, weight in module.named_parameters(recurse=False)})


@torch.compiler.disable
def _drop_wide_weights(module: nn.Module, *_: Any) -> None:
    for name, _weight in module.named_parameters(recurse=False):
        vars(module).pop(name, None)


class ZeroLossScale(LossScale):
    """DeepSpeed scales the loss, unscales the gradients and counts good steps by itself."""

    def __init__(self, zero: Any, is_fp16: bool) -> None:
        # Private: the counters of DeepSpeed's scaler, which has no state dict.
        # tests/checkpoint/test_resume.py pins them.
        self._zero, self._is_fp16 = zero, is_fp16

    def state(self) -> tuple[float, int] | None:
        if not self._is_fp16:
            return None
        scaler = self._zero.loss_scaler
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1 if scaler.dynamic else 0
        return float(scaler.cur_scale), good_steps

    def load(self, scale: float, good_steps: int) -> None:
        scaler = self._zero.loss_scaler
        if self._is_fp16 and scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, good_steps, -1

    def hysteresis(self) -> int | None:
        return int(self._zero.loss_scaler.cur_hysteresis) if self._is_fp16 and self._zero.loss_scaler.dynamic else None

    def load_hysteresis(self, overflows: int) -> None:
        if self.hysteresis() is not None:
            self._zero.loss_scaler.cur_hysteresis = overflows

    def can_lower(self) -> bool:
        scaler = self._zero.loss_scaler
        return bool(scaler.dynamic and scaler.cur_scale > max(1, scaler.min_scale))

    def note_overflow(self) -> None:
        if self._zero.dynamic_loss_scale:
            self._zero.loss_scaler.update_scale(True)

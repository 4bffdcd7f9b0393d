"""Autocast and loss scaling."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from disttrain.compat import torch_internals
from disttrain.nested import map_tensors
from disttrain.shards import Shard

LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MIXED_TYPES = re.compile(r"BFloat16|Half|float16")


def run_in(dtype: torch.dtype, device: torch.device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` under autocast, and return fp32 so that the loss is computed in full precision."""
    with torch.autocast(device.type, dtype):
        output = function(*args, **kwargs)
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)


class WideningOperands(TorchFunctionMode):
    """For a loss that reads weights, which a sharded backend has only in 16 bits while the outputs are in fp32.

    Most operations promote such a pair by themselves. Products refuse it, and are repeated in fp32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not _MIXED_TYPES.search(str(error)):
                raise
        args, kwargs = map_tensors(self._widened, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _widened(self, tensor: Tensor) -> Tensor:
        # FSDP's shard is in fp32 and stands for a copy in 16 bits, so `float` is called on both types.
        return tensor.float() if tensor.dtype in (self._dtype, torch.float32) else tensor


class AutocastForward:
    """Stands in for the model's `forward`, so that the script can call a model whose weights have changed their type.

    It is an object, so that a copy of the model runs its own weights.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, forward: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> None:
        # Sets __wrapped__, from which Transformers and others read the signature.
        functools.update_wrapper(self, forward, updated=())
        self._dtype, self._device = dtype, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device.type, self._dtype):
            return self.__wrapped__(*args, **kwargs)

    @classmethod
    def install(cls, model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
        """Replace the model's `forward`, and any earlier replacement. Without a `dtype`, only remove that."""
        if isinstance(model, torch.jit.ScriptModule):
            return
        if isinstance(model.forward, AutocastForward):
            model.forward = model.forward.__wrapped__
        if dtype is not None:
            model.forward = cls(model.forward, dtype, device)


def computes_in_16_bits(model: nn.Module, low_dtype: torch.dtype | None) -> bool:
    return low_dtype is not None or any(parameter.dtype in LOW_PRECISION.values() for parameter in model.parameters())


class LossScale:
    """The factor by which fp16 multiplies the loss. This base class is for the precisions that have none."""

    def state(self) -> tuple[float, int] | None:
        """The scale, and the number of updates since it last changed. Reading it may wait for the device."""
        return None

    def value(self) -> float:
        state = self.state()
        return 1.0 if state is None else state[0]

    def load(self, scale: float, good_steps: int) -> None:
        pass

    def hysteresis(self) -> int | None:
        """How many more overflows it takes to lower the scale, if the backend counts them."""
        return None

    def load_hysteresis(self, overflows: int) -> None:
        pass

    def can_lower(self) -> bool:
        return self.value() > 1

    def begin_window(self) -> None:
        pass

    def end_window(self) -> None:
        pass

    def scaled(self, loss: Tensor) -> Tensor:
        return loss

    def unscale(self, gradients: Callable[[], list[Shard]]) -> None:
        """Divide the gradients by the scale. `gradients` is a function, so that only fp16 pays for the list."""

    def note_step(self) -> None:
        pass

    def note_overflow(self) -> None:
        pass


class TorchLossScale(LossScale):
    """Drives a `GradScaler` with the verdict that all ranks agreed on.

    Left alone, the scaler judges overflow per rank, and unscales only the optimizer's parameters.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
        self._accelerator = accelerator
        # Accelerate builds no scaler on CPU.
        self._scaler = torch.amp.GradScaler(accelerator.device.type, **settings)
        self._one = torch.ones((), device=accelerator.device)
        # The scaler learns of an overflow only from an optimizer's gradients, so it is shown those of a dummy.
        self._dummy = torch.zeros((), device=accelerator.device)
        self._dummy_optimizer = torch.optim.SGD([self._dummy])

    def state(self) -> tuple[float, int]:
        return self._scaler.get_scale(), self._scaler.state_dict().get(torch_internals.GROWTH_TRACKER, 0)

    def load(self, scale: float, good_steps: int) -> None:
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"scale": scale, torch_internals.GROWTH_TRACKER: good_steps}
        )

    def begin_window(self) -> None:
        # A handler's accelerator.backward applies whichever scaler it finds, and trainers may share an accelerator.
        self._accelerator.scaler = self._scaler

    def end_window(self) -> None:
        if self._accelerator.mixed_precision != "fp16":
            self._accelerator.scaler = None

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def unscale(self, gradients: Callable[[], list[Shard]]) -> None:
        present = [shard.data for shard in gradients() if shard.data is not None]
        inverse = self._scaler.scale(self._one).reciprocal()
        copies = {device: inverse.to(device) for device in {gradient.device for gradient in present}}
        for gradient in present:
            gradient.mul_(copies[gradient.device])

    def note_step(self) -> None:
        self._update(0.0)

    def note_overflow(self) -> None:
        self._update(torch.inf)

    def _update(self, gradient: float) -> None:
        # After a load, the scaler builds its tensors only when it is used.
        self._scaler.scale(self._one)
        self._dummy.grad = torch.full_like(self._dummy, gradient)
        self._scaler.unscale_(self._dummy_optimizer)
        self._scaler.update()

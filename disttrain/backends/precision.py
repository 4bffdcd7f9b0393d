"""Autocast and loss scaling."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from disttrain.nested import map_tensors

LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}


def run_in(dtype: torch.dtype, device: torch.device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` under autocast, and return fp32 so that the loss is computed in full precision."""
    with torch.autocast(device.type, dtype):
        output = function(*args, **kwargs)
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)


class LossScaler:
    """Drives the accelerator's `GradScaler` with the verdict that all ranks agreed on.

    Left alone, the scaler judges overflow per rank, and unscales only the optimizer's parameters.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
        # Accelerate builds none on CPU.
        self.scaler = torch.amp.GradScaler(accelerator.device.type, **settings)
        self._one = torch.ones((), device=accelerator.device)
        self._witness = torch.zeros((), device=accelerator.device)
        self._witness_optimizer = torch.optim.SGD([self._witness])

    def unscale(self, gradients: list[Tensor]) -> None:
        inverse = self.scaler.scale(self._one).reciprocal()
        copies = {device: inverse.to(device) for device in {gradient.device for gradient in gradients}}
        for gradient in gradients:
            gradient.mul_(copies[gradient.device])

    def update(self, overflow: bool) -> None:
        self.scaler.scale(self._one)  # After a load, the scaler builds its tensors only on use.
        self._witness.grad = torch.full_like(self._witness, torch.inf if overflow else 0.0)
        self.scaler.unscale_(self._witness_optimizer)
        self.scaler.update()

    def state(self) -> tuple[float, int]:
        """The scale, and the number of updates since it last changed."""
        # Private: the key under which GradScaler's state dict counts good steps.
        return self.scaler.get_scale(), self.scaler.state_dict().get("_growth_tracker", 0)

    def load(self, scale: float, good_steps: int) -> None:
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": good_steps})

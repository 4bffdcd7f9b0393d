"""FSDP refuses parameters without a dimension or without elements, so they stay whole beside it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from disttrain.backends.model_info import ModelInfo
from disttrain.models.buffers import copy_from_first_rank
from disttrain.models.loss_parameters import sum_gradients
from disttrain.models.memory import reserve
from disttrain.runtime import comm


class Scalars:
    def __init__(self, info: ModelInfo, device: torch.device) -> None:
        self.parameters = {
            name: parameter
            for name, parameter in info.parameters().items()
            if not parameter.ndim or not parameter.numel()
        }
        self._device = device
        names = {name: name for name in self.parameters} | info.aliases
        self._slots = [(info.owner(path), name) for path, name in names.items() if name in self.parameters]

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Around the sharding. Afterwards they are on the device, with rank 0's values."""
        for slot, _ in self._slots:
            setattr(*slot, None)
        try:
            yield
        finally:
            for slot, name in self._slots:
                setattr(*slot, self.parameters[name])
        for parameter in self.parameters.values():
            if parameter.is_meta:
                reserve(parameter, self._device)
            parameter.data = parameter.data.to(self._device)
        if comm.world.size > 1:
            copy_from_first_rank(list(self.parameters.values()), self._device)

    @torch.no_grad()
    def average_gradients(self) -> None:
        trainable = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        if trainable and comm.world.size > 1:
            sum_gradients(trainable, self._device)
            for parameter in trainable:
                if parameter.grad is not None:
                    parameter.grad /= comm.world.size

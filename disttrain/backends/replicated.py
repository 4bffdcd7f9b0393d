"""A whole model on every rank, without communication: one process, and evaluation."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor

from disttrain.backends.inventory import Inventory
from disttrain.backends.model import DistributedModel, ModelFn


class Replicated(DistributedModel):
    name = "single process"
    whole_weights = True

    def __init__(self, accelerator: Accelerator, inventory: Inventory) -> None:
        super().__init__(accelerator, inventory)
        self._reserve(self.device)
        self.module = self.model.to(self.device)
        self._start_from_first_rank()
        self._callable: Any = self.model
        dynamo = accelerator.state.dynamo_plugin
        if dynamo.backend != DynamoBackend.NO:
            self._callable = torch.compile(self.model, **dynamo.to_kwargs())
        self._locate_shards()
        self._note_placement()

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self._callable, x)

    def observe_gradients(self, observer: Callable[[Tensor], None] | None) -> None:
        if not self.usage.watching:
            self.usage.watch(self.parameters)
        super().observe_gradients(observer)

    def _follow_freezing(self) -> None:
        if self.usage.watching:
            self.usage.watch(self.parameters)

"""A whole model on every rank, without communication: one process, and evaluation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor

from disttrain.backends import masters
from disttrain.backends.model import DistributedModel, ModelFn
from disttrain.backends.model_info import ModelInfo, uncompiled
from disttrain.backends.optimizers import trainers_optimizers
from disttrain.backends.precision import AutocastForward
from disttrain.runtime import comm


class Replicated(DistributedModel):
    name = "single process"
    whole_weights = True

    def __init__(self, accelerator: Accelerator, info: ModelInfo) -> None:
        super().__init__(accelerator, info)
        self._reserve(self.device)
        self.module = self.model.to(self.device)
        self._start_from_first_rank()
        self._callable: Any = self.model
        dynamo = accelerator.state.dynamo_plugin
        self.compiles = dynamo.backend != DynamoBackend.NO
        if self.compiles:
            self._callable = torch.compile(self.model, **dynamo.to_kwargs())
        self._locate_shards()
        self._note_placement()

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self._callable, x)

    @contextmanager
    def observing_gradients(self, observer: Callable[[Tensor | None], None]) -> Iterator[None]:
        if not self.usage.watching:
            self.usage.watch(self.parameters)
        with super().observing_gradients(observer):
            yield

    def _follow_freezing(self) -> None:
        if self.usage.watching:
            self.usage.watch(self.parameters)

    def keep_masters(self) -> None:
        if self.wants_masters and masters.lacking(self.model):
            masters.note_types(self.model)
            masters.widen(self.model.modules(), list(trainers_optimizers))
            self._follow_types()

    def drop_masters(self, checkpoint: object) -> None:
        self.wants_masters = False
        masters.narrow(self.info)
        self._follow_types()
        comm.announce(
            f"{checkpoint} was trained without master weights, so the run goes on in 16 bits, which loses small "
            "steps; a new run from its weights gets them"
        )

    def _follow_types(self) -> None:
        self._choose_precision()
        vars(self).pop("loss_scale", None)
        self.info.buffer_table.adopt()
        AutocastForward.install(uncompiled(self.model), self.low_dtype if self.has_masters else None, self.device)
        self._follow_freezing()

"""The evaluation step."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from disttrain import backends
from disttrain.data import Feed, MicroBatch, Window
from disttrain.engine import Engine
from disttrain.events import Events
from disttrain.runtime.placement import packing_by_device_lengths
from disttrain.supervised.recipe import Recipe


class Evaluator(Engine):
    """What `create_supervised_evaluator` returns. Each run starts from the beginning of its data.

    Its seed is fixed, so that evaluations differ only by the model.
    """

    _continues = False

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        output_transform: Callable[..., Any] | None,
        accelerator: Accelerator | None,
        seed: int,
        skip_checks: str | Collection[str],
    ) -> None:
        prepared = backends.backend_of(model)
        accelerator = accelerator or (prepared.accelerator if prepared else None)
        super().__init__(lambda engine, batch: None, seed=seed, accelerator=accelerator, skip_checks=skip_checks)
        self.sizer = recipe.sizer
        self.model, self.recipe, self._output_transform = model, recipe, output_transform

    @property
    def global_step(self) -> int:
        prepared = backends.backend_of(self.model)
        inside_another = Engine.running and Engine.running[0] is not self
        return prepared.iteration if prepared and not inside_another else super().global_step

    def _plan_run(self, feed: Feed) -> None:
        super()._plan_run(feed)
        # Looked up now, since the trainer may have been created after this evaluator.
        self.backend = backends.backend_of(self.model) or backends.unprepared(self.accelerator, self.model)
        self.resources.enter_context(packing_by_device_lengths(self.backend.device))
        modes = [(module, module.training) for module in self.model.modules()]

        def restore() -> None:
            self.backend.settle()
            self.model.train(modes[0][1])
            for module, training in modes:
                module.training = training

        self.resources.callback(restore)
        self.model.eval()

    def _measure(self, micro: MicroBatch, data_pass: int) -> None:
        self.recipe.split(micro, self.state.seed, data_pass)

    @torch.no_grad()
    def _process(self, window: Window) -> None:
        waiting = self._only_batch(window)
        self._enter(waiting, window)
        micro = self.state.micro_batch = self.recipe.predict(self.backend, waiting)
        if micro.is_filler:
            self.state.output = None
        else:
            self.fire_event(Events.FORWARD_COMPLETED)
            transform = self._output_transform
            self.state.output = transform(micro.x, micro.y, micro.y_pred) if transform else (micro.y_pred, micro.y)
        with self.backend.computing_metrics():
            for meter in self.meters:
                meter.observe(self, micro, self.state.output)

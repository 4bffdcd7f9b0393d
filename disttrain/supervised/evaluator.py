"""The evaluation step, and the engine that runs it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from disttrain import backends
from disttrain.data import Feed, MicroBatch, Window
from disttrain.data.counting import TargetCounter
from disttrain.engine import Engine, Loop, Step
from disttrain.events import Events
from disttrain.runtime.checks import Checks
from disttrain.runtime.placement import packing_by_device_lengths
from disttrain.supervised.own_objective import OwnObjective
from disttrain.supervised.recipe import Recipe


class EvaluationStep(Step):
    continues = False
    # Whether the model runs without its backend.
    detaches = False

    def __init__(
        self, model: nn.Module, recipe: Recipe, output_transform: Callable[..., Any] | None, checks: Checks
    ) -> None:
        super().__init__(recipe.sizer, checks)
        self.model, self._recipe, self._output_transform = model, recipe, output_transform
        # Set once a metric asks for the model's own loss.
        self._objective: OwnObjective | None = None

    def count_own_loss(self, count_fn: Callable[[Any], Any] | None) -> TargetCounter:
        if self._objective is None or self._objective.counter.count_fn is not count_fn:
            self._objective = OwnObjective(self._recipe, count_fn, self.checks)
        return self._objective.counter

    def start(self, loop: Loop, feed: Feed) -> None:
        # The backend is looked up now, since the trainer may have been created after this evaluator.
        self.backend = backends.backend_of(self.model) or backends.unprepared(
            loop.accelerator, self.model, self.detaches
        )
        loop.resources.enter_context(packing_by_device_lengths(self.backend.device))
        modes = [(module, module.training) for module in self.model.modules()]

        def restore() -> None:
            self.backend.reshard()
            self.model.train(modes[0][1])
            for module, training in modes:
                module.training = training

        loop.resources.callback(restore)
        self.model.eval()

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        if self._objective is None:
            self._recipe.split(micro, seed, data_pass)
        else:
            self._objective.measure(micro, seed, data_pass)

    @torch.no_grad()
    def run(self, loop: Loop, window: Window) -> None:
        state, waiting = loop.state, self.enter_only_batch(loop, window)
        if self._objective is not None:
            if waiting is not window.local_batches[0]:
                # A handler has replaced the batch, so the ranks have not compared their counts.
                window = dataclasses.replace(window, local_batches=[waiting], global_count=math.nan)
            joined = window.global_batches > 1 or state.iteration > 1
            self._objective.confirm_counts(loop, self.backend, window, joined)
        micro = state.micro_batch = self._recipe.predict(self.backend, waiting)
        if micro.is_filler:
            state.output = None
        else:
            loop.fire_event(Events.FORWARD_COMPLETED)
            transform = self._output_transform
            state.output = transform(micro.x, micro.y, micro.y_pred) if transform else (micro.y_pred, micro.y)
        with self.backend.computing_metrics():
            loop.show_to_metrics(micro, state.output)


class Evaluator(Engine):
    """What `create_supervised_evaluator` returns. Each run starts from the beginning of its data.

    Its seed is fixed, so that evaluations differ only by the model.
    """

    step: EvaluationStep

    @property
    def model(self) -> nn.Module:
        """The model that is evaluated."""
        return self.step.model

    @property
    def global_step(self) -> int:
        """The iteration that logs are drawn against: that of the model's trainer."""
        prepared = backends.backend_of(self.model)
        inside_another = Engine.running and Engine.running[0] is not self
        return prepared.iteration if prepared and not inside_another else super().global_step

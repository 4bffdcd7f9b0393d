"""The training step: one update, from its micro-batches to the optimizers' step."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from disttrain import nested
from disttrain.backends import Optimizers
from disttrain.checkpoint.loss_state import LossPart, LossStatePart
from disttrain.checkpoint.model_state import ModelPart
from disttrain.checkpoint.optimizer_state import optimizer_parts
from disttrain.checkpoint.part import Choices, Part
from disttrain.compat.torch_internals import packing_by_device_lengths
from disttrain.data import BatchIterator, MicroBatch, Window
from disttrain.data.iterator import GlobalBatch
from disttrain.data.prefetch import prefetched
from disttrain.engine import Loop, State, Step
from disttrain.events import Events, InnerEvents
from disttrain.losses.model_loss import model_loss
from disttrain.metrics.base import TrainingPair
from disttrain.metrics.settings import settings_of
from disttrain.models.snapshot import Originals
from disttrain.optim.schedules import Schedules
from disttrain.runtime import progress, rng
from disttrain.runtime.checks import Checks
from disttrain.shards.norms import clip_factor
from disttrain.supervised import batching, memory_advice
from disttrain.supervised.objective import Objective
from disttrain.supervised.options import Options
from disttrain.supervised.side_effects import SideEffects
from disttrain.supervised.spare_memory import SpareMemory
from disttrain.supervised.views import Gradients
from disttrain.supervised.window_loss import WindowLoss

# Larger outputs are let go before the backward pass if nothing will read them, as a plain loop lets them go.
_LARGE = 2**22
_NOTHING = nullcontext()


class TrainingStep(Step):
    """Makes one update per iteration. Checks, guards and logs reach it through events alone."""

    accumulates = True
    script_prepares = False

    def __init__(
        self,
        *,
        optimizers: Optimizers,
        objective: Objective,
        schedule: Schedules,
        options: Options,
        checks: Checks,
        output_transform: Callable[..., Any] | None,
    ) -> None:
        super().__init__(objective.adapter.sizer, checks)
        self.backend, self.parameters, self.optimizers = optimizers.backend, optimizers.parameters, optimizers
        self.objective, self.schedule, self.options = objective, schedule, options
        self.accelerator, self.backend.checks = self.backend.accelerator, checks
        self.gradients = Gradients(self.parameters)
        self.side_effects = SideEffects(self.backend, objective, options.sync_batchnorm)
        self.loss = WindowLoss(self.parameters, objective, self.side_effects, checks, options.norm_type)
        self.spare_memory = SpareMemory(self.backend, options)
        self.trained_loss, self.combines_losses = objective.loss_fn, not objective.is_declared
        self._loss_may_write = not (objective.counter.knows_the_loss or objective.loss_fn is model_loss)
        # Whether the window is running for a second time, and whether each batch's gradient is reduced at once.
        self.is_repeating = self.sync_each_batch = False
        # At an event that starts a phase, what a handler pushes here is undone when that phase ends.
        self.phase = ExitStack()
        self._output_transform = output_transform
        names = "max_grad_norm", "norm_type", "max_grad_value", "sync_batchnorm", "drop_last_window"
        self._hyperparameters = {name: getattr(options, name) for name in names}
        self._hyperparameters["loss_fn"] = settings_of(objective.loss_fn)
        self._loss_state = LossStatePart(self.parameters, objective.loss_fn)

    def begin(self, loop: Loop, window: Window) -> None:
        # Whether the update has been applied or skipped, so that `abandon` cannot undo it.
        self._is_decided = self.is_repeating = False
        self.backend.modes.train()
        self.schedule.before_update(loop.state)
        self.backend.iteration = loop.state.iteration
        # Gradients are cleared now and not after the step, so that the last update's handlers could still read them.
        self.parameters.clear_gradients()
        self.objective.weigh(window)

    def run(self, loop: Loop, window: Window) -> None:
        state = loop.state
        self.optimizers.begin_update()
        generators = rng.NumpyAndRandom() if loop.has_user_handlers([Events.ITERATION_STARTED]) else None
        with self.spare_memory.spent_on(window):
            self.loss.choose_reduction(loop, window)
            loop.fire_event(InnerEvents.ACCUMULATION_STARTED)
            self.accumulate(loop, window)
            while not self.loss.finish(loop, window):  # Rare: the loss was not what it had seemed to be.
                self.is_repeating = True
                self.accumulate(loop, window)
        loop.seeds.seed_after_batches(state, generators)

        with self.gradients:
            loop.fire_event(Events.GRADIENTS_COMPUTED)
            self._clip(state)
            state.skip_reason = self._reason_to_skip(state)
            loop.fire_event(InnerEvents.UPDATE_MEASURED)  # A guard may now give a reason of its own.
            if state.skip_reason is None:
                loop.fire_event(Events.GRADIENTS_CLIPPED)

        state.learning_rates, ranks_agree = self.optimizers.rates(), self.loss.totals.checksums_agree
        if state.skip_reason is None:
            with self._phase(loop, InnerEvents.STEP_STARTED):
                self.optimizers.step(self.side_effects.usage_agrees(ranks_agree))
            self._is_decided = True
            self.side_effects.keep(ranks_agree)
            self.schedule.step()
            loop.fire_event(Events.STEP_COMPLETED)
        else:
            self._is_decided = True
            self.side_effects.discard(overflow=state.skip_reason == "overflow")
            state.skipped_updates += 1
            loop.fire_event(Events.STEP_SKIPPED)

    def accumulate(self, loop: Loop, window: Window) -> None:
        """Run this rank's micro-batches, and leave the gradient of all ranks in the model."""
        self.backend.begin_window(len(window.local_batches), self.sync_each_batch)
        self.loss.begin_window()
        for index, micro in enumerate(prefetched(window.local_batches, self.backend.device)):
            on_host = loop.state.micro_batch = window.local_batches[index]
            loop.state.batch = on_host.batch
            loop.seeds.seed_batch(loop.state, micro, window)
            with self.accelerator.accumulate(self.backend.module), self.side_effects.around(on_host):
                self._forward_and_backward(loop, index, micro)
        progress.enter(progress.REDUCING)
        self.backend.end_window()
        self.side_effects.end_window()

    def _forward_and_backward(self, loop: Loop, index: int, micro: MicroBatch) -> None:
        reduction = self.loss.reduction
        fire = loop.pass_over_event if micro.is_filler else loop.fire_event  # Handlers never see a filler.
        with self._phase(loop, InnerEvents.FORWARD_STARTED):
            micro = loop.state.micro_batch = reduction.forward(micro)
        fire(Events.FORWARD_COMPLETED)
        # A loss may write to its arguments, as in `logits /= temperature`, and the metrics must not see that.
        before = Originals((micro.y_pred, micro.y)) if self._loss_may_write and self._is_read(loop) else None
        with self._phase(loop, InnerEvents.LOSS_STARTED):
            terms = reduction.terms(index, micro)
        if before is not None:
            before.keep_the_written()
        micro.loss = terms["loss"]
        fire(Events.LOSS_COMPUTED)
        loss, weight = reduction.for_backward(micro)
        if _is_large(micro.y_pred) and not (self._is_read(loop) or loop.has_user_handlers([Events.BACKWARD_COMPLETED])):
            micro.y_pred = None
        with self._phase(loop, InnerEvents.BACKWARD_STARTED):
            self.backend.backward(loss, weight)
        fire(Events.BACKWARD_COMPLETED)
        self.loss.add(index, terms, micro)
        if before is not None:
            micro.y_pred, micro.y = before.in_place_of((micro.y_pred, micro.y))
        self._show_to_metrics(loop, micro)

    def _clip(self, state: State) -> None:
        """Clip the gradient, and put the loss and the norm of all ranks in the state."""
        limit, norm_type, norm = self.options.max_grad_norm, self.options.norm_type, None
        if limit is not None and self.backend.accelerate_can_clip(norm_type, self.parameters.of_loss.values()):
            with self.backend.clipping():
                norm = self.accelerator.clip_grad_norm_(list(self.parameters.by_name.values()), limit, norm_type)
        totals = self.loss.measure(norm)
        state.loss, state.loss_terms, state.grad_norm = totals.terms.pop("loss"), totals.terms, totals.grad_norm
        state.clipped = limit is not None and state.grad_norm > limit
        if limit is not None and norm is None and 0 < (factor := clip_factor(state.grad_norm, limit)) < 1:
            self.gradients.scale_(factor)
        if (bound := self.options.max_grad_value) is not None:
            self.gradients.apply_(lambda values: values.clamp_(-bound, bound))
        if self._output_transform is None:
            state.output = state.loss

    def _reason_to_skip(self, state: State) -> str | None:
        if not math.isfinite(state.loss):
            return "no_targets" if math.isnan(state.loss) and not state.targets else "nonfinite"
        if not math.isfinite(state.grad_norm):
            # With a finite loss under fp16, this is the search for a scale, until no scale is left to try.
            return "overflow" if self.backend.loss_scale.can_lower() else "nonfinite"
        return None

    def _phase(self, loop: Loop, event: InnerEvents) -> AbstractContextManager[Any]:
        """Fire the event that starts a phase, and return what its handlers want undone at the end."""
        progress.enter(event.text)
        if not loop.has_handlers(event):
            return _NOTHING
        with ExitStack() as self.phase:
            loop.fire_event(event)
            return self.phase.pop_all()

    def _is_read(self, loop: Loop) -> bool:
        """Whether a batch's outputs are read after its backward pass."""
        return self._output_transform is not None or any(getattr(meter, "reads_outputs", True) for meter in loop.meters)

    def _show_to_metrics(self, loop: Loop, micro: MicroBatch) -> None:
        micro.y_pred, micro.loss = nested.detached(micro.y_pred), micro.loss.detach()
        if self.is_repeating:
            return
        output: Any = None
        if self._output_transform is None:
            output = TrainingPair((micro.y_pred, micro.y))
        elif not micro.is_filler:
            output = loop.state.output = self._output_transform(micro.x, micro.y, micro.y_pred, micro.loss)
        loop.show_to_metrics(micro, output)

    # What the engine asks around the updates

    def start(self, loop: Loop, iterator: BatchIterator) -> None:
        resources = loop.resources
        resources.enter_context(self.backend.training(self.checks))
        resources.enter_context(self.optimizers.training())
        resources.enter_context(self.side_effects.training())
        resources.enter_context(packing_by_device_lengths(self.backend.device))
        resources.enter_context(torch.enable_grad())
        # Each window writes its length into Accelerate's settings, which the script may use after the run.
        plugin = self.accelerator.gradient_state.plugin_kwargs
        resources.callback(plugin.update, {"num_steps": 1, "sync_with_dataloader": True} | plugin)
        self.schedule.start_run(loop.state)
        batching.announce_layout(self.backend, iterator)
        self.follow_data(iterator)

    def follow_data(self, iterator: BatchIterator) -> None:
        self.loss.follow_data(iterator)
        self.sync_each_batch = batching.syncs_each_batch(self.backend, self.options, iterator)
        self.spare_memory.follow_data(self.sync_each_batch)
        iterator.judge_room = self.spare_memory.room_for
        iterator.source.ranks_in_step = self.backend.sharded or self.sync_each_batch

    def size_windows(self, iterator: BatchIterator) -> None:
        batching.size_windows(self.options, iterator)

    def take_global_batch(self, wanted: GlobalBatch, iterator: BatchIterator) -> bool:
        if fits := batching.take_global_batch(self.options, wanted, iterator):
            self.follow_data(iterator)
        return fits

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        self.objective.measure(micro, seed, data_pass)

    def parts(self) -> list[Part]:
        weights = [ModelPart(self.backend), LossPart(self.parameters), self._loss_state]
        return [*weights, *self.choices(), *self.schedule.parts(), *optimizer_parts(self.optimizers)]

    def choices(self) -> list[Choices]:
        return [self.loss.router, self.spare_memory]

    def settings(self) -> dict[str, Any]:
        return super().settings() | vars(self.options)

    def normalises_each_batch(self) -> bool:
        return self.side_effects.normalises_each_batch()

    def hyperparameters(self) -> dict[str, Any]:
        return self._hyperparameters

    def abandon(self) -> bool:
        if self.side_effects.is_open and not self._is_decided:
            self.side_effects.discard(overflow=False)
        return not self._is_decided

    def advise_on_memory(self, window: Window | None, iterator: BatchIterator | None) -> str:
        micro, self.side_effects.current = self.side_effects.current, None
        joins = self.loss.reduction.joins
        return memory_advice.for_training(self.backend, self.sync_each_batch, joins, micro, window, iterator)


def _is_large(y_pred: Any) -> bool:
    if isinstance(y_pred, Tensor):
        return y_pred.numel() > _LARGE
    return any(isinstance(part, Tensor) and _is_large(part) for part in nested.members(y_pred) or ())

"""One update: a window of micro-batches, clipping, a verdict, a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from disttrain import graphs, nested
from disttrain.backends import Backend
from disttrain.data import Feed, MicroBatch, Window
from disttrain.data.counting import TargetCounter
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.events import PER_MICRO_BATCH, Events
from disttrain.metrics.averages import TrainingPair
from disttrain.optim.schedule import Schedule
from disttrain.paths import local_path
from disttrain.runtime import comm, dry_run, rng
from disttrain.runtime.checks import Checks
from disttrain.runtime.placement import packing_by_device_lengths
from disttrain.supervised.assumptions import Assumptions
from disttrain.supervised.guard import Guard
from disttrain.supervised.options import Options
from disttrain.supervised.recipe import Recipe
from disttrain.supervised.totals import Tally, Totals, loss_terms
from disttrain.supervised.views import Gradients, Weights


class Trainer(Engine):
    """What `create_supervised_trainer` returns."""

    _before_backend_collectives = (*Engine._before_backend_collectives, *PER_MICRO_BATCH)

    def __init__(
        self,
        accelerator: Accelerator,
        backend: Backend,
        recipe: Recipe,
        loss_fn: Callable[[Any, Any], Any],
        counter: TargetCounter,
        options: Options,
        schedule: Schedule,
        checks: Checks,
        output_transform: Callable[..., Any] | None,
        seed: int | None,
    ) -> None:
        super().__init__(lambda engine, batch: None, seed=seed, accelerator=accelerator)
        self.backend, self.recipe, self.options = backend, recipe, options
        self.model, self.optimizer, self.loss_fn = backend.model, backend.optimizer, loss_fn
        self.gradients, self.weights = Gradients(backend), Weights(backend)
        self.schedule, self.checks, self.sizer = schedule, checks, recipe.sizer
        backend.checks = checks
        self._assumptions = Assumptions(backend, loss_fn, counter, options, checks)
        self._run_dir: Path | None = None
        self.guard = self.stateful["guard"] = Guard(self)
        # The current update's batches, on the host.
        self.window: Window | None = None
        self._counter, self._output_transform = counter, output_transform
        self._tally = Tally()

    @property
    def run_dir(self) -> Path | None:
        """Where incident records go. A TensorboardLogger sets it to its folder."""
        return self._run_dir

    @run_dir.setter
    def run_dir(self, folder: str | Path | None) -> None:
        self._run_dir = None if folder is None else local_path("run_dir", folder)

    @property
    def lr_scheduler(self) -> Any:
        return self.schedule.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self.schedule.scheduler = scheduler

    def _process(self, window: Window) -> None:
        backend, state = self.backend, self.state
        backend.begin_window(len(window.local_batches), self.options.sync_each_batch)
        self._assumptions.before_passes(window, batch_was_replaced=state.batch is not window.local_batches[0].batch)
        with self._generators_of_the_update():
            for index, micro in enumerate(window.local_batches):
                with backend.accelerator.accumulate(backend.module):
                    self._train_on(index, micro, window)
        backend.end_window()
        self._assumptions.after_passes(window)

        self.gradients.available = True
        try:
            # One seed for all ranks: noise that a handler adds must not pull the replicas apart.
            rng.seed_torch(self._seed_for(Events.GRADIENTS_COMPUTED), backend.device)
            self.fire_event(Events.GRADIENTS_COMPUTED)
            totals = self._clip_and_total()
            state.skip_reason = self.guard.judge(window)
            if state.skip_reason is None:
                self.fire_event(Events.GRADIENTS_CLIPPED)
        finally:
            self.gradients.available = False

        state.learning_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        if state.skip_reason is None:
            backend.step(totals.usage_agrees)
            self.schedule.step(state)
            self.fire_event(Events.STEP_COMPLETED)
        else:
            state.skipped_updates += 1
            self.guard.skip(window, totals.local_losses)
            self.fire_event(Events.STEP_SKIPPED)

    @contextmanager
    def _generators_of_the_update(self) -> Iterator[None]:
        """Each batch seeds NumPy and `random` for itself. Afterwards they must be alike on all ranks again."""
        if self._attached.get(Events.ITERATION_STARTED):
            with rng.numpy_and_random_preserved():
                yield
        else:
            # No handler has drawn in this update, and seeding is far cheaper than copying their state.
            yield
            self.seed_iteration()

    def _train_on(self, index: int, waiting: MicroBatch, window: Window) -> None:
        # Handlers and buffers such as BatchNorm's never learn of a filler.
        fire = self.pass_over_event if waiting.is_filler else self.fire_event
        buffers = self.backend.inventory.copy_buffers() if waiting.is_filler else {}
        self._enter(waiting, window)
        with self._assumptions.watching():
            micro = self.state.micro_batch = self.recipe.predict(self.backend, waiting)
        fire(Events.FORWARD_COMPLETED)
        target = self._assumptions.keep_target(index, micro)
        with self._assumptions.watching():
            terms = loss_terms(self.backend.compute_loss(self.loss_fn, micro.y_pred, micro.y))
        micro.loss = terms["loss"]
        fire(Events.LOSS_COMPUTED)
        self._assumptions.before_backward(index, micro)
        self.backward(micro)
        fire(Events.BACKWARD_COMPLETED)
        self.backend.inventory.restore_buffers(buffers)
        if micro.weight:
            self._tally.add(index, terms | {"loss": micro.loss}, micro.weight)
        self._show_to_metrics(micro)
        self._assumptions.probe_loss(index, micro, target)

    def backward(self, micro: MicroBatch) -> None:
        loss = micro.loss
        if not micro.weight:
            if not loss.requires_grad:
                loss = sum(output.sum() for output in nested.tensors(micro.y_pred) if output.requires_grad)
            graphs.silence(loss)
        elif not loss.requires_grad:
            raise ConfigurationError("The loss has no gradient. Compute it from the model's output, without detaching.")
        self.backend.backward(loss, micro.weight)

    def _show_to_metrics(self, micro: MicroBatch) -> None:
        output: Any = None
        micro.y_pred, micro.loss = nested.detached(micro.y_pred), micro.loss.detach()
        if self._output_transform is None:
            output = TrainingPair((micro.y_pred, micro.y))
        elif not micro.is_filler:
            output = self.state.output = self._output_transform(micro.x, micro.y, micro.y_pred, micro.loss)
        for meter in self.meters:
            meter.observe(self, micro, output)

    def _clip_and_total(self) -> Totals:
        options, state = self.options, self.state
        limit = options.max_grad_norm
        norm = None if limit is None else self.backend.clip_with_accelerate(limit, options.norm_type)
        totals = self._tally.finish(self.backend, options.norm_type, norm)
        state.loss, state.grad_norm = totals.terms.pop("loss"), totals.grad_norm
        state.loss_terms = totals.terms
        if self._output_transform is None:
            state.output = state.loss
        state.clipped = limit is not None and state.grad_norm > limit
        # The same factor as torch's.
        if limit is not None and norm is None and 0 < (factor := limit / (state.grad_norm + 1e-6)) < 1:
            self.gradients.scale_(factor)
        if (bound := options.max_grad_value) is not None:
            self.gradients.apply_(lambda values: values.clamp_(-bound, bound))
        return totals

    def _measure(self, micro: MicroBatch, data_pass: int) -> None:
        self.recipe.split(micro, self.state.seed, data_pass)
        if not micro.is_filler:
            micro.count = self._counter(micro.y, micro.samples)

    def _fire_seeded(self, event: Events) -> None:
        if event is Events.EPOCH_STARTED:
            # Before the handlers, so that their `bn.eval()` has the last word after an earlier `model.eval()`.
            self.backend.modes.train()
        super()._fire_seeded(event)

    def _begin(self, window: Window) -> None:
        super()._begin(window)
        self.backend.modes.train()
        self.window = window
        self.schedule.before_update(self.state)
        self.backend.iteration = self.state.iteration
        # Now, not after the step, so that handlers of the last update could still read them.
        self.backend.clear_gradients()
        self._assumptions.begin_window()
        adds_up = self._counter.adds_up
        self._tally.clear(adds_up)
        for micro in window.local_batches:
            if adds_up:
                micro.weight = float(not micro.is_filler)
            else:
                micro.weight = micro.count / window.global_count if micro.count else 0.0

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | vars(self.options) | {"having a SpikeGuard": self.guard.spike_check is not None}

    def _plan_run(self, feed: Feed) -> None:
        self.resources.enter_context(self.backend.training(self.optimizer, self.loss_fn, self.checks))
        self.resources.enter_context(packing_by_device_lengths(self.backend.device))
        batch_size = feed.source.batch_size
        forced = dry_run.observer.accumulation_steps(batch_size) if dry_run.observer else None
        feed.batches_per_rank = steps = forced or self.options.accumulation_for(batch_size)
        feed.drops_last_window = self.options.drop_last_window
        self._assumptions.start_run(feed)
        super()._plan_run(feed)
        self.resources.enter_context(torch.enable_grad())
        plugin = self.accelerator.gradient_state.plugin_kwargs
        self.resources.callback(plugin.update, {"num_steps": 1, "sync_with_dataloader": True} | plugin)
        self.schedule.start_run(self.state)
        ranks = comm.world.size
        size = f"{ranks * steps * batch_size} = {ranks} x {steps} x {batch_size}" if batch_size else None
        comm.announce(
            f"{self.backend.name}, {ranks} rank{'s' * (ranks > 1)}, {self.backend.place}, "
            f"{self.backend.precision}, global batch {size or f'of {ranks} x {steps} batches'} "
            f"(ranks x accumulation{' x batch size' * bool(size)})"
        )

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        super().load_state_dict(stored)
        self.backend.iteration = self.state.iteration

    def full_state_dict(self) -> dict[str, Tensor]:
        """Call on all ranks. Rank 0 gets the whole model on the CPU, in master precision; the others get {}."""
        return self.weights.state_dict()

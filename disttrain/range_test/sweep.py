"""Trains for a while at a rising rate, on an engine of its own, and then puts everything back (Smith, 2017)."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from disttrain.backends.step_counts import counts_of
from disttrain.checkpoint.loss_state import LossPart
from disttrain.checkpoint.model_state import ModelPart
from disttrain.checkpoint.optimizer_state import optimizer_parts
from disttrain.checkpoint.part import InMemory
from disttrain.checks import attach_checks
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError, require_count, require_positive
from disttrain.events import Events
from disttrain.guards import SkipGuard
from disttrain.models.buffers import Buffers
from disttrain.optim.schedule import set_rate
from disttrain.optim.schedules import Schedules
from disttrain.range_test.curve import RangeTest
from disttrain.runtime import comm
from disttrain.supervised.step import TrainingStep
from disttrain.supervised.trainer import Trainer

# fp16 may skip this many updates while it looks for its loss scale.
_SPARE_UPDATES = 50


def find_lr(
    trainer: Trainer, data: Iterable[Any], *, start: float = 1e-7, end: float = 10.0, updates: int = 100
) -> RangeTest:
    """Train at a rate that rises by a fixed factor per update, until the loss diverges. All ranks call this.

    The updates are the trainer's, without its handlers and its schedule. Afterwards the model, the loss, the optimizers
    and the trainer are as they were; meanwhile each rank keeps a copy of its shards on the host.

    Args:
        trainer: The result of `create_supervised_trainer`.
        data: As for `trainer.run`. It is read again if it is too short.
        start, end: The first and the last rate of the group with the highest. The others keep their ratio to it.
        updates: How many rates to try.

    Example:
        curve = disttrain.find_lr(trainer, train_loader, updates=40)
        curve.save("range_test.svg")
        print(curve.suggestion)
    """
    if not isinstance(trainer, Trainer):
        raise ConfigurationError(f"find_lr takes a supervised trainer, but got a {type(trainer).__name__}.")
    if trainer in Engine.running:
        raise ConfigurationError("find_lr cannot use a trainer that is running. Call it before run().")
    if not require_positive("start", start) < require_positive("end", end) < math.inf:
        raise ConfigurationError(f"end must be a finite rate above start, but they are {end} and {start}.")
    require_count("updates", updates, 2)
    comm.expect_all("disttrain.find_lr")
    groups = [group for optimizer in trainer.step.optimizers.plain for group in optimizer.param_groups]
    ratios, curve = _rate_ratios(groups), RangeTest()
    engine = _without_handlers(trainer)

    def rate() -> float:
        return float(start * (end / start) ** (len(curve.rates) / (updates - 1)))

    @engine.on(Events.ITERATION_STARTED)
    def set_rates() -> None:
        for group, ratio in zip(groups, ratios, strict=True):
            set_rate(group, rate() * ratio)

    @engine.on(Events.ITERATION_COMPLETED)
    def note_loss() -> None:
        if engine.state.skip_reason is None:
            curve.rates.append(rate())
            curve.losses.append(engine.state.loss)
        if engine.state.skip_reason == "nonfinite" or len(curve.rates) == updates or curve.has_diverged:
            engine.terminate()

    with _restored_afterwards(trainer.step):
        engine.run(data, max_iters=updates + _SPARE_UPDATES)
    comm.announce(str(curve))
    return curve


def _rate_ratios(groups: list[dict[str, Any]]) -> list[float]:
    """Return each group's rate as a share of the highest."""
    # A warm-up may have set the rates to 0 already.
    rates = [group.get("initial_lr", group.get("lr")) for group in groups]
    if any(rate is None for rate in rates) or not any(rates):
        raise ConfigurationError("find_lr needs optimizers that have a learning rate above 0. Build them with lr=.")
    return [float(rate) / float(max(rates)) for rate in rates]  # type: ignore[arg-type,type-var]


def _without_handlers(trainer: Trainer) -> Trainer:
    """Make a trainer for the same model and optimizers, without the user's handlers and schedule."""
    original = trainer.step
    step = TrainingStep(
        optimizers=original.optimizers,
        objective=original.objective,
        schedule=Schedules(None, original.optimizers.plain, original.checks),
        options=dataclasses.replace(original.options, on_nonfinite="skip", max_consecutive_skips=2),
        checks=original.checks,
        output_transform=None,
    )
    bare = Trainer(step, trainer.accelerator, trainer.state.seed, trainer.optimizer, trainer.loss_fn)
    attach_checks(bare)
    # The loss is meant to diverge, so no incident is traced or recorded.
    SkipGuard(bare).log.limit = 0
    return bare


@contextmanager
def _restored_afterwards(step: TrainingStep) -> Iterator[None]:
    backend, loss_fn = step.backend, step.objective.loss_fn
    parts = [ModelPart(backend), LossPart(step.parameters), *optimizer_parts(step.optimizers)]
    before = InMemory(parts, backend.device, {"engine": {"iteration": backend.iteration}})
    # A checkpoint leaves alone the counts that it does not hold, but those that the test adds must go.
    counts = [counts_of(optimizer) for optimizer in step.optimizers.plain]
    loss = loss_fn if isinstance(loss_fn, nn.Module) else nn.Identity()
    buffers = [(table, table.copy()) for table in (backend.info.buffer_table, Buffers(loss.named_modules()))]
    gradients = [(parameter, parameter.grad) for parameter in step.side_effects.parameters_of_the_loss()]
    modes = [(module, module.training) for module in backend.info.modules.values()]

    def undo() -> None:
        before.restore()
        for put_back in counts:
            put_back()
        step.parameters.clear_gradients()
        for buffer_table, copies in buffers:
            buffer_table.restore(copies, backend.device)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, training in modes:
            module.training = training

    try:
        yield
    except BaseException as error:
        # Undoing needs all ranks, and the others may be in the middle of an update.
        if comm.world.size > 1:
            error.add_note("find_lr could not put the weights and the optimizers back. Start the script again.")
        else:
            undo()
        raise
    undo()

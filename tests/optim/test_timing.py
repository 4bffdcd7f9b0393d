"""Schedules per update, per epoch, on a plateau, and timm's, each beside the loop that its own docs show."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from disttrain import (
    CheckpointError,
    ConfigurationError,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
    on_plateau,
    per_epoch,
)
from disttrain.handlers import Checkpoint
from disttrain.metrics import Loss
from tests.features import matrices_and_the_rest
from tests.layouts import CPU, DDP, FSDP, THREE_RANKS, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, record, sgd, update_error, warns, weights_of, windows_of
from tests.third_party import timm

LOSS, EPOCHS, DATA, HELD_OUT = nn.CrossEntropyLoss(), 6, ragged_data(), ragged_data(20, seed=5)


def of_timm(name, *args, **settings):
    return getattr(timm("scheduler"), name)(*args, **settings)


class PerEpoch:
    def build(self, optimizer):
        return lr_scheduler.MultiStepLR(optimizer, [1, 4], 0.5)

    def argument(self, optimizer, score):
        return per_epoch(self.build(optimizer))

    def after_update(self, scheduler, updates):
        pass

    def after_epoch(self, scheduler, epochs, score):
        scheduler.step()


class FunctionOfTheEpochs(PerEpoch):
    def build(self, optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    def argument(self, optimizer, score):
        return per_epoch(lr_scheduler.CosineAnnealingLR)


class OnAPlateau(PerEpoch):
    def build(self, optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.05)

    def argument(self, optimizer, score):
        return on_plateau(self.build(optimizer), score)

    def after_epoch(self, scheduler, epochs, score):
        scheduler.step(score)


class WarmUpAndPlateau(OnAPlateau):
    def build(self, optimizer):
        return lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4), super().build(optimizer)

    def argument(self, optimizer, score):
        warm_up, plateau = self.build(optimizer)
        return [warm_up, on_plateau(plateau, score)]

    def after_update(self, scheduler, updates):
        scheduler[0].step()

    def after_epoch(self, scheduler, epochs, score):
        scheduler[1].step(score)


class TimmPerEpoch:
    def build(self, optimizer):
        return of_timm("CosineLRScheduler", optimizer, EPOCHS, warmup_t=2, warmup_lr_init=0.01)

    def argument(self, optimizer, score):
        return self.build(optimizer)

    def after_update(self, scheduler, updates):
        scheduler.step_update(num_updates=updates)

    def after_epoch(self, scheduler, epochs, score):
        scheduler.step(epochs, score)


class TimmPerUpdate(TimmPerEpoch):
    def build(self, optimizer, total=3 * EPOCHS):
        return of_timm("PolyLRScheduler", optimizer, total, warmup_t=4, warmup_lr_init=0.01, t_in_epochs=False)

    def argument(self, optimizer, score):
        return self.build


class TimmOnAPlateau(TimmPerEpoch):
    def build(self, optimizer):
        return of_timm("PlateauLRScheduler", optimizer, decay_rate=0.5, patience_t=2, threshold=0.05, mode="min")

    def argument(self, optimizer, score):
        return on_plateau(self.build(optimizer), score)


KINDS = [PerEpoch, FunctionOfTheEpochs, OnAPlateau, WarmUpAndPlateau, TimmPerEpoch, TimmPerUpdate, TimmOnAPlateau]


def in_plain_torch(kind):
    model, rates = Net().double(), []
    optimizer = sgd(model)
    scheduler = kind.build(optimizer)
    for epoch in range(1, EPOCHS + 1):
        for x, y in windows_of(*DATA, 24):
            optimizer.zero_grad()
            LOSS(model(x.double()), y).backward()
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            kind.after_update(scheduler, len(rates))
        kind.after_epoch(scheduler, epoch, LOSS(model(HELD_OUT[0].double()), HELD_OUT[1]).item())
    assert len(set(rates)) > 1
    return rates, model.state_dict()


class Stop(Exception):
    pass


def train(kind, folder, event=Events.EPOCH_COMPLETED, stop_at=None):
    model = Net()
    optimizer, evaluator = sgd(model), create_supervised_evaluator(model, {"loss": Loss(LOSS)})
    scheduler = kind.argument(optimizer, lambda _: evaluator.state.metrics["loss"])
    trainer = create_supervised_trainer(model, optimizer, LOSS, global_batch_size=24, lr_scheduler=scheduler)
    Checkpoint(folder).attach(trainer, event)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader_of(*HELD_OUT, 4)))
    rates = record(trainer, "learning_rates")

    @trainer.on(Events.ITERATION_STARTED)
    def stop():
        if trainer.state.iteration == stop_at:
            raise Stop

    with suppress(Stop):
        trainer.run(loader_of(*DATA, 4), max_epochs=EPOCHS)
    return [rate for (rate,) in rates], weights_of(trainer)


@on_ranks([CPU, DDP, FSDP, ZERO2, ZERO3, *THREE_RANKS[:2], THREE_RANKS[4]], kind=KINDS)
def test_the_rates_are_the_plain_loops_also_across_resumes(ranks, kind):
    """The runs stop within an epoch, after an epoch's last update, and at an epoch's end."""
    expected_rates, expected = in_plain_torch(kind())
    with warns():
        first, _ = train(kind(), ranks.tmp, Events.ITERATION_COMPLETED, stop_at=5)
        second, _ = train(kind(), ranks.tmp, Events.ITERATION_COMPLETED, stop_at=7)
        third, _ = train(kind(), ranks.tmp, Events.EPOCH_COMPLETED, stop_at=10)
        rest, weights = train(kind(), ranks.tmp)
    assert first + second + third + rest == pytest.approx(expected_rates)
    assert update_error(Net().state_dict(), weights, expected) < 1e-5


@on_ranks([DDP])
def test_rank_0_decides_a_plateau_and_none_is_no_score(ranks):
    model = Net()
    optimizer, scores = sgd(model), iter([1.0, None, 2.0 if ranks.rank == 0 else 0.5, 0.1])
    plateau = on_plateau(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), lambda _: next(scores))
    trainer = create_supervised_trainer(model, optimizer, LOSS, lr_scheduler=plateau)
    rates = record(trainer, "learning_rates")
    trainer.run(loader_of(*ragged_data(4)), max_epochs=4)
    assert rates == [[0.5], [0.5], [0.5], [pytest.approx(0.05)]]


def test_one_function_schedules_each_optimizer_and_a_total_in_epochs_follows_max_iters():
    model, totals = Net(), []

    def linear(optimizer, total):
        totals.append(total)
        return lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)

    optimizers = [
        torch.optim.SGD(part, lr=lr) for part, lr in zip(matrices_and_the_rest(model), (0.3, 0.6), strict=True)
    ]
    trainer = create_supervised_trainer(model, optimizers, LOSS, lr_scheduler=per_epoch(linear))
    rates = record(trainer, "learning_rates")
    trainer.run(loader_of(*ragged_data(4)), max_iters=5)
    assert totals == [3, 3]
    assert rates == [pytest.approx([0.1 * n, 0.2 * n]) for n in (3, 3, 2, 2, 1)]


def test_a_resume_with_another_schedule_stops(tmp_path):
    class PerUpdate(PerEpoch):
        def argument(self, optimizer, score):
            return self.build(optimizer)

    class MorePatient(OnAPlateau):
        def build(self, optimizer):
            return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3, threshold=0.05)

    train(PerEpoch(), tmp_path / "a", stop_at=4)
    with pytest.raises(CheckpointError, match="MultiStepLR per epoch, but this trainer has MultiStepLR per update"):
        train(PerUpdate(), tmp_path / "a")
    train(OnAPlateau(), tmp_path / "b", stop_at=4)
    with pytest.raises(CheckpointError, match="patience is 1 there and 3 here"):
        train(MorePatient(), tmp_path / "b", stop_at=5)


def step_lr(optimizer, _=None):
    return lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda a, b: lr_scheduler.ReduceLROnPlateau(a), r"needs a metric. Pass disttrain.on_plateau"),
        (lambda a, b: per_epoch(of_timm("PlateauLRScheduler", a)), "needs a metric"),
        (lambda a, b: on_plateau(step_lr(a), len), "takes a ReduceLROnPlateau"),
        (lambda a, b: on_plateau(lr_scheduler.ReduceLROnPlateau(a), "loss"), "must be a function"),
        (lambda a, b: on_plateau(lr_scheduler.ReduceLROnPlateau(a), lambda _: "high"), "take the score for on_plateau"),
        (lambda a, b: on_plateau(lr_scheduler.ReduceLROnPlateau(a), len, Events.LOSS_COMPUTED), "on all ranks alike"),
        (lambda a, b: per_epoch(per_epoch(step_lr)), "takes one scheduler"),
        (lambda a, b: per_epoch(of_timm("StepLRScheduler", a, 1, t_in_epochs=False)), "counts updates, but is to step"),
        (lambda a, b: lambda optimizer, total: of_timm("CosineLRScheduler", optimizer, total), "counts epochs, but"),
        (lambda a, b: [step_lr, step_lr, step_lr], "2 optimizers, but lr_scheduler has 3"),
        (lambda a, b: [step_lr(a), step_lr(sgd(Net()))], "belongs to another optimizer"),
    ],
)
def test_mistakes_are_named(schedule, message):
    model = Net()
    optimizers = [torch.optim.SGD(part, lr=0.1) for part in matrices_and_the_rest(model)]
    with pytest.raises(ConfigurationError, match=message):
        trainer = create_supervised_trainer(model, optimizers, LOSS, lr_scheduler=schedule(*optimizers))
        trainer.run(loader_of(*ragged_data(4)))

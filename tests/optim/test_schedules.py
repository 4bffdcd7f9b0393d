"""A schedule fits each run, and a resume under another one is noticed."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

from disttrain import CheckpointError, DisttrainWarning, Events, create_supervised_trainer
from disttrain.handlers import Checkpoint
from tests.layouts import FSDP1, MAIN, ZERO3
from tests.ranks import on_ranks
from tests.resuming import Crash, assert_same_tensors, edit_state
from tests.support import (
    Net,
    Toy,
    loader_of,
    ragged_data,
    record,
    reference_run,
    sgd,
    toy_batches,
    update_error,
    weights_of,
    windows_of,
)

pytestmark = [pytest.mark.per_backend, pytest.mark.filterwarnings("error::disttrain.DisttrainWarning")]
DATA = toy_batches([1], [2], [3], [4])


def cosine(optimizer, total):
    return schedulers.CosineAnnealingLR(optimizer, total)


def one_cycle(optimizer, total):
    return schedulers.OneCycleLR(optimizer, optimizer.param_groups[0]["lr"], total)


def transformers_linear(optimizer, total):
    from transformers import get_linear_schedule_with_warmup

    return get_linear_schedule_with_warmup(optimizer, 2, total)


def sequential(optimizer, total):
    warm_up = schedulers.LinearLR(optimizer, 0.1, total_iters=total // 4)
    return schedulers.SequentialLR(optimizer, [warm_up, cosine(optimizer, total - total // 4)], [total // 4])


def exponential(optimizer, total):
    return schedulers.ExponentialLR(optimizer, 0.9)


FACTORIES = [cosine, one_cycle, transformers_linear, sequential, exponential]


def plain_settings(factory, total, lr=0.1):
    """Each update's rate and momentum in plain PyTorch."""
    optimizer = sgd(Toy(), lr, momentum=0.5)
    scheduler, (group,), settings = factory(optimizer, total), optimizer.param_groups, []
    for _ in range(total):
        settings.append({"lr": group["lr"], "momentum": group["momentum"]})
        optimizer.step()
        scheduler.step()
    return settings


def plain_rates(factory, total, lr=0.1):
    return [settings["lr"] for settings in plain_settings(factory, total, lr)]


def build(factory, folder=None, lr=0.1, instance_for=None, **options):
    """A trainer, and the list of the rates that it uses."""
    model = Toy()
    optimizer = sgd(model, lr, momentum=0.5)
    given = factory(optimizer, instance_for) if instance_for else factory
    trainer = create_supervised_trainer(model, optimizer, lambda out, y: out.mean(), lr_scheduler=given, **options)
    if folder:
        Checkpoint(folder).attach(trainer)
    rates = []
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: rates.append(trainer.state.learning_rates[0]))
    return trainer, rates


def as_released(folder):
    """Remove what the first release did not store."""
    edit_state(folder, lambda state: [state["scheduler"].pop(key, None) for key in ("steps", "total", "first")])


def halve_in_update_2(trainer):
    @trainer.on(Events.ITERATION_COMPLETED(once=2))
    def halve():
        trainer.optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("factory", FACTORIES)
def test_each_new_run_starts_from_the_first_rate(factory):
    trainer, rates = build(factory)
    trainer.run(DATA, max_epochs=2)
    trainer.run(DATA, max_epochs=2)
    assert rates == plain_rates(factory, 8) * 2
    second = create_supervised_trainer(trainer.model, trainer.optimizer, trainer.loss_fn, lr_scheduler=factory)
    rates = record(second, "learning_rates")
    second.run(DATA, max_epochs=3)
    assert rates == [[rate] for rate in plain_rates(factory, 12)]


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_rate_set_between_runs_is_the_new_first_rate(factory):
    trainer, rates = build(factory)
    trainer.run(DATA, max_epochs=2)
    trainer.optimizer.param_groups[0]["lr"] = 0.02
    trainer.run(DATA, max_epochs=2)
    assert rates[8:] == plain_rates(factory, 8, lr=0.02)


def test_a_rate_that_is_a_tensor_stays_that_tensor():
    trainer, rates = build(cosine, lr=(lr := torch.tensor(0.1)))
    for max_epochs in (1, 1, 2):
        trainer.run(DATA, max_epochs=max_epochs)
    assert rates == pytest.approx(plain_rates(cosine, 4) * 2 + plain_rates(cosine, 8)[4:], rel=1e-5)
    assert trainer.optimizer.param_groups[0]["lr"] is lr


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize("way", ["run again", "resume", "resume a released checkpoint"])
def test_a_higher_limit_gives_the_schedule_of_the_new_total(tmp_path, capsys, factory, way):
    trainer, rates = build(factory, tmp_path)
    trainer.run(DATA, max_epochs=2)
    if "released" in way:
        as_released(tmp_path)
    if "resume" in way:
        trainer, rates = build(factory, tmp_path)
    trainer.run(DATA, max_epochs=4)
    assert rates[-8:] == plain_rates(factory, 16)[8:]
    assert factory is exponential or "now has 16 updates, and from update 9 on" in capsys.readouterr().out


@on_ranks([*MAIN, FSDP1, ZERO3], factory=[one_cycle, sequential])
def test_a_finished_run_resumed_for_longer_is_exact(ranks, factory):
    warnings.simplefilter("error", DisttrainWarning)
    x, y = ragged_data(48)
    planned, optimizers = plain_settings(factory, 8) + plain_settings(factory, 16)[8:], []

    def make_optimizer(model):
        optimizers.append(sgd(model, 0.1, momentum=0.5))
        return optimizers[-1]

    def plan(model, number):
        optimizers[0].param_groups[0].update(planned[number - 1])

    updates = reference_run(Net(), make_optimizer, nn.CrossEntropyLoss(), windows_of(x, y, 12, 4), before_update=plan)
    for max_epochs in (2, 4):
        model = Net()
        trainer = create_supervised_trainer(
            model, make_optimizer(model), nn.CrossEntropyLoss(), global_batch_size=12, lr_scheduler=factory
        )
        Checkpoint(ranks.tmp).attach(trainer, Events.COMPLETED)
        trainer.run(loader_of(x, y, 6), max_epochs=max_epochs)
    assert update_error(updates[7].weights, weights_of(trainer), updates[-1].weights) < 1e-5


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize("crash_at", [5, 9])
def test_a_total_that_changes_during_the_run_is_followed_and_resumes(tmp_path, factory, crash_at):
    def train(folder, crash_at=None):
        trainer, rates = build(factory, folder)

        @trainer.on(Events.EPOCH_STARTED(after=1))
        def prolong():
            trainer.state.max_epochs = 4

        @trainer.on(Events.ITERATION_STARTED)
        def crash():
            if trainer.state.iteration == crash_at:
                raise Crash

        trainer.run(DATA, max_epochs=3)
        return weights_of(trainer), rates

    expected, rates = train(None)
    assert rates == plain_rates(factory, 12)[:4] + plain_rates(factory, 16)[4:]
    with pytest.raises(Crash):
        train(tmp_path, crash_at)
    assert_same_tensors(train(tmp_path)[0], expected)


@on_ranks(MAIN)
def test_a_data_set_that_grows_is_followed_and_resumes(ranks):
    warnings.simplefilter("error", DisttrainWarning)

    def train(folder, resume=True):
        trainer, rates = build(cosine, global_batch_size=2)
        samples = [(torch.tensor([float(n)]), 0.0) for n in range(8)]
        data = samples[: 4 if resume is True or "00000002" in resume.name else 8]
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: data.extend(samples[4:]))
        Checkpoint(ranks.tmp / folder, None, resume).attach(trainer, Events.ITERATION_COMPLETED(once=[2, 3]))
        trainer.run(DataLoader(data), max_epochs=3)
        return weights_of(trainer), rates

    expected, rates = train("unbroken")
    assert rates == plain_rates(cosine, 6)[:2] + plain_rates(cosine, 10)[2:]
    for name in ("update-00000002-epoch-0001", "update-00000003-epoch-0002"):
        assert_same_tensors(train(name, ranks.tmp / "unbroken" / name)[0], expected)


def test_skipped_updates_do_not_advance_a_rebuilt_schedule(tmp_path):
    data = toy_batches([1], [math.nan], [3], [4])
    build(cosine, tmp_path)[0].run(data, max_epochs=1)
    trainer, rates = build(cosine, tmp_path)
    with warnings.catch_warnings(action="ignore"):
        trainer.run(data, max_epochs=2)
    assert rates == plain_rates(cosine, 8)[3:6]


@pytest.mark.parametrize("released", [False, True])
def test_a_handler_s_change_of_the_rate_is_kept_without_a_warning(tmp_path, released):
    trainer, _ = build(exponential, tmp_path)
    halve_in_update_2(trainer)
    trainer.run(DATA)
    if released:
        as_released(tmp_path)
    trainer, rates = build(exponential, tmp_path)
    trainer.run(DATA, max_epochs=2)
    assert rates == [rate / 2 for rate in plain_rates(exponential, 8)[4:]]
    assert trainer.lr_scheduler.state_dict()["_last_lr"] == trainer.lr_scheduler.get_last_lr()


def test_a_handler_s_factor_carries_over_to_the_new_total():
    trainer, rates = build(cosine)
    halve_in_update_2(trainer)
    with trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), trainer.terminate):
        trainer.run(DATA, max_epochs=2)
    trainer.run(DATA, max_epochs=4)
    assert rates[3:] == pytest.approx([rate / 2 for rate in plain_rates(cosine, 16)[3:]])


OTHER_SCHEDULES = {
    "T_max is 8 there and 16 here": (cosine, cosine),
    "total_steps is 8 there and 2 here": (one_cycle, lambda o, n: schedulers.OneCycleLR(o, 0.1, 2)),
    r"_milestones\[0\] is 2 there and 4 here": (sequential, sequential),
    "the learning rate is 0.066": (transformers_linear, transformers_linear),
    "milestones differs": (lambda o, n: schedulers.MultiStepLR(o, [n]),) * 2,
    "gamma is 0.9 there and 0.8 here": (exponential, lambda o, n: schedulers.ExponentialLR(o, 0.8)),
}


@pytest.mark.parametrize("message", OTHER_SCHEDULES)
def test_a_scheduler_with_other_arguments_stops(tmp_path, message):
    first, second = OTHER_SCHEDULES[message]
    build(first, tmp_path, instance_for=8)[0].run(DATA)
    trainer, rates = build(second, tmp_path, instance_for=16)
    with pytest.raises(CheckpointError, match=f"another schedule: .*({message})"):
        trainer.run(DATA, max_epochs=2)
    assert rates == []
    # Unchanged, it is quiet.
    trainer, rates = build(first, tmp_path, instance_for=8)
    trainer.run(DATA, max_epochs=2)
    assert rates == plain_rates(first, 8)[4:]


def test_the_stored_first_rate_wins_if_the_check_is_skipped(tmp_path):
    build(cosine, tmp_path)[0].run(DATA)
    trainer, rates = build(cosine, tmp_path, lr=0.001, skip_checks=["schedule"])
    trainer.run(DATA, max_epochs=2)
    assert rates == plain_rates(cosine, 8)[4:]


@pytest.mark.parametrize("factory", [cosine, transformers_linear])
def test_a_second_run_on_a_scheduler_that_has_ended_warns(factory):
    trainer, _ = build(factory, instance_for=4)
    trainer.run(DATA)
    with pytest.raises(DisttrainWarning, match="starts at a learning rate of 0"):
        trainer.run(DATA)

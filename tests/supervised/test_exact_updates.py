"""Losses, clipping and optimizers: each update equals plain float64 PyTorch with one large batch."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

from disttrain import ConfigurationError, Events, create_supervised_trainer
from disttrain.guards import guard_of
from tests.exactness import ALL, WINDOW, check_against_reference
from tests.ranks import on_ranks
from tests.support import (
    CLASSES,
    Net,
    Toy,
    loader_of,
    ragged_data,
    record,
    reference_run,
    sgd,
    toy_batches,
    toy_trainer,
    update_error,
    weights_of,
    windows_of,
)

pytestmark = pytest.mark.per_backend


def adamw_with_groups(model):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    return torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.02}], lr=0.05)


def linear_decay(optimizer, total_updates):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_updates)


@pytest.mark.contract
@on_ranks(ALL)
def test_unclipped_sgd_on_ragged_targets(ranks):
    check_against_reference(Net())


@pytest.mark.contract
@on_ranks(ALL, norm_type=[2, 1, 1.5, math.inf])
def test_clipping_by_norm(ranks, norm_type):
    trainer = check_against_reference(Net(), max_grad_norm=0.05 if norm_type > 2 else 0.15, norm_type=norm_type)
    assert trainer.state.clipped


@on_ranks(ALL)
def test_clipping_by_value(ranks):
    check_against_reference(Net(), max_grad_value=0.02)


@pytest.mark.contract
@on_ranks(ALL)
def test_adamw_with_groups_and_a_scheduler(ranks):
    check_against_reference(Net(), make_optimizer=adamw_with_groups, lr_scheduler=linear_decay, max_grad_norm=0.3)


def masked_mean(y_pred, y):
    """Gives a NaN gradient, not only a NaN loss, on a batch without targets."""
    losses = nn.functional.cross_entropy(y_pred, y.clamp(min=0), reduction="none")
    return (losses * (y >= 0)).sum() / (y >= 0).sum()


def class_weights():
    return nn.CrossEntropyLoss(weight=torch.linspace(0.1, 3, CLASSES), label_smoothing=0.1)


def summed():
    return nn.CrossEntropyLoss(reduction="sum")


def functional_sum():
    return functools.partial(nn.functional.cross_entropy, reduction="sum")


@on_ranks(ALL, make_loss=[class_weights, summed, functional_sum])
def test_losses_of_torch(ranks, make_loss):
    rate = 0.5 if make_loss is class_weights else 0.01
    check_against_reference(Net(), loss_fn=make_loss(), make_optimizer=lambda model: sgd(model, rate))


@on_ranks(ALL)
def test_count_fn(ranks):
    def loss_fn(y_pred, y):
        return masked_mean(y_pred, y.masked_fill(y == 0, -1))

    check_against_reference(Net(), loss_fn=loss_fn, extra={"count_fn": lambda y: (y > 0).sum()})


@pytest.mark.contract
@on_ranks(ALL)
def test_named_terms_are_global_means(ranks):
    def loss_fn(y_pred, y):
        size = (y_pred.square().mean(1) * (y >= 0)).sum() / (y >= 0).sum()
        return {
            "loss": masked_mean(y_pred, y) + 0.3 * size,
            "size": size,
            "targets": (y * (y >= 0)).sum() / (y >= 0).sum(),
        }

    trainer = check_against_reference(Net(), loss_fn=loss_fn)
    last = ragged_data()[1][48:]
    assert list(trainer.state.loss_terms) == ["size", "targets"]
    assert trainer.state.loss_terms["targets"] == pytest.approx(last[last >= 0].double().mean().item())


@on_ranks(ALL)
def test_terms_that_only_some_ranks_report(ranks):
    model = Net()

    def loss_fn(y_pred, y):
        return {"loss": y_pred.mean(), **{f"{n}-of-{int(y[0, 0])}": y[0, 0] + n for n in range(10)}}

    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=12)
    x, _ = ragged_data(12)
    state = trainer.run(loader_of(x, (torch.arange(12) % 3).view(12, 1).float(), batch_size=1))
    assert state.loss_terms == pytest.approx({f"{n}-of-{k}": k + n for n in range(10) for k in range(3)})


@pytest.mark.contract
@on_ranks(ALL, loss_fn=[masked_mean, nn.functional.cross_entropy])
def test_batches_and_windows_without_targets(ranks, loss_fn):
    x, y = ragged_data()
    y[2:8] = y[24:48] = -100
    trainer = check_against_reference(Net(), (x, y), adamw_with_groups, loss_fn, lr_scheduler=linear_decay)
    assert trainer.state.skipped_updates == 2 and not guard_of(trainer).incidents


@pytest.mark.contract
@on_ranks(ALL)
def test_fewer_batches_than_ranks(ranks):
    check_against_reference(Net(), ragged_data(1))


@pytest.mark.contract
@on_ranks(ALL)
def test_a_filler_adds_nothing_to_a_summed_loss(ranks):
    check_against_reference(Net(), ragged_data(1), loss_fn=summed(), make_optimizer=lambda model: sgd(model, 0.1))


class Tempered(Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return super().forward(x) / self.temperature


@pytest.mark.contract
@on_ranks(ALL)
def test_a_scalar_parameter(ranks):
    check_against_reference(Tempered(), make_optimizer=lambda model: sgd(model, 0.1))


@on_ranks(ALL)
def test_optimizer_state_from_before_the_trainer_is_kept(ranks):
    x, y = ragged_data(48)
    model, loss_fn = Net(), nn.CrossEntropyLoss()
    start = copy.deepcopy(model.state_dict())
    expected = reference_run(model, adamw_with_groups, loss_fn, windows_of(x, y, WINDOW))
    optimizer = adamw_with_groups(model)
    loss_fn(model(x[:WINDOW]), y[:WINDOW]).backward()
    optimizer.step()
    trainer = create_supervised_trainer(model, optimizer, loss_fn, global_batch_size=WINDOW)
    trainer.run(loader_of(x[WINDOW:], y[WINDOW:]))
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


@on_ranks(ALL)
def test_adagrad_whose_state_exists_from_the_start(ranks):
    check_against_reference(
        Net(), make_optimizer=lambda m: torch.optim.Adagrad(m.parameters(), 0.1, initial_accumulator_value=0.1)
    )


@on_ranks(ALL, new_optimizer=[False, True])
def test_a_second_trainer_goes_on_with_the_same_model(ranks, new_optimizer):
    x, y = ragged_data()
    model, loss_fn = Net(), nn.CrossEntropyLoss()
    start = copy.deepcopy(model.state_dict())
    expected = reference_run(model, sgd, loss_fn, windows_of(x, y, WINDOW, epochs=2))
    optimizer = sgd(model)
    for _ in range(2):
        optimizer = sgd(model) if new_optimizer else optimizer
        trainer = create_supervised_trainer(model, optimizer, loss_fn, global_batch_size=WINDOW)
        trainer.run(loader_of(x, y))
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


@on_ranks(ALL)
def test_trainers_that_were_created_together_take_turns(ranks):
    model = Toy()
    slow, fast = (create_supervised_trainer(model, sgd(model, lr), lambda y_pred, y: y_pred.mean()) for lr in (1, 10))
    fast.run(toy_batches([1]))
    if ranks.layout.is_zero:
        with pytest.raises(ConfigurationError, match="cannot go back"):
            slow.run(toy_batches([1]))
    else:
        slow.run(toy_batches([1]))
        assert slow.weights.full("w").item() == pytest.approx(-11)


@on_ranks(ALL)
def test_a_layer_replaced_after_the_trainer_was_created_is_an_error(ranks):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    model.head = nn.Linear(7, CLASSES)
    with pytest.raises(ConfigurationError, match="layers or wrapper changed"):
        trainer.run(loader_of(*ragged_data()))


def window_of(ranks, batches):
    return {"gradient_accumulation_steps": math.ceil(batches / ranks.size)}


@on_ranks(ALL)
def test_toy_batches_count_by_their_size(ranks):
    trainer = toy_trainer(**window_of(ranks, 2))
    trainer.run(toy_batches([4], [0, 0, 0]))
    assert trainer.weights.full("w").item() == pytest.approx(-1)


@on_ranks(ALL)
def test_toy_short_window_is_a_whole_update(ranks):
    trainer = toy_trainer(**window_of(ranks, 4))
    state = trainer.run(toy_batches(*[[1]] * (7 if ranks.size == 3 else 5)))
    assert state.iteration == 2 and trainer.weights.full("w").item() == pytest.approx(-2)


@pytest.mark.contract
@on_ranks(ALL)
def test_toy_is_never_clipped_unasked(ranks):
    trainer = toy_trainer(**window_of(ranks, 4))
    state = trainer.run(toy_batches([1], [2], [3], [6]))
    assert (state.grad_norm, trainer.weights.full("w").item()) == pytest.approx((3, -3))


@on_ranks(ALL)
def test_toy_clipping_over_shards(ranks):
    trainer, after = toy_trainer(2, max_grad_norm=1), []
    trainer.add_event_handler(Events.GRADIENTS_CLIPPED, lambda: after.append(trainer.gradients.total_norm()))
    state = trainer.run(toy_batches([[3, 4]]))
    assert (state.grad_norm, *after) == pytest.approx((5, 1))
    assert trainer.weights.full("w").tolist() == pytest.approx([-0.6, -0.8])


@on_ranks(ALL)
def test_toy_linear_decay_steps_once_per_update(ranks):
    trainer = toy_trainer(global_batch_size=12, lr_scheduler=linear_decay)
    rates = record(trainer, "learning_rates")
    trainer.run(toy_batches(*[[1]] * 48))
    assert rates == [[1], [0.75], [0.5], [0.25]] and trainer.weights.full("w").item() == pytest.approx(-2.5)


def test_clipping_a_large_tensor_on_cpu_does_not_drift():
    size = 2**23
    trainer = toy_trainer(size, max_grad_norm=1)
    state = trainer.run([(torch.full((1, size), 0.1), torch.zeros(1))])
    assert state.grad_norm == pytest.approx(0.1 * math.sqrt(size), rel=1e-5)
    assert trainer.weights.full("w").double().norm().item() == pytest.approx(1, rel=1e-5)

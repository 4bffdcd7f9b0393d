"""bf16 and fp16 take effect, and handlers never see a scaled gradient."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from disttrain import Events, NonFiniteError, create_supervised_evaluator, create_supervised_trainer
from disttrain.guards import guard_of
from disttrain.metrics import Loss
from tests.exactness import WINDOW, note_error
from tests.layouts import BF16, DEVICES_LOW_PRECISION, FP16
from tests.ranks import on_ranks
from tests.support import (
    TOKENS,
    Net,
    distance,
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
from tests.verifying import precision

pytestmark = pytest.mark.per_backend

LOW = BF16 + FP16 + DEVICES_LOW_PRECISION
SCALED = [layout for layout in LOW if layout.precision == "fp16"]
# About four roundings of each format: 2**-8 for bf16 and 2**-11 for fp16.
TOLERANCE = {"bf16": 2e-2, "fp16": 3e-3}


def with_scale(trainer, scale=1024.0):
    trainer.backend.loss_scale.load(scale, 0)
    return trainer


@pytest.mark.contract
@on_ranks(LOW, max_grad_norm=[None, 0.15])
def test_low_precision_takes_effect_and_stays_close(ranks, max_grad_norm):
    x, y = ragged_data()
    model, loss_fn, precision = Net(), nn.CrossEntropyLoss(), ranks.layout.precision
    start, computed_in = copy.deepcopy(model.state_dict()), set()
    expected = reference_run(model, sgd, loss_fn, windows_of(x, y, WINDOW, 2), max_grad_norm=max_grad_norm)
    model.head.register_forward_hook(lambda module, args, output: computed_in.add(output.dtype))
    trainer = create_supervised_trainer(
        model, sgd(model), loss_fn, global_batch_size=WINDOW, max_grad_norm=max_grad_norm
    )
    assert distance(weights_of(trainer), start) == 0
    seen, gradients = record(with_scale(trainer), "loss", "grad_norm"), []
    trainer.add_event_handler(
        Events.GRADIENTS_COMPUTED, lambda: gradients.append(trainer.gradients.full("head.weight"))
    )
    trainer.run(loader_of(x, y), max_epochs=2)

    tolerance = TOLERANCE[precision]
    assert computed_in == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert f", {precision}, " in ranks.stdout.getvalue() or ranks.rank
    assert seen == [pytest.approx((update.loss, update.grad_norm), rel=tolerance) for update in expected]
    first = expected[0].gradients["head.weight"]
    assert (gradients[0].cpu() - first).norm() < tolerance * first.norm()
    error = update_error(start, weights_of(trainer), expected[-1].weights)
    assert 1e-5 < error < tolerance
    note_error(precision, error)
    assert all(tensor.dtype == torch.float32 for tensor in trainer.full_state_dict().values())


@on_ranks(LOW)
def test_an_unused_parameter_under_accumulation(ranks):
    model = Net()
    model.spare = nn.Parameter(torch.ones(3))
    optimizer = sgd(model, weight_decay=0.1)
    trainer = with_scale(create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=WINDOW))
    assert trainer.run(loader_of(*ragged_data())).skipped_updates == 0
    assert trainer.weights.full("spare").tolist() == [1, 1, 1]


@on_ranks(LOW)
def test_batchnorm_trains_and_evaluates(ranks):
    model, loss_fn = nn.Sequential(nn.BatchNorm1d(TOKENS), Net()), nn.CrossEntropyLoss()
    trainer = with_scale(create_supervised_trainer(model, sgd(model, 0.2), loss_fn))
    evaluator, loader = create_supervised_evaluator(model, {"loss": Loss(loss_fn)}), loader_of(*ragged_data(), 13)
    before = evaluator.run(loader).metrics["loss"]
    trainer.run(loader, max_epochs=3)
    assert evaluator.run(loader).metrics["loss"] < before - 0.02


@on_ranks(SCALED)
def test_toy_clipping_under_a_loss_scale(ranks):
    trainer, norms = with_scale(toy_trainer(2, max_grad_norm=1)), []
    trainer.add_event_handler(
        Events.GRADIENTS_COMPUTED | Events.GRADIENTS_CLIPPED, lambda: norms.append(trainer.gradients.total_norm())
    )
    state = trainer.run(toy_batches([[3, 4]]))
    assert trainer.backend.loss_scale.state() == (1024, 1)
    assert (state.grad_norm, *norms) == pytest.approx((5, 5, 1), rel=1e-3)
    assert trainer.weights.full("w").tolist() == pytest.approx([-0.6, -0.8], rel=1e-3)


@on_ranks(SCALED)
def test_edits_are_in_unscaled_units(ranks):
    trainer = with_scale(toy_trainer(2, max_grad_value=3.5))
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: trainer.gradients.apply_(lambda g: g - 1))
    trainer.run(toy_batches([[3, 6]]))
    assert trainer.weights.full("w").tolist() == [-2, -3.5]


def linear_trainer(**kwargs):
    """Like the toy, but through a matrix product, which autocast runs in low precision."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return create_supervised_trainer(model, sgd(model, 1.0), lambda y_pred, y: y_pred.mean(), **kwargs)


@pytest.mark.contract
@on_ranks(SCALED)
def test_an_overflow_on_one_rank_skips_optimizer_and_scheduler_on_all(ranks):
    scheduler = lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)  # noqa: E731
    trainer = with_scale(linear_trainer(lr_scheduler=scheduler, on_nonfinite="raise"))
    reasons, calm = record(trainer, "skip_reason"), [[1]] * ranks.size
    state = trainer.run(toy_batches(*calm, *calm[1:], [1000], *calm))
    assert reasons == [None, "overflow", None] and state.skipped_updates == 1
    assert trainer.lr_scheduler.last_epoch == 2 and trainer.weights.full("weight").item() == -1.5
    assert trainer.backend.loss_scale.state()[0] <= 1024 and not guard_of(trainer).incidents


@on_ranks(SCALED)
def test_the_search_for_a_scale_does_not_stop_the_run(ranks):
    trainer = with_scale(linear_trainer(max_consecutive_skips=2), 2.0**24)
    state = trainer.run(toy_batches(*[[1]] * ranks.size), max_epochs=14)
    assert 8 <= state.skipped_updates <= 11 and trainer.backend.loss_scale.state()[0] == 2**15
    assert trainer.weights.full("weight").item() == state.skipped_updates - 14


def test_one_process_searches_for_a_scale_without_a_launcher():
    with precision("fp16"):
        test_the_search_for_a_scale_does_not_stop_the_run.body(SimpleNamespace(size=1))


@on_ranks(SCALED)
def test_gradients_that_no_scale_makes_finite_stop_the_run(ranks):
    trainer = with_scale(linear_trainer(max_consecutive_skips=2), 4.0)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: trainer.gradients.scale_(math.inf))
    with pytest.raises(NonFiniteError, match="2 updates in a row"):
        trainer.run(toy_batches([1]), max_epochs=10)


@on_ranks(BF16)
def test_small_updates_add_up_in_the_master_weights(ranks):
    trainer = toy_trainer(lr=1e-4)
    trainer.weights.set("w", torch.ones(1))
    trainer.run(toy_batches([1]), max_epochs=100)
    assert trainer.weights.full("w").item() == pytest.approx(0.99, abs=1e-4)

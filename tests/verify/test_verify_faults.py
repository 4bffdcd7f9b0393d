"""Faults of ordinary scripts, planted with the trainer's own checks switched off: verify must name each."""

import json
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from disttrain import DisttrainWarning, Events, create_supervised_trainer
from disttrain.runtime import comm
from disttrain.verify.record import Request
from disttrain.verify.verdict import as_json, as_text
from tests.layouts import DDP, FSDP, ZERO2, ZERO3
from tests.support import Net, loader_of, ragged_data, sgd
from tests.verify.test_verify import assert_caught
from tests.verify_scripts import Normalised, fault, on_last_rank
from tests.verifying import against_one_process, record, verified_on, verify_here

UPDATES = 2
SHORT, UNEVEN = UPDATES + 1, UPDATES + 2


def regression():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(48, 6, generator=generator), torch.randn(48, 5, generator=generator)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 5))


def train(model=None, loss_fn=mse_loss, data=None, batch_size=4, set_up=lambda trainer: None, **options):
    """Its own windows are all full and even."""
    model = model or mlp()
    options = {"global_batch_size": 16, "skip_checks": "all"} | options
    trainer = create_supervised_trainer(model, sgd(model, 0.2), loss_fn, **options)
    set_up(trainer)
    trainer.run(loader_of(*(data or regression()), batch_size), max_epochs=2)


def on(event, handler):
    return lambda trainer: trainer.add_event_handler(event, handler)


# Wrong on every layout alike


def miscounted(*args, **options):
    train(*args, count_fn=len, **options)


@fault(1, "plain check", "count_fn")
def hidden_ignore_index():
    x, y = ragged_data(48)
    data = x, y.masked_fill(y == -100, 255)
    miscounted(Net(), lambda y_pred, y: cross_entropy(y_pred, y, ignore_index=255), data)


@fault(1, "plain check", "count_fn")
def masked_mean():
    miscounted(loss_fn=lambda y_pred, y: (y_pred - y)[y > 0].square().mean())


@fault(1, "plain check", "count_fn")
def batch_without_targets_spoils_the_update():
    x, y = regression()
    y[:4] = -1
    miscounted(loss_fn=lambda y_pred, y: (y_pred - y)[y > 0].square().mean(), data=(x, y))


@fault(1, "plain check", "count_fn")
def sum_taken_for_a_mean():
    miscounted(loss_fn=lambda y_pred, y: (y_pred - y).square().sum() / 50)


@fault(1, "plain check", "count_fn")
def info_nce():
    miscounted(loss_fn=lambda y_pred, y: cross_entropy(y_pred @ y.T, torch.arange(len(y))))


@fault(1, "plain check", "count_fn")
def batch_dice():
    def dice(y_pred, y):
        predicted, wanted = y_pred.sigmoid(), (y > 0.5).float()
        return 1 - 2 * (predicted * wanted).sum() / (predicted.sum() + wanted.sum())

    miscounted(loss_fn=dice)


@pytest.mark.parametrize(
    "script",
    [
        hidden_ignore_index,
        masked_mean,
        batch_without_targets_spoils_the_update,
        sum_taken_for_a_mean,
        info_nce,
        batch_dice,
    ],
)
def test_faults_that_all_layouts_share_are_named(script):
    assert_caught(verify_here(script, updates=UPDATES), script)


# Wrong on several ranks


def mean_over_ranks(values):
    total = torch.cat([values.detach().sum(0), torch.tensor([len(values)])])
    if comm.world.size > 1:
        dist.all_reduce(total)
    return total[:-1] / total[-1]


def centred_on_all_ranks(**options):
    """Right for one full batch per rank."""

    def loss_fn(y_pred, y):
        return mse_loss(y_pred, y - mean_over_ranks(y))

    train(loss_fn=loss_fn, batch_size=16 // comm.world.size, count_fn=len, **options)


@fault(SHORT, "loss", "rank-dependent loss")
def own_collective_counts_the_filler():
    centred_on_all_ranks()


def own_collective_without_fillers():
    centred_on_all_ranks(drop_last_window=True)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, y_pred, y):
        return mse_loss(y_pred * self.scale, y)


def with_a_loss_parameter(spoil=lambda scale: None):
    loss_fn = Scaled()
    second = torch.optim.SGD(loss_fn.parameters(), lr=0.1)

    def step():
        second.step()
        second.zero_grad()
        spoil(loss_fn.scale.data)

    train(loss_fn=loss_fn, set_up=on(Events.STEP_COMPLETED, step))


@fault(1, "change", "ranks drift apart", "loss_fn.scale")
def loss_parameter_drifts():
    with_a_loss_parameter(lambda scale: scale.add_(1e-3 * on_last_rank()))


@fault(1, "change", "ranks drift apart", "2.bias")
def replicas_drift_too_little_for_the_loss():
    train(set_up=on(Events.STEP_COMPLETED, lambda trainer: trainer.model[2].bias.data.add_(1e-6 * on_last_rank())))


@fault(1, "gradient", "backward pass", "0.weight")
def gradient_lost_on_several_ranks():
    model = mlp()
    model[1].register_forward_hook(lambda module, x, h: h.detach() + 0 * h if comm.world.size > 1 else h)
    train(model)


def decay_through_old_tensors(event):
    """Sharding leaves these tensors behind, so the edit reaches no master copy."""
    model = mlp()
    weight = model[0].weight.data
    train(model, set_up=lambda trainer: on(event, lambda: weight.mul_(0.9))(trainer) if event else weight.mul_(0.9))


@fault(1, "change", "weight edit", "0.weight")
def edit_after_the_step_is_lost():
    decay_through_old_tensors(Events.STEP_COMPLETED)


@fault(2, "loss", "weight edit")
def edit_between_updates_is_lost():
    decay_through_old_tensors(Events.ITERATION_STARTED(once=2))


@fault(0, "initial weights", "initial weights", "0.weight")
def edit_before_the_run_is_lost():
    decay_through_old_tensors(None)


@fault(1, "buffer", "buffer", "steps")
def constant_buffer_overwritten():
    model = mlp()
    model.register_buffer("steps", torch.tensor([10, 20, 30]))
    overwrite = on(Events.STEP_COMPLETED, lambda: on_last_rank() and model.steps.copy_(torch.tensor([20, 30, 30])))
    train(model, set_up=overwrite)


def with_noise(draw):
    model = mlp()
    model[1].register_forward_hook(lambda module, x, h: h + torch.from_numpy(draw(size=h.shape)).float())
    train(model)


@fault(1, "loss", "rank-dependent loss")
def draws_from_its_own_generator():
    with_noise(np.random.default_rng(0).normal)


def draws_from_numpy():
    with_noise(np.random.normal)


@fault(SHORT, "failure", "incomplete window")
def fails_on_a_filler():
    def require_all(trainer):
        assert trainer.window.global_batches % comm.world.size == 0, "a rank has no batch"

    train(set_up=on(Events.ITERATION_COMPLETED, require_all))


ON_ANY_RANKS = [
    own_collective_counts_the_filler,
    loss_parameter_drifts,
    gradient_lost_on_several_ranks,
    constant_buffer_overwritten,
    draws_from_its_own_generator,
    fails_on_a_filler,
]


@verified_on([DDP, FSDP, ZERO2], ON_ANY_RANKS, UPDATES)
def test_faults_on_ranks_are_named(verdict, script, layout):
    assert_caught(verdict, script)


@verified_on([DDP], [replicas_drift_too_little_for_the_loss], UPDATES)
def test_any_drift_is_named(verdict, script, layout):
    assert_caught(verdict, script)


@verified_on([FSDP, ZERO3], [edit_after_the_step_is_lost, edit_between_updates_is_lost, edit_before_the_run_is_lost], 2)
def test_edits_that_miss_the_master_weights_are_named(verdict, script, layout):
    assert_caught(verdict, script)


def clamps_its_weights():
    model = mlp()

    @torch.no_grad()
    def clamp():
        model[0].weight.clamp_(-0.1, 0.1)

    train(model, set_up=on(Events.STEP_COMPLETED | Events.ITERATION_STARTED, clamp))


def spectral_norm():
    model = mlp()
    nn.utils.parametrizations.spectral_norm(model[0])
    train(model)


@verified_on([DDP, FSDP, ZERO2], [clamps_its_weights, draws_from_numpy, with_a_loss_parameter, spectral_norm], UPDATES)
def test_their_right_siblings_agree(verdict, script, layout):
    assert verdict.difference is None and len(verdict.added_updates) == 2, as_text(verdict)
    assert verdict.independent


@verified_on([DDP], [own_collective_without_fillers], UPDATES)
def test_a_script_that_drops_its_last_window_gets_no_filler(verdict, script, layout):
    assert verdict.difference is None and [row.added for row in verdict.added_updates] == ["uneven"], as_text(verdict)
    assert "- A short window, and fillers: the script passes drop_last_window=True." in as_text(verdict)


# What a verdict says


class Counting(nn.Module):
    """Counts its calls in a list, a number and a buffer that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.net, self.calls, self.sizes = mlp(), 0, []
        self.register_buffer("total", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.total += len(x)
        return self.net(x)


def test_the_plain_check_leaves_no_trace():
    model = Counting()
    record(lambda: train(model), Request(UPDATES, plain_check=True))
    assert (model.calls, model.sizes, model.total.item()) == (8, [4] * 8, 32)
    verdict = verify_here(with_a_loss_parameter, updates=UPDATES)
    assert verdict.difference is None and verdict.independent, as_text(verdict)


def test_a_loss_parameter_that_steps_otherwise_on_all_ranks_is_caught():
    config = record(lambda: with_a_loss_parameter(lambda scale: scale.add_(1e-2)), Request(1))
    found = against_one_process(config, with_a_loss_parameter, updates=1).difference
    assert (found.update, found.quantity, found.parameter) == (1, "change", "loss_fn.scale")


def test_the_scripts_warnings_are_shown_once_even_if_it_hides_them():
    def script():
        warnings.simplefilter("ignore", DisttrainWarning)
        train(
            nn.Sequential(mlp(), nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)).train()),
            skip_checks=(),
            sync_batchnorm=True,
        )

    verdict = verify_here(script, updates=1)
    (warning,) = json.loads(as_json(verdict))["warnings"]
    assert "spans the ranks" in warning and f"The script gave these warnings:\n- {warning}" in as_text(verdict)


def test_agreement_without_the_plain_check_is_no_proof():
    verdict = verify_here(masked_mean, plain_check=False, updates=1)
    found = json.loads(as_json(verdict))
    assert (found["verdict"], found["independent"], found["plain_check"]) == ("agree", False, None)
    assert found["not_covered"][0] == "The plain large-batch check was not made: it was switched off."
    assert found["not_covered"][0] in found["notes"] and "resumes, evaluation" in found["not_covered"][-1]
    assert "this is no proof" in as_text(verdict).splitlines()[-1]


def test_a_window_that_no_layout_can_run_is_not_covered():
    verdict = verify_here(lambda: train(model_transform=lambda y_pred: y_pred.view(4, 5)), updates=1)
    assert verdict.difference is None and [row.added for row in verdict.added_updates] == ["short"]
    assert "- The uneven window: the run under the config raised RuntimeError: shape" in as_text(verdict)


def test_windows_are_added_after_a_run_that_ends_early():
    def one_cycle(optimizer, total):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total)

    verdict = verify_here(lambda: train(lr_scheduler=one_cycle), updates=9)
    assert verdict.difference is None and (len(verdict.updates), len(verdict.added_updates)) == (6, 2)


def test_buffers_that_depend_on_the_batches_are_listed():
    def script(batch_size):
        model = Normalised()
        model.norm.register_forward_hook(lambda module, x, normalised: x[0] + 0 * normalised)
        train(model, cross_entropy, ragged_data(48), batch_size)

    verdict = against_one_process(record(lambda: script(4), Request(1)), lambda: script(8), updates=1)
    assert verdict.difference is None and "Buffers that follow the batches" in as_text(verdict)

"""BatchNorm across the ranks. tests/supervised/test_features.py has the script that runs on every layout."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import disttrain
from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.metrics import Loss
from tests.features import Normed
from tests.layouts import BF16, CPU, DDP, FSDP, FSDP1, MAIN, MAIN_DEVICES, SIM_LOW_PRECISION, THREE_RANKS, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import loader_of, ragged_data, sgd, stops, update_error, warns, weights_of
from tests.third_party import timm, torchvision

pytestmark = pytest.mark.per_backend

FAMILIES = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]
LOSS = nn.CrossEntropyLoss()


def check(ranks, model, windows, loss_fn=LOSS, lr=0.5, plain=None, tolerance=1e-5, **options):
    """Each window holds one batch per rank, which may be None."""
    plain = (plain or copy.deepcopy(model)).double()
    start, optimizer = copy.deepcopy(dict(plain.named_parameters())), sgd(plain, lr)
    for window in windows:
        x, y = map(torch.cat, zip(*filter(None, window), strict=True))
        optimizer.zero_grad()
        loss_fn(plain(x.double()), y).backward()
        optimizer.step()
    with warns():
        trainer = create_supervised_trainer(model, sgd(model, lr), loss_fn, **{"sync_batchnorm": True} | options)
        trainer.run([batch for window in windows for batch in window])
    error = update_error(start, weights_of(trainer), dict(plain.named_parameters()))
    assert error < tolerance, error
    found = {name: buffer.cpu().double() for name, buffer in trainer.backend.info.buffers().items()}
    torch.testing.assert_close(found, {n: b.double() for n, b in plain.named_buffers()}, rtol=tolerance, atol=1e-5)
    return trainer


def windows_of_sizes(ranks, rows, data=None):
    """`rows` are for three ranks. With fewer, the last one takes the rest."""
    x, y = data or ragged_data()
    windows, done = [], 0
    for sizes in rows:
        windows.append([])
        for size in [*sizes[: ranks.size - 1], sum(sizes[ranks.size - 1 :])]:
            windows[-1].append((x[done : done + size], y[done : done + size].clone()) if size else None)
            done += size
    return windows


UNEVEN = [(5, 1, 3), (5, 0, 3), (0, 4, 2), (1, 0, 0), (2, 2, 2)]


@on_ranks(FAMILIES + THREE_RANKS + MAIN_DEVICES)
def test_uneven_batches_and_a_filler_on_any_rank(ranks):
    check(ranks, Normed(), windows_of_sizes(ranks, UNEVEN))


@on_ranks(FAMILIES[1:])
def test_a_batch_without_targets_still_counts_in_the_statistics(ranks):
    windows = windows_of_sizes(ranks, [(3, 2, 2), (2, 3, 3)])
    windows[0][0][1].fill_(-100)
    windows[1][-1][1].fill_(-100)

    def masked_mean(output, y):
        return nn.functional.cross_entropy(output, y, reduction="sum") / (y != -100).sum()

    check(ranks, Normed(), windows, masked_mean)


@on_ranks([DDP, FSDP])
def test_a_filler_that_repeats_a_nan_harms_no_later_update(ranks):
    (bad, good), (x, y) = windows_of_sizes(ranks, [(2, 2, 0), (4, 0, 0)]), ragged_data()
    bad[1][0].fill_(torch.nan)
    model = Normed()
    trainer = create_supervised_trainer(model, sgd(model), LOSS, sync_batchnorm=True)
    state = trainer.run([*bad, *good])
    assert (state.skipped_updates, state.loss) == (1, pytest.approx(LOSS(Normed()(x[4:8]), y[4:8]).item()))


@on_ranks([DDP, THREE_RANKS[0]])
def test_a_large_mean_costs_no_more_digits_than_in_one_process(ranks):
    x, y = ragged_data()
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(24, 5))
    check(ranks, model, windows_of_sizes(ranks, UNEVEN, (x + 100, y[:, 0])), tolerance=1e-4)


@on_ranks(FAMILIES + MAIN_DEVICES)
def test_torchs_sync_batch_norm_needs_no_argument(ranks):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(Normed())
    trainer = check(ranks, model, windows_of_sizes(ranks, UNEVEN), plain=Normed(), sync_batchnorm=False)
    assert type(trainer.backend.info.modules["first"]) is nn.SyncBatchNorm
    assert create_supervised_evaluator(model, {"loss": Loss(LOSS)}).run(loader_of(*ragged_data())).metrics["loss"] > 0


class Recomputed(Normed):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.second = reentrant, nn.Identity()

    def forward(self, x):
        def normalise(hidden):
            return self.blocks(self.first(self.blocks[0](hidden).transpose(1, 2)).transpose(1, 2))

        return self.finish(checkpoint(normalise, self.embed(x), use_reentrant=self.reentrant))


@on_ranks([DDP], reentrant=[False, True])
def test_activation_checkpointing(ranks, reentrant):
    check(ranks, Recomputed(reentrant), windows_of_sizes(ranks, UNEVEN))


def resnet():
    models = torchvision().models.resnet
    return nn.Sequential(nn.Conv2d(3, 4, 3), models.BasicBlock(4, 4), nn.Flatten(), nn.Linear(64, 5))


def with_timms_activation():
    norm = timm("layers").BatchNormAct2d(4, act_layer=nn.SiLU)
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.Flatten(), nn.Linear(64, 5))


def without_affine_or_statistics():
    norm = nn.BatchNorm3d(3, affine=False, track_running_stats=False)
    return nn.Sequential(nn.Conv2d(3, 3, 3), nn.Unflatten(2, (2, 2)), norm, nn.Flatten(), nn.Linear(48, 5))


@on_ranks([DDP, FSDP], build=[resnet, with_timms_activation, without_affine_or_statistics], converts=[False, True])
def test_other_projects_layers(ranks, build, converts):
    torch.manual_seed(0)
    model, data = build(), (torch.randn(40, 3, 6, 6), torch.randint(5, (40,)))
    plain = copy.deepcopy(model)
    if converts:
        model = timm("layers").convert_sync_batchnorm(model)
    check(ranks, model, windows_of_sizes(ranks, UNEVEN, data), lr=0.05, plain=plain, sync_batchnorm=not converts)


@on_ranks([DDP, FSDP, ZERO2])
def test_with_a_global_loss(ranks):
    loss_fn = disttrain.global_loss(lambda output, y: LOSS(output, y) + output.var(0, correction=0).mean())
    check(ranks, Normed(), windows_of_sizes(ranks, UNEVEN), loss_fn)


class NormedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5, affine=False, track_running_stats=True)

    def forward(self, output, y):
        return LOSS(self.norm.to(output.dtype)(output), y)


@on_ranks([DDP, FSDP])
def test_a_norm_in_the_loss(ranks):
    check(ranks, Normed(), windows_of_sizes(ranks, UNEVEN), NormedLoss())


@on_ranks([CPU, DDP])
def test_a_frozen_norm_stays_frozen_and_a_copy_is_plain(ranks):
    model, copies = Normed(), []
    trainer = create_supervised_trainer(model, sgd(model), LOSS, sync_batchnorm=True)
    trainer.add_event_handler(Events.EPOCH_STARTED, model.first.eval)

    @trainer.on(Events.ITERATION_COMPLETED(once=1))
    def copy_it():
        copies.extend([copy.deepcopy(model.second), pickle.loads(pickle.dumps(model.second))])

    trainer.run(loader_of(*ragged_data(), 4))
    assert not model.first.running_mean.any() and model.second.running_mean.any()
    assert [type(found) for found in (*copies, model.second)] == [nn.BatchNorm1d] * 3
    assert copies[0].num_batches_tracked == 1


@on_ranks(MAIN)
def test_accumulation_stops_on_several_ranks(ranks):
    model = Normed()
    trainer = create_supervised_trainer(model, sgd(model), LOSS, sync_batchnorm=True, gradient_accumulation_steps=2)
    with (warns if ranks.size == 1 else stops)(
        "first is a BatchNorm that spans the ranks but not the 2 accumulation steps"
    ):
        trainer.run(loader_of(*ragged_data()), max_iters=2)


def test_bad_arguments():
    model = nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.BatchNorm1d(2)))
    with pytest.raises(ConfigurationError, match="cannot reach 1, which is TorchScript"):
        create_supervised_trainer(model, sgd(model), LOSS, sync_batchnorm=True)
    with pytest.raises(ConfigurationError, match="True or False"):
        create_supervised_trainer(model, sgd(model), LOSS, sync_batchnorm="no")


@on_ranks([layout for layout in BF16 + SIM_LOW_PRECISION if "zero" in layout.config and layout.precision == "bf16"])
def test_running_statistics_follow_small_changes_in_16_bits(ranks):
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1e-3), nn.Linear(1, 1))
    trainer = create_supervised_trainer(model, sgd(model, 1e-3), nn.MSELoss())
    # Their variance is 2, and bf16 has no number between 1 and 1.007.
    trainer.run([(torch.tensor([[-1.0], [1.0]]), torch.zeros(2, 1))] * 20)
    assert model[0].running_var.item() == pytest.approx(2 - 0.999**20, rel=1e-4)

"""The learning-rate range test."""

import math
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from disttrain import ConfigurationError, Events, create_supervised_trainer, find_lr
from disttrain.handlers import Checkpoint
from disttrain.range_test.curve import RangeTest
from tests import features
from tests.backends.test_optimizers import TrustRatio
from tests.exactness import ALL
from tests.features import EPOCHS, Feature
from tests.layouts import CPU, DDP, FP16, FSDP, FSDP1, MAIN_DEVICES, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.resuming import assert_same_tensors
from tests.support import Net, loader_of, ragged_data, record, reference_run, sgd, warns, weights_of, windows_of

LOSS = nn.CrossEntropyLoss()


@on_ranks(ALL)
def test_the_curve_is_that_of_plain_torch(ranks):
    def two_rates(model):
        matrices, rest = features.matrices_and_the_rest(model)
        return torch.optim.SGD([{"params": matrices, "lr": 1e-3}, {"params": rest, "lr": 5e-4}], momentum=0.5)

    def rising(optimizer, total):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 10**0.5)

    model, (x, y) = Net(), ragged_data()
    expected = reference_run(
        model, two_rates, LOSS, windows_of(x, y, 24, 3)[:7], max_grad_norm=0.5, lr_scheduler=rising
    )
    trainer = create_supervised_trainer(model, two_rates(model), LOSS, global_batch_size=24, max_grad_norm=0.5)
    with warns():
        curve = find_lr(trainer, loader_of(x, y), start=1e-3, end=1, updates=7)
    assert curve.rates == pytest.approx([10 ** (n / 2 - 3) for n in range(7)])
    assert curve.losses == pytest.approx([update.loss for update in expected], rel=1e-5)
    assert ranks.gather(curve) == [curve] * ranks.size


class Counting(Feature):
    def optimizers(self, model, loss):
        return [TrustRatio(model.parameters())]


KINDS = [features.Dice, features.SyncedBatchNorm, features.MuonAndAdamW, features.Adafactor, features.MeanTeacher]


@on_ranks([CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3, FP16[2], FP16[5], *MAIN_DEVICES], kind=[*KINDS, Counting])
def test_training_goes_on_to_the_same_bits_as_without_it(ranks, kind):
    """The test runs before the first update and again in the middle, each time until the loss diverges."""

    def train(searches):
        feature = kind()
        trainer = feature.trainer()
        Checkpoint(ranks.tmp / str(searches)).attach(trainer, Events.COMPLETED)
        seen = record(trainer, "iteration", "loss", "learning_rates", "skip_reason")
        for max_iters in (2, None):
            if searches:
                find_lr(trainer, feature.loader(), start=1e-2, end=1e30, updates=8)
            trainer.run(feature.loader(), max_epochs=EPOCHS, max_iters=max_iters)
        return seen, weights_of(trainer) | trainer.backend.info.buffers(), trainer.backend.loss_scale.state()

    (seen, weights, scale), (expected_seen, expected, expected_scale) = train(True), train(False)
    assert (seen, scale) == (expected_seen, expected_scale)
    assert_same_tensors(weights, expected)


def test_it_stops_at_divergence_and_suggests_a_rate_that_trains(tmp_path, capsys):
    torch.manual_seed(0)
    x = torch.randn(512, 8)
    loader, model = loader_of(x, x @ torch.randn(8, 1), 64), nn.Linear(8, 1)
    trainer = create_supervised_trainer(model, sgd(model), nn.MSELoss())
    curve = find_lr(trainer, loader, end=100)
    # Gradient descent on this problem is stable up to a rate of about 1.
    assert curve.has_diverged and 0.5 < curve.rates[-1] < 10 and 0.01 < curve.suggestion < 0.3
    assert f"fell fastest at a learning rate of {curve.suggestion:.2g}" in capsys.readouterr().out
    trainer.optimizer.param_groups[0]["lr"] = curve.suggestion
    assert trainer.run(loader, max_epochs=10).loss < 0.01 * curve.losses[0]

    curve.save(tmp_path / "new" / "curve.svg")
    picture = ElementTree.parse(tmp_path / "new" / "curve.svg").getroot()
    raw, _ = (line.get("points").split() for line in picture.findall("{*}polyline"))
    heights = [float(point.split(",")[1]) for point in raw]
    assert len(raw) == len(curve.rates) and max(heights) == heights[curve.losses.index(min(curve.losses))] > heights[0]
    assert all(0 <= height <= float(picture.get("height")) for height in heights)


@pytest.mark.parametrize("losses", [[], [1.0], [1.0, 1.0, 1.0], [0.0, 0.0], [1.0, 2.0, 3.0], [-1.0] * 9 + [-9.0]])
def test_any_curve_can_be_drawn(losses):
    curve = RangeTest([0.1 * 1.5**n for n in range(len(losses))], losses)
    assert "nan" not in ElementTree.tostring(ElementTree.fromstring(curve._repr_svg_())).decode()
    assert (curve.suggestion is None) == (not losses or losses[-1] >= losses[0])


def test_noise_alone_suggests_nothing():
    rates = [1e-6 * 1.1**n for n in range(60)]
    curves = [RangeTest(rates, (2 + 0.1 * torch.randn(60, generator=torch.manual_seed(n))).tolist()) for n in range(40)]
    assert sum(curve.suggestion is not None for curve in curves) <= 2


def test_an_error_in_one_process_undoes_the_test_too():
    model, calls = Net(), []

    def failing(output, y):
        calls.append(1)
        return LOSS(output, y) if len(calls) < 3 else 1 / 0

    trainer = create_supervised_trainer(model, sgd(model, momentum=0.9), failing)
    with pytest.raises(ZeroDivisionError):
        find_lr(trainer, loader_of(*ragged_data()), start=0.1)
    assert_same_tensors(weights_of(trainer), Net().state_dict())
    assert not trainer.optimizer.state and trainer.optimizer.param_groups[0]["lr"] == 0.5


def test_bad_arguments(tmp_path):
    model, loader = Net(), loader_of(*ragged_data())
    trainer = create_supervised_trainer(model, sgd(model), LOSS)
    for arguments, message in [({"start": 0}, "above 0"), ({"end": math.inf}, "finite"), ({"updates": 1}, "least 2")]:
        with pytest.raises(ConfigurationError, match=message):
            find_lr(trainer, loader, **arguments)
    with pytest.raises(ConfigurationError, match="takes a supervised trainer"):
        find_lr(model, loader)
    with pytest.raises(ConfigurationError, match=r"Name the file curve\.svg"):
        RangeTest().save(tmp_path / "curve.png")
    trainer.add_event_handler(Events.STARTED, lambda: find_lr(trainer, loader))
    with pytest.raises(ConfigurationError, match="that is running"):
        trainer.run(loader)

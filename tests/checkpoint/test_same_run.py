"""What a resume brings back beside the model, and what it withholds."""

import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from disttrain import (
    CheckpointError,
    ConfigurationError,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from disttrain.handlers import Checkpoint
from disttrain.metrics import Accuracy, Metric, as_metric
from tests.layouts import CPU, DDP, MAIN
from tests.ranks import on_ranks
from tests.resuming import assert_same_tensors
from tests.support import CLASSES, Net, loader_of, ragged_data, sgd, toy_batches, toy_trainer, warns, weights_of

X, Y = ragged_data(48)
Y = Y.clamp(min=0)


class Annealed(nn.Module):
    def __init__(self, smoothing=0.0):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(3.0))
        self.register_buffer("smoothing", torch.tensor(smoothing))
        self.offset, self.calls = nn.Parameter(torch.zeros(CLASSES, 1), requires_grad=False), 0

    def advance(self):
        self.temperature.mul_(0.9)
        self.offset.data[0] += 0.1
        self.calls += 1

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls

    def forward(self, y_pred, y):
        return nn.functional.cross_entropy((y_pred + self.offset) / self.temperature * (1 + self.calls), y)


def train(folder, updates, loss_fn=None, metric=None):
    model = Net()
    trainer = create_supervised_trainer(
        model, sgd(model), loss_fn or nn.CrossEntropyLoss(), global_batch_size=8, seed=0
    )
    if loss_fn is not None:
        trainer.add_event_handler(Events.STEP_COMPLETED, loss_fn.advance)
    if metric is not None:
        as_metric(metric).attach(trainer, "score")
    Checkpoint(folder).attach(trainer, Events.COMPLETED)
    trainer.run(loader_of(X, Y), max_iters=updates)
    return trainer


@on_ranks(MAIN)
def test_a_loss_s_state_is_saved_and_its_settings_stay_the_script_s(ranks):
    for updates in (2, 4):
        train(ranks.tmp / "broken", updates, Annealed())
    resumed = train(ranks.tmp / "broken", 6, Annealed(smoothing=0.5))
    assert_same_tensors(weights_of(resumed), weights_of(train(ranks.tmp / "unbroken", 6, Annealed())))
    assert resumed.loss_fn.smoothing == 0.5
    with pytest.raises(CheckpointError, match="another loss"):
        train(ranks.tmp / "broken", 8)


def ignite(name):
    import ignite.metrics

    if name == "F1":
        return ignite.metrics.Fbeta(1.0)
    return getattr(ignite.metrics, name)(*[CLASSES] * (name == "ConfusionMatrix"))


@on_ranks([CPU, DDP], name=["F1", "Accuracy", "ConfusionMatrix"])
def test_ignite_s_metrics_resume_within_an_epoch(ranks, name):
    train(ranks.tmp / "broken", 2, metric=ignite(name))
    with warns():
        resumed, unbroken = (train(ranks.tmp / run, 6, metric=ignite(name)) for run in ("broken", "unbroken"))
    torch.testing.assert_close(resumed.state.metrics["score"], unbroken.state.metrics["score"])


class Tally:
    count = 0


class KeepsAnObject(Metric):
    def reset(self):
        self.tally = Tally()

    def update(self, output):
        self.tally.count += len(output[1])

    def compute(self):
        return self.tally.count


def undeclared():
    import ignite.metrics

    class Undeclared(ignite.metrics.Metric):
        def reset(self):
            self.count = 0

        def update(self, output):
            self.count += len(output[1])

        def compute(self):
            return self.count

    return Undeclared()


@pytest.mark.parametrize("metric", [KeepsAnObject, undeclared])
def test_a_metric_whose_state_was_not_saved_is_withheld_for_that_epoch(tmp_path, metric):
    train(tmp_path, 2, metric=metric())
    for updates in (4, 6):
        with warns("'score' has missed a part of this epoch"):
            metrics = train(tmp_path, updates, metric=metric()).state.metrics
        assert "score" not in metrics and math.isnan(metrics["score"])
    with warns():
        assert train(tmp_path, 12, metric=metric()).state.metrics == {"score": 48}


def torchmetric():
    from torchmetrics.classification import MulticlassAccuracy

    return MulticlassAccuracy(CLASSES, average="micro")


@on_ranks([CPU, DDP], make=[torchmetric, Accuracy])
def test_one_metric_on_two_engines_is_right_or_stops(ranks, make):
    def value(of_training, of_evaluation, event):
        model, seen = Net(), []
        trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=8)
        as_metric(of_training).attach(trainer, "score")
        evaluator = create_supervised_evaluator(model, {"score": of_evaluation})
        trainer.add_event_handler(event, lambda: seen.append(evaluator.run(loader_of(X[:8], Y[:8])).metrics["score"]))
        return trainer.run(loader_of(X, Y), max_epochs=2).metrics["score"], seen

    shared = make()
    assert value(shared, shared, Events.EPOCH_COMPLETED) == value(make(), make(), Events.EPOCH_COMPLETED)
    for event in (Events.ITERATION_COMPLETED(every=4), Events.EPOCH_STARTED):
        with pytest.raises(ConfigurationError, match="Create one object for each engine"):
            value(shared, shared, event)


def test_a_changed_scheduler_in_a_handler_stops(tmp_path):
    def run(gamma, epochs, **choice):
        trainer = toy_trainer()
        scheduler = StepLR(trainer.optimizer, 1, gamma)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
        Checkpoint(tmp_path, **choice).attach(trainer)
        return trainer.run(toy_batches([1]), max_epochs=epochs).learning_rates

    assert [run(0.5, 1), run(0.5, 2)] == [[1], [0.5]]
    with pytest.raises(CheckpointError, match=r"gamma is 0.5 there and 0.1 here"):
        run(0.1, 3)
    assert run(0.1, 3, prefer_script=False) == [0.25]


def test_a_best_without_a_score_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="Pass a score_function"):
        Checkpoint(tmp_path, keep_best=3)

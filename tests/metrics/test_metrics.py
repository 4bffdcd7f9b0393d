"""Evaluation, and metrics on evaluators and trainers."""

import gc
import weakref

import pytest
import torch
from torch import nn

from disttrain import (
    ConfigurationError,
    Events,
    RankMismatchError,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from disttrain.metrics import Accuracy, Average, EpochMetric, Loss, Metric, RunningAverage
from tests.exactness import ALL
from tests.layouts import CPU, DDP, FSDP, MAIN, MAIN_DEVICES, SHIPPED, THREE_RANKS
from tests.ranks import on_ranks
from tests.support import (
    CLASSES,
    Net,
    distance,
    loader_of,
    ragged_data,
    record,
    sgd,
    stops,
    toy_batches,
    toy_trainer,
    weights_of,
)


class Stored(Metric):
    """A user's metric that knows nothing of ranks or graphs."""

    def reset(self):
        self.predictions = []

    def update(self, output):
        assert not torch.is_grad_enabled()
        self.predictions.append(output[0])

    def compute(self):
        return torch.cat(self.predictions).double().median()


def our_metrics():
    return {
        "accuracy": Accuracy(),
        "loss": Loss(nn.CrossEntropyLoss()),
        "first": EpochMetric(lambda y_pred, y: y[:, 0].tolist()),
        "row": Average(lambda output: output[0][:, 0, 0]),
        "stored": Stored(),
    }


def assert_as_one_batch(found, y_pred, y):
    counted = y >= 0
    assert found["accuracy"] == (y_pred.argmax(1) == y)[counted].double().mean().item()
    assert found["loss"] == pytest.approx(nn.functional.cross_entropy(y_pred, y).item(), rel=1e-5)
    assert found["first"] == y[:, 0].tolist()
    assert found["row"] == pytest.approx(y_pred[:, 0, 0].mean().item(), abs=1e-6)
    assert found["stored"] == pytest.approx(y_pred.median().item(), abs=1e-6)


@pytest.mark.contract
@on_ranks(ALL, size=[(51, 1), (51, 8), (1, 4)])
def test_evaluation_counts_each_sample_once(ranks, size):
    x, y = ragged_data(size[0])
    model = Net()
    evaluator = create_supervised_evaluator(model, our_metrics())
    y_pred = model(x)
    create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    assert_as_one_batch(evaluator.run(loader_of(x, y, size[1])).metrics, y_pred, y)


@on_ranks(MAIN + MAIN_DEVICES)
def test_evaluation_of_a_model_without_a_trainer(ranks):
    x, y = ragged_data()
    found = create_supervised_evaluator(Net(seed=ranks.rank), our_metrics()).run(loader_of(x, y, 5)).metrics
    assert_as_one_batch(found, Net()(x), y)


@on_ranks(MAIN, batch_size=[1, 2, 3])
def test_token_losses_weigh_by_token(ranks, batch_size):
    losses = torch.tensor([[4.0, 9, 9], [0, 0, 0], [1, 9, 9]])
    y = torch.tensor([[1, -100, -100], [1, 1, 1], [1, -100, -100]])
    evaluator = create_supervised_evaluator(nn.Identity(), {"loss": Loss(lambda y_pred, y: y_pred[y >= 0].mean())})
    assert evaluator.run(loader_of(losses, y, batch_size)).metrics == {"loss": 1.0}


@on_ranks(ALL, event=[Events.ITERATION_COMPLETED, Events.GRADIENTS_COMPUTED])
def test_evaluation_within_an_epoch_leaves_training_unchanged(ranks, event):
    def train(evaluate):
        model = nn.Sequential(Net(), nn.Dropout(0.3))
        trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=24, seed=0)
        evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
        if evaluate:
            trainer.add_event_handler(event, lambda: evaluator.run(loader_of(*ragged_data(5), shuffle=True)))
        trainer.run(loader_of(*ragged_data(), shuffle=True))
        return weights_of(trainer)

    assert distance(train(True), train(False)) == 0


@on_ranks([CPU, DDP, THREE_RANKS[0]], samples=[51, 2])
def test_metrics_of_torchmetrics_and_ignite(ranks, samples):
    import ignite.metrics
    import torchmetrics.classification as classification
    from sklearn.metrics import confusion_matrix, f1_score

    x, y = ragged_data(samples)
    y_pred, y = Net()(x)[..., 0].detach(), y[:, 0]
    precision, recall = ignite.metrics.Precision(average=False), ignite.metrics.Recall(average=False)
    metrics = {
        "matrix": classification.MulticlassConfusionMatrix(CLASSES),
        "ignite_matrix": ignite.metrics.ConfusionMatrix(CLASSES),
        "ignite_f1": (2 * precision * recall / (precision + recall + 1e-20)).mean(),
    }
    evaluator = create_supervised_evaluator(nn.Identity(), metrics)
    for _ in range(2):
        found = evaluator.run(loader_of(y_pred, y, 4)).metrics
    arguments = {"y_true": y, "y_pred": y_pred.argmax(1), "labels": range(CLASSES)}
    assert found["matrix"].tolist() == found["ignite_matrix"].tolist() == confusion_matrix(**arguments).tolist()
    assert found["ignite_f1"] == pytest.approx(f1_score(**arguments, average="macro", zero_division=0))


@on_ranks(SHIPPED + MAIN_DEVICES)
def test_metrics_on_the_trainer_see_every_micro_batch(ranks):
    x, y = ragged_data()
    model = Net()
    y_pred = model(x)
    trainer = create_supervised_trainer(model, sgd(model, 0.0), nn.CrossEntropyLoss(), global_batch_size=24)
    metrics = our_metrics() | {"mean": Average(), "recent": RunningAverage(alpha=0.5)}
    metrics["row"] = EpochMetric(lambda y_pred, y: y_pred[:, 0, 0].mean())  # Here an Average would get the loss.
    for name, metric in metrics.items():
        metric.attach(trainer, name)
    losses = record(trainer, "loss")
    found = trainer.run(loader_of(x, y), max_epochs=2).metrics
    assert_as_one_batch(found, y_pred, y)
    assert found["mean"] == pytest.approx(found["loss"])
    assert found["recent"] == pytest.approx(losses[3] / 4 + losses[4] / 4 + losses[5] / 2)


@pytest.mark.slow
@on_ranks(MAIN)
def test_metrics_never_hold_a_graph(ranks):
    model, stored, activations = Net(), Stored(), []
    model.embed.register_forward_hook(lambda module, args, output: activations.append(weakref.ref(output)))
    trainer = create_supervised_trainer(model, sgd(model, 0.01), nn.CrossEntropyLoss())
    stored.attach(trainer, "stored")
    trainer.run(loader_of(*ragged_data(100 * ranks.size), batch_size=1))
    gc.collect()
    assert len(stored.predictions) == 100 * ranks.size
    assert not any(tensor.grad_fn or tensor.requires_grad for tensor in stored.predictions)
    assert len(activations) == 100 and not any(reference() is not None for reference in activations[:-1])


def test_a_subclass_detaches_when_called_by_hand_too():
    metric = Stored()
    metric.update((torch.ones(2, requires_grad=True) * 2, None))
    assert metric.predictions[0].grad_fn is None


def test_running_average_follows_the_output_transform_and_leaves_out_skipped_updates():
    trainer = toy_trainer(output_transform=lambda x, y, y_pred, loss: {"x": x.mean()})
    RunningAverage(output_transform=lambda output: output["x"], alpha=0.5).attach(trainer, "x")
    assert trainer.run(toy_batches([2], [float("nan")], [4])).metrics == {"x": 3}


def test_accuracy_ignores_an_index_and_names_wrong_shapes():
    accuracy = Accuracy(ignore_index=0)
    accuracy.update((torch.eye(3), torch.tensor([0, 1, 1])))
    assert accuracy.compute() == 0.5
    with pytest.raises(ConfigurationError, match="dimension 1"):
        accuracy.update((torch.zeros(2, 4, 5), torch.zeros(2, 4)))
    with pytest.raises(ConfigurationError, match="threshold"):
        accuracy.update((torch.full((2,), 0.3), torch.zeros(2)))


@on_ranks([DDP])
def test_ranks_with_different_metrics_are_told_which(ranks):
    evaluator = create_supervised_evaluator(Net(), {f"accuracy_{ranks.rank}": Accuracy()})
    with pytest.raises(RankMismatchError, match="accuracy_0"):
        evaluator.run(loader_of(*ragged_data()))


def test_a_long_epoch_whose_traces_are_added_up_on_the_way_is_exact_or_stops(monkeypatch):
    def evaluate(loss_fn):
        evaluator = create_supervised_evaluator(nn.Identity(), {"loss": Loss(loss_fn)})
        return evaluator.run(loader_of(y_pred, y, 4)).metrics["loss"]

    def ratio(y_pred, y):
        return (y_pred - y).abs().sum() / y.sum()

    def changing(y_pred, y):
        return (y_pred - y).abs().mean() if y.tolist()[0] > 5 else (y_pred - y).square().mean()

    # The outputs are not kept, so only the sums can give a result.
    for name, value in {"_MAX_TRACES": 2, "_FEW_ELEMENTS": 0, "MOST_JOINED": 0}.items():
        monkeypatch.setattr(f"disttrain.metrics.loss_record.{name}", value)
    y_pred, y = torch.rand(2, 40, generator=torch.Generator().manual_seed(0))
    y[8:] += 9
    assert evaluate(ratio) == pytest.approx(ratio(y_pred, y).item(), rel=1e-5)
    with pytest.raises(ConfigurationError, match="would depend on how the data is batched"):
        evaluate(changing)


class Denoiser(nn.Module):
    """Draws in eval mode too, as diffusion models and masked autoencoders do, and writes to its input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4)

    def forward(self, x, labels):
        noise = torch.randn_like(x)
        found = self.layer(x.add_(noise))
        return {"loss": (found - noise).square().mean(), "found": found, "steady": self.layer.bias.square().sum()}


def noisy_error(y_pred, y):
    return (y_pred["found"].mul_(2) - y + torch.randn_like(y)).square().mean()


RANDOM_LOSSES = {
    "its own": None,
    "beside its numbers": noisy_error,
    "with its own": lambda y_pred, y: y_pred["loss"] + noisy_error(y_pred, y),
    "with a constant": lambda y_pred, y: y_pred["steady"] + noisy_error(y_pred, y),
}


@on_ranks([CPU, DDP, FSDP], kind=list(RANDOM_LOSSES))
def test_examining_a_random_loss_changes_no_draw(ranks, kind):
    loss_fn, model = RANDOM_LOSSES[kind], Denoiser()
    create_supervised_trainer(model, sgd(model))

    def data():
        rows = torch.arange(120.0).sin().view(5, 6, 4)
        return [{"x": x.clone(), "labels": x.cos()} for x in rows]

    # Another metric draws before the loss, and one after it.
    def evaluator_with(metric):
        before, after = (Average(lambda _: torch.rand(())) for _ in range(2))
        return create_supervised_evaluator(model, {"before": before, "loss": metric, "after": after})

    plain = Average(lambda output: loss_fn(*output) if loss_fn else output[0]["loss"])
    expected = evaluator_with(plain).run(data()).metrics
    evaluator = evaluator_with(Loss(loss_fn and (lambda y_pred, y: loss_fn(y_pred, y))))
    for _ in range(2):
        found = evaluator.run(data()).metrics
        assert found == pytest.approx(expected, rel=1e-5), (found, expected)


def edited_in_place(y_pred, y):
    y_pred /= 0.5
    y -= 1
    return nn.functional.cross_entropy(y_pred, y)


@on_ranks([CPU, DDP], trains=[False, True], window=[4, 16])
def test_what_a_loss_writes_to_its_arguments_reaches_no_metric(ranks, trains, window):
    torch.manual_seed(0)
    model, x, y = nn.Linear(6, 3), torch.randn(16, 6), torch.randint(1, 4, (16,))
    loss = edited_in_place(model(x), y.clone()).item()
    expected = {"first": loss, "second": loss, "mean": model(x).mean().item() + y.double().mean().item()}
    metrics = {"first": Loss(edited_in_place), "second": Loss(edited_in_place)}
    metrics["mean"] = EpochMetric(lambda y_pred, y: (y_pred.mean(1) + y).mean())
    engine = create_supervised_evaluator(model, {})
    if trains:
        engine = create_supervised_trainer(model, sgd(model, 0.0), edited_in_place, global_batch_size=window)
    for name, metric in metrics.items():
        metric.attach(engine, name)
    assert engine.run(loader_of(x, y, 4 // ranks.size)).metrics == pytest.approx(expected, rel=1e-5)


class WithAGenerator(nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.rand(x.shape, generator=self.generator)


@on_ranks([CPU, DDP, FSDP])
def test_an_evaluation_of_state_that_follows_the_batches_needs_one_rank(ranks):
    model, data = WithAGenerator(), loader_of(torch.zeros(8, 1), torch.zeros(8), 2)
    create_supervised_trainer(model, sgd(model))
    evaluator = create_supervised_evaluator(model, {"mean": Average(lambda output: output[0])})
    if ranks.size == 1:
        expected = torch.rand(8, generator=torch.Generator().manual_seed(0)).mean().item()
        assert float(evaluator.run(data).metrics["mean"]) == pytest.approx(expected)
        return
    for _ in range(2):
        with stops(r"carries state from one batch to the next, in the model\.generator"):
            evaluator.run(data)


@on_ranks([CPU, DDP])
def test_what_a_metric_writes_reaches_no_other(ranks):
    import torchmetrics

    class Ours(Metric):
        def reset(self):
            self.total = 0.0

        def update(self, output):
            self.total += output[0].mul_(2).sum().item()

        def compute(self):
            return self.total

    class Theirs(torchmetrics.SumMetric):
        def update(self, y_pred, y):
            super().update(y_pred.mul_(2))

    metrics = {"first": Ours(), "second": Theirs(), "third": Ours(), "last": Theirs()}
    found = create_supervised_evaluator(nn.Identity(), metrics).run(loader_of(torch.ones(8, 1), torch.ones(8), 2))
    assert found.metrics == dict.fromkeys(metrics, 16), found.metrics

"""Metrics of torchmetrics and Ignite on real ranks, against the same metric fed every batch by hand in one process.

These also pin the private attributes of both libraries that disttrain/metrics/foreign.py reads.
"""

import math
import warnings

import pytest
import torch
from torch import nn

from benchmarks.traffic import counting_traffic
from disttrain import DisttrainWarning, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.metrics import RunningAverage, as_metric
from disttrain.metrics.foreign import ignite_as_one_process
from tests.layouts import CPU, DDP, FSDP, THREE_RANKS, ZERO2
from tests.ranks import on_ranks
from tests.support import CLASSES, Net, loader_of, ragged_data, record, sgd, stops

LAYOUTS = [DDP, THREE_RANKS[0]]
BATCH = 4
OUTPUTS_TRAVEL = "outputs travel to every rank for"


def scores_and_labels(samples):
    generator = torch.Generator().manual_seed(samples)
    scores = torch.randn(samples, CLASSES, generator=generator).softmax(1)
    return scores, torch.randint(CLASSES, (samples,), generator=generator)


def two_columns(samples):
    return tuple(torch.rand(2, samples, generator=torch.Generator().manual_seed(samples)) + 1)


def on_one_process(metrics, y_pred, y):
    """Each library's own way, with nothing of ours but the switch that hides the other ranks from Ignite."""
    import ignite.engine

    batches = list(zip(y_pred.split(BATCH), y.split(BATCH), strict=True))
    engine, results = ignite.engine.Engine(lambda engine, batch: batch), {}
    for name, metric in metrics.items():
        if not isinstance(metric, nn.Module):
            metric.attach(engine, name)
            continue
        for part in metric.modules():
            part.distributed_available_fn = lambda: False
        # One by one, since a collection takes members for equal if they are so after the first batch.
        for member in metric.values() if isinstance(metric, nn.ModuleDict) else [metric]:
            for batch in batches:
                member.update(*batch)
        results[name] = metric.compute()
    with ignite_as_one_process():
        return results | engine.run(batches).metrics


def assert_same(found, expected):
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same(found[name], value)
        else:
            pair = (torch.as_tensor(result, dtype=torch.float64, device="cpu") for result in (found[name], value))
            torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-7, equal_nan=True, msg=name)


def of_classes():
    import ignite.metrics as ignite
    import torchmetrics
    from torchmetrics import classification

    matrix, precision = ignite.ConfusionMatrix(CLASSES), ignite.Precision(average=False)
    recall = ignite.Recall(average=False)
    members = [kind(CLASSES) for kind in (classification.MulticlassPrecision, classification.MulticlassRecall)]
    return {
        "f1": classification.MulticlassF1Score(CLASSES),
        "matrix": classification.MulticlassConfusionMatrix(CLASSES),
        "auroc": classification.MulticlassAUROC(CLASSES),
        "collection": torchmetrics.MetricCollection([*members, classification.MulticlassAccuracy(CLASSES, top_k=2)]),
        "by_class": torchmetrics.ClasswiseWrapper(classification.MulticlassAccuracy(CLASSES, average=None)),
        "composed": 1 - classification.MulticlassAccuracy(CLASSES),
        "ignite_accuracy": ignite.Accuracy(),
        "ignite_top_2": ignite.TopKCategoricalAccuracy(2),
        "ignite_loss": ignite.Loss(nn.CrossEntropyLoss()),
        "ignite_weighted": ignite.Precision(average="weighted"),
        "ignite_matrix": matrix,
        "ignite_iou": ignite.IoU(matrix),
        "ignite_precision": precision,
        "ignite_f1": (2 * precision * recall / (precision + recall + 1e-20)).mean(),
        "ignite_order": ignite.EpochMetric(lambda y_pred, y: float(y_pred[:, 0] @ torch.arange(len(y)).float())),
    }


def of_numbers():
    import ignite.metrics as ignite
    import torchmetrics
    from ignite.metrics import regression

    class InOrder(torchmetrics.CatMetric):
        def update(self, y_pred, y):
            super().update(y_pred)

    class Lowest(torchmetrics.MinMetric):
        def update(self, y_pred, y):
            super().update(y_pred)

    return {
        "mse": torchmetrics.MeanSquaredError(),
        "psnr": torchmetrics.image.PeakSignalNoiseRatio(1.0),
        "weighted_mean": torchmetrics.MeanMetric(),
        "spearman": torchmetrics.SpearmanCorrCoef(),
        "order": InOrder(),
        "lowest": Lowest(),
        "ignite_mse": ignite.MeanSquaredError(),
        "ignite_largest": regression.MaximumAbsoluteError(),
        "ignite_median": regression.MedianAbsoluteError(),
    }


def without_an_exact_merge():
    import ignite.metrics as ignite
    import torchmetrics

    class Decaying(torchmetrics.SumMetric):
        """Its state is declared to be a sum, and is none."""

        def update(self, y_pred, y):
            self.sum_value = self.sum_value / 2 + y.sum()

    class Undeclared(ignite.Metric):
        def reset(self):
            self.seen = []

        def update(self, output):
            self.seen += output[1].tolist()

        def compute(self):
            return torch.tensor(self.seen)

    return {
        "pearson": torchmetrics.PearsonCorrCoef(),
        "recent": torchmetrics.wrappers.Running(torchmetrics.MeanSquaredError(), window=2),
        "decaying": Decaying(),
        "undeclared": Undeclared(),
    }


def evaluate(ranks, make, data):
    evaluator = create_supervised_evaluator(nn.Identity(), make())
    with warnings.catch_warnings(action="ignore"):  # Of classes without a sample.
        warnings.simplefilter("error", DisttrainWarning)
        # With 3 samples, only rank 0 has a batch.
        for samples in (3, 51, 3, 22):
            found = evaluator.run(loader_of(*data(samples), BATCH)).metrics
            assert_same(found, on_one_process(make(), *data(samples)))
    return ranks.gather(ranks.stdout.getvalue())[0]


@on_ranks([CPU, *LAYOUTS])
def test_merged_states_give_the_result_of_one_process(ranks):
    assert OUTPUTS_TRAVEL not in evaluate(ranks, of_classes, scores_and_labels)
    assert OUTPUTS_TRAVEL not in evaluate(ranks, of_numbers, two_columns)


@on_ranks(LAYOUTS)
def test_a_metric_without_an_exact_merge_sees_all_batches_and_says_so(ranks):
    said = evaluate(ranks, without_an_exact_merge, two_columns)
    for kind in ("PearsonCorrCoef", "Running", "Decaying", "Undeclared"):
        assert said.count(f"{OUTPUTS_TRAVEL} {kind}") == 1, said


@on_ranks(LAYOUTS)
def test_the_logits_of_a_language_model_stay_on_their_rank(ranks):
    import ignite.metrics
    from torchmetrics.text import Perplexity

    def make():
        accuracy = ignite.metrics.Accuracy(lambda output: (output[0].transpose(1, 2), output[1]))
        return {"perplexity": Perplexity(), "accuracy": accuracy}

    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(50, 8, 2000, generator=generator)
    y = torch.randint(2000, (50, 8), generator=generator).where(logits[..., 0] > 0, logits.argmax(2))
    evaluator = create_supervised_evaluator(nn.Identity(), make())
    with counting_traffic() as traffic:
        found = evaluator.run(loader_of(logits, y, BATCH)).metrics
    assert_same(found, on_one_process(make(), logits, y))
    assert traffic.bytes < logits[0].nbytes


@on_ranks([DDP])
def test_state_that_shows_only_after_the_first_batch_is_withheld_and_exact_from_then_on(ranks):
    import torchmetrics

    class Large(torchmetrics.Metric):
        count = 0

        def update(self, y_pred, y):
            if large := int((y > 20).sum()):
                self.count += large

        def compute(self):
            return self.count

        def reset(self):
            super().reset()
            self.count = 0

    evaluator, y = create_supervised_evaluator(nn.Identity(), {"large": Large()}), torch.arange(40.0)
    with pytest.warns(DisttrainWarning, match="'large' has missed a part of this epoch"):
        assert math.isnan(evaluator.run(loader_of(y, y, BATCH)).metrics["large"])
    assert ("Large.count changed in `update`" in ranks.stdout.getvalue()) == (ranks.rank == 0)
    assert evaluator.run(loader_of(y, y, BATCH)).metrics == {"large": 19}


def of_tokens():
    from torchmetrics import classification

    options = {"num_classes": CLASSES, "ignore_index": -100}
    return {
        "matrix": classification.MulticlassConfusionMatrix(**options),
        "auroc": classification.MulticlassAUROC(**options),
    }


def still_trainer(metrics):
    """Its weights stay, so the metrics of any part of a run are known."""
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model, 0.0), nn.CrossEntropyLoss(), global_batch_size=6 * BATCH)
    for name, metric in metrics.items():
        as_metric(metric).attach(trainer, name)
    return trainer


@on_ranks([*LAYOUTS, FSDP, ZERO2])
def test_a_save_and_a_resume_within_an_epoch_count_each_batch_once(ranks):
    x, y = ragged_data(75)
    expected = on_one_process(of_tokens(), Net()(x).detach(), y)
    for max_iters in (2, None):
        trainer = still_trainer(of_tokens())
        Checkpoint(ranks.tmp).attach(trainer, Events.ITERATION_COMPLETED)
        updates = record(trainer, "iteration")
        with warnings.catch_warnings(action="error", category=DisttrainWarning):
            found = trainer.run(loader_of(x, y, BATCH), max_iters=max_iters).metrics
    assert len(updates) == 2
    assert_same(found, expected)


@on_ranks([DDP])
def test_the_stored_state_is_that_of_one_process_also_after_attaching_again(ranks):
    """Which is what checkpoints have always held, so they load on any layout."""
    x, y = ragged_data(75)
    metric, alone = as_metric(of_tokens()["matrix"]), of_tokens()["matrix"]
    trainer = still_trainer({"matrix": metric})
    settings = metric.attached_as
    trainer.run(loader_of(x, y, BATCH), max_iters=2)
    alone.persistent(True)
    alone.update(Net()(x[:48]), y[:48])
    torch.testing.assert_close(metric.state_dict(), dict(alone.state_dict()))
    metric.attach(trainer, "matrix")
    assert settings.items() <= metric.attached_as.items()


@on_ranks([DDP])
def test_reading_a_metric_within_an_epoch(ranks):
    from torchmetrics.classification import MulticlassAccuracy

    def accuracy():
        return MulticlassAccuracy(CLASSES, average="micro", ignore_index=-100)

    def right(rows):
        return (Net()(x[rows]).argmax(1) == y[rows])[y[rows] >= 0].double().mean().item()

    (x, y), theirs = ragged_data(72), accuracy()
    ours = as_metric(theirs)
    trainer = still_trainer({"all": ours, "recent": RunningAverage(accuracy(), alpha=0.5)})

    @trainer.on(Events.ITERATION_COMPLETED(once=2))
    def look():
        with stops("only this rank's batches"):
            theirs.compute()
        assert ours.compute_over_ranks() == pytest.approx(right(slice(48)))

    found = trainer.run(loader_of(x, y, BATCH)).metrics
    assert found["all"] == theirs.compute() == pytest.approx(right(slice(72)))
    assert found["recent"] == pytest.approx(right(slice(24)) / 4 + right(slice(24, 48)) / 4 + right(slice(48, 72)) / 2)

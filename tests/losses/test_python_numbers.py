"""A loss may read a statistic with `.item()`. Whatever Python does with it, the result is exact or the run stops."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from disttrain import create_supervised_evaluator, create_supervised_trainer
from disttrain.metrics import Loss
from tests.architectures import WINDOW, check_exact
from tests.layouts import CPU, DDP, FSDP, FSDP1, ZERO3
from tests.ranks import on_ranks
from tests.support import record, sgd, stops, update_error, weights_of

UPDATES = 6


class Detector(nn.Module):
    def __init__(self, loss=None):
        super().__init__()
        self.head, self.loss = nn.Linear(6, 1), loss

    def forward(self, x, labels=None):
        scores = self.head(x)[:, 0]
        return scores if self.loss is None else SimpleNamespace(loss=self.loss(scores, labels))


def samples(first_positive):
    """From that sample on, most batches of three have one positive, and the others have none."""
    x = torch.randn(UPDATES * WINDOW, 6, generator=torch.Generator().manual_seed(0))
    return [{"x": row, "labels": torch.tensor(int(n >= first_positive and n % 9 in (1, 4)))} for n, row in enumerate(x)]


def each(scores, y, **options):
    return F.binary_cross_entropy_with_logits(scores, y.to(scores), reduction="none", **options)


def at_least_one(scores, y):
    return each(scores, y).sum() / max(1, y.sum().item())


def at_least_one_float(scores, y):
    return each(scores, y).sum() / max(1, y.float().sum().item())


def over_the_rest(scores, y):
    return each(scores, y).sum() / (len(y) - int(y.sum()))


def only_logged(scores, y):
    loss = each(scores, y).mean()
    print(f"perplexity {math.exp(loss.item()):.1f} with {int(y.sum())} positives", end="\r")
    return loss


def with_a_floor(scores, y):
    return each(scores, y).sum() / max(3, y.sum().item())


def with_a_fallback(scores, y):
    return each(scores, y).sum() / (y.sum().item() or len(y))


def with_a_class_weight(scores, y):
    return each(scores, y, pos_weight=scores.new_tensor(len(y) / max(1, int(y.sum())))).mean()


def over_the_classes(scores, y):
    return each(scores, y).mean() / (int(y.max()) + 1)


FOLLOWED = [at_least_one, at_least_one_float, over_the_rest, only_logged]
HIDDEN = [with_a_floor, with_a_fallback, with_a_class_weight, over_the_classes]
STARTS = [0, 3 * WINDOW + 6]


def trained_plainly(model, loss, data, updates):
    model = copy.deepcopy(model).double()
    optimizer, losses = sgd(model, 0.05), []
    for first in range(0, updates * WINDOW, WINDOW):
        batch = default_collate(data[first : first + WINDOW])
        optimizer.zero_grad()
        losses.append(loss(model.head(batch["x"].double())[:, 0], batch["labels"]))
        losses[-1].backward()
        optimizer.step()
    return model, [value.item() for value in losses]


@on_ranks([CPU, DDP], loss=FOLLOWED + HIDDEN, first_positive=STARTS)
def test_a_loss_fn_is_exact(ranks, loss, first_positive):
    model, data = Detector(), samples(first_positive)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    reference, expected = trained_plainly(model, loss, data, UPDATES)
    loader = DataLoader([(sample["x"], sample["labels"]) for sample in data], 3)
    trainer = create_supervised_trainer(model, sgd(model, 0.05), loss, global_batch_size=WINDOW)
    losses = record(trainer, "loss")
    trainer.run(loader)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert update_error(start, weights_of(trainer), dict(reference.named_parameters())) < 1e-5
    whole = default_collate(data)
    evaluated = create_supervised_evaluator(model, {"loss": Loss(loss)}).run(loader).metrics["loss"]
    assert evaluated == pytest.approx(loss(reference(whole["x"].double()), whole["labels"]).item(), rel=1e-5)


@on_ranks([CPU, FSDP, FSDP1, ZERO3], loss=FOLLOWED, first_positive=STARTS)
def test_a_model_may_divide_by_a_count_or_log_it(ranks, loss, first_positive):
    check_exact(Detector(loss), samples(first_positive), default_collate, 3, rate=0.05)


@on_ranks([CPU, FSDP, FSDP1, ZERO3], loss=HIDDEN, first_positive=STARTS)
def test_any_other_use_in_a_model_stops_before_a_wrong_update(ranks, loss, first_positive):
    model, data = Detector(loss), samples(first_positive)
    _, expected = trained_plainly(model, loss, data, UPDATES)
    trainer = create_supervised_trainer(model, sgd(model, 0.05), global_batch_size=WINDOW)
    losses = record(trainer, "loss")
    with stops("reads a number with .item.*keep it a tensor"):
        trainer.run(DataLoader(data, 3))
    assert losses == pytest.approx(expected[: len(losses)], rel=1e-5)
    with stops("'loss' would depend on how the data is batched"):
        create_supervised_evaluator(model, {"loss": Loss()}).run(DataLoader(data, 3))


def test_a_length_is_never_replaced_by_a_large_number():
    lengths = []

    def trimmed(scores, y):
        lengths.append(length := int(y.max()) + 1)
        return each(scores, y).mean() + 0 * torch.ones(length).sum()

    model = Detector(trimmed)
    create_supervised_trainer(model, sgd(model), global_batch_size=WINDOW).run(DataLoader(samples(0), 3))
    assert max(lengths) <= 3

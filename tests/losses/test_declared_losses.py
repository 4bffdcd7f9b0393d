"""A count_fn that fits its loss is used, and one that does not stops the run."""

import copy
import functools
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Normal
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from disttrain import ConfigurationError, Events, create_supervised_trainer
from tests.exactness import WINDOW
from tests.layouts import CPU, DDP, FSDP, FSDP1, MAIN, ZERO2, ZERO3, Layout
from tests.ranks import on_ranks
from tests.support import (
    CLASSES,
    TOKENS,
    Net,
    loader_of,
    ragged_data,
    record,
    reference_run,
    sgd,
    stops,
    update_error,
    warns,
    weights_of,
    windows_of,
)

BACKENDS = [*MAIN, FSDP1, ZERO3]
X, Y = ragged_data()
MASK = Y != -100
CLASS_WEIGHTS = torch.arange(1.0, CLASSES + 1)
WRONG_COUNT, NO_MEAN = "count_fn does not return what", "is no mean over what it counts"


def train(loss_fn, y=Y, batch_size=4, model=None, **options):
    model = model or Net()
    options = {"global_batch_size": WINDOW} | options
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, **options)
    trainer.run(DataLoader(list(zip(X, y, strict=False)), batch_size), max_epochs=2)
    return trainer


def masked_mean(y_pred, y):
    labels, mask = y
    return (cross_entropy(y_pred, labels, reduction="none") * mask).sum() / mask.sum()


def info_nce(y_pred, y):
    return cross_entropy(y_pred[..., 0] @ y_pred[..., 1].T, torch.arange(len(y_pred)))


def dice(y_pred, y, dims=(0, 1, 2)):
    scores, truth = y_pred.softmax(1), functional.one_hot(y.clamp(min=0), CLASSES).transpose(1, 2)
    return (1 - 2 * (scores * truth).sum(dims) / (scores.square() + truth).sum(dims)).mean()


def overwrites_its_target(y_pred, y):
    y[y == 255] = -100
    return cross_entropy(y_pred, y)


def packed(labels):
    return pack_padded_sequence(labels, (labels != -100).sum(1), batch_first=True, enforce_sorted=False)


def over_packed(y_pred, y):
    return cross_entropy(y_pred, pad_packed_sequence(y, True, -100, TOKENS)[0])


def over_concatenated(y_pred, y):
    labels, lengths = y
    return cross_entropy(y_pred.transpose(1, 2)[torch.arange(TOKENS) < lengths[:, None]], labels)


def concatenated(batch):
    return batch[0], (batch[1][batch[1] != -100], (batch[1] != -100).sum(1))


def likelihood(y_pred, y):
    return -(y_pred.log_prob(torch.zeros(())) * y[1]).sum() / y[1].sum()


WITH_MASKS = list(zip(Y, MASK, strict=True))
WITH_255 = Y.where(MASK, 255)
# By name: the loss, the targets, the trainer's options, and the count_fn that makes it exact.
MISCOUNTED = {
    "ignore_index": (lambda p, y: cross_entropy(p, y, ignore_index=255), WITH_255, {}, lambda y: (y != 255).sum()),
    "overwritten": (overwrites_its_target, WITH_255, {}, lambda y: (y != 255).sum()),
    "class_weights": (lambda p, y: cross_entropy(p, y, CLASS_WEIGHTS), Y, {}, lambda y: CLASS_WEIGHTS[y[y >= 0]].sum()),
    "masked_mean": (masked_mean, WITH_MASKS, {}, lambda y: y[1].sum()),
    "terms": (lambda p, y: {"loss": masked_mean(p, y), "n": 1.0}, WITH_MASKS, {}, lambda y: y[1].sum()),
    "packed": (over_packed, Y, {"prepare_batch": lambda b: (b[0], packed(b[1]))}, lambda y: len(y.data)),
    "concatenated": (over_concatenated, Y, {"prepare_batch": concatenated}, lambda y: len(y[0])),
    "time_first": (
        lambda p, y: masked_mean(p.permute(1, 2, 0), [part.T for part in y]), WITH_MASKS,
        {"prepare_batch": lambda b: (b[0], [part.T for part in b[1]]), "model_transform": lambda p: p.permute(2, 0, 1)},
        lambda y: y[1].sum(),
    ),
    "distribution": (likelihood, WITH_MASKS, {"model_transform": lambda p: Normal(p[:, 0], 1)}, lambda y: y[1].sum()),
}  # fmt: skip


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", MISCOUNTED)
def test_a_hidden_denominator_is_exact_with_its_count_fn_and_without(name, batch_size):
    loss_fn, y, options, count_fn = MISCOUNTED[name]
    with warns():
        one_batch = weights_of(train(loss_fn, y, WINDOW, **options))
        for count in (None, count_fn):
            torch.testing.assert_close(weights_of(train(loss_fn, y, batch_size, count_fn=count, **options)), one_batch)
    with stops("count_fn"):
        train(loss_fn, y, batch_size, count_fn=lambda y: 1, **options)


@on_ranks([*BACKENDS, Layout("fsdp", 2, "bf16")])
def test_a_wrong_count_stops_every_rank_before_the_step(ranks):
    for pattern, loss_fn, y in (
        (WRONG_COUNT, masked_mean, WITH_MASKS),
        (NO_MEAN, info_nce, Y),
        (WRONG_COUNT, lambda p, y: cross_entropy(p, y, reduction="sum"), Y),
    ):
        model = Net()
        trainer = create_supervised_trainer(model, sgd(model), loss_fn, count_fn=lambda y: 4, global_batch_size=WINDOW)
        with stops(pattern):
            trainer.run(DataLoader(list(zip(X, y, strict=True)), 4))
        torch.testing.assert_close(weights_of(trainer), Net().state_dict())


def test_a_wrong_count_shows_while_all_losses_are_equal():
    model = Net()
    nn.init.zeros_(model.head.weight), nn.init.zeros_(model.head.bias)
    with stops(WRONG_COUNT):
        train(masked_mean, WITH_MASKS, model=model, count_fn=lambda y: len(y[0]))


def test_a_term_that_is_only_logged_never_stops_the_run():
    def logged(y_pred, y):
        nll, size = cross_entropy(y_pred, y), y_pred.square().mean()
        return {"loss": 2 * nll, "nll": nll, "size": size, "largest": y_pred.max()}

    def detached(y_pred, y):
        return {"nll": cross_entropy(y_pred, y), "size": y_pred.detach().square().mean()}

    def counts(y):
        return dict.fromkeys(["nll", "size", "largest"], (y != -100).sum())

    assert (
        train(logged, count_fn=counts).state.iteration
        == train(logged, count_fn=lambda y: counts(y)["nll"]).state.iteration
    )
    assert train(detached, count_fn=lambda y: {name: counts(y)[name] for name in ("nll", "size")}).state.iteration == 6


def test_a_check_that_cannot_be_made_says_so_and_one_that_crashes_raises(capsys, monkeypatch):
    train(only_full_batches, Y[:48], count_fn=lambda y: (y != -100).sum())
    assert "count_fn is taken on trust" in (printed := capsys.readouterr().out) and "AssertionError" in printed
    monkeypatch.setattr("disttrain.losses.trials.derive", lambda *_: 1 / 0)
    for count_fn in (None, len):
        with pytest.raises(ZeroDivisionError):
            train(masked_mean, WITH_MASKS, count_fn=count_fn)


def test_the_check_has_a_switch():
    assert train(dice, count_fn=len, skip_checks=["loss"]).state.iteration == 6
    with pytest.raises(ConfigurationError, match=r"skip_checks must be.*'batchnorm'"):
        train(dice, skip_checks=["los"])


def test_a_loss_may_keep_files_and_locks(tmp_path):
    with (tmp_path / "log").open("w") as log:
        found = weights_of(train(Experiment(log, draws=True).loss, WITH_MASKS))
        assert not log.closed
    torch.testing.assert_close(found, weights_of(train(masked_mean, WITH_MASKS, WINDOW)))


class Experiment:
    """Keeps its loss beside things that cannot be copied."""

    def __init__(self, log, draws):
        self.log, self.lock, self.numbers = log, threading.Lock(), (number for number in range(1000))
        self.last, self.draws = None, draws

    def loss(self, y_pred, y):
        self.last = masked_mean(y_pred, y)
        return self.last + (0 * next(self.numbers) if self.draws else 0)


def declared_sum(y_pred, y):
    return cross_entropy(y_pred, y, reduction="sum") / 10


declared_sum.reduction = "sum"


def only_full_batches(y_pred, y):
    assert len(y) == 4
    return cross_entropy(y_pred, y)


RIGHT = {
    "lambda": lambda p, y: cross_entropy(p, y, label_smoothing=0.1),
    "constant_term": lambda p, y: cross_entropy(p, y) + 3,
    "in_place": lambda p, y: cross_entropy(p.mul_(0.5), y),
    "declared_sum": declared_sum,
    "partial": functools.partial(lambda p, y, scale: scale * cross_entropy(p, y), scale=2),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_mean_or_a_sum_needs_no_count(name):
    with warns():
        torch.testing.assert_close(weights_of(train(RIGHT[name])), weights_of(train(RIGHT[name], batch_size=WINDOW)))


def test_losses_per_sample_and_with_indices_are_silent():
    def with_row_numbers(batch):
        rows, columns = (batch[1] != -100).nonzero().T
        return batch[0], torch.stack([rows, columns, batch[1][rows, columns]], 1)

    with warns():
        train(functools.partial(dice, dims=(1, 2)), count_fn=len)
        train(lambda p, y: cross_entropy(p[y[:, 0], :, y[:, 1]], y[:, 2]), prepare_batch=with_row_numbers, count_fn=len)


def gathered_negatives(y_pred, y):
    from torch.distributed.nn import all_gather

    own, everyone = y_pred[..., 0], torch.cat(all_gather(y_pred[..., 1].contiguous()))
    return cross_entropy(own @ everyone.T, torch.arange(len(own)) + dist.get_rank() * len(own))


def logs_over_ranks(y_pred, y):
    loss = cross_entropy(y_pred, y)
    dist.all_reduce(loss.detach().clone())
    return loss


class Centred(Net):
    def forward(self, x):
        total = x.sum(0)
        dist.all_reduce(total)
        return super().forward(x - total / 4)


@on_ranks([DDP, FSDP, FSDP1, ZERO2, ZERO3])
def test_a_collective_beside_a_filler_stops_and_the_window_can_be_dropped(ranks):
    def run(model, loss_fn, data, **options):
        trainer = create_supervised_trainer(model, sgd(model), loss_fn, count_fn=len, **options)
        seen = record(trainer, "iteration")
        trainer.run(data)
        return seen

    five_batches = loader_of(X[:10], Y[:10])
    with stops("gathered_negatives uses a collective.*drop_last_window=True"):
        run(Net(), gathered_negatives, five_batches)
    with stops(r"Centred\.forward uses a collective"):
        run(Centred(), lambda p, y: p.mean(), iter(five_batches))
    with warns():
        assert run(Net(), gathered_negatives, five_batches, drop_last_window=True) == [1, 2]
        assert run(Centred(), lambda p, y: p.mean(), iter(five_batches), drop_last_window=True) == [1, 2]
        assert run(Net(), lambda p, y: p.mean(), five_batches) == [1, 2, 3]

    reference, model = Net().double(), Net()
    optimizer = sgd(reference)
    for x in X[:8].split(4):
        optimizer.zero_grad()
        info_nce(reference(x.double()), None).backward()
        optimizer.step()
    trainer = create_supervised_trainer(model, sgd(model), gathered_negatives, count_fn=len, drop_last_window=True)
    trainer.run(five_batches)
    torch.testing.assert_close(weights_of(trainer), reference.float().state_dict())


@on_ranks([DDP, FSDP, ZERO2])
def test_a_loss_with_a_collective_must_be_declared(ranks):
    for loss_fn in (gathered_negatives, logs_over_ranks):
        model = Net()
        with stops(f"{loss_fn.__name__} uses a collective of its own within the loss.*pass count_fn"):
            create_supervised_trainer(model, sgd(model), loss_fn).run(loader_of(X[:32], Y[:32], 4))


@on_ranks([CPU, DDP])
def test_a_steady_update_calls_the_loss_once_per_batch(ranks):
    model = Net()
    trainer = create_supervised_trainer(
        model, sgd(model), lambda p, y: print("loss") or cross_entropy(p, y), gradient_accumulation_steps=2
    )
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: print("update"))
    trainer.run([(X[:4], Y[:4])] * 2 * ranks.size * 20)
    calls = [text.count("loss") for text in ranks.stdout.getvalue().split("update")[1:]]
    assert [number for number, count in enumerate(calls, 1) if count != 2] == [1, 2, 16]


CHANGES = {
    "new_weights": lambda loss_fn: setattr(loss_fn, "weight", CLASS_WEIGHTS.to(loss_fn.weight)),
    "edited_weights": lambda loss_fn: loss_fn.weight.copy_(CLASS_WEIGHTS),
    "ignore_index": lambda loss_fn: setattr(loss_fn, "ignore_index", 0),
    "reduction": lambda loss_fn: setattr(loss_fn, "reduction", "sum"),
}


@on_ranks(MAIN, change=list(CHANGES))
def test_a_loss_that_a_handler_changes_between_updates_is_counted_anew(ranks, change):
    y, model = Y.clamp(min=0), Net()
    loss_fn, plain_loss = (nn.CrossEntropyLoss(torch.ones(CLASSES, dtype=t)) for t in (torch.float32, torch.float64))
    start = copy.deepcopy(model.state_dict())
    expected = reference_run(
        model,
        lambda model: sgd(model, 0.01),
        lambda y_pred, y: plain_loss(y_pred, y),
        windows_of(X, y, WINDOW),
        before_update=lambda _, number: number == 2 and CHANGES[change](plain_loss),
    )
    trainer = create_supervised_trainer(model, sgd(model, 0.01), loss_fn, global_batch_size=WINDOW)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: CHANGES[change](loss_fn))
    losses = record(trainer, "loss")
    with warns():
        trainer.run(loader_of(X, y, 4))
    assert losses == pytest.approx([update.loss for update in expected], rel=1e-5)
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-4


@pytest.mark.parametrize("change", CHANGES)
def test_a_loss_that_changes_after_the_counting_stops(change):
    model, loss_fn = Net(), nn.CrossEntropyLoss(torch.ones(CLASSES))
    trainer = create_supervised_trainer(model, sgd(model, 0.01), loss_fn, global_batch_size=WINDOW)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: CHANGES[change](loss_fn))
    with stops("after this update's targets were counted"):
        trainer.run(loader_of(X, Y.clamp(min=0), 4))


def test_outputs_that_are_not_one_row_per_sample_are_silent():
    anchors = torch.randn(7, 1)
    with warns():
        train(lambda p, y: cross_entropy(p, torch.cat([y, y])), model_fn=lambda m, x: m(torch.cat([x, x.flip(2)])))
        train(lambda p, y: cross_entropy(p[0] * p[1].mean(), y), model_fn=lambda m, x: (m(x), anchors))

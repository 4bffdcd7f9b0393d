"""`Validation`, and scores that belong to the weights which earned them."""

import json

import pytest
import torch
from torch import nn

from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint, TensorboardLogger, Validation
from disttrain.metrics import Accuracy, Average, Loss
from tests.event_logs import read_log
from tests.layouts import CPU, FSDP, ZERO3
from tests.ranks import on_ranks
from tests.support import CLASSES, Net, distance, loader_of, ragged_data, reference_run, sgd, weights_of, windows_of

LOSS, EVERY_FIVE = nn.CrossEntropyLoss(), Events.ITERATION_COMPLETED(every=5)
X, Y = ragged_data(48)
HELD_OUT = ragged_data(13, seed=2)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(CLASSES, 1))

    def forward(self, scores, y):
        loss = LOSS(scores - self.centre, y)
        self.centre.lerp_(scores.detach().mean((0, 2))[:, None], 0.5)
        return loss


def new_trainer():
    """Its batches need `prepare_batch`, and its outputs `model_transform`."""
    model = Net()
    return create_supervised_trainer(
        model,
        sgd(model, 1.0),
        LOSS,
        global_batch_size=12,
        prepare_batch=lambda batch: (batch[1], batch[0]),
        model_transform=lambda scores: 2 * scores,
    )


def swapped(x, y):
    return loader_of(y, x, 3)


def in_plain_torch(updates):
    """By update, the weights and their loss on the held-out data."""
    found, model = {}, Net().double()
    windows = windows_of(X, Y, 12, 20)[:updates]
    for number, update in enumerate(
        reference_run(Net(), lambda m: sgd(m, 1.0), lambda o, y: LOSS(2 * o, y), windows), 1
    ):
        model.load_state_dict(update.weights)
        found[number] = update.weights, LOSS(2 * model(HELD_OUT[0].double()), HELD_OUT[1]).item()
    return found


def scores_in(folder):
    manifests = (json.loads((path / "manifest.json").read_text()) for path in sorted(folder.glob("update-*")))
    return {manifest["iteration"]: manifest["score"] for manifest in manifests}


@on_ranks([CPU, FSDP, ZERO3], stop_at=[None, 5, 7, 12])
def test_it_evaluates_logs_and_ends_on_the_best_weights_across_a_resume(ranks, stop_at):
    expected = in_plain_torch(12)
    losses = {number: expected[number][1] for number in (5, 10, 12)}
    best = min(losses, key=losses.get)
    assert best != 12
    for is_killed in [True, False] if stop_at else [False]:
        trainer = new_trainer()
        with TensorboardLogger(ranks.tmp / "logs") as logger:
            validation = Validation(swapped(*HELD_OUT), dirname=ranks.tmp / "run", load_best=True, logger=logger)
            validation.attach(trainer, EVERY_FIVE)
            if is_killed:
                trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop_at, priority=-1000), lambda: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    trainer.run(swapped(X, Y), max_iters=12)
            else:
                trainer.run(swapped(X, Y), max_iters=12)
    assert read_log(ranks, ranks.tmp / "logs").scalars["validation/loss"] == pytest.approx(losses, rel=1e-4)
    assert validation.metrics["loss"] == pytest.approx(losses[12], rel=1e-4)
    assert scores_in(ranks.tmp / "run") == pytest.approx({n: -losses[n] for n in {best, 10, 12}}, rel=1e-4)
    assert distance(weights_of(trainer), expected[best][0]) < 1e-4


def test_it_stops_early_by_one_of_several_sets_and_stays_stopped(tmp_path):
    losses = [loss for _, loss in in_plain_torch(40).values()]
    last = next(n for n in range(3, 41) if min(losses[n - 2 : n]) >= min(losses[: n - 2]))
    for _ in range(2):
        trainer, sets = new_trainer(), {"seen": swapped(X, Y), "new": swapped(*HELD_OUT)}
        validation = Validation(sets, {"accuracy": Accuracy()}, dirname=tmp_path, best="new/loss", patience=2)
        validation.attach(trainer, Events.ITERATION_COMPLETED)
        assert trainer.run(swapped(X, Y), max_iters=40).iteration == last < 40
        assert list(validation.metrics) == ["seen/loss", "seen/accuracy", "new/loss", "new/accuracy"]
        assert validation.metrics["new/loss"] == pytest.approx(losses[last - 1], rel=1e-4)


def test_the_validation_data_leaves_no_trace_in_the_loss():
    results = []
    for validates in (False, True):
        model, loss_fn = Net(), Centred()
        trainer = create_supervised_trainer(model, sgd(model), loss_fn)
        if validates:
            Validation(loader_of(*HELD_OUT, 13)).attach(trainer, Events.ITERATION_COMPLETED)
        trainer.run(loader_of(X, Y, 12))
        results.append((weights_of(trainer), loss_fn.centre))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_best": True}, "Pass dirname="),
        ({"keep_last": 3}, "keep_last needs checkpoints"),
        ({"metrics": {"error": Average(torch.mean)}, "best": "error"}, "mode must say"),
        ({"best": "acuracy", "mode": "max"}, r"the results are \['loss'\]"),
        ({"data": iter([])}, "got an iterator"),
    ],
)
def test_bad_arguments(options, message):
    trainer = new_trainer()
    with pytest.raises(ConfigurationError, match=message):
        Validation(**{"data": swapped(*HELD_OUT)} | options).attach(trainer)
        trainer.run(swapped(X, Y))


@pytest.mark.parametrize("limits", [[12], [11, 12]])
def test_a_checkpoint_never_gets_the_score_of_other_weights(tmp_path, limits):
    for limit in limits:
        model = Net()
        trainer = create_supervised_trainer(model, sgd(model), LOSS)
        evaluator = create_supervised_evaluator(model, {"loss": Loss(LOSS)})
        trainer.add_event_handler(EVERY_FIVE, lambda _, evaluator=evaluator: evaluator.run(loader_of(*HELD_OUT)))
        score = lambda _, evaluator=evaluator: -evaluator.state.metrics["loss"]  # noqa: E731
        Checkpoint(tmp_path, None, score_function=score).attach(trainer, EVERY_FIVE | Events.COMPLETED)
        trainer.run(loader_of(X, Y), max_iters=limit)
    scores = scores_in(tmp_path)
    assert scores[12] is None and scores[5] != scores[10] < 0

"""A run that diverges goes back, and ends as a plain loop that never saw the bad data."""

import json
import math

import pytest
import torch
from torch import nn

from disttrain import ConfigurationError, DisttrainError, Events, create_supervised_trainer, on_plateau, sharded
from disttrain.cli import main
from disttrain.guards import guard_of
from disttrain.handlers import Checkpoint, EarlyStopping, EMAHandler, ProgressBar, RollBack, TensorboardLogger
from tests.event_logs import read_log
from tests.layouts import BF16, CPU, DDP, FP16, FSDP, MAIN, SHIPPED, THREE_RANKS, ZERO2
from tests.ranks import on_ranks
from tests.resuming import Crash, assert_same_tensors, names_in
from tests.support import (
    Block,
    loader_of,
    record,
    reference_run,
    sgd,
    toy_batches,
    toy_trainer,
    update_error,
    warns,
    weights_of,
)

WINDOW, UPDATES = 6, 30
# The targets of updates 18 to 22 are far off. With a patience of 3 and a lookback of 4, the run leaves out 14 to 20,
# and then all up to the third good loss.
POISONED, LEFT_OUT = range(18, 23), range(14, 26)


class Regressor(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.head = Block(4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.block(x))


def data(poisoned=POISONED, poison=30.0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(WINDOW * UPDATES, 4, generator=generator)
    y = 0.3 * x[:, :1] + torch.randn(len(x), 1, generator=generator).sign()
    for update in poisoned:
        y[(update - 1) * WINDOW : update * WINDOW] += poison
    return x, y


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def decay(optimizer, total):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.97**step)


def mse(prediction, y):
    return nn.functional.mse_loss(prediction.to(y.dtype), y)


class Run:
    def __init__(self, folder, every=5, background=False, make_optimizer=momentum, **options):
        self.model = Regressor()
        self.trainer = create_supervised_trainer(
            self.model, make_optimizer(self.model), mse, global_batch_size=WINDOW, lr_scheduler=decay
        )
        self.checkpoint = Checkpoint(folder / "checkpoints", keep_last=1, background=background)
        self.checkpoint.attach(self.trainer, Events.ITERATION_COMPLETED(every=every))
        RollBack(self.checkpoint, **{"patience": 3, "lookback": 4, "lr_factor": 0.5} | options).attach(self.trainer)
        self.reasons, self.returns = {}, record(self.trainer, "iteration", event=Events.ROLLED_BACK)
        self.trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda t: self.reasons.update({t.state.iteration: t.state.skip_reason})
        )

    @property
    def left_out(self):
        return [update for update, reason in sorted(self.reasons.items()) if reason == "rolled_back"]

    def finish(self, ranks, x_and_y=None):
        self.trainer.run(loader_of(*(x_and_y or data()), WINDOW // ranks.size or 1))
        return weights_of(self.trainer)


def reference():
    """Plain PyTorch without those windows, at half the rate from there on."""
    x, y = data()
    updates = [update for update in range(1, UPDATES + 1) if update not in LEFT_OUT]
    windows = [(x[(n - 1) * WINDOW : n * WINDOW], y[(n - 1) * WINDOW : n * WINDOW]) for n in updates]

    def halved(optimizer, total):
        first = LEFT_OUT[0] - 1
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.97**step * (0.5 if step >= first else 1))

    return reference_run(Regressor(), momentum, mse, windows, lr_scheduler=halved)[-1].weights


@on_ranks([layout for layout in SHIPPED + THREE_RANKS if layout.ranks < 4], every=[5, 99])
def test_it_ends_as_a_plain_loop_without_the_bad_data_whichever_checkpoints_there_are(ranks, every):
    expected, run = reference(), Run(ranks.tmp, every, background=every == 5)
    start = weights_of(run.trainer)
    with warns():
        weights = run.finish(ranks)
    assert run.returns == [10 if every == 5 else 0] and run.left_out == list(LEFT_OUT)
    assert update_error(start, weights, expected) < 1e-5


@on_ranks([layout for layout in BF16 + FP16 if layout.config in ("ddp", "fsdp", "deepspeed_zero2")])
def test_the_decision_is_the_same_in_low_precision(ranks):
    run = Run(ranks.tmp, sigmas=12)
    if scale := run.trainer.backend.loss_scale.state():
        run.trainer.backend.loss_scale.load(1.0, scale[1])
    start = weights_of(run.trainer)
    assert update_error(start, run.finish(ranks), reference()) < 0.05 and run.left_out == list(LEFT_OUT)


@on_ranks([CPU, DDP, ZERO2], crash_at=[(0, 19), (1, 13), (1, 22)])
def test_the_decision_survives_a_resume(ranks, crash_at):
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    expected = Run(ranks.tmp / "unbroken", 99, make_optimizer=adam).finish(ranks)
    first = Run(ranks.tmp, 3, make_optimizer=adam)

    @first.trainer.on(Events.ITERATION_STARTED)
    def crash():
        if (len(first.returns), first.trainer.state.iteration) == crash_at:
            raise Crash

    with pytest.raises(Crash):
        first.finish(ranks)
    second = Run(ranks.tmp, 3, make_optimizer=adam)
    assert_same_tensors(second.finish(ranks), expected)
    assert len(first.returns + second.returns) == 1


@on_ranks([CPU, FSDP])
def test_it_shows_in_the_logs_and_the_report_and_the_best_and_the_average_go_back_too(ranks):
    def with_everything(folder, x_and_y):
        run = Run(folder)
        ema = EMAHandler(run.model, momentum=0.1).attach(run.trainer)
        ProgressBar(line_seconds=0).attach(run.trainer)

        def score(trainer):
            # The ruined weights of update 19 score highest.
            return 9 if trainer.state.loss > 50 and not trainer.state.skip_reason else -abs(trainer.state.iteration - 7)

        best = Checkpoint(folder / "best", keep_last=1, score_function=score)
        best.attach(run.trainer, Events.ITERATION_COMPLETED(once=[7, 19, 30]))
        with TensorboardLogger(folder) as logger:
            logger.watch(run.trainer, norms_every=2)
            run.finish(ranks, x_and_y)
        with ema.applied():
            return best, weights_of(run.trainer)

    best, average = with_everything(ranks.tmp, data(poison=300.0))
    assert_same_tensors(average, with_everything(ranks.tmp / "worse", data(poison=60.0))[1])
    scalars = read_log(ranks).scalars
    assert best.best_checkpoint.name.startswith("update-00000007")
    assert scalars["train/rollbacks"] == {update: update >= 14 for update in range(1, 31)}
    assert scalars["train/skipped_updates"][30] == len(LEFT_OUT)
    assert scalars["lr/group_0"][26] == pytest.approx(0.01 * 0.97**13 * 0.5)
    assert [update for update, loss in scalars["train/loss"].items() if loss > 50] == list(POISONED)
    ranks.stdout.seek(ranks.stdout.truncate(0))
    assert main(["report", str(ranks.tmp), "--json"]) == 0
    finding, *others = json.loads(ranks.stdout.getvalue())["findings"]
    assert not {other["kind"] for other in others} & {"exploding", "skipping"}
    assert finding["kind"] == "rollback" and "leaves out updates 14 to 20" in finding["message"]


@pytest.mark.slow
@on_ranks(MAIN)
def test_it_gives_up_after_its_tries(ranks):
    run = Run(ranks.tmp, tries=2)

    @run.trainer.on(Events.ITERATION_STARTED(after=11))
    def ruin():
        run.trainer.weights.apply_(lambda values: values.fill_(math.nan))

    x, y = data(poisoned=())
    with pytest.raises(DisttrainError, match="gives up, since it has gone back 2 times"):
        run.finish(ranks, (x.repeat(9, 1), y.repeat(9, 1)))
    assert len(run.returns) == 2


def test_what_handlers_changed_since_the_checkpoint_is_undone(tmp_path):
    run, seen = Run(tmp_path), {}
    x, y = data()
    other = loader_of(x[16 * WINDOW :], y[16 * WINDOW :], WINDOW)

    @run.trainer.on(Events.ITERATION_COMPLETED(once=16))
    def change():
        run.model.head.requires_grad_(False).eval()
        run.trainer.set_data(other)

    @run.trainer.on(Events.ITERATION_STARTED)
    def note(trainer):
        is_in_place = torch.equal(trainer.state.batch[0][0], x[(trainer.state.iteration - 1) * WINDOW])
        seen[trainer.state.iteration] = run.model.head.bias.requires_grad, run.model.head.training, is_in_place

    with warns():
        run.trainer.run(loader_of(x, y, WINDOW))
    assert run.returns == [10] and seen == {n: (n <= 16, n <= 16, True) for n in range(1, 31)}


def test_data_that_was_set_before_the_checkpoint_stays_and_a_stream_is_read_again(tmp_path):
    x, y = data()

    class Stream:
        def __iter__(self):
            return iter(loader_of(x[2 * WINDOW :], y[2 * WINDOW :], WINDOW))

    run = Run(tmp_path)
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: run.trainer.set_data(Stream()))
    start = weights_of(run.trainer)
    with warns():
        run.trainer.run(loader_of(x, torch.cat([y[: 2 * WINDOW], -y[2 * WINDOW :]]), WINDOW))
    assert run.returns == [10] and update_error(start, weights_of(run.trainer), reference()) < 1e-5


def test_it_goes_back_across_epochs_with_workers(tmp_path):
    def finish(folder, every):
        run = Run(folder, every)
        epochs = record(run.trainer, "epoch", event=Events.EPOCH_COMPLETED)

        @run.trainer.on(Events.GRADIENTS_COMPUTED(once=17))
        def blow_up():
            run.trainer.gradients.scale_(1e4)

        x, y = data(poisoned=())
        run.trainer.run(loader_of(x[:36], y[:36], 3, shuffle=True, num_workers=1), max_epochs=5)
        return weights_of(run.trainer), epochs

    (weights, epochs), (expected, _) = finish(tmp_path / "a", 5), finish(tmp_path / "b", 99)
    assert_same_tensors(weights, expected)
    assert epochs == [1, 2, 3, 2, 3, 4, 5]


def test_scores_that_stand_still_while_updates_are_left_out_count_for_nothing(tmp_path):
    model, every = Regressor(), Events.ITERATION_COMPLETED

    def applied(trainer):
        return trainer.state.iteration - trainer.state.skipped_updates

    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := momentum(model), "max", patience=1)
    trainer = create_supervised_trainer(model, optimizer, mse, lr_scheduler=on_plateau(plateau, applied, every))
    RollBack(Checkpoint(tmp_path).attach(trainer), patience=3, lookback=4).attach(trainer)
    EarlyStopping(2, applied, trainer).attach(trainer, every)
    state = trainer.run(loader_of(*data(), WINDOW))
    assert (state.iteration, state.skipped_updates, state.learning_rates) == (UPDATES, len(LEFT_OUT), [0.01])


def test_a_resume_without_it_warns(tmp_path):
    Run(tmp_path).trainer.run(loader_of(*data(), WINDOW))
    trainer = create_supervised_trainer(model := Regressor(), momentum(model), mse, lr_scheduler=decay)
    Checkpoint(tmp_path / "checkpoints").attach(trainer)
    with warns("has rolled back, but this trainer has no RollBack"):
        trainer.run(loader_of(*data(), WINDOW))


def test_a_healthy_run_is_left_alone(tmp_path):
    class One:
        size = 1

    x, y = data(poisoned=())
    run = Run(tmp_path)
    start = weights_of(run.trainer)
    windows = list(zip(x.split(WINDOW), y.split(WINDOW), strict=True))
    expected = reference_run(Regressor(), momentum, mse, windows, lr_scheduler=decay)[-1].weights
    with warns():
        assert update_error(start, run.finish(One, (x, y)), expected) < 1e-5
    assert not run.returns and [name[13:15] for name in names_in(tmp_path / "checkpoints")] == ["25", "30"]


def test_a_run_that_ends_while_it_diverges_says_so(tmp_path):
    with warns("ended after 2 bad updates"):
        Run(tmp_path / "a").trainer.run(loader_of(*data(poisoned=(29, 30)), WINDOW))
    with warns("still leaving updates out, so its weights are those from before update 21"):
        Run(tmp_path / "b").trainer.run(loader_of(*data(poisoned=range(25, 31)), WINDOW))


def test_a_good_loss_amid_the_bad_data_does_not_end_the_leaving_out(tmp_path):
    run = Run(tmp_path)
    run.trainer.run(loader_of(*data(poisoned=(18, 19, 20, 23, 25)), WINDOW))
    assert run.returns == [10] and run.left_out == list(range(14, 29))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t, c: RollBack("runs/a"), "Checkpoint first"),
        (lambda t, c: RollBack(c, lr_factor=2), "at most 1"),
        (lambda t, c: RollBack(c, tries=0), "tries"),
        (lambda t, c: RollBack(c, patience=10).attach(t), "max_consecutive_skips"),
        (lambda t, c: RollBack(c).attach(toy_trainer(on_nonfinite="raise")), "on_nonfinite"),
        (lambda t, c: RollBack(c).attach(t) and t.run(toy_batches([1])), "not attached"),
        (lambda t, c: RollBack(c.attach(t)).attach(t) and t.run(iter(toy_batches([1]))), "read only once"),
        (lambda t, c: RollBack(c.attach(t)).attach(t) and t.run(sharded(iter(toy_batches([1])))), "read only once"),
    ],
)
def test_mistakes_are_named(tmp_path, mistake, message):
    with pytest.raises(ConfigurationError, match=message):
        mistake(toy_trainer(), Checkpoint(tmp_path))


@pytest.mark.parametrize("kind", ["harder", "not finite", "harder for good"])
def test_it_never_ends_a_run_that_heals_by_itself(tmp_path, kind):
    def batch(update):
        x = torch.randn(8, 3, generator=torch.Generator().manual_seed(update))
        is_hard = update >= 150 if kind == "harder for good" else update % 150 >= 142
        y = x.sum(1, keepdim=True) + 0.1 * x[:, :1].flip(0)
        return x, y + (math.nan if kind == "not finite" else 3 * x[:, 1:2]) if is_hard else y

    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    trainer = create_supervised_trainer(model, sgd(model, 0.05), nn.MSELoss())
    RollBack(Checkpoint(tmp_path).attach(trainer, Events.ITERATION_COMPLETED(every=40))).attach(trainer)
    state = trainer.run([batch(update) for update in range(850)])
    assert state.iteration == 850 and state.loss < 0.1 and guard_of(trainer).recovery.count(850) == 3

"""A loss as people write it gives the update of the whole batch, with all of the trainer's features."""

import copy
import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer, sharded
from disttrain.guards import guard_of
from disttrain.handlers import Checkpoint, NoiseScaleHandler, TensorboardLogger
from disttrain.metrics import Average, Loss
from tests.event_logs import read_log
from tests.exactness import WINDOW, check_against_reference
from tests.layouts import CPU, DDP, FSDP, FSDP1, MAIN, ZERO1, ZERO2, ZERO3, Layout
from tests.ranks import on_ranks
from tests.reference import named_parameters, plain_updates
from tests.support import CLASSES, Net, distance, loader_of, ragged_data, record, sgd, stops, warns, weights_of

pytestmark = pytest.mark.per_backend
BACKENDS = [*MAIN, FSDP1, ZERO1, ZERO3]
X, Y = ragged_data()
# Padded with 0, which is no label.
ZEROS = (Y + 1).clamp(0, CLASSES - 1)


def ignoring(o, y):
    return F.cross_entropy(o, y, ignore_index=0)


def two_denominators(o, y):
    return ignoring(o, y) + 0.3 * F.cross_entropy(o[..., 0], y[:, 0])


def dice(o, y):
    scores, truth = o.softmax(1), F.one_hot(y, CLASSES).transpose(1, 2)
    return 1 - ((2 * (scores * truth).sum((0, 2)) + 1) / ((scores + truth).sum((0, 2)) + 1)).mean() + ignoring(o, y)


def info_nce(o, y):
    return F.cross_entropy(o[..., 0] @ o[..., 1].T, torch.arange(len(o), device=o.device))


def under_a_branch(o, y):
    rare = y[:, -1] == 2
    return ignoring(o, y) + (o[rare].square().mean() if rare.any() else 0)


def in_a_loop(o, y):
    return sum(ignoring(row[None], labels[None]) for row, labels in zip(o, y, strict=True)) / len(y)


def through_python(o, y):
    chosen = y == 3
    return (F.cross_entropy(o, y, reduction="none") * chosen).sum() / max(chosen.sum().item(), 1)


def guarded(o, y):
    y = y * (y[:, :1] > 2)
    return 0 * o.sum() if (y == 0).all() else ignoring(o, y)


ROUTES = [ignoring, two_denominators, dice, info_nce]


@pytest.mark.contract
@on_ranks([*BACKENDS, Layout("cpu", 1, sim=True)], loss=[*ROUTES, under_a_branch, in_a_loop, through_python, guarded])
def test_it_is_exact(ranks, loss):
    with warns():
        trainer = check_against_reference(Net(), (X, ZEROS), loss_fn=loss, max_grad_norm=0.5)
    model = Net().double()
    model.load_state_dict(weights_of(trainer))
    found = create_supervised_evaluator(trainer.model, {"loss": Loss(loss)}).run(loader_of(X, ZEROS, 4)).metrics
    assert found["loss"] == pytest.approx(loss(model(X.double()), ZEROS).item(), rel=1e-5)


def plain_run(model, loss_of, windows, extra=(), rate=0.1):
    """`loss_of(model, window)` in float64. Returns the losses, and the last weights."""
    model = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD([*model.parameters(), *extra], rate)
    updates = list(plain_updates(named_parameters(model), [optimizer], functools.partial(loss_of, model), windows))
    return [update.loss for update in updates], updates[-1].weights


def check(model, loss_fn, data, expected, steps, **options):
    """`steps` is the number of batches in an update."""
    options |= {"gradient_accumulation_steps": steps // (dist.get_world_size() if dist.is_initialized() else 1)}
    trainer = create_supervised_trainer(model, sgd(model, 0.1), loss_fn, **options)
    losses = record(trainer, "loss")
    trainer.run(data)
    assert losses == pytest.approx(expected[0], rel=1e-5)
    assert distance(weights_of(trainer), expected[1]) < 2e-6
    return trainer


def check_samples(model, loss_fn, samples, collate=default_collate, source=lambda loader: loader, **options):
    def loss_of(model, window):
        x, y = collate(window)
        loss = loss_fn(model(x.double()), y)
        return loss["loss"] if isinstance(loss, dict) else loss

    expected = plain_run(model, loss_of, [samples[n : n + 12] for n in range(0, len(samples), 12)])
    return check(model, loss_fn, source(DataLoader(samples, 3, collate_fn=collate)), expected, 4, **options)


@on_ranks([CPU, DDP])
def test_a_denominator_that_first_differs_after_the_last_examination(ranks):
    x, y = ragged_data(21 * 12)
    y = (y + 1).clamp(1, CLASSES - 1)
    y[-12:-8, 1:] = 0
    for loss in (ignoring, two_denominators):
        check_samples(Net(), loss, list(zip(x, y, strict=True)))


def test_a_task_without_labels_in_some_batches_and_labels_that_are_nan():
    def two_tasks(o, y):
        return F.cross_entropy(o[..., 0], y[:, 0]) + F.cross_entropy(o[..., 1], y[:, 1])

    def known_only(o, y):
        return F.mse_loss(o[:, 0][~y.isnan()], y[~y.isnan()].to(o))

    y = Y[:48].clamp(min=0)
    y[torch.arange(48) // 3 % 2 == 1, 1] = -100
    check_samples(Net(), two_tasks, list(zip(X, y, strict=False)))
    check_samples(Net(), known_only, list(zip(X, y.float().where(y > 1, math.nan), strict=False)))


def chosen_first(pairs):
    return default_collate([pair[side] for side in (0, 1) for pair in pairs])


def preference(o, y):
    chosen, rejected = F.cross_entropy(o, y, reduction="none").sum(1).chunk(2)
    return -F.logsigmoid(rejected - chosen).mean()


def two_views(o, y):
    left, right = o[..., 0].chunk(2)
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


@pytest.mark.parametrize("source", [lambda loader: loader, list])
@pytest.mark.parametrize("loss", [preference, two_views])
def test_batches_that_stack_two_rows_per_sample(loss, source):
    rows = list(zip(X[:48], Y[:48], strict=True))
    check_samples(Net(), loss, list(zip(rows[::2], rows[1::2], strict=True)), chosen_first, source)


def with_its_count(samples):
    x, y = default_collate(samples)
    return x, {"labels": y, "tokens": int((y != -100).sum())}


def with_normalised_weights(samples):
    x, y = default_collate(samples)
    return x, (y, (y != -100) / (y != -100).sum())


def test_what_the_collate_function_has_counted_is_followed_or_stops():
    def by_the_count(o, y):
        return F.cross_entropy(o, y["labels"], reduction="sum") / y["tokens"]

    samples = list(zip(X[:48], Y[:48], strict=True))
    check_samples(Net(), by_the_count, samples, with_its_count)
    check_samples(
        Net(), lambda o, y: (F.cross_entropy(o, y[0], reduction="none") * y[1]).sum(), samples, with_normalised_weights
    )
    with stops("belong to a whole batch.*count_fn"):
        check_samples(Net(), by_the_count, samples, with_its_count, list)
    check_samples(Net(), by_the_count, samples, with_its_count, list, count_fn=lambda y: y["tokens"])


def test_labels_that_number_a_batch_s_own_rows_are_not_joined():
    def numbered(samples):
        return default_collate(samples)[0], torch.arange(len(samples))

    with stops("cannot be joined"):
        check_samples(
            Net(), lambda o, y: F.cross_entropy(o[..., 0] @ o[..., 1].T, y), list(zip(X, Y, strict=True)), numbered
        )


@on_ranks([CPU, FSDP], as_factor=[float, torch.tensor])
def test_each_batch_keeps_its_own_mixup_factor(ranks, as_factor):
    def mixup(o, y):
        return y[2] * F.cross_entropy(o, y[0]) + (1 - y[2]) * F.cross_entropy(o, y[1])

    def loss_of(model, window):
        return sum(mixup(model(x.double()), y) * len(x) for x, y in window) / sum(len(x) for x, _ in window)

    draw, labels = random.Random(0), Y.clamp(min=0)
    batches = [(x, (y, y.flip(0), as_factor(draw.random()))) for x, y in zip(X.split(4), labels.split(4), strict=True)]
    with warns():
        check(Net(), mixup, batches, plain_run(Net(), loss_of, [batches[n : n + 4] for n in range(0, 13, 4)]), 4)


class Headless(Net):
    def forward(self, x):
        return self.blocks(self.embed(x)) * self.gate.weight


@on_ranks(BACKENDS)
def test_a_loss_that_calls_the_head_in_chunks(ranks):
    def in_chunks(model, hidden, y):
        chunks = zip(hidden.flatten(0, 1).chunk(3), y.flatten().chunk(3), strict=True)
        return (
            sum(F.cross_entropy(model.head(h), t, ignore_index=0, reduction="sum") for h, t in chunks) / (y != 0).sum()
        )

    model, windows = Headless(), list(zip(X.split(12), ZEROS.split(12), strict=True))
    model.gate.bias.requires_grad_(False)
    expected = plain_run(model, lambda model, window: in_chunks(model, model(window[0].double()), window[1]), windows)
    check(model, lambda hidden, y: in_chunks(model, hidden, y), loader_of(X, ZEROS, 3), expected, 4)


class Detector(Net):
    """Returns only its losses, one of which a layer keeps, and weighs them by a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.balance = nn.Parameter(torch.tensor([0.3]))

    def forward(self, x, labels):
        o = super().forward(x)
        return {
            "classes": ignoring(o, labels) * self.balance.exp().sum(),
            "boxes": o[labels[:, 0] > 1].square().sum() / len(x),
        }


@on_ranks(BACKENDS)
def test_a_model_s_dict_of_losses_is_their_sum(ranks):
    samples = [{"x": x, "labels": y} for x, y in zip(X, ZEROS, strict=True)]
    windows = list(zip(X.double().split(12), ZEROS.split(12), strict=True))
    expected = plain_run(Detector(), lambda model, window: sum(model(*window).values()), windows)
    assert check(Detector(), None, DataLoader(samples, 3), expected, 4).state.loss_terms.keys() == {"classes", "boxes"}


@on_ranks([CPU, FSDP, ZERO3])
def test_a_loss_fn_that_returns_the_model_s_terms(ranks):
    def terms(out, y):
        return {"loss": out["classes"] + 0.5 * out["boxes"], "boxes": out["boxes"].item()}

    samples = [{"x": x, "labels": y} for x, y in zip(X[:48], ZEROS, strict=False)]
    windows = list(zip(X[:48].double().split(12), ZEROS.split(12), strict=False))
    expected = plain_run(Detector(), lambda model, window: terms(model(*window), None)["loss"], windows)
    trainer = check(Detector(), terms, DataLoader(samples, 3), expected, 4)
    plain = Detector().double()
    plain.load_state_dict(expected[1])
    found = create_supervised_evaluator(trainer.model, {"loss": Loss(terms)}).run(DataLoader(samples, 5)).metrics
    assert found["loss"] == pytest.approx(terms(plain(X[:48].double(), ZEROS[:48]), None)["loss"].item(), rel=1e-5)


def test_logged_terms_and_averages_are_those_of_the_whole_batch():
    def terms(o, y):
        right = (o.argmax(1) == y)[y != 0]
        return {"loss": dice(o, y), "right": right.float().mean(), "size": o.abs().mean().item(), "largest": o.max()}

    model = Net()
    trainer = create_supervised_trainer(model, sgd(model, 0.0), terms, global_batch_size=WINDOW)
    Average().attach(trainer, "mean")
    state = trainer.run(loader_of(X[:WINDOW], ZEROS[:WINDOW]))
    expected = {name: float(value) for name, value in terms(Net()(X[:WINDOW]).detach(), ZEROS[:WINDOW]).items()}
    assert state.loss_terms | {"loss": state.loss} == pytest.approx(expected, rel=1e-5)
    assert state.metrics["mean"] == pytest.approx(expected["loss"], rel=1e-5)


@on_ranks([CPU, DDP], loss=ROUTES, in_place=[False, True])
def test_a_handler_may_add_to_the_loss_and_sees_each_batch_once(ranks, loss, in_place):
    def penalised(model, value):
        return 2 * value + 0.1 * model.head.weight.square().sum()

    model, windows = Net(), list(zip(X.double().split(12), ZEROS.split(12), strict=True))
    expected = plain_run(model, lambda model, window: penalised(model, loss(model(window[0]), window[1])), windows)
    trainer = create_supervised_trainer(model, sgd(model, 0.1), loss, global_batch_size=12)
    losses, seen = record(trainer, "loss"), record(trainer, "iteration", event=Events.LOSS_COMPUTED)

    @trainer.on(Events.LOSS_COMPUTED)
    def add(engine):
        micro = engine.state.micro_batch
        if in_place:
            micro.loss += penalised(model, micro.loss) - micro.loss
        else:
            micro.loss = penalised(model, micro.loss)

    trainer.run(loader_of(X, ZEROS, 3))
    assert losses == pytest.approx(expected[0], rel=1e-5) and distance(weights_of(trainer), expected[1]) < 2e-6
    assert sum(ranks.gather(len(seen))) == 17


class Scaled(nn.Module):
    def __init__(self, is_trainable):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()), is_trainable)

    def forward(self, o, y):
        return ignoring(self.scale * o, y)


@pytest.mark.parametrize("is_a_module", [False, True])
@pytest.mark.parametrize("frozen_updates", [0, 5])
def test_a_parameter_that_the_script_steps_gets_its_true_gradient(is_a_module, frozen_updates):
    def trained(batch_size):
        model, loss = Net(), Scaled(is_trainable=not frozen_updates)
        loss_fn = loss if is_a_module else lambda o, y: loss(o, y)
        trainer = create_supervised_trainer(model, sgd(model, 0.01), loss_fn, global_batch_size=12)
        gradients = []

        @trainer.on(Events.ITERATION_COMPLETED(after=max(frozen_updates - 1, 0)))
        def take_the_gradient():
            gradients.append(loss.scale.grad)
            loss.scale.requires_grad_().grad = None

        trainer.run(loader_of(X, ZEROS, batch_size), max_iters=24)
        return gradients

    torch.testing.assert_close(trained(3), trained(12))


class Centred(nn.Module):
    """Has a parameter, and a state that follows the batches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(CLASSES, 1))
        self.sharpness, self.calls = nn.Parameter(torch.ones(1)), []

    def forward(self, o, y):
        loss = ignoring((o - self.centre) * self.sharpness, y)
        self.centre = 0.5 * self.centre + 0.5 * o.detach().mean((0, 2))[:, None]
        self.calls.append(len(o))
        return loss


@on_ranks([CPU, DDP, FSDP])
def test_a_loss_s_state_advances_once_per_update(ranks):
    model, loss_fn, plain = Net(), Centred(), Centred().double()
    windows = list(zip(X.double().split(12), ZEROS.split(12), strict=True))
    expected = plain_run(model, lambda model, window: plain(model(window[0]), window[1]), windows, plain.parameters())
    optimizer = torch.optim.SGD([*model.parameters(), *loss_fn.parameters()], 0.1)
    trainer = create_supervised_trainer(model, optimizer, loss_fn, global_batch_size=12)
    trainer.run(loader_of(X, ZEROS, 3))
    assert distance(weights_of(trainer), expected[1] | {"loss_fn.sharpness": plain.sharpness}) < 2e-6
    assert loss_fn.calls == plain.calls
    torch.testing.assert_close(loss_fn.centre.cpu(), plain.centre.float())


def with_dropout():
    return nn.Sequential(nn.Dropout(0.3), Net())


@on_ranks([CPU, FSDP, ZERO2], loss=[*ROUTES, under_a_branch])
def test_with_dropout_a_resume_ends_on_the_same_bits(ranks, loss):
    x, y = ragged_data(96)
    y = (y + 1).clamp(0, CLASSES - 1)
    y[:36] = y[:36].clamp(min=3)

    def run(folder, updates):
        model = with_dropout()
        trainer = create_supervised_trainer(model, sgd(model), loss, global_batch_size=12, seed=0, max_grad_norm=0.3)
        Loss(ignoring).attach(trainer, "loss")
        Checkpoint(ranks.tmp / folder).attach(trainer)
        return trainer.run(loader_of(x, y, 3), max_iters=updates).metrics["loss"], weights_of(trainer)

    run("broken", 2), run("broken", 5)
    resumed, unbroken = run("broken", 8), run("unbroken", 8)
    assert distance(resumed[1], unbroken[1]) == 0 and resumed[0] == pytest.approx(unbroken[0], rel=1e-12)


def test_the_engine_s_state_dict_resumes_on_the_same_bits():
    x, y = ragged_data(96)
    y = (y + 1).clamp(0, CLASSES - 1)
    y[:36] = y[:36].clamp(min=3)

    def run(model, updates, state=None):
        trainer = create_supervised_trainer(model, sgd(model), ignoring, global_batch_size=12, seed=0)
        if state:
            trainer.load_state_dict(state)
        trainer.run(loader_of(x, y, 3), max_iters=updates)
        return trainer

    unbroken, model = run(Net(), 8), Net()
    resumed = run(model, 8, run(model, 3).state_dict())
    assert distance(weights_of(resumed), weights_of(unbroken)) == 0


@on_ranks([CPU, DDP, ZERO3])
def test_a_survey_draws_the_masks_of_the_real_pass(ranks):
    def run(loss_fn, **options):
        model = with_dropout()
        trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=WINDOW, seed=0, **options)
        trainer.run(loader_of(X, ZEROS))
        return weights_of(trainer)

    from disttrain import global_loss

    assert distance(run(dice), run(global_loss(dice))) < 2e-6


@on_ranks([Layout("cpu", 1, "fp16"), Layout("deepspeed_zero2", 2, "fp16")], loss=ROUTES)
def test_fp16_skips_an_overflow_and_stays_near(ranks, loss):
    model, windows = Net(), list(zip(X[:48].double().split(12), ZEROS.split(12), strict=False))
    expected = plain_run(
        model, lambda model, window: loss(model(window[0]), window[1]), [windows[n] for n in (0, 2, 3)]
    )
    trainer = create_supervised_trainer(model, sgd(model, 0.1), loss, global_batch_size=12)
    for when, scale in ((1, 256.0), (2, 2.0**40), (3, 256.0)):
        trainer.add_event_handler(Events.ITERATION_STARTED(once=when), trainer.backend.loss_scale.load, scale, 0)
    reasons = record(trainer, "skip_reason")
    trainer.run(loader_of(X[:48], ZEROS[:48], 3))
    assert reasons == [None, "overflow", None, None]
    assert distance(weights_of(trainer), expected[1]) < 1e-2 * distance(Net().state_dict(), expected[1])


@on_ranks([CPU, DDP, ZERO3], loss=ROUTES, update=[0, 3])
def test_a_nan_is_traced_to_its_batch(ranks, loss, update):
    x = X.clone()
    x[12 * update + 4, 0, 0] = math.nan
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), loss, global_batch_size=12)
    state = trainer.run(loader_of(x, ZEROS, 3))
    (incident,) = guard_of(trainer).incidents
    assert state.skipped_updates == 1 and math.isfinite(state.loss)
    assert (incident.stage, incident.indices) == ("input", [12 * update + n for n in (3, 4, 5)])


@on_ranks([CPU, FSDP])
def test_the_noise_scale_is_that_of_the_declared_loss(ranks):
    def scales(name, loss_fn):
        model = Net()
        trainer = create_supervised_trainer(model, sgd(model, 0.1), loss_fn, global_batch_size=WINDOW)
        with TensorboardLogger(ranks.tmp / name) as logger:
            logger.attach(trainer, NoiseScaleHandler(name), Events.ITERATION_COMPLETED)
            trainer.run(loader_of(X[:48], ZEROS[:48] * (ZEROS[:48] > 2)), max_epochs=2)
        return read_log(ranks, ranks.tmp / name).scalars[f"{name}/train/noise_scale"]

    declared = scales("declared", nn.CrossEntropyLoss(ignore_index=0))
    assert len(declared) > 2 and scales("traced", ignoring) == pytest.approx(declared, rel=1e-3)


class Own(Net):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, labels):
        return {"loss": self.loss(super().forward(x), labels)}


@pytest.mark.slow
@pytest.mark.parametrize("loss", [ignoring, two_denominators])
def test_a_compiled_model_stays_one_graph_if_its_loss_is_one_mean(loss, capsys):
    graphs = []
    torch.compiler.reset()
    model, windows = Own(loss), list(zip(X[:48].double().split(12), ZEROS.split(12), strict=False))
    expected = plain_run(model, lambda model, window: model(*window)["loss"], windows)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    check(
        compiled, None, DataLoader([{"x": x, "labels": y} for x, y in zip(X[:48], ZEROS, strict=False)], 3), expected, 4
    )
    # The first window also runs without gradients, which is a graph of its own.
    assert len(graphs) == (2 if loss is ignoring else 0)
    assert ("runs uncompiled" in capsys.readouterr().out) == (loss is not ignoring)


@pytest.mark.slow
def test_a_compiled_model_and_a_compiled_loss_fn():
    model, windows = Net(), list(zip(X.double().split(12), ZEROS.split(12), strict=True))
    expected = plain_run(model, lambda model, window: dice(model(window[0]), window[1]), windows)
    check(
        torch.compile(model, backend="aot_eager"),
        torch.compile(dice, backend="aot_eager"),
        loader_of(X, ZEROS, 3),
        expected,
        4,
    )


def test_a_loss_inside_activation_checkpointing():
    def checkpointed(o, y):
        return torch.utils.checkpoint.checkpoint(two_denominators, o, y, use_reentrant=False)

    check_samples(Net(), checkpointed, list(zip(X, ZEROS, strict=True)))


@pytest.mark.parametrize(
    ("loss", "says"),
    [(ignoring, None), (two_denominators, None), (dice, "count_fn"), (info_nce, "without accumulation")],
)
def test_one_line_says_when_a_loss_costs_a_second_pass(loss, says, capsys):
    check_against_reference(Net(), (X, ZEROS), loss_fn=loss)
    lines = [line for line in capsys.readouterr().out.splitlines() if "forward a second time" in line]
    assert len(lines) == bool(says) and all(says in line for line in lines)


def of_the_confident(o, y):
    """At first the mask keeps every position, as it does for zeros."""
    kept = o.amax(1) < 0.9
    return ignoring(o, y) + (F.cross_entropy(o, y, reduction="none") * kept).sum() / kept.sum()


@pytest.mark.parametrize(("loss", "passes"), [(two_denominators, 4), (dice, 7)])
def test_denominators_that_count_targets_cost_no_second_pass(loss, passes):
    model, calls = Net(), []
    trainer = create_supervised_trainer(model, sgd(model), loss, gradient_accumulation_steps=4)
    trainer.add_event_handler(Events.ITERATION_STARTED, calls.clear)
    model.register_forward_hook(lambda *_: calls.append(1))
    trainer.run(loader_of(X, ZEROS, 3), max_iters=3)
    assert len(calls) == passes


@on_ranks([CPU, DDP, ZERO2])
def test_a_denominator_that_comes_to_depend_on_the_outputs(ranks):
    model, shares = Net(), []

    def loss_of(model, window):
        shares.append((model(window[0]).amax(1) < 0.9).double().mean().item())
        return of_the_confident(model(window[0]), window[1])

    x, y = X[:48].repeat(2, 1, 1), ZEROS[:48].repeat(2, 1)
    x[48:] *= 8
    expected = plain_run(model, loss_of, list(zip(x.double().split(12), y.split(12), strict=True)))
    assert shares[0] == shares[1] == 1 > shares[-1]
    check(model, of_the_confident, loader_of(x, y, 2), expected, 6)


def test_outputs_that_are_too_large_to_join_stop_the_run(monkeypatch):
    monkeypatch.setattr("disttrain.losses.planning.MOST_JOINED", 100)
    with stops("too large to join"):
        check_against_reference(Net(), (X, ZEROS), loss_fn=info_nce)


def test_large_outputs_are_examined_in_part_and_let_go(monkeypatch):
    monkeypatch.setattr("disttrain.losses.cutting.SMALL", 10)
    monkeypatch.setattr("disttrain.supervised.step._LARGE", 10)
    for loss in (ignoring, dice):
        assert check_samples(Net(), loss, list(zip(X, ZEROS, strict=True))).state.micro_batch.y_pred is None


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_term_that_no_small_batch_has(batch_size):
    def with_triplets(o, y):
        rows, same = o.flatten(1), y[:, :1] == y[:, 0]
        a, p, n = ((same & ~torch.eye(len(y), dtype=torch.bool))[:, :, None] & ~same[:, None]).nonzero(as_tuple=True)
        loss = F.cross_entropy(o, y)
        return loss + F.triplet_margin_loss(rows[a], rows[p], rows[n]) if len(a) else loss

    labels = ZEROS.clone()
    labels[:, 0] = torch.arange(len(labels)) % 3
    model, windows = Net(), list(zip(X.double().split(12), labels.split(12), strict=True))
    expected = plain_run(model, lambda model, window: with_triplets(model(window[0]), window[1]), windows)
    check(model, with_triplets, loader_of(X, labels, batch_size), expected, 12 // batch_size)


def test_a_joined_loss_that_calls_itself_a_sum():
    def summed(o, y):
        return len(y) * info_nce(o, y) / 12

    summed.reduction = "sum"
    model, windows = Net(), list(zip(X.double().split(12), ZEROS.split(12), strict=True))
    expected = plain_run(model, lambda model, window: summed(model(window[0]), window[1]), windows)
    check(model, summed, loader_of(X, ZEROS, 3), expected, 4)


def balanced_through_python(o, y):
    positives = y.sum().item()
    weight = torch.tensor((len(y) - positives) / max(positives, 1))
    return F.binary_cross_entropy_with_logits(o[:, 0, 0], y.to(o), pos_weight=weight)


def balanced_through_numpy(o, y):
    share = max(y.numpy().mean(), 0.01)
    return (F.binary_cross_entropy_with_logits(o[:, 0, 0], y.to(o), reduction="none") * (1 + y / share)).mean()


def over_known_labels(o, y):
    return (o[:, 0, 0] - y.where(y > 0, torch.nan)).abs().nanmean() + 0.1 * o.square().mean()


@pytest.mark.parametrize("loss", [balanced_through_python, balanced_through_numpy, over_known_labels])
def test_a_rare_label_in_training_and_in_the_metric(loss):
    labels = torch.zeros(48)
    labels[[37, 46] if loss is not over_known_labels else [1, 13, 30, 46]] = 1
    model, windows = Net(), list(zip(X[:48].double().split(12), labels.double().split(12), strict=True))
    found = create_supervised_evaluator(model, {"loss": Loss(loss)}).run(loader_of(X[:48], labels, 4))
    assert found.metrics["loss"] == pytest.approx(loss(model(X[:48]), labels).item(), rel=1e-5)
    expected = plain_run(model, lambda model, window: loss(model(window[0]), window[1]), windows)
    check(model, loss, loader_of(X[:48], labels, 4), expected, 3)


def test_large_outputs_with_a_row_per_token(monkeypatch):
    class Flat(nn.Sequential):
        def forward(self, x):
            return super().forward(x).flatten(0, 1)

    monkeypatch.setattr("disttrain.losses.cutting.SMALL", 400)
    torch.manual_seed(0)
    model, tokens = Flat(nn.Embedding(9, 9)), torch.randint(9, (12, 40))
    metric = Loss(lambda o, y: ignoring(o, y.flatten()))
    found = create_supervised_evaluator(model, {"loss": metric}).run(loader_of(tokens, tokens.roll(1), 4))
    assert found.metrics["loss"] == pytest.approx(ignoring(model(tokens), tokens.roll(1).flatten()).item())


# Models whose state follows their batches


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.state = nn.GRU(6, CLASSES, batch_first=True), None

    def forward(self, x, labels=None):
        out, state = self.cell(x, self.state)
        self.state = state.detach()
        return out.transpose(1, 2) if labels is None else {"loss": ignoring(out.transpose(1, 2), labels)}


@on_ranks([CPU, DDP, FSDP], is_own=[False, True])
def test_a_state_that_is_carried_from_batch_to_batch(ranks, is_own):
    def loss_of(model, window):
        return ignoring(torch.cat([model(x.double()) for x, _ in window]), torch.cat([y for _, y in window]))

    pairs = list(zip(X[:48].split(3), ZEROS.split(3), strict=False))
    data, loss_fn = ([{"x": x, "labels": y} for x, y in pairs], None) if is_own else (pairs, ignoring)
    expected = plain_run(Recurrent(), loss_of, [pairs[n : n + 4] for n in range(0, 16, 4)])
    if ranks.size == 1:
        check(Recurrent(), loss_fn, data, expected, 4)
        return
    with stops("carries state from one batch to the next.*sharded"):
        check(Recurrent(), loss_fn, data, expected, 4)
    model = Recurrent()
    assert create_supervised_trainer(model, sgd(model), loss_fn).run(sharded(data[ranks.rank :: 2])).iteration == 8


class WithABuffer(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.register_buffer("table", torch.zeros(1))

    def forward(self, x):
        mean = x.mean()
        if self.kind == "synchronised":
            dist.all_reduce(mean)
        if self.kind == "cache":
            self.table = torch.zeros(max(len(self.table), 2 + int(x[0, 0, 0] > 0)))
        else:
            self.table.lerp_(torch.ones(()) if self.kind == "counter" else mean, 0.1)
        return super().forward(x + self.table[0] * (self.kind == "codebook"))


@on_ranks([DDP, ZERO2], kind=["codebook", "observer", "counter", "cache", "synchronised"])
def test_a_buffer_that_follows_the_batches(ranks, kind):
    model = WithABuffer(kind)
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    with warns() if kind in ("cache", "synchronised") else stops("buffer table follows the batches"):
        assert trainer.run(loader_of(X[:16], Y[:16])).iteration == 4


class Branching(Net):
    def forward(self, x):
        hidden = self.blocks[0](self.embed(x))
        return self.finish(self.blocks[1](hidden) if x[0, 0, 0] > 0 else hidden)


@on_ranks([ZERO1, ZERO2, ZERO3, FSDP, FSDP1], steps=[2, 4])
def test_a_layer_that_one_rank_s_batch_does_not_use(ranks, steps):
    def loss_of(model, window):
        return F.cross_entropy(torch.cat([model(x.double()) for x, _ in window]), torch.cat([y for _, y in window]))

    x = X[:48].clone()
    x[::3, 0, 0] = torch.tensor([1, -1, -1, -1, -1, 1, 1, 1.0]).repeat(2)
    pairs = list(zip(x.split(3), Y.split(3), strict=False))
    expected = plain_run(Branching(), loss_of, [pairs[n : n + steps] for n in range(0, 16, steps)])
    with warns() if ranks.layout in (ZERO1, ZERO2) else stops("call different modules"):
        check(Branching(), nn.CrossEntropyLoss(), pairs, expected, steps)


@on_ranks([DDP, ZERO2])
def test_a_loss_that_calls_another_trainer_s_model(ranks):
    def critic():
        torch.manual_seed(1)
        return nn.Conv1d(CLASSES, CLASSES, 1)

    first, second, plain = Net(), critic(), critic().double()
    windows = list(zip(X[:24].double().split(12), Y.split(12), strict=False))
    expected = plain_run(first, lambda model, window: F.cross_entropy(plain(model(window[0])), window[1]), windows)
    scores = torch.randn(24, CLASSES, 4, generator=torch.Generator().manual_seed(0))
    windows = list(zip(scores.double().split(12), Y.split(12), strict=False))
    of_second = plain_run(second, lambda model, window: F.cross_entropy(model(window[0]), window[1]), windows)
    later = create_supervised_trainer(second, sgd(second, 0.1), nn.CrossEntropyLoss(), global_batch_size=12)
    check(first, lambda o, y: F.cross_entropy(second(o), y), loader_of(X[:24], Y[:24], 3), expected, 4)
    later.run(loader_of(scores, Y[:24], 3))
    assert distance(weights_of(later), of_second[1]) < 2e-6


@on_ranks([FSDP, FSDP1, ZERO2, ZERO3])
def test_a_parameter_without_elements(ranks):
    model = Net()
    model.blocks[0].unused = nn.Parameter(torch.empty(0, 7))
    with stops("blocks.0.unused has no elements") if ranks.layout == ZERO3 else warns():
        check_against_reference(model)


def test_an_optimizer_that_needs_a_closure_is_refused_at_the_start():
    class Sharp(torch.optim.SGD):
        def step(self, closure=None):
            assert closure is not None

    for kind in (Sharp, torch.optim.LBFGS):
        with stops("needs a closure"):
            create_supervised_trainer(model := Net(), kind(model.parameters(), lr=0.1), nn.CrossEntropyLoss())

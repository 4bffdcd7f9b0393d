"""State that is easy to lose or to mix up: metrics, unusual optimizers, and the objects of a plain Engine."""

import copy
import functools
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from disttrain import CheckpointError, DisttrainWarning, Engine, Events, create_accelerator, create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.metrics import Accuracy, Average, Loss, Metric, RunningAverage, as_metric
from tests.layouts import DDP, FSDP, FSDP1, HSDP, MAIN, SHIPPED, ZERO2, ZERO3, ZERO3_TIGHT, Layout
from tests.ranks import on_ranks
from tests.resuming import Tied, adamw, assert_same_tensors, edit_state
from tests.support import (
    CLASSES,
    Net,
    loader_of,
    ragged_data,
    reference_run,
    sgd,
    stops,
    update_error,
    warns,
    weights_of,
    windows_of,
)

pytestmark = pytest.mark.per_backend

X, Y = ragged_data(48)


class Above(Metric):
    def __init__(self, limit):
        self.limit = limit
        super().__init__()

    def reset(self):
        self.count = 0

    def update(self, output):
        self.count += int((output[0] > self.limit).sum())

    def compute(self):
        return self.count


def torchmetric(name, **options):
    from torchmetrics import classification

    return as_metric(getattr(classification, f"Multiclass{name}")(CLASSES, ignore_index=-100, **options))


PAIRS = {
    "class": (Accuracy, lambda: Loss(nn.CrossEntropyLoss())),
    "same_sums": (Average, lambda: Loss(nn.CrossEntropyLoss())),
    "loss": (lambda: Loss(nn.CrossEntropyLoss()), lambda: Loss(nn.CrossEntropyLoss(label_smoothing=0.5))),
    "partial": tuple(
        lambda s=s: Loss(functools.partial(functional.cross_entropy, label_smoothing=s)) for s in (0.0, 0.5)
    ),
    "source": (lambda: RunningAverage(Accuracy()), RunningAverage),
    "argument": (lambda: Above(0.0), lambda: Above(0.2)),
    "torchmetrics": (lambda: torchmetric("Precision"), lambda: torchmetric("Recall")),
    "torchmetrics_argument": (lambda: torchmetric("Accuracy"), lambda: torchmetric("Accuracy", top_k=2)),
    "library": (Accuracy, lambda: torchmetric("Accuracy")),
}


def measure(folder, metric, rows=slice(None), **limits):
    """Without training, so that a part of the data can be measured by itself."""
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model, 0.0), nn.CrossEntropyLoss(), global_batch_size=12)
    metric.attach(trainer, "score")
    if folder:
        Checkpoint(folder).attach(trainer, Events.COMPLETED)
    return trainer.run(loader_of(X[rows], Y[rows], 6), **limits).metrics


def check_another_metric(folder, pair, released=False):
    first, second = PAIRS[pair]
    for name in ("other", "same"):
        measure(folder / name, first(), max_iters=2)
        if released:
            edit_state(folder / name, lambda state: state["objects"].pop("$metrics"))
    if pair == "source":  # A running average stands for no whole epoch.
        assert measure(folder / "other", second()) == pytest.approx(measure(None, second(), slice(24, None)))
    else:
        with warns("'score' has missed a part of this epoch"):
            assert measure(folder / "other", second()) == {}
    with warnings.catch_warnings(action="error", category=DisttrainWarning):
        assert measure(folder / "same", first()) == pytest.approx(measure(None, first()))


@pytest.mark.parametrize("pair", PAIRS)
def test_another_metric_under_an_old_name_starts_afresh(tmp_path, pair):
    check_another_metric(tmp_path, pair)


@on_ranks([DDP, FSDP, ZERO2])
def test_another_metric_starts_afresh_on_all_ranks(ranks):
    check_another_metric(ranks.tmp, "class")


@pytest.mark.parametrize("pair", ["class", "library"])
def test_a_released_checkpoint_tells_metrics_apart_by_their_state(tmp_path, pair):
    check_another_metric(tmp_path, pair, released=True)


@pytest.mark.filterwarnings("error::disttrain.DisttrainWarning")
def test_the_old_metric_s_last_value_does_not_pass_for_the_new_one_s(tmp_path, capsys):
    assert "score" in measure(tmp_path, Accuracy())
    assert measure(tmp_path, Loss(nn.CrossEntropyLoss())) == {}
    assert "class is 'Accuracy' there and 'Loss' here; it starts afresh" in capsys.readouterr().out


def test_an_ignite_metric_resumes_within_an_epoch(tmp_path):
    import ignite.metrics

    def accuracy():
        return as_metric(ignite.metrics.Accuracy(lambda output: (output[0], output[1].clamp(min=0))))

    measure(tmp_path, accuracy(), max_iters=2)
    with warns():
        assert measure(tmp_path, accuracy()) == measure(None, accuracy())


def test_a_mode_that_a_handler_set_for_the_epoch_resumes(tmp_path):
    def train(folder, max_iters):
        model = Tied(dropout=0.5)
        trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), seed=0)
        trainer.add_event_handler(Events.EPOCH_STARTED, model.dropout.eval)
        Checkpoint(tmp_path / folder).attach(trainer)
        trainer.run(loader_of(X, Y, 12), max_iters=max_iters)
        return weights_of(trainer)

    train("broken", 2)
    assert_same_tensors(train("broken", 4), train("unbroken", 4))


class Odd(torch.optim.SGD):
    """Its update depends on a counter that wraps, on bf16 rounding, and on state that belongs to no parameter."""

    def __init__(self, parameters, per_shard=False):
        super().__init__(parameters, lr=0.1)
        self.per_shard = per_shard

    @torch.no_grad()
    def step(self, closure=None):
        clock = self.state.setdefault("clock", {"calls": 0, "decay": torch.ones(2)})
        clock["calls"] += 1
        if self.per_shard and torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.zeros(1))  # One that communicates is taken to know of shards.
        clock["decay"] *= 0.9
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            state, gradient = self.state[parameter], parameter.grad
            for key, dtype in (("ticks", torch.uint8), ("sum", torch.bfloat16), ("rose", torch.bool)):
                state.setdefault(key, torch.zeros_like(parameter, dtype=dtype))
            state["ticks"] += (gradient > 0).to(torch.uint8) * 100
            state["sum"] += gradient.bfloat16()
            state["rose"] |= gradient > 0
            if self.per_shard:
                state["peak"] = parameter.square().sum()
                local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                state["scale"] = state.get("scale", 1.0) + float(local.abs().sum())
                self.state["seen"] = self.state.get("seen", 1.0) + float(local.abs().sum()) / 100
            rate = 0.1 * float(clock["decay"][0]) / clock["calls"] / state.get("scale", 1) / self.state.get("seen", 1)
            parameter -= rate * (state["sum"].float() + state["ticks"] / 255 * state["rose"])


@on_ranks([*MAIN, FSDP1, ZERO3], per_shard=[False, True])
def test_optimizer_state_comes_back_as_it_was(ranks, per_shard):
    def train(folder, max_iters):
        model = Net()
        optimizer = Odd(model.parameters(), per_shard)
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=12)
        Checkpoint(ranks.tmp / folder).attach(trainer, Events.COMPLETED)
        trainer.run(loader_of(X, Y, 6), max_iters=max_iters)
        return trainer

    train("broken", 2)
    resumed = train("broken", 4)
    assert_same_tensors(weights_of(resumed), weights_of(train("unbroken", 4)))
    states = resumed.step.optimizers.members[0].states
    assert states["clock"]["calls"] == 4
    dtypes = {
        state[key].dtype
        for state in states.values()
        if isinstance(state, dict) and "sum" in state
        for key in ("ticks", "sum", "rose")
    }
    assert dtypes == {torch.uint8, torch.bfloat16, torch.bool}


def train_by_hand(folder, max_iters, seed=0, prepare=True, inner=False, **options):
    """A plain Engine on a model that the script prepares. Returns the outputs of the model that it ends on."""
    accelerator, bare = create_accelerator(), Net(seed=seed)
    bare.gate.bias.requires_grad_(False)
    model, optimizer = bare, adamw(bare)
    with pytest.MonkeyPatch.context() as patch:
        # prepare writes into the plugins, which the launch's other cases share.
        if plugin := getattr(accelerator.state, "fsdp_plugin", None):
            patch.setattr(accelerator.state, "fsdp_plugin", copy.copy(plugin))
            accelerator.state.fsdp_plugin.use_orig_params = True
        if plugin := accelerator.state.deepspeed_plugin:
            config = plugin.deepspeed_config | {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 0}
            config["train_batch_size"] = "auto"
            patch.setattr(plugin, "deepspeed_config", copy.deepcopy(config))
            patch.setattr(plugin.hf_ds_config, "config", plugin.deepspeed_config)
        if prepare:
            model, optimizer = accelerator.prepare(model, optimizer)

    def step(engine, batch):
        optimizer.zero_grad()
        accelerator.backward(functional.cross_entropy(model(batch[0]), batch[1].clamp(min=0)))
        optimizer.step()

    engine = Engine(step, seed=0, accelerator=accelerator)
    to_save = {"model": bare if inner else model, "optimizer": optimizer}
    Checkpoint(folder, to_save=to_save, **options).attach(engine, Events.COMPLETED)
    engine.run(loader_of(X, Y, 12 // accelerator.num_processes), max_iters=max_iters)
    with torch.no_grad():
        return {"outputs": model(X).float()}


def plain_outputs(*counts):
    model = Net()
    model.gate.bias.requires_grad_(False)
    updates = reference_run(model, adamw, nn.CrossEntropyLoss(), windows_of(X, Y.clamp(min=0), 12))
    return [{"outputs": torch.func.functional_call(model, updates[n - 1].weights, X.double())} for n in counts]


@on_ranks([*SHIPPED, Layout("fsdp", 3), ZERO3_TIGHT])
def test_a_plain_engine_resumes_the_model_and_optimizer_that_it_prepared(ranks):
    train_by_hand(ranks.tmp / "broken", 2, background=True)
    resumed = train_by_hand(ranks.tmp / "broken", 4, seed=1)
    assert_same_tensors(resumed, train_by_hand(ranks.tmp / "unbroken", 4))
    start, expected = plain_outputs(2, 4)
    assert update_error(start, resumed, expected) < 1e-4


@on_ranks([DDP, FSDP, HSDP], saver=["prepared", "whole"])
def test_a_plain_engine_s_objects_cross_between_sharded_and_whole(ranks, saver):
    # Without updates on the whole model, whose ranks would drift apart.
    if saver == "prepared":
        saved = train_by_hand(ranks.tmp, 2)
        torch.testing.assert_close(train_by_hand(ranks.tmp, 2, seed=1, prepare=False), saved)
    else:
        saved = ranks.gather(train_by_hand(ranks.tmp, 2, prepare=False))[0]
        torch.testing.assert_close(train_by_hand(ranks.tmp, 2, seed=1), saved)
        assert not torch.equal(train_by_hand(ranks.tmp, 3, seed=1)["outputs"], saved["outputs"])


@on_ranks([FSDP1, ZERO2, ZERO3])
def test_pieces_that_fit_one_layout_are_refused_on_another(ranks):
    train_by_hand(ranks.tmp / "pieces", 1)
    with pytest.raises(CheckpointError, match=r"for (FSDP1|DeepSpeed ZeRO-\d) on 2 ranks.*config that saved it"):
        train_by_hand(ranks.tmp / "pieces", 2, prepare=False)
    if ranks.layout == FSDP1:
        with pytest.raises(CheckpointError, match=r"module that accelerator\.prepare returned"):
            train_by_hand(ranks.tmp / "inner", 1, inner=True)
    else:
        saved = train_by_hand(ranks.tmp / "inner", 1, inner=True)
        assert_same_tensors(train_by_hand(ranks.tmp / "inner", 1, seed=1, inner=True), saved)


def resumed(folder, model, optimizer, max_iters):
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=12)
    Checkpoint(folder).attach(trainer, Events.COMPLETED)

    @trainer.on(Events.ITERATION_COMPLETED(once=1))
    def lower_the_rate():
        optimizer.param_groups[0]["lr"] /= 2

    trainer.run(loader_of(X, Y), max_iters=max_iters)
    return trainer


@on_ranks(MAIN)
def test_a_resume_with_another_rate_or_decay_stops_and_a_handler_s_change_does_not(ranks):
    def run(max_iters, lr=0.5, weight_decay=0.0):
        model = Net()
        return resumed(ranks.tmp, model, sgd(model, lr, weight_decay=weight_decay), max_iters).state.learning_rates

    with warns():
        assert [run(1), run(2), run(3)] == [[0.5], [0.25], [0.25]]
    with pytest.raises(CheckpointError, match=r"lr=0.5 in place of 0.1, weight_decay=0.0 in place of 0.01"):
        run(4, lr=0.1, weight_decay=0.01)


@on_ranks([DDP, ZERO2, ZERO3], when=["at_a_resume", "in_the_run"])
def test_zero_stops_since_adam_s_step_count_is_shared(ranks, when):
    def run(max_iters, with_the_gate):
        model = Net()
        model.gate.requires_grad_(with_the_gate or when == "in_the_run")
        optimizer = torch.optim.Adam(model.parameters())
        if when == "in_the_run":
            calls, finish = itertools.count(), model.finish
            model.finish = lambda hidden: finish(hidden) if next(calls) >= 3 else model.head(hidden).transpose(1, 2)
        resumed(ranks.tmp, model, optimizer, max_iters)

    if when == "at_a_resume":
        with warnings.catch_warnings(action="ignore"):
            run(2, with_the_gate=False)
    with stops("gate.bias has had fewer steps") if ranks.layout.is_zero else warns():
        run(3, with_the_gate=True)

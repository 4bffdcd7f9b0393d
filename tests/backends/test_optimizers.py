"""Several optimizers, those that need whole tensors, and parameters beside the model's."""

import copy
import functools
import math
from unittest.mock import patch

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn

import disttrain
from disttrain import CheckpointError, ConfigurationError, Events, RankMismatchError, create_supervised_trainer
from disttrain.backends import sharded_optimizers
from disttrain.backends.optimizer_kind import OptimizerKind, classify
from disttrain.checkpoint import export_weights, load_weights
from disttrain.handlers import (
    Checkpoint,
    GradsScalarHandler,
    OptimizerParamsHandler,
    ProgressBar,
    TensorboardLogger,
    WeightsScalarHandler,
)
from tests import features
from tests.event_logs import read_log
from tests.exactness import check_against_reference
from tests.features import EPOCHS, ArcFace, Feature, WideMuon, in_plain_torch, matrices_and_the_rest
from tests.layouts import BF16, CPU, DDP, FSDP, FSDP1, FSDP_DEVICES, HSDP, MAIN, THREE_RANKS, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.resuming import Tied, assert_same_tensors
from tests.support import Block, Net, loader_of, ragged_data, sgd, stops, update_error, warns, weights_of
from tests.third_party import timm

pytestmark = pytest.mark.per_backend

SHARDED = [FSDP, FSDP1, ZERO2, ZERO3]
LOSS = nn.CrossEntropyLoss()


def of_transformers(parameters, **settings):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, **settings)


def of_timm(name, **settings):
    return lambda parameters: getattr(timm("optim"), name)(parameters, **settings)


class TrustRatio(torch.optim.SGD):
    """A subclass of an elementwise optimizer that is none. It counts its steps in three places."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["k"] = self.state.get("k", 0) + 1
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for p in group["params"]:
                if p.grad is not None:
                    rate = group["lr"] * (1 / group["k"] + 1 / self.state["k"] + 1 / self.calls)
                    p.data = p.data - rate * p.grad * p.norm() / p.grad.norm()


class Normalised(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)

    @torch.no_grad()
    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 5.0)
        super().step()


class Personal(torch.optim.Optimizer):
    """Elementwise but for `how`, by which it chooses a rate or writes its result."""

    def __init__(self, model, how):
        super().__init__(model.parameters(), {"lr": 0.5})
        self.how, special = how, model.blocks[0].fc.weight
        if how == "attribute":
            special.factor = 0.2
        elif how == "state":
            for p in model.parameters():
                self.state[p]["is_slow"] = p is special
        elif how in ("id", "set"):
            self.table = {id(special): 0.2} if how == "id" else {"slow": {special}}

    def factor(self, p):
        return {
            "attribute": lambda: getattr(p, "factor", 1.0),
            "state": lambda: 0.2 if self.state[p]["is_slow"] else 1.0,
            "id": lambda: self.table.get(id(p), 1.0),
            "set": lambda: 0.2 if p in self.table["slow"] else 1.0,
            "size": lambda: 0.2 if 40 < p.numel() < 50 else 1.0,
            "assignment": lambda: 1.0,
        }[self.how]()

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if self.how == "assignment":
                p.data = p.data - 0.5 * p.grad
            else:
                p.sub_(p.grad, alpha=0.5 * self.factor(p))


class Decaying(torch.optim.Optimizer):
    """Elementwise, and counts its steps in its shared state, as MADGRAD does, and in an attribute."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.3})
        self.calls, self.rates = 0, torch.tensor([0.3, 0.1])

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["k"] = self.state.get("k", 0) + 1
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.sub_(p.grad, alpha=float(self.rates[0]) * (1 / self.state["k"] + 1 / self.calls))


class Noisy(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.add_(torch.randn_like(p), alpha=1e-3)


OPTIMIZERS = {
    OptimizerKind.ELEMENTS: [
        torch.optim.AdamW,
        schedulefree.AdamWScheduleFree,
        Decaying,
        of_timm("Lion"),
        of_timm("AdaBelief"),
        of_timm("MADGRAD"),
        of_timm("RMSpropTF"),
    ],
    OptimizerKind.TENSORS: [
        torch.optim.Muon,
        torch.optim.Adafactor,
        of_transformers,
        TrustRatio,
        of_timm("Lars", weight_decay=0.1),
        of_timm("Lamb", max_grad_norm=None),
        of_timm("AdamP"),
        of_timm("AdafactorBigVision"),
    ],
    OptimizerKind.EVERYTHING: [Normalised, of_timm("Lamb")],
}


@pytest.mark.parametrize(("needs", "make"), [(needs, make) for needs, found in OPTIMIZERS.items() for make in found])
def test_a_trial_finds_what_an_optimizer_needs_and_leaves_it_alone(needs, make):
    weight = nn.Parameter(torch.ones(3, 2))
    optimizer, steps = make([weight]), []
    optimizer.register_step_pre_hook(lambda *_: steps.append(1))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step) if optimizer.defaults["lr"] else None
    before, generator = copy.deepcopy(optimizer.state_dict()), torch.get_rng_state()
    assert classify(optimizer, [[2]]) == (needs, None)
    assert optimizer.state_dict() == before and not steps and weight.eq(1).all()
    assert torch.equal(torch.get_rng_state(), generator)


WHOLE = {
    "transformers": functools.partial(of_transformers, lr=0.05, relative_step=False),
    "counting": TrustRatio,
    "lamb": of_timm("Lamb", lr=0.05, eps=1e-3, max_grad_norm=None),
    "foreach": functools.partial(torch.optim.Adafactor, lr=0.1, foreach=True),
}


@pytest.mark.slow
@on_ranks([*SHARDED, HSDP, *THREE_RANKS[1:]], name=list(WHOLE))
def test_whole_tensors_in_small_buckets_with_tied_frozen_and_unused_weights(ranks, name):
    held, all_to_all = [], torch.distributed.all_to_all_single

    def make_optimizer(model):
        matrices, rest = ([p for p in part if p.requires_grad] for part in matrices_and_the_rest(model))
        return WHOLE[name]([{"params": matrices}, {"params": rest}])

    def noting(received, sent, *splits):
        held.append(max(len(received), len(sent)) // 4)
        return all_to_all(received, sent, *splits)

    with (
        warns(),
        patch.object(sharded_optimizers, "BUCKET_ELEMENTS", 50),
        patch("torch.distributed.all_to_all_single", noting),
    ):
        trainer = check_against_reference(Tied(), make_optimizer=make_optimizer, max_grad_norm=0.3)
    # A weight and its gradient travel together. The largest tensor has 49 elements, and the model 330.
    assert 49 <= max(ranks.gather(max(held))) <= 100
    (updater,) = trainer.step.optimizers.members
    owned = [name for name in trainer.gradients.names() if updater.state_of(name)]
    if name != "counting":
        everyone = [name for names in ranks.gather(owned) for name in names]
        assert owned and sorted(everyone) == sorted(set(trainer.gradients.names()) - {"unused"})
    assert all(p.untyped_storage().nbytes() <= 4 for group in trainer.optimizer.param_groups for p in group["params"])


@on_ranks([*SHARDED, THREE_RANKS[1], THREE_RANKS[4]])
def test_given_the_same_gradients_torchs_muon_takes_the_same_steps_to_the_bit(ranks):
    """Its iteration in bfloat16 magnifies the rounding of a gradient, so no float64 run can be its reference."""

    def build():
        model = Net(width=48)
        matrices, rest = matrices_and_the_rest(model)
        return model, [torch.optim.Muon(matrices, lr=0.02), torch.optim.SGD(rest, lr=0.125)]

    (plain, plain_optimizers), (model, optimizers) = build(), build()
    trainer = create_supervised_trainer(model, optimizers, LOSS, global_batch_size=12)

    @trainer.on(Events.GRADIENTS_CLIPPED)
    def step_the_plain_model():
        for name, parameter in plain.named_parameters():
            parameter.grad = trainer.gradients.full(name)
        for optimizer in plain_optimizers:
            optimizer.step()

    trainer.run(loader_of(*ragged_data()))
    assert_same_tensors(weights_of(trainer), plain.state_dict())
    assert not torch.equal(plain.embed.weight, build()[0].embed.weight)


@on_ranks([CPU, FSDP, ZERO3])
def test_an_optimizer_that_chooses_its_own_rate(ranks):
    class OwnRate(Feature):
        def optimizers(self, model, loss):
            return [of_transformers(model.parameters())]

    expected, feature = in_plain_torch(OwnRate), OwnRate()
    trainer = feature.trainer()
    ProgressBar().attach(trainer)
    with warns(), TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer, scalars_every=1)
        trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5
    assert math.isnan(trainer.state.learning_rates[0]) and not read_log(ranks).names("lr")


@on_ranks([DDP, FSDP, ZERO2], make=[Normalised, of_timm("Lamb", lr=0.05, eps=1e-3, max_grad_norm=0.1)])
def test_an_optimizer_that_couples_tensors_is_exact_or_refused(ranks, make):
    model = Net()
    if ranks.layout.is_sharded:
        with pytest.raises(ConfigurationError, match=r"couples its tensors.*max_grad_norm.*DDP"):
            create_supervised_trainer(model, make(model.parameters()), LOSS)
        check_against_reference(model)
    else:
        check_against_reference(model, make_optimizer=lambda model: make(model.parameters()))


@on_ranks(SHARDED, how=["attribute", "state", "id", "set", "size", "assignment"])
def test_an_optimizer_that_knows_single_parameters(ranks, how):
    with warns():
        check_against_reference(Net(), make_optimizer=lambda model: Personal(model, how))


@on_ranks(SHARDED)
def test_a_step_counts_once_although_zero_steps_each_group_by_itself(ranks):
    check_against_reference(Net(), make_optimizer=lambda m: Decaying([{"params": p} for p in matrices_and_the_rest(m)]))


@on_ranks([FSDP])
def test_an_optimizer_that_cannot_be_tried_stops(ranks):
    model = Net()
    with stops("Noisy will see shards.*could not be tried.*it draws random numbers"):
        create_supervised_trainer(model, Noisy(model.parameters()), LOSS)


@on_ranks([CPU, FSDP, ZERO2])
def test_bad_lists_are_refused_before_the_model_changes(ranks):
    model = Tied()
    first = torch.optim.SGD([model.first.weight], lr=0.1)
    for optimizers, message in [
        ([first, torch.optim.Adam([model.second.weight])], r"first.weight is in the optimizers 1 \(SGD\) and 2 \(Adam"),
        ([first, first], "would be stepped twice"),
        ([], "empty"),
        ([first, "adam"], "but is a str"),
        ([first, torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)], "do not belong to the model"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            create_supervised_trainer(model, optimizers, LOSS)
    loss = ArcFace()
    with pytest.raises(ConfigurationError, match="Only parameters of the loss would train"):
        create_supervised_trainer(model, sgd(loss), loss)
    if ranks.size > 1:
        with pytest.raises(RankMismatchError, match="different optimizers"):
            create_supervised_trainer(model, [torch.optim.SGD, torch.optim.Adam][ranks.rank](model.parameters()), LOSS)
    check_against_reference(model)


class Growing(features.MuonAndAdamW):
    """The head is frozen at first, and joins each optimizer as a group of its own."""

    def model(self, seed):
        model = Net(seed=seed)
        model.head.requires_grad_(False)
        return model

    def optimizers(self, model, loss):
        matrices, rest = ([p for p in part if p.requires_grad] for part in matrices_and_the_rest(model))
        return [WideMuon(matrices, lr=0.05), torch.optim.AdamW(rest, lr=0.03, eps=1e-3)]

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss}

    @staticmethod
    def unfreeze(model, optimizers):
        model.head.requires_grad_(True)
        for optimizer, parameter in zip(optimizers, (model.head.weight, model.head.bias), strict=True):
            optimizer.add_param_group({"params": [parameter], "lr": 0.01})

    def attach(self, trainer):
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED(once=1), lambda: self.unfreeze(trainer.model, trainer.optimizer)
        )

    def plain_start(self, model, optimizers):
        self.objects = model, optimizers

    def plain_after_step(self, model):
        pass

    def plain_after_epoch(self, epoch):
        if epoch == 1:
            self.unfreeze(*self.objects)


@on_ranks([DDP, FSDP])
def test_groups_that_are_added_during_the_run_and_a_resume_after_that(ranks):
    expected = in_plain_torch(Growing)
    for seed, max_iters in enumerate((4, None)):
        feature = Growing()
        trainer = feature.trainer(seed)
        Checkpoint(ranks.tmp).attach(trainer, Events.COMPLETED)
        trainer.run(feature.loader(), max_epochs=EPOCHS, max_iters=max_iters)
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5


@on_ranks([CPU, *SHARDED])
def test_a_schedule_free_optimizer_beside_another(ranks):
    def build():
        model = Net()
        matrices, rest = matrices_and_the_rest(model)
        return model, [schedulefree.SGDScheduleFree(matrices, lr=0.5), torch.optim.Adagrad(rest, lr=0.05, eps=1e-3)]

    (x, y), (plain, optimizers) = ragged_data(48), build()
    start = copy.deepcopy(plain.state_dict())
    optimizers[0].train()
    for window in zip(x.split(12), y.split(12), strict=True):
        plain.zero_grad()
        LOSS(plain(window[0]), window[1]).backward()
        for optimizer in optimizers:
            optimizer.step()
    optimizers[0].eval()
    model, optimizers = build()
    with warns():
        trainer = create_supervised_trainer(model, optimizers, LOSS, global_batch_size=12)
        optimizers[0].train()
        trainer.run(loader_of(x, y))
        optimizers[0].eval()
    assert update_error(start, weights_of(trainer), plain.state_dict()) < 1e-5
    found = disttrain.predict(model, loader_of(x, y))
    assert ranks.rank or torch.allclose(torch.stack(found), plain(x), atol=1e-5)


@on_ranks([CPU, *SHARDED])
def test_a_second_trainer_with_other_optimizers(ranks):
    class Later(features.MuonAndAdamW):
        def model(self, seed):
            model = Net()
            create_supervised_trainer(model, sgd(model, 0.0), LOSS).run(loader_of(*ragged_data(8)))
            return model

        def optimizers(self, model, loss):
            named = dict(model.named_parameters())
            matrices, rest = ([p for n, p in named.items() if n.endswith(end)] for end in ("weight", "bias"))
            return [torch.optim.Adafactor(matrices, lr=0.05), torch.optim.AdamW(rest, lr=0.03, eps=1e-3)]

    class AtOnce(Later):
        model = Feature.model

    expected, feature = in_plain_torch(AtOnce), Later()
    trainer = feature.trainer()
    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5


@on_ranks([CPU, FSDP])
def test_a_checkpoint_of_other_optimizers_or_another_loss_is_refused(ranks):
    def run(feature, folder, **options):
        trainer = feature.trainer(**options)
        Checkpoint(ranks.tmp / folder).attach(trainer)
        trainer.run(feature.loader())

    run(features.TwoOptimizers(), "two")
    with pytest.raises(CheckpointError, match="another number of optimizers"):
        run(Feature(), "two")
    with pytest.raises(CheckpointError, match="was trained with SGD, not WideMuon"):
        run(features.MuonAndAdamW(), "two")
    run(features.Centres(), "centres")
    with pytest.raises(CheckpointError, match=r"another loss: loss_fn.centres is \[5, 5\] there but missing here"):
        run(Feature(), "centres")


@on_ranks([CPU, FSDP])
def test_each_optimizers_rate_is_logged_as_it_was_used(ranks):
    feature = features.TwoOptimizers()
    trainer = feature.trainer()
    with TensorboardLogger(ranks.tmp) as logger:
        for tag, optimizer in zip("ab", trainer.optimizer, strict=True):
            logger.attach(trainer, OptimizerParamsHandler(optimizer, tag=tag), Events.ITERATION_COMPLETED)
        trainer.run(feature.loader(), max_epochs=EPOCHS)
    log = read_log(ranks)
    assert list(log.scalars["a/lr/group_0"].values()) == pytest.approx([0.5 * 0.8**n for n in range(6)])
    assert list(log.scalars["b/lr/group_0"].values()) == pytest.approx([0.03] * 3 + [0.015] * 3)
    assert [type(found).__name__ for found in trainer.lr_scheduler] == ["ExponentialLR", "StepLR"]


@on_ranks([*MAIN, ZERO3])
def test_the_losss_parameters_are_viewed_and_logged_but_not_exported(ranks):
    feature = features.Centres()
    trainer = feature.trainer()
    centres, start = trainer.loss_fn.centres, weights_of(trainer)
    trainer.add_event_handler(
        Events.GRADIENTS_COMPUTED, lambda: trainer.gradients.set("loss_fn.scale", torch.tensor(0))
    )
    Checkpoint(ranks.tmp / "saved").attach(trainer)
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, WeightsScalarHandler(trainer.loss_fn), Events.COMPLETED)
        logger.attach(trainer, GradsScalarHandler(trainer.loss_fn), Events.ITERATION_COMPLETED)
        trainer.run(feature.loader())
    assert torch.equal(trainer.weights.full("loss_fn.centres"), centres) and trainer.loss_fn.scale == 3
    assert not torch.equal(centres, start["loss_fn.centres"])
    log = read_log(ranks)
    assert log.of("weights_norm", "centres") == {3: pytest.approx(centres.norm().item())}
    assert log.names("grads_norm") == {"centres", "scale"}
    export_weights(ranks.tmp / "saved", ranks.tmp / "model.safetensors")
    assert load_file(ranks.tmp / "model.safetensors").keys() == Net().state_dict().keys()
    assert trainer.full_state_dict().keys() == (set() if ranks.rank else Net().state_dict().keys())
    load_weights(plain := Net(seed=1), ranks.tmp / "saved")
    assert torch.equal(plain.head.weight, weights_of(trainer)["head.weight"])


@on_ranks([*MAIN, ZERO3])
def test_an_optimizer_for_the_loss_alone_and_a_parameter_that_none_holds(ranks):
    class LossAlone(features.Centres):
        def optimizers(self, model, loss):
            return [sgd(model), torch.optim.Adafactor([loss.centres], lr=0.1)]

    class Frozen(LossAlone):
        def loss(self, model):
            loss = ArcFace()
            loss.scale.requires_grad_(False)
            return loss

    expected, feature = in_plain_torch(Frozen), LossAlone()
    trainer = feature.trainer()
    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert "loss_fn.scale" not in trainer.weights.names() and trainer.loss_fn.scale.grad != 0
    found = weights_of(trainer) | {"loss_fn.scale": trainer.loss_fn.scale.detach()}
    assert update_error(expected.start, found, expected.weights) < 1e-5


class Gated(Block):
    def __init__(self, gate):
        super().__init__(7)
        self.gate = gate

    def forward(self, x):
        return x + self.gate * torch.tanh(self.fc(x))


class WithScalars(Net):
    """One is shared by two of FSDP's units, one is frozen, and one is never used."""

    _no_split_modules = ("Gated",)

    def __init__(self):
        super().__init__()
        gate = nn.Parameter(torch.tensor(0.6))
        self.blocks = nn.Sequential(Gated(gate), Gated(gate))
        self.fixed, self.idle = nn.Parameter(torch.tensor(2.0), requires_grad=False), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return super().forward(x) * self.fixed


@on_ranks([FSDP, FSDP1, HSDP, *THREE_RANKS[1:3], *FSDP_DEVICES], sync_each_batch=[False, True])
def test_parameters_without_a_dimension_under_fsdp(ranks, sync_each_batch):
    make_optimizer = functools.partial(sgd, momentum=0.5, weight_decay=0.1)
    with warns():
        trainer = check_against_reference(
            WithScalars(), make_optimizer=make_optimizer, max_grad_norm=0.3, extra={"sync_each_batch": sync_each_batch}
        )
    whole = trainer.full_state_dict()
    if ranks.rank == 0:
        WithScalars().load_state_dict(whole)
        assert whole["blocks.1.gate"].shape == () and whole["idle"] == 1


@on_ranks([FSDP, FSDP1, ZERO3, BF16[2]])
def test_parameters_without_a_dimension_from_empty_weights(ranks):
    with disttrain.empty_weights():
        model = WithScalars()
    matrices, rest = matrices_and_the_rest(model)
    optimizers = [WideMuon(matrices), torch.optim.Adagrad([p for p in rest if p.requires_grad])]
    trainer = create_supervised_trainer(model, optimizers, LOSS, seed=0)
    assert [trainer.weights.full(name).item() for name in ("blocks.1.gate", "fixed")] == pytest.approx([0.6, 2])
    trainer.run(loader_of(*ragged_data(8)))
    assert trainer.weights.full("blocks.0.gate") != 0.6

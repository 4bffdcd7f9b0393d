"""A script's own edits to the weights are trained on, saved and averaged, or the run stops."""

import copy
from types import MethodType

import pytest
import schedulefree
import torch
from torch import nn

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.checkpoint import load_weights
from disttrain.handlers import Checkpoint, EMAHandler
from disttrain.metrics import Loss
from tests.exactness import WINDOW, check_against_reference, no_warning
from tests.layouts import BF16, CPU, DDP, DEVICES, FP16, FSDP, OFFLOAD2, OFFLOAD3, ZERO1, ZERO2, ZERO3, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.support import Net, distance, loader_of, ragged_data, sgd, stops, update_error, weights_of, windows_of

pytestmark = pytest.mark.per_backend

WHOLE = [CPU, DDP, ZERO1, ZERO2, OFFLOAD2]
STAGE3 = [ZERO3, ZERO3_TIGHT, OFFLOAD3]
LOW = [layout for layout in BF16 + FP16 if layout.is_zero]


@torch.no_grad()
def clamp(model):
    for parameter in model.parameters():
        parameter.clamp_(-0.25, 0.25)


def through_data(model):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.25, 0.25)


def rebind(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.clamp(-0.25, 0.25)


def load(model):
    model.load_state_dict({name: value.clamp(-0.25, 0.25) for name, value in model.state_dict().items()})


def initialise(model):
    nn.init.constant_(model.blocks[1].fc.weight, 0.125)


EDITS = [clamp, through_data, rebind, load, initialise]


def trainer_of(model, **options):
    return create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=WINDOW, **options)


def plain_run(model, optimizer, after_step=lambda: None):
    for x, y in windows_of(*ragged_data(), WINDOW):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.double()), y).backward()
        optimizer.step()
        after_step()
    return model.state_dict()


@on_ranks(WHOLE + [x for x in DEVICES if x.config in ("deepspeed_zero1", "deepspeed_zero2")], edit=EDITS)
def test_edits_before_the_run_and_after_each_step_are_trained_on(ranks, edit):
    plain, model = Net().double(), Net()
    edit(plain)
    expected = plain_run(plain, sgd(plain), lambda: edit(plain))
    with no_warning():
        trainer = trainer_of(model)
        trainer.add_event_handler(Events.STEP_COMPLETED, lambda: edit(model))
        edit(model)
        trainer.run(loader_of(*ragged_data()))
    assert update_error(Net().state_dict(), weights_of(trainer), expected) < 1e-5
    assert distance(model.state_dict(), weights_of(trainer)) == 0


@on_ranks([ZERO2])
def test_an_alias_that_the_script_keeps_edits_the_weights(ranks):
    model = Net()
    trainer = trainer_of(model)
    alias = model.embed.weight.data
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: alias.fill_(0.5))
    trainer.run(loader_of(*ragged_data()))
    assert (trainer.weights.full("embed.weight") == 0.5).all()


@on_ranks([ZERO1, OFFLOAD2, *(layout for layout in LOW if layout.config != "deepspeed_zero3")])
def test_an_edit_shows_in_checkpoints_and_averages_and_leaves_other_digits_alone(ranks):
    model, before = Net(), {}
    trainer = trainer_of(model)
    trainer.backend.loss_scale.load(128.0, 0)

    @trainer.on(Events.STEP_COMPLETED)
    def edit():
        before.update(weights_of(trainer))
        model.embed.weight.data[::2] = 0.5

    ema = EMAHandler(model, momentum=0.5).attach(trainer)
    Checkpoint(ranks.tmp).attach(trainer)
    trainer.run(loader_of(*ragged_data(WINDOW)))
    expected = before["embed.weight"].clone()
    expected[::2] = 0.5
    assert torch.equal(trainer.weights.full("embed.weight"), expected)
    saved = Net()
    load_weights(saved, ranks.tmp)
    assert torch.equal(saved.embed.weight, expected)
    with ema.applied():
        torch.testing.assert_close(trainer.weights.full("embed.weight"), (expected + Net().embed.weight) / 2)
    assert torch.equal(trainer.weights.full("embed.weight"), expected)


@on_ranks(STAGE3, edit=[clamp, through_data, rebind, initialise], when=["before", "handler"])
def test_zero3_stops_at_a_lost_edit(ranks, edit, when):
    model = Net()
    trainer = trainer_of(model)
    edit(model) if when == "before" else trainer.add_event_handler(Events.STEP_COMPLETED, lambda: edit(model))
    with stops(r"the edit is lost.*trainer\.weights"):
        trainer.run(loader_of(*ragged_data()))


@on_ranks(STAGE3)
def test_zero3_refuses_load_state_dict_and_follows_gathered_parameters(ranks):
    import deepspeed

    plain, model = Net().double(), Net()
    trainer = trainer_of(model)
    with stops("load_state_dict cannot write embed.weight"):
        model.load_state_dict(Net().state_dict())
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        through_data(model)
    with no_warning():
        trainer.run(loader_of(*ragged_data()))
    clamp(plain)
    assert update_error(Net().state_dict(), weights_of(trainer), plain_run(plain, sgd(plain))) < 1e-5


@on_ranks([ZERO2])
def test_an_edit_through_numpy_stops(ranks):
    model = Net()
    trainer = trainer_of(model)
    model.head.bias.detach().numpy()[0] = 3
    with stops("head.bias differs between the model and ZeRO's master weights"):
        trainer.run(loader_of(*ragged_data()))


@on_ranks([ZERO2, ZERO3], through=["tensor", "data"])
def test_edits_through_the_optimizer_s_groups(ranks, through):
    @torch.no_grad()
    def halve(optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            (parameter.data if through == "data" else parameter).mul_(0.5)

    plain = Net().double()
    optimizer = sgd(plain)
    expected = plain_run(plain, optimizer, lambda: halve(optimizer))
    trainer = trainer_of(Net())
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: halve(trainer.optimizer))
    with no_warning():
        trainer.run(loader_of(*ragged_data()))
    assert update_error(Net().state_dict(), weights_of(trainer), expected) < 1e-5


@on_ranks([*WHOLE, FSDP, *STAGE3])
def test_a_schedule_free_optimizer_evaluates_its_average(ranks):
    def build():
        model = Net()
        model.spare = nn.Linear(2, 2)
        groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]
        return model, schedulefree.AdamWScheduleFree(groups, lr=0.05, warmup_steps=4, eps=1e-3)

    (plain, plain_optimizer), (model, optimizer), (x, y) = build(), build(), ragged_data()
    start, expected, losses = copy.deepcopy(plain.double().state_dict()), [], []
    for _ in range(2):
        plain_optimizer.train()
        plain_run(plain, plain_optimizer)
        plain_optimizer.eval()
        expected.append(nn.functional.cross_entropy(plain(x.double()), y).item())
    with no_warning():
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=WINDOW)
        evaluator = create_supervised_evaluator(model, {"loss": Loss(nn.CrossEntropyLoss())})
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: optimizer.train())

        @trainer.on(Events.EPOCH_COMPLETED)
        def evaluate():
            optimizer.eval()
            with torch.no_grad():
                losses.append(nn.functional.cross_entropy(model(x), y).item())
            assert evaluator.run(loader_of(x, y, 16)).metrics["loss"] == pytest.approx(losses[-1], rel=1e-5)

        trainer.run(loader_of(x, y), max_epochs=2)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert update_error(start, weights_of(trainer), plain.state_dict()) < 1e-5


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


@on_ranks([*WHOLE, *STAGE3])
def test_a_layer_that_masks_its_weight_in_forward(ranks):
    model = Net()
    model.blocks[0].fc = Masked(7, 7)
    with no_warning() if ranks.layout in WHOLE else stops(r"blocks\.0\.fc\.weight"):
        check_against_reference(model)


@on_ranks(LOW)
def test_a_forward_patched_on_the_instance_is_kept_in_16_bits(ranks):
    model, (x, y) = Net(), ragged_data(4)
    expected = 3 * model(x).detach()
    model.forward = MethodType(lambda self, x: 3 * Net.forward(self, x), model)
    for _ in range(2):
        trainer = create_supervised_trainer(model, sgd(model, lr=0.0), nn.CrossEntropyLoss())
        outputs = []
        trainer.add_event_handler(Events.FORWARD_COMPLETED, lambda e, to=outputs: to.append(e.state.micro_batch.y_pred))
        trainer.run([(x, y)] * ranks.size)
        torch.testing.assert_close(outputs[0], expected, atol=0.05, rtol=0.05)
    if not ranks.layout.config.endswith("3"):
        assert model.forward.__wrapped__.__self__ is model

"""A teacher beside the model that trains gives what it gives in plain PyTorch, wherever it is called."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import disttrain
from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.metrics import Loss
from tests.architectures import ARCHITECTURES
from tests.layouts import BF16, CPU, DDP, EVERY, FP16, FSDP, FSDP1, ONE_SIM, SIM, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, record, reference_run, sgd, update_error, warns, weights_of

pytestmark = pytest.mark.per_backend

SHARDING = [FSDP, FSDP1, ZERO3]
MATRIX = [CPU, DDP, ZERO2, *SHARDING]


def held_share(model):
    shards = disttrain.backends.backend_of(model).weights()
    return sum(shard.data.numel() for shard in shards) / sum(shard.spec.numel for shard in shards)


def shards_weights(layout):
    return layout.ranks > 1 and layout.is_sharded and layout.config[-5:] not in ("zero1", "zero2")


class Distillation(nn.Module):
    """Its target is the teacher's input."""

    def __init__(self, teacher):
        super().__init__()
        self.teacher = teacher

    def forward(self, y_pred, x):
        return F.mse_loss(y_pred, self.teacher(x))


def distil(teacher, where, **options):
    """25 samples leave some ranks with a filler in the last update."""
    x, _ = ragged_data(25)
    model, plain = Net(), Net(width=16, seed=1)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    expected = reference_run(model, sgd, Distillation(plain), [(part, part) for part in x.split(12)])
    loss_fn = F.mse_loss
    if where == "loss":
        loss_fn = Distillation(teacher)
    elif where == "model_fn":
        options |= {"model_fn": lambda model, x: (model(x), teacher(x))}
        loss_fn = lambda outputs, _: F.mse_loss(*outputs)  # noqa: E731
    elif where == "prepare_batch":
        options |= {"prepare_batch": lambda batch: (batch[0], teacher(batch[0]))}
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=12, **options)
    if where == "handler":

        @trainer.on(Events.FORWARD_COMPLETED)
        def ask_the_teacher(engine):
            engine.state.micro_batch.y = teacher(engine.state.micro_batch.x)

    losses = record(trainer, "loss")
    batch_size = 3 if trainer.accelerator.num_processes == 4 else 2
    trainer.run(loader_of(x, torch.zeros(25, 5, 4) if where == "handler" else x, batch_size=batch_size))
    return trainer, losses, expected, update_error(start, weights_of(trainer), expected[-1].weights)


@on_ranks([*EVERY, *BF16, *FP16[1:4], ONE_SIM, *SIM])
def test_distilling_from_the_first_ranks_teacher(ranks):
    teacher = disttrain.frozen(Net(width=16, seed=1 + ranks.rank))
    assert (held_share(teacher) < 0.7) == shards_weights(ranks.layout)
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    with warns():
        _, losses, expected, error = distil(teacher, "model_fn")
    bound = 1e-5 if ranks.layout.precision == "no" else 5e-2
    assert losses == pytest.approx([update.loss for update in expected], rel=bound) and error < bound


@on_ranks(MATRIX, where=["loss", "prepare_batch", "handler"])
def test_ranks_with_a_filler_serve_those_that_call_the_teacher(ranks, where):
    teacher = disttrain.frozen(Net(width=16, seed=1))
    with warns():
        trainer, losses, expected, error = distil(teacher, where)
    assert losses == pytest.approx([update.loss for update in expected], rel=1e-5) and error < 1e-5
    if where == "loss":
        assert not trainer.loss_fn.train().teacher.blocks[0].training
        x, _ = ragged_data(5)
        reference = Net()
        reference.load_state_dict(weights_of(trainer))
        found = create_supervised_evaluator(trainer.model, {"loss": Loss(trainer.loss_fn)}).run(loader_of(x, x))
        assert found.metrics["loss"] == pytest.approx(F.mse_loss(reference(x), Net(16, 1)(x)).item(), rel=1e-5)


@on_ranks(MATRIX)
def test_a_gradient_passes_through_a_teacher_made_after_the_trainer(ranks):
    x, _ = ragged_data(12)
    judge = nn.Sequential(nn.Conv1d(5, 9, 2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 8), nn.Tanh(), nn.Linear(8, 2))
    judge.load_state_dict(ranks.gather(judge.state_dict())[0])
    model, exact = Net(), copy.deepcopy(judge).double()
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    (expected,) = reference_run(model, sgd, lambda y_pred, _: exact(y_pred).square().mean(), [(x, x)])
    trainer = create_supervised_trainer(
        model, sgd(model), lambda y_pred, _: judge(y_pred).square().mean(), global_batch_size=12
    )
    disttrain.frozen(judge)
    trainer.run(loader_of(x, x))
    assert update_error(start, weights_of(trainer), expected.weights) < 1e-5


@on_ranks(MATRIX, name=["t5", "mixtral"])
def test_an_empty_teacher_loads_its_shards_and_any_method_runs(ranks, name):
    architecture = ARCHITECTURES[name]
    source = architecture.build().eval()
    if ranks.rank == 0:
        source.save_pretrained(ranks.tmp)
    ranks.barrier()
    with disttrain.empty_weights():
        teacher = type(source)(source.config)
    assert disttrain.frozen(teacher, weights=ranks.tmp) is teacher and disttrain.frozen(teacher) is teacher
    assert (teacher.device.type, teacher.dtype, teacher.num_parameters()) == (
        "cpu",
        torch.float32,
        source.num_parameters(),
    )
    prompt = {
        "input_ids": torch.tensor([[3, 4, 5]]),
        "min_new_tokens": 2 + ranks.rank,
        "max_new_tokens": 2 + ranks.rank,
    }
    assert torch.equal(teacher.generate(**prompt), source.generate(**prompt))
    loader = architecture.loader(count=7)
    found, expected = (create_supervised_evaluator(m, {"loss": Loss()}).run(loader).metrics for m in (teacher, source))
    assert found == pytest.approx(expected, rel=1e-6)


@on_ranks(SHARDING)
def test_layers_that_reach_for_their_weights_in_other_ways(ranks):
    torch.manual_seed(0)
    plain = nn.ModuleList(
        [nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8), nn.BatchNorm1d(3), nn.Linear(4, 4)]
    ).eval()
    teacher, x = disttrain.frozen(copy.deepcopy(plain)), torch.randn(2, 3, 4)

    def through(layers):
        return layers[2](layers[1](layers[0](x)[0])) @ layers[3].weight.T + layers[3].weight.data[0]

    torch.testing.assert_close(through(teacher), through(plain))
    torch.testing.assert_close(through(copy.deepcopy(teacher)), through(plain))
    with torch.inference_mode():
        torch.testing.assert_close(through(teacher), through(plain))


@on_ranks(SHARDING)
def test_a_sharded_teacher_refuses_edits_and_a_whole_one_takes_them(ranks):
    teacher = disttrain.frozen(Net())
    for edit in (lambda w: w.mul_(2), lambda w: w.data.zero_(), lambda w: setattr(w, "data", torch.ones(5, 7))):
        with pytest.raises(ConfigurationError, match=r"head\.weight was edited.*shard=False"):
            edit(teacher.head.weight)
    assert torch.equal(teacher.head.weight, Net().head.weight)
    whole = disttrain.frozen(Net(), shard=False)
    whole.head.weight.mul_(2)
    assert held_share(whole) == 1 and torch.equal(whole.head.weight, Net().head.weight * 2)


@on_ranks([CPU, FSDP])
def test_models_that_cannot_be_frozen_or_trained_are_refused(ranks):
    model = Net()
    create_supervised_trainer(model, sgd(model), F.mse_loss)
    with pytest.raises(ConfigurationError, match="A trainer has this model"):
        disttrain.frozen(model)
    teacher = Net()
    optimizer = sgd(teacher)
    with pytest.raises(ConfigurationError, match=r"one from disttrain\.frozen"):
        create_supervised_trainer(disttrain.frozen(teacher), optimizer, F.mse_loss)


@on_ranks([CPU, FSDP, ZERO3])
def test_a_teacher_from_a_checkpoint_or_a_file(ranks):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    Checkpoint(ranks.tmp / "run").attach(trainer)
    trainer.run(loader_of(*ragged_data(8)))
    save_file(weights_of(trainer), file := ranks.tmp / f"{ranks.rank}.safetensors")
    later = disttrain.frozen(Net(seed=1))
    disttrain.checkpoint.load_weights(later, ranks.tmp / "run")
    for teacher in (
        disttrain.frozen(Net(seed=1), weights=ranks.tmp / "run"),
        disttrain.frozen(Net(), weights=file),
        later,
    ):
        assert all(torch.equal(teacher.get_parameter(name), tensor) for name, tensor in weights_of(trainer).items())


@on_ranks([ZERO3])
def test_a_teacher_that_deepspeed_partitioned_as_it_was_built(ranks):
    import deepspeed

    plain, teacher, (x, _) = Net(), Net(), ragged_data(2)
    deepspeed.zero.Init(module=teacher, dtype=torch.float32)
    assert teacher.head.weight.numel() == 0
    assert torch.equal(disttrain.frozen(teacher)(x), plain(x))


@on_ranks([CPU, DDP, FSDP, ZERO3])
def test_a_whole_frozen_part_of_the_model_stays_in_eval_mode(ranks):
    x, y = ragged_data(12)
    model = nn.Sequential(disttrain.frozen(nn.Sequential(nn.Linear(6, 6), nn.Dropout()), shard=False), Net())
    with warns():
        create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).run(loader_of(x, y))
    assert model[1].training and not model[0][1].training

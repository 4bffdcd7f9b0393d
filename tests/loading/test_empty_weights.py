"""A model that is built without weights gets those that its constructor would have given it."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

import disttrain
from disttrain import ConfigurationError, create_supervised_evaluator, create_supervised_trainer, empty_weights
from disttrain.runtime.rng import derive
from disttrain.shards import Shard, ShardSpec, blocks
from tests.architectures import ARCHITECTURES
from tests.layouts import BF16, CPU, DDP, EVERY, FSDP, ONE_SIM, SHIPPED, SIM, ZERO3
from tests.ranks import on_ranks
from tests.support import (
    Net,
    loader_of,
    ragged_data,
    reference_run,
    sgd,
    update_error,
    warns,
    weights_of,
    windows_of,
)

pytestmark = pytest.mark.per_backend


def trainer_of(model, **options):
    return create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), **options)


def built_empty(build):
    with empty_weights():
        return build()


class Odd(nn.Module):
    """The ways in which constructors set their weights."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 6, padding_idx=2)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.positions = nn.Parameter(torch.randn(5, 6) * 0.02 + 1)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8), 2, enable_nested_tensor=False)
        self.lstm, self.square, self.gate = nn.LSTM(6, 3), nn.Linear(6, 9), nn.Linear(3, 3)
        self.lstm.bias_ih_l0.data[3:6] = 1
        nn.init.orthogonal_(self.square.weight, gain=2)
        nn.init.trunc_normal_(self.square.bias, std=1, a=-0.5, b=0.5)
        self.gate.weight.data = torch.eye(3) + torch.rand(3, 3)
        with torch.no_grad():
            self.gate.bias.copy_(self.square.bias[:3] * 2)
        self.normed = parametrizations.weight_norm(nn.Conv1d(2, 3, 2))
        self.image = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.scale = nn.Parameter(torch.ones(4).cumsum(0).log())
        self.table = nn.Parameter(torch.empty(3))
        self.table.data.copy_(torch.from_numpy(np.arange(3.0)))
        self.register_buffer("mask", torch.ones(3, 3).tril(), persistent=False)
        self.rates = torch.ones(3).cumsum(0).tolist()


class Numbered(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.next_seed, self.inside = derive(5, "weights", 0), False

    def seed(self):
        torch.default_generator.manual_seed(self.next_seed)
        self.next_seed += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in function.tags and not self.inside:
            self.seed()
        return function(*args, **kwargs or {})


def numbered_build(build):
    """An ordinary build, in which each random tensor is drawn from the seed that `seed=5` gives it."""
    mode, truncated = Numbered(), nn.init._no_grad_trunc_normal_

    def as_one(*args, **kwargs):
        mode.seed()
        with patch.object(mode, "inside", True):
            return truncated(*args, **kwargs)

    with patch.object(nn.init, "_no_grad_trunc_normal_", as_one), mode:
        return build()


def assert_same_state(model, expected):
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    wanted = dict(expected.named_parameters()) | dict(expected.named_buffers())
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def test_any_way_of_initialising_gives_what_an_ordinary_build_gives():
    model = built_empty(Odd)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.head.weight is model.tokens.weight and model.rates == [1, 2, 3]
    trainer_of(model, seed=5)
    assert_same_state(model, numbered_build(Odd))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert model.image.weight.is_contiguous(memory_format=torch.channels_last)
    assert model.lstm(torch.ones(2, 6))[0].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_is_initialised_as_transformers_does(name):
    config = ARCHITECTURES[name].build().config
    kind = type(ARCHITECTURES[name].build())
    model = built_empty(lambda: kind(config))
    sizes = [parameter.numel() * parameter.is_meta for parameter in model.parameters()]
    assert sum(sizes) == sum(parameter.numel() for parameter in model.parameters())
    create_supervised_trainer(model, sgd(model), seed=5)
    assert_same_state(model, numbered_build(lambda: kind(config)))


def test_the_type_of_the_block_and_a_later_cast_hold():
    from transformers import AutoModelForCausalLM

    config = ARCHITECTURES["llama"].build().config

    def build():
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)

    model = built_empty(build).float()
    create_supervised_trainer(model, sgd(model), seed=5)
    assert_same_state(model, numbered_build(build).float())


def test_the_block_touches_no_memory(monkeypatch):
    import psutil

    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    built_empty(Odd)
    before = psutil.Process().memory_info().rss
    torch.use_deterministic_algorithms(True)
    try:
        with empty_weights():
            model = nn.ParameterList([torch.randn(4096, 4096) * 0.02, *nn.Linear(4096, 4096).parameters()])
            nn.init.trunc_normal_(model[1])
            grown = psutil.Process().memory_info().rss - before
    finally:
        torch.use_deterministic_algorithms(False)
    assert grown < 16 * 2**20 and torch.utils.deterministic.fill_uninitialized_memory


def test_values_that_the_constructor_reads_are_the_models():
    torch.manual_seed(0)
    with empty_weights():
        model = nn.Sequential(nn.Linear(4, 4), parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 3))
        largest, row = model[0].weight.max().item(), model[0].bias.detach().numpy().copy()
        listed = torch.tensor(list(model[2].bias.detach()[:2]))
    trainer_of(model)
    assert model[0].weight.max().item() == largest and (model[0].bias.detach().numpy() == row).all()
    assert torch.equal(listed, model[2].bias[:2])
    # The vectors were computed from the weight, and must still fit it.
    norm = model[1].parametrizations.weight
    torch.testing.assert_close(norm[0]._v, nn.functional.normalize(norm.original.T @ norm[0]._u, dim=0))


def test_the_seed_decides_and_a_seed_inside_the_block_wins():
    def first_weight(build, **options):
        model = built_empty(build)
        trainer_of(model, **options)
        return next(model.parameters()).tolist()

    def layer():
        return nn.Linear(3, 3)

    assert first_weight(layer, seed=1) == first_weight(layer, seed=1) != first_weight(layer, seed=2)
    torch.manual_seed(2)
    first, second = first_weight(layer), first_weight(layer)
    torch.manual_seed(2)
    assert first_weight(layer) == first != second
    assert first_weight(Net, seed=1) == first_weight(Net, seed=2) != first_weight(lambda: Net(seed=3), seed=1)


def test_two_blocks_draw_differently_and_a_copy_alike():
    first, second = (built_empty(lambda: nn.Linear(3, 3)) for _ in range(2))
    real = nn.Linear(3, 3)
    expected = real.weight.clone()
    model = nn.Sequential(first, second, copy.deepcopy(first), real)
    trainer_of(model)
    assert torch.equal(model[2].weight, first.weight) and not torch.equal(first.weight, second.weight)
    assert torch.equal(real.weight, expected)


def test_a_frozen_copy_equals_the_model_and_a_frozen_twin_does_not():
    model, twin = (built_empty(lambda: nn.Linear(3, 3)) for _ in range(2))
    reference = copy.deepcopy(model)
    trainer_of(model, seed=1)
    assert torch.equal(disttrain.frozen(reference).weight, model.weight)
    assert not torch.equal(disttrain.frozen(twin).weight, model.weight)


def test_an_exception_in_the_block_leaves_torch_as_it_was():
    truncated = nn.init._no_grad_trunc_normal_
    with pytest.raises(RuntimeError, match="must match"), empty_weights(), empty_weights():
        ones = torch.ones(3)
        torch.ones(2) + ones
    assert ones.tolist() == [1, 1, 1] and nn.init._no_grad_trunc_normal_ is truncated
    assert nn.Linear(2, 2).weight.is_cpu


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: nn.init.zeros_(weight),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[0].zero_(),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
def test_an_edit_after_the_block_is_refused(edit):
    model = built_empty(Net)
    edit(model.head.weight)
    with pytest.raises(ConfigurationError, match=r"head\.weight was edited while it had no values"):
        trainer_of(model)


@on_ranks([CPU, FSDP])
def test_weights_that_nothing_sets_are_refused(ranks):
    for rows in (0, 1):
        with empty_weights():
            model = Net()
            model.extra = nn.Parameter(torch.empty(2, 2))
            for row in range(rows):
                model.extra.data[row] = 1
        with pytest.raises(ConfigurationError, match="extra was allocated, but not all of it was initialised"):
            trainer_of(model)
    with torch.device("meta"):
        model = Net()
    with pytest.raises(ConfigurationError, match=r"embed\.weight is on the meta device.*empty_weights"):
        trainer_of(model)
    with pytest.raises(ConfigurationError, match=r"meta device.*disttrain\.frozen"):
        create_supervised_evaluator(built_empty(Net)).run(loader_of(*ragged_data(4)))


@on_ranks([DDP, ZERO3])
def test_a_model_that_is_empty_on_some_ranks_is_refused(ranks):
    for empty_rank in (0, 1):
        model = built_empty(Net) if ranks.rank == empty_rank else Net()
        with pytest.raises(disttrain.DisttrainError, match=r"on every rank"):
            trainer_of(model)


@pytest.mark.contract
@on_ranks([*EVERY, *BF16, ONE_SIM, *SIM])
def test_every_layout_starts_from_the_same_weights(ranks):
    torch.manual_seed(ranks.rank)
    with empty_weights():
        model = Odd()
    found = weights_of(trainer_of(model, seed=5))
    expected = numbered_build(Odd)
    for name, parameter in expected.named_parameters():
        assert torch.equal(found[name], parameter), name
    assert torch.equal(model.mask.float().cpu(), expected.mask)


@on_ranks(SHIPPED, optimizer=["sgd", "adagrad"])
def test_training_goes_on_as_from_a_whole_model(ranks, optimizer):
    def make_optimizer(model):
        if optimizer == "sgd":
            return sgd(model, momentum=0.9)
        return torch.optim.Adagrad(model.parameters(), lr=0.3, initial_accumulator_value=0.5)

    x, y = ragged_data(48)
    model = built_empty(Net)
    model.gate = nn.Linear(7, 1)
    model.head.weight.register_hook(lambda gradient: gradient * 2)
    with warns():
        trainer = create_supervised_trainer(model, make_optimizer(model), nn.CrossEntropyLoss(), global_batch_size=16)
        start = weights_of(trainer)
        trainer.run(loader_of(x, y))
    plain = Net()
    plain.load_state_dict(start)

    def hook(reference, number):
        if number == 1:
            reference.head.weight.register_hook(lambda gradient: gradient * 2)

    expected = reference_run(plain, make_optimizer, nn.CrossEntropyLoss(), windows_of(x, y, 16), before_update=hook)
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_blocks_cover_a_shard_once_within_the_limit(shape, data):
    whole = torch.arange(int(np.prod(shape))).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    length, limit = data.draw(st.integers(0, whole.numel() - start)), data.draw(st.integers(1, 30))
    shard = Shard(ShardSpec("", tuple(shape), start, length, True), torch.zeros(length, dtype=torch.long))
    for offsets, block in blocks(shard, limit):
        assert block.numel() <= limit
        block += whole[tuple(slice(at, at + size) for at, size in zip(offsets, block.shape, strict=True))]
    assert shard.data.tolist() == list(range(start, start + length))


def test_calls_that_differ_only_in_a_number_or_a_layout_are_told_apart():
    def build():
        model = nn.Module()
        for n, value in enumerate((1, 1.0, True)):
            model.register_parameter(f"full{n}", nn.Parameter(torch.full((2, 3), value), requires_grad=False))
        for n, like in enumerate((torch.ones(2, 3), torch.ones(3, 2).T, torch.ones(2, 3).double(), torch.ones(2, 3))):
            model.register_parameter(f"scaled{n}", nn.Parameter(like.mul_(n + 1) * 2))
        torch.set_default_dtype(torch.float64)
        model.wide = nn.Parameter(torch.full((2, 3), 1.0))
        torch.set_default_dtype(torch.float32)
        return model

    model, expected = built_empty(build), build()
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in expected.parameters()]
    trainer_of(model)
    assert_same_state(model, expected)

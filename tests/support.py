"""Small models, ragged data, and plain PyTorch in float64 as the reference."""

import copy
import math
import re
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain import DisttrainError, DisttrainWarning, Events, create_supervised_trainer
from tests.reference import named_parameters, plain_updates

FEATURES, CLASSES, TOKENS = 6, 5, 4


def assert_no_fallback(layout, accelerator):
    """Check the launch itself, and that a trainer in it really wraps and shards."""
    import torch.distributed as dist

    assert accelerator.num_processes == layout.ranks
    assert accelerator.mixed_precision == layout.precision
    assert accelerator.device.type == layout.device
    if layout.config != "cpu":
        over = "gloo" if layout.shared else {"cpu": "gloo", "cuda": "nccl", "sim": "simccl"}[layout.device]
        assert f"{layout.device}:{over}" in dist.get_backend_config()
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    module, weight = trainer.backend.module, model.blocks[0].fc.weight
    kinds = [kind.__name__ for kind in type(module).__mro__]
    if layout.is_zero:
        assert "DeepSpeedEngine" in kinds and module.zero_optimization_stage() == int(layout.config[-1])
        assert module.zero_cpu_offload() == layout.offloads
    elif layout.config == "fsdp1":
        assert kinds[0] == "FullyShardedDataParallel" and len(module.fsdp_modules(module)) == 3
    elif layout.is_sharded:
        assert "FSDPModule" in kinds and type(model.blocks[0]).__name__ == "FSDPBlock"
        assert weight.device_mesh.shape == ((2, 2) if layout.config == "hsdp" else (layout.ranks,))
    else:
        assert kinds[0] == ("DistributedDataParallel" if layout.ranks > 1 else "Net")
    held = [shard.data for shard in trainer.weights.shards() if shard.data.numel()]
    assert {part.device.type for part in held} == {"cpu" if layout.offloads else layout.device}
    assert ("offload" in trainer.backend.placement) == (layout.offloads and layout.device != "cpu")
    holds_a_part = sum(part.numel() for part in held) < sum(p.numel() for p in Net().parameters())
    assert holds_a_part == (layout.is_sharded and layout.ranks > 1)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(width, width)

    def forward(self, x):
        return x + torch.tanh(self.fc(x))


class Net(nn.Module):
    """(batch, tokens, features) -> (batch, classes, tokens). Odd sizes, and a one-row gate that leaves shards empty."""

    _no_split_modules = ("Block",)

    def __init__(self, width=7, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.gate = nn.Linear(width, 1)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.finish(self.blocks(self.embed(x)))

    def finish(self, hidden):
        return (self.head(hidden) * torch.sigmoid(self.gate(hidden))).transpose(1, 2)


def ragged_data(samples=51, seed=1):
    """Targets with a different number of -100s in each row."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, TOKENS, FEATURES, generator=generator)
    y = torch.randint(CLASSES, (samples, TOKENS), generator=generator)
    y[torch.arange(TOKENS) >= torch.randint(1, TOKENS + 1, (samples, 1), generator=generator)] = -100
    return x, y


def loader_of(x, y, batch_size=2, **kwargs):
    return DataLoader(TensorDataset(x, y), batch_size=batch_size, **kwargs)


def sgd(model, lr=0.5, **kwargs):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr, **kwargs)


class Toy(nn.Module):
    """One weight vector w = 0 and the loss w . x per row, so the gradient is the mean row."""

    def __init__(self, size=1):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return (x * self.w).sum(1)


def toy_batches(*rows):
    return [(torch.tensor(batch, dtype=torch.float32).view(len(batch), -1), torch.zeros(len(batch))) for batch in rows]


def toy_trainer(size=1, lr=1.0, **kwargs):
    model = Toy(size)
    return create_supervised_trainer(model, sgd(model, lr), lambda y_pred, y: y_pred.mean(), **kwargs)


def reference_run(model, make_optimizer, loss_fn, windows, lr_scheduler=None, before_update=None, **clipping):
    """Train a float64 copy of `model` on these pairs (x, y). Call it before `model` is distributed."""
    model = copy.deepcopy(model).double()
    loss_fn = copy.deepcopy(loss_fn).double() if isinstance(loss_fn, nn.Module) else loss_fn
    optimizer = make_optimizer(model)
    scheduler = lr_scheduler and lr_scheduler(optimizer, len(windows))
    updates = []

    def loss_of(window):
        if before_update:
            before_update(model, len(updates) + 1)
        x, y = (part.double() if part.is_floating_point() else part for part in window)
        return loss_fn(model(x), y)

    for update in plain_updates(named_parameters(model), [optimizer], loss_of, windows, **clipping):
        updates.append(update)
        if scheduler and not math.isnan(update.loss):
            scheduler.step()
    return updates


def windows_of(x, y, size, epochs=1):
    return list(zip(x.split(size), y.split(size), strict=True)) * epochs


def record(trainer, *fields, event=Events.ITERATION_COMPLETED):
    """A list that gains the named fields of the state at each event; bare values if there is one field."""
    seen = []

    @trainer.on(event)
    def note(engine):
        values = tuple(getattr(engine.state, field) for field in fields)
        seen.append(values if len(values) > 1 else values[0])

    return seen


@contextmanager
def warns(*patterns):
    """Expect one warning of ours for each pattern, and no other. Without any, the script must be silent."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    messages = [str(warning.message) for warning in caught if warning.category is DisttrainWarning]
    assert len(messages) == len(patterns), messages
    for pattern, message in zip(patterns, messages, strict=True):
        assert re.search(pattern, message), message


def stops(pattern):
    return pytest.raises(DisttrainError, match=pattern)


def weights_of(trainer):
    return {name: trainer.weights.full(name).cpu() for name in trainer.weights.names()}


def distance(first, second):
    assert first.keys() == second.keys()
    return math.hypot(*((first[name].cpu().double() - second[name].cpu().double()).norm().item() for name in first))


def update_error(start, end, expected):
    """How far `end` is from `expected`, relative to how far the weights moved."""
    return distance(end, expected) / distance(start, expected)

"""BatchNorm normalises each batch, and its statistics are those of one process that saw every batch in order."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from disttrain import create_supervised_trainer
from tests.exactness import ALL, WINDOW
from tests.layouts import DDP, ZERO3
from tests.ranks import on_ranks
from tests.support import TOKENS, Net, loader_of, ragged_data, sgd, update_error, warns, weights_of

pytestmark = pytest.mark.per_backend


class Normed(Net):
    def __init__(self, skips=False):
        super().__init__()
        self.first, self.average = nn.BatchNorm1d(TOKENS, momentum=0.3), nn.BatchNorm1d(TOKENS, momentum=None)
        self.twice, self.again = nn.BatchNorm1d(TOKENS), nn.BatchNorm1d(TOKENS, affine=False)
        self.instance, self.frozen = nn.InstanceNorm1d(TOKENS, track_running_stats=True), nn.BatchNorm1d(TOKENS).eval()
        self.skips, self.sometimes = skips, nn.BatchNorm1d(TOKENS, affine=False)

    def forward(self, x):
        hidden = self.twice(self.twice(self.average(self.embed(self.first(x + 3)))) + 1)
        hidden = checkpoint(lambda h: self.again(h).sin(), hidden, use_reentrant=False)
        if self.skips and x[0, 0, 0] > 0:
            hidden = self.sometimes(hidden)
        return self.finish(self.blocks(self.frozen(self.instance(self.instance(hidden) * 2))))


def plain_loop(model, x, y):
    model = copy.deepcopy(model).double()
    optimizer = sgd(model, 0.1)
    for inputs, targets in zip(x.double().split(WINDOW), y.split(WINDOW), strict=True):
        if inputs.isnan().any():
            continue
        optimizer.zero_grad()
        for part, labels in zip(inputs.split(2), targets.split(2), strict=True):
            loss = nn.functional.cross_entropy(model(part), labels, reduction="sum")
            (loss / (targets != -100).sum()).backward()
        optimizer.step()
    return model


@pytest.mark.contract
@on_ranks(ALL)
def test_weights_and_statistics_are_a_plain_loop_s(ranks):
    """The second update is skipped, and the last has fillers."""
    model, (x, y) = Normed(skips=not ranks.layout.is_sharded and ranks.layout.device == "cpu"), ragged_data(78)
    x[30, 0, 1] = math.nan
    start, expected = {n: p.detach().clone() for n, p in model.named_parameters()}, plain_loop(model, x, y)
    trainer = create_supervised_trainer(model, sgd(model, 0.1), nn.CrossEntropyLoss(), global_batch_size=WINDOW)
    with warns():
        trainer.run(loader_of(x, y))
    assert update_error(start, weights_of(trainer), dict(expected.named_parameters())) < 2e-5
    for name, buffer in trainer.backend.info.buffers().items():
        torch.testing.assert_close(buffer.cpu(), expected.get_buffer(name).to(buffer.dtype), msg=name)


@on_ranks([DDP, ZERO3])
def test_the_collectives_do_not_grow_with_the_layers(ranks):
    def collectives(layers):
        model = nn.Sequential(*(nn.BatchNorm1d(TOKENS, affine=False) for _ in range(layers)), Net())
        trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=WINDOW)
        before = dist.group.WORLD._get_sequence_number_for_group()
        trainer.run(loader_of(*ragged_data()))
        return dist.group.WORLD._get_sequence_number_for_group() - before

    assert collectives(1) == collectives(12)

"""Properties of the arithmetic on shards and of target counts."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from disttrain.losses.counting import TargetCounter
from disttrain.shards import boxes, locate
from disttrain.shards.norms import combine

shapes = st.lists(st.integers(1, 4), max_size=4)
orders = st.sampled_from([0.5, 1, 1.25, 2, 3, 10, math.inf])


@given(shapes, st.data())
def test_boxes_cover_a_flat_range_in_order(shape, data):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.size)) for _ in range(2))
    blocks = [numbers[tuple(slice(o, o + s) for o, s in zip(*box, strict=True))] for box in boxes(shape, start, stop)]
    assert [n for block in blocks for n in np.ravel(block)] == list(range(start, stop))
    assert len(blocks) <= max(1, 2 * len(shape) - 1)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any), st.integers(1, 3))
def test_each_element_has_one_owner(lengths, replicas):
    everyone, owned = lengths * replicas, []
    for rank, length in enumerate(everyone):
        start, is_owner = locate(everyone, rank, sum(lengths))
        assert not length or start == sum(lengths[: rank % len(lengths)])
        owned += range(start, start + length) if is_owner else []
    assert owned == list(range(sum(lengths)))


@given(st.lists(st.lists(st.floats(-1e6, 1e6).map(lambda v: round(v, 6)), min_size=1), min_size=1), orders)
def test_norms_of_parts_combine_to_the_norm_of_the_whole(parts, p):
    whole = np.linalg.norm(list(itertools.chain(*parts)), p)
    assert combine([np.linalg.norm(part, p) for part in parts], p) == pytest.approx(whole, rel=1e-9)


@pytest.mark.parametrize("p", [1, 2, 10, math.inf])
def test_combined_norms_neither_overflow_nor_hide_a_nan(p):
    assert combine([1e200, 0], p) == pytest.approx(1e200) and combine([1, math.inf], p) == math.inf
    assert math.isnan(combine([1, math.inf, math.nan], p))


def classes(rows):
    return torch.cat([torch.ones(rows, 1, dtype=torch.long), torch.randint(4, (rows, 2))], 1)


@pytest.mark.parametrize(
    ("loss_fn", "make_target"),
    [
        (nn.CrossEntropyLoss(ignore_index=0), classes),
        (nn.NLLLoss(torch.tensor([0.1, 1, 2, 5]).double(), ignore_index=2), classes),
        (nn.CrossEntropyLoss(torch.tensor([0.1, 1, 2, 5]).double()), lambda rows: torch.rand(rows, 4, 3).double()),
        (nn.MSELoss(), lambda rows: torch.full((rows, 4, 3), -100.0).double()),
        (nn.BCEWithLogitsLoss(), lambda rows: torch.rand(rows, 4, 3).double()),
        (nn.KLDivLoss(reduction="batchmean"), lambda rows: torch.rand(rows, 4, 3).double()),
    ],
)
@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_weighted_batch_losses_give_the_loss_of_the_whole(loss_fn, make_target, sizes, seed):
    torch.manual_seed(seed)
    y_pred, y, counter = torch.randn(sum(sizes), 4, 3).double(), make_target(sum(sizes)), TargetCounter(loss_fn)
    parts = [
        (loss_fn(a, b).item(), counter(b, len(b))) for a, b in zip(y_pred.split(sizes), y.split(sizes), strict=True)
    ]
    losses, counts = zip(*parts, strict=True)
    assert np.average(losses, weights=counts) == pytest.approx(loss_fn(y_pred, y).item())

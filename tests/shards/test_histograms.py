"""The arithmetic of histograms and samples, against NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disttrain.logs.probes.update_ratio import strides_within
from disttrain.logs.record import Record
from disttrain.logs.sinks.encoding import to_event
from disttrain.shards import Shard, ShardSpec
from disttrain.shards.histograms import global_histograms
from tests.event_logs import assert_histogram_of


def histogram_of(*parts, scale=1.0):
    shards = [Shard(ShardSpec("t", (part.numel(),), 0, part.numel(), True), part, scale) for part in parts]
    (histogram,) = global_histograms([shards])
    return histogram


def written(histogram):
    return to_event(Record(histograms={"t": histogram}), 0).summary.value[0].histo


@given(st.lists(st.floats(width=32), max_size=40), st.integers(0, 40))
def test_any_floats_in_any_two_shards_fall_into_the_right_bins(values, cut):
    tensor = torch.tensor(values)
    histogram = histogram_of(tensor[:cut], tensor[cut:])
    finite = [value for value in values if math.isfinite(value)]
    assert (histogram.moments.count, histogram.moments.nonfinite) == (len(finite), len(values) - len(finite))
    assert histogram.counts.tolist() == histogram_of(tensor).counts.tolist()
    if finite:
        assert_histogram_of(written(histogram), finite, tolerance=0)


@given(st.floats(-1e6, 1e6), st.integers(-9, 0), st.sampled_from([torch.float32, torch.bfloat16]))
def test_bunched_values_fall_into_the_right_bins(centre, exponent, dtype):
    values = (centre * (1 + 10.0**exponent * torch.linspace(-1, 1, 301))).to(dtype)
    assert_histogram_of(written(histogram_of(values)), values.double(), tolerance=0)


@pytest.mark.parametrize("centre", [1.0, -1.0])
def test_weights_bunched_around_one_get_over_a_hundred_bins(centre):
    values = centre + 1e-3 * torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    histogram = histogram_of(values)
    assert_histogram_of(written(histogram), values, tolerance=0)
    assert len(histogram.counts) > 100 and max(histogram.counts) < 0.05 * len(values)


def test_gradients_over_nine_orders_of_magnitude_get_bins_within_seven_percent():
    magnitudes = torch.logspace(-12, -3, 50_000)
    histogram = histogram_of(magnitudes, -magnitudes)
    limits = np.array(histogram.limits)
    ratios = limits[1:] / limits[:-1]
    assert (ratios < 0).sum() <= 2 and np.abs(np.log(ratios[ratios > 0])).max() < 0.07


def test_sums_do_not_drift_or_overflow():
    values = torch.full((3_000_001,), 0.1)
    values[-1] = 1e30
    assert histogram_of(values[:-1]).moments.total == pytest.approx(3e6 * float(np.float32(0.1)), rel=1e-13)
    assert histogram_of(values[-1:]).moments.squares == pytest.approx(1e60)


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([-1e100, 1e-300, 1.0, 1e100], dtype=torch.float64),
        torch.tensor([1e99, 1e100], dtype=torch.float64),
        torch.tensor([1.0, 1.0 + 1e-12], dtype=torch.float64),
        torch.tensor([-3, 0, 200], dtype=torch.int16),
        torch.tensor([6e-8, 65504], dtype=torch.float16),
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1),
        torch.arange(24.0)[::5],
        torch.tensor(2.0),
        torch.tensor([0.0, -0.0]),
    ],
)
def test_other_types_and_layouts(values):
    histogram = written(histogram_of(values))
    assert (histogram.num, histogram.min, histogram.max) == (values.numel(), values.min().item(), values.max().item())
    assert sum(histogram.bucket) == values.numel() and list(histogram.bucket_limit) == sorted(histogram.bucket_limit)


def test_a_loss_scale_is_removed_without_underflow():
    scaled = torch.tensor([1e-4, -3.0], dtype=torch.float16)
    assert_histogram_of(written(histogram_of(scaled, scale=2.0**20)), scaled.double() / 2**20, tolerance=0)


@given(st.lists(st.integers(0, 5000), max_size=8), st.integers(8, 20_000))
def test_strides_keep_to_the_budget_and_sample_only_when_they_must(sizes, budget):
    strides = strides_within(sizes, budget)
    assert sum(len(range(0, size, stride)) for size, stride in zip(sizes, strides, strict=True)) <= budget
    assert all(stride == 1 for stride in strides) == (sum(sizes) <= budget)
    assert all(math.gcd(size, stride) == 1 for size, stride in zip(sizes, strides, strict=True))

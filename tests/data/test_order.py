"""Jumping into an epoch gives what walking its sampler would."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from disttrain.data.order import _whole_order, index_batches
from disttrain.runtime import rng

SAMPLERS = {
    "in order": SequentialSampler,
    "shuffled": RandomSampler,
    "own generator": lambda data: RandomSampler(data, generator=torch.Generator()),
    "with replacement": lambda data: RandomSampler(data, replacement=True),
    "oversampled": lambda data: RandomSampler(data, num_samples=2 * len(data) + 1),
}


@pytest.mark.parametrize("kind", SAMPLERS)
@given(st.integers(1, 40), st.integers(1, 7), st.booleans(), st.integers(0, 12), st.integers(0, 3))
def test_a_pass_from_any_batch_on_is_the_samplers_own(kind, samples, batch_size, drop_last, skip, data_pass):
    sampler = BatchSampler(SAMPLERS[kind](range(samples)), batch_size, drop_last)
    found = list(index_batches(sampler, 5, data_pass, skip))
    (getattr(sampler.sampler, "generator", None) or torch).manual_seed(rng.derive(5, "order", data_pass))
    assert found == list(sampler)[skip:]
    assert all(type(index) is int for batch in found for index in batch)


@given(st.integers(1, 40), st.integers(1, 7), st.booleans(), st.integers(0, 12), st.integers(0, 3))
def test_a_distributed_samplers_pass_is_its_own(samples, batch_size, shuffle, skip, epoch):
    sampler = BatchSampler(DistributedSampler(range(samples), 1, 0, shuffle, seed=7), batch_size, drop_last=False)
    sampler.sampler.set_epoch(epoch)
    assert list(index_batches(sampler, 5, epoch, skip)) == list(sampler)[skip:]


def test_a_large_order_takes_four_bytes_per_sample_and_is_torchs():
    samples = 3_000_000
    order = _whole_order(RandomSampler(range(samples), generator=torch.Generator().manual_seed(1)))
    assert order.nbytes == 4 * samples
    assert (order == torch.randperm(samples, generator=torch.Generator().manual_seed(1)).numpy()).all()


def test_a_late_start_does_not_walk_the_batches_before_it():
    sampler = BatchSampler(SequentialSampler(range(10**15)), 2, drop_last=False)
    assert next(index_batches(sampler, 0, 0, 10**14)) == [2 * 10**14, 2 * 10**14 + 1]


@pytest.mark.parametrize("kind", ["shuffled", "with replacement"])
@given(st.integers(1, 40), st.integers(1, 4), st.integers(0, 5), st.integers(1, 6), st.data())
def test_a_rank_s_turns_are_its_share_of_the_pass(kind, samples, batch_size, skip, ranks, data):
    rank = data.draw(st.integers(0, ranks - 1))
    sampler = BatchSampler(SAMPLERS[kind](range(samples)), batch_size, drop_last=False)
    batches, order = list(index_batches(sampler, 5, 0, skip)), index_batches(sampler, 5, 0, skip)
    turns = list(iter(lambda: order.next_turn(rank, ranks), None))
    assert turns == list(zip(batches[::ranks], batches[rank::ranks], strict=False))

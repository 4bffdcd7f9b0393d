"""Every sample counts once, whatever brings it."""

import hashlib
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

from disttrain import (
    ConfigurationError,
    Engine,
    Events,
    RankMismatchError,
    create_supervised_trainer,
    sharded,
)
from tests.exactness import ALL, WINDOW, check_against_reference
from tests.layouts import CPU, DDP, FSDP, HSDP, THREE_RANKS, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, ragged_data, sgd, stops, toy_batches, toy_trainer

# Reading data involves no backend, so most cases need only each number of ranks.
SIZES = [CPU, DDP, THREE_RANKS[0], HSDP]
X, Y = ragged_data()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def stream():
    return DataLoader(Stream(), batch_size=2)


def plain_list():
    return list(zip(X.split(2), Y.split(2), strict=True))


def workers():
    return DataLoader(TensorDataset(X, Y), batch_size=2, num_workers=1, persistent_workers=True)


def distributed_sampler():
    data = TensorDataset(X, Y)
    rank, size = (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_initialized()
        else (0, 1)
    )
    return DataLoader(data, batch_size=2, sampler=DistributedSampler(data, size, rank, shuffle=False))


@on_ranks(ALL, make_loader=[stream, plain_list, workers, distributed_sampler])
def test_kinds_of_data(ranks, make_loader):
    check_against_reference(Net(), loader=make_loader())


@on_ranks(ALL)
def test_batch_sampler_collate_and_nested_batches(ranks):
    order = torch.randperm(51, generator=torch.Generator().manual_seed(3))

    def collate(samples):
        x, y = (torch.stack(part) for part in zip(*samples, strict=True))
        return {"inputs": {"halves": [x[..., :3], x[..., 3:]], "note": "text"}, "labels": y}

    loader = DataLoader(TensorDataset(X, Y), batch_sampler=BatchSampler(order.tolist(), 2, False), collate_fn=collate)
    extra = {
        "prepare_batch": lambda batch, device, non_blocking: (batch["inputs"], batch["labels"]),
        "model_fn": lambda model, x: {"logits": model(torch.cat(x["halves"], -1))},
        "model_transform": lambda output: output["logits"],
    }
    check_against_reference(Net(), (X[order], Y[order]), loader=loader, extra=extra)


class Numbers(Dataset):
    """Sample i is (i, three random draws)."""

    def __init__(self, length):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()]).float(), 0


def seen_per_update(ranks, data, trainer=None, **limits):
    """For each update, the rows that all ranks trained on, in data order."""
    trainer, seen = trainer or toy_trainer(4, lr=0.0, global_batch_size=WINDOW, seed=5), []

    @trainer.on(Events.FORWARD_COMPLETED)
    def note(engine):
        seen.append((engine.state.iteration, engine.state.micro_batch.position, engine.state.micro_batch.x.tolist()))

    trainer.run(data, **limits)
    updates = {}
    for iteration, _, rows in sorted(item for items in ranks.gather(seen) for item in items):
        updates.setdefault(iteration, []).extend(rows)
    return list(updates.values())


def seed_for(*key):
    """The formula that stored runs rely on, written out again."""
    return int.from_bytes(hashlib.blake2s("/".join(map(str, key)).encode(), digest_size=4).digest(), "little")


@on_ranks(SIZES, num_workers=[0, 2])
def test_order_and_augmentation_depend_only_on_seed_and_epoch(ranks, num_workers):
    expected, dataset = [], Numbers(51)
    for epoch in range(2):
        torch.manual_seed(seed_for(5, "order", epoch, 0))
        for position, batch in enumerate(list(DataLoader(dataset, batch_size=2, shuffle=True).batch_sampler)):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(seed_for(5, "load", epoch, position))
            expected += [dataset[index][0].tolist() for index in batch]
    torch.manual_seed(ranks.rank)
    loader = DataLoader(Numbers(51), batch_size=2, shuffle=True, num_workers=num_workers)
    updates = seen_per_update(ranks, loader, max_epochs=2)
    assert [len(rows) for rows in updates] == [24, 24, 3] * 2
    assert [row for rows in updates for row in rows] == expected
    first, second = ([row[0] for row in half] for half in (expected[:51], expected[51:]))
    assert sorted(first) == sorted(second) == list(range(51)) and first != second


@on_ranks(SIZES)
def test_a_loader_s_own_generator_may_differ_by_rank(ranks):
    loader = DataLoader(Numbers(51), batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(ranks.rank))
    assert sorted(row[0] for rows in seen_per_update(ranks, loader) for row in rows) == list(range(51))


@on_ranks(SIZES)
def test_a_rank_loads_only_its_own_samples(ranks):
    dataset = Numbers(51)
    seen_per_update(ranks, DataLoader(dataset, batch_size=2, shuffle=True))
    assert sorted(index for loaded in ranks.gather(dataset.loaded) for index in loaded) == list(range(51))


@on_ranks(SIZES)
def test_the_default_seed_is_that_of_rank_0_and_the_caller_s_generators_are_kept(ranks):
    torch.manual_seed(100 + ranks.rank)
    trainer = toy_trainer(4)
    before = torch.get_rng_state(), random.getstate()
    assert trainer.run(DataLoader(Numbers(8), shuffle=True)).seed == 100
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@on_ranks(SIZES)
def test_windows_partition_any_data(ranks):
    draw = random.Random(0)  # The same cases on every rank.
    for _ in range(12):
        length, batch_size, steps = draw.randint(1, 40), draw.randint(1, 5), draw.randint(1, 4)
        trainer = toy_trainer(4, lr=0.0, gradient_accumulation_steps=steps)
        updates = seen_per_update(ranks, DataLoader(Numbers(length), batch_size), trainer)
        expected = torch.arange(length).split(batch_size * steps * ranks.size)
        assert [[row[0] for row in rows] for rows in updates] == [window.tolist() for window in expected]


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=12), st.integers(1, 5))
def test_each_window_s_gradient_is_the_mean_of_its_items(batches, steps):
    trainer = toy_trainer(gradient_accumulation_steps=steps)
    state = trainer.run(toy_batches(*batches))
    windows = [[item for batch in batches[i : i + steps] for item in batch] for i in range(0, len(batches), steps)]
    assert state.iteration == len(windows)
    assert trainer.weights.full("w").item() == pytest.approx(-sum(map(np.mean, windows)), abs=1e-4)


class OwnShare(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(toy_batches(*self.batches))


@on_ranks([DDP, FSDP, ZERO3], values=[(1, 2, 3, 4, 5), (1, 1, 1, 1, 1)], declared=[False, True])
def test_streams_of_3_and_2_batches_all_count_once(ranks, values, declared):
    data, trainer = OwnShare([[value] for value in values[ranks.rank :: 2]]), toy_trainer(gradient_accumulation_steps=3)
    if not declared:
        with pytest.raises(RankMismatchError, match=r"pass disttrain.sharded\(data\).*one seed on all ranks"):
            trainer.run(data)
    state = trainer.run(sharded(data))
    assert state.samples == 5 and trainer.weights.full("w").item() == pytest.approx(-np.mean(values))


@on_ranks([DDP, FSDP, ZERO3])
def test_a_rank_whose_own_stream_is_empty(ranks):
    trainer = toy_trainer()
    trainer.run(sharded(OwnShare([[2], [4]] if ranks.rank else [])))
    assert trainer.weights.full("w").item() == pytest.approx(-6)


@on_ranks([DDP])
def test_a_sampler_that_shards_itself_must_be_declared(ranks):
    class Own(DistributedSampler):
        pass

    dataset = Numbers(48)
    with stops("shards the data itself"):
        seen_per_update(ranks, DataLoader(dataset, 2, sampler=Own(dataset)))
    updates = seen_per_update(ranks, sharded(DataLoader(dataset, 2, sampler=Own(dataset))))
    assert sorted(row[0] for rows in updates for row in rows) == list(range(48))


@on_ranks([DDP])
def test_ranks_that_read_different_data_stop(ranks):
    with pytest.raises(RankMismatchError, match=r"from 20 samples.*from 21 samples"):
        toy_trainer(4).run(DataLoader(Numbers(20 + ranks.rank), 2))
    with pytest.raises(RankMismatchError, match=r"different data.*sharded\(data\)"):
        toy_trainer().run(toy_batches([ranks.rank], [1]))
    with pytest.raises(RankMismatchError, match="unseeded generator"):
        toy_trainer(4).run(DataLoader(Numbers(20), 2, sampler=random.Random(ranks.rank).sample(range(20), 20)))
    with pytest.raises(RankMismatchError, match="different data near batch 10"):
        toy_trainer().run(OwnShare([[1]] * (10 + ranks.rank)))


def test_epoch_length_runs_on_through_the_data():
    seen = []
    state = Engine(lambda engine, batch: seen.append((engine.state.epoch, batch))).run([1, 2, 3], 2, epoch_length=4)
    assert seen == [(1, 1), (1, 2), (1, 3), (1, 1), (2, 2), (2, 3), (2, 1), (2, 2)] and state.iteration == 8


def test_an_endless_sampler_runs_to_max_iters():
    class Endless:
        def __iter__(self):
            return iter(lambda: random.randrange(5), None)

    assert toy_trainer(4).run(DataLoader(Numbers(5), 2, sampler=Endless()), max_iters=7).iteration == 7


def test_a_run_goes_on_from_a_batch_that_failed_to_load():
    class FailsOnce(Numbers):
        def __getitem__(self, index):
            self.loaded.append(index)
            return 1 // (self.loaded != [0, 1, 2]) * index

    seen = []
    engine, loader = Engine(lambda engine, batch: seen.append(batch.item())), DataLoader(FailsOnce(4))
    with pytest.raises(ZeroDivisionError):
        engine.run(loader)
    engine.run(loader)
    assert seen == [0, 1, 2, 3]


def test_a_generator_cannot_serve_two_epochs():
    with pytest.raises(ConfigurationError, match="read only once"):
        toy_trainer().run(iter(toy_batches([1], [2])), max_epochs=2)


def set_offset(worker):
    get_worker_info().dataset.length = 7


def test_worker_init_fn_reaches_the_dataset():
    class Lengths(Numbers):
        def __getitem__(self, index):
            return self.length

    state = Engine(lambda engine, batch: batch.item()).run(
        DataLoader(Lengths(2), num_workers=1, worker_init_fn=set_offset)
    )
    assert state.output == 7


def test_a_prepared_loader_is_refused():
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    with pytest.raises(ConfigurationError, match="repeats samples"):
        trainer.run(trainer.accelerator.prepare(DataLoader(Numbers(4))))


@on_ranks([DDP])
def test_batches_of_one_sample_cut_from_a_table(ranks):
    rows = torch.tensor([[1.0, 0.0], [3.0, 0.0]]).split(1)
    trainer = toy_trainer()
    trainer.run([(row[:, :1], row[:, 1]) for row in rows])
    assert trainer.weights.full("w").item() == -2

"""Data is taken as it is in each epoch, and a resume notices when it is other data."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import disttrain
from disttrain import (
    CheckpointError,
    ConfigurationError,
    DisttrainError,
    Engine,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
    sharded,
)
from disttrain.handlers import Checkpoint
from disttrain.metrics import EpochMetric
from tests.data.test_data import Numbers, seen_per_update
from tests.layouts import CPU, DDP, FSDP, MAIN, ZERO2
from tests.ranks import on_ranks
from tests.resuming import Crash
from tests.support import Toy, record, sgd, toy_batches, toy_trainer, warns


def new_trainer(**options):
    return toy_trainer(4, lr=0.0, **{"global_batch_size": 8, "seed": 5} | options)


def indices(updates):
    return [int(row[0]) for rows in updates for row in rows]


class Growing(Numbers):
    def set_epoch(self, epoch):
        self.length = (24, 48, 12)[epoch]


@on_ranks(MAIN, by_handler=[False, True])
def test_a_data_set_that_grows_and_shrinks(ranks, by_handler):
    dataset, trainer = (Numbers if by_handler else Growing)(24), new_trainer()
    if by_handler:
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: Growing.set_epoch(dataset, trainer.state.epoch - 1))
    ends = record(trainer, "iteration", "epoch_length", "total_iterations", event=Events.EPOCH_COMPLETED)
    with warns():
        seen = indices(seen_per_update(ranks, DataLoader(dataset, 2, shuffle=True), trainer, max_epochs=3))
    assert [sorted(seen[:24]), sorted(seen[24:72]), sorted(seen[72:])] == [list(range(n)) for n in (24, 48, 12)]
    assert ends == [(3, 3, 9), (9, 6, 15), (11, 2, 11)]


def test_a_list_of_batches_that_grows():
    batches, trainer = toy_batches([1]), toy_trainer()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: batches.extend(batches))
    assert trainer.run(batches, max_epochs=3).iteration == 7


class Buckets:
    """A batch sampler whose length is a guess."""

    def __init__(self, real, claimed):
        self.real, self.claimed = real, claimed

    def __iter__(self):
        return ([index % 50] for index in range(self.real))

    def __len__(self):
        if self.claimed is None:
            raise NotImplementedError
        return self.claimed


@on_ranks([CPU, DDP], claimed=[None, 8, 20, 256])
def test_a_sampler_s_length_may_be_missing_or_wrong(ranks, claimed):
    real = 259 if claimed == 256 else 11
    loader = DataLoader(Numbers(50), batch_sampler=Buckets(real, claimed))
    updates = seen_per_update(ranks, loader, toy_trainer(4, gradient_accumulation_steps=8 // ranks.size), max_epochs=2)
    assert indices(updates) == [index % 50 for index in range(real)] * 2


def test_an_endless_sampler_s_length_is_its_epoch():
    assert toy_trainer(4).run(DataLoader(Numbers(50), batch_sampler=Buckets(10**12, 5)), max_epochs=2).iteration == 10


@on_ranks([CPU, DDP], new_loader=[False, True])
def test_run_in_a_loop_is_one_run_of_several_epochs(ranks, new_loader):
    dataset = Numbers(16)
    loader = DataLoader(dataset, 2, shuffle=True)
    expected = seen_per_update(ranks, loader, new_trainer(), max_epochs=3)
    trainer, found, draws = new_trainer(), [], set()
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: draws.add(random.random()))
    for _ in range(3):
        found += seen_per_update(ranks, DataLoader(dataset, 2, shuffle=True) if new_loader else loader, trainer)
    assert found == expected and indices(found[:2]) != indices(found[2:4]) and len(draws) == 6


@on_ranks([CPU, DDP])
def test_an_evaluator_stays_fixed_and_takes_a_seed(ranks):
    def rows(**options):
        metrics = {"rows": EpochMetric(lambda y_pred, y: y_pred.tolist())}
        evaluator, loader = (
            create_supervised_evaluator(nn.Identity(), metrics, **options),
            DataLoader(Numbers(9), 2, True),
        )
        return [evaluator.run(loader).metrics["rows"] for _ in range(2)]

    first, again = rows()
    assert first == again == rows(seed=0)[0] != rows(seed=1)[0]


@on_ranks([CPU, DDP], own_share=[False, True])
def test_a_higher_limit_goes_on_in_the_data(ranks, own_share):
    dataset = Subset(Numbers(32), range(ranks.rank, 32, ranks.size) if own_share else range(32))
    kept = DataLoader(dataset, 2, shuffle=True)

    def data():
        return sharded(kept) if own_share else DataLoader(dataset, 2, shuffle=True)

    trainer = new_trainer()
    with warns():
        seen = seen_per_update(ranks, data(), trainer, max_iters=1) + seen_per_update(
            ranks, data(), trainer, max_iters=4
        )
    assert sorted(indices(seen)) == list(range(32))


def test_each_new_generator_is_read_from_its_first_batch():
    trainer = toy_trainer()
    for epochs in (1, 2, 3):
        trainer.run(iter(toy_batches([1], [10])), max_epochs=epochs)
    assert trainer.weights.full("w").item() == -33


class SeededByWorker(Numbers):
    generator_of_worker = None

    def __getitem__(self, index):
        self.generator_of_worker = self.generator_of_worker or np.random.default_rng(get_worker_info().seed)
        return torch.tensor([self.generator_of_worker.random(), 0, 0, 0]).float(), 0


@on_ranks([CPU, DDP])
def test_a_worker_s_seed_follows_the_seed_the_rank_and_the_epoch(ranks):
    def draws(seed, epochs):
        loader = DataLoader(SeededByWorker(8), 2, num_workers=1)
        return [
            row[0] for rows in seen_per_update(ranks, loader, new_trainer(seed=seed), max_epochs=epochs) for row in rows
        ]

    first = draws(1, 2)
    assert len(set(first + draws(2, 1))) == 24 and draws(1, 1) == first[:8]


@on_ranks([CPU, DDP])
def test_a_data_set_s_own_generators_are_seeded_for_each_batch(ranks):
    class Jitter:
        def __init__(self):
            self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

        def __call__(self):
            return [generator.random() for generator in self.generators]

    class Noisy(Numbers):
        def __getitem__(self, index):
            return torch.tensor([*self.transforms[0](), torch.rand((), generator=self.noise)]), index

    def draws(workers, order):
        noisy = Noisy(8)
        noisy.noise, noisy.transforms, seen = torch.Generator(), [Jitter()], {}
        engine = disttrain.Engine(
            lambda engine, batch: seen.update(zip(batch[1].tolist(), batch[0].tolist(), strict=True)), seed=1
        )
        engine.run(DataLoader(Subset(noisy, order), 2, num_workers=workers))
        return {index: row for found in ranks.gather(seen) for index, row in found.items()}

    found = draws(0, range(8))
    assert len({number for row in found.values() for number in row}) == 32 and found == draws(2, range(8))
    # What a batch draws does not depend on the batches that its rank has loaded before.
    assert [draws(0, range(6))[index] for index in range(6)] == [found[index] for index in range(6)]


@on_ranks(MAIN, handler=[False, True])
def test_numpy_and_random_in_the_model_are_seeded_per_batch(ranks, handler):
    from tests.data.test_data import seed_for

    class Drawing(Toy):
        def forward(self, x):
            return super().forward(x * np.random.rand() * random.random())

    model, later = Drawing(), []
    trainer = create_supervised_trainer(model, sgd(model, 1.0), lambda p, y: p.mean(), global_batch_size=4, seed=3)
    if handler:
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: None)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: later.append((np.random.rand(), random.random())))
    trainer.run(toy_batches(*[[1]] * 4))

    def drawn(seed):
        return np.random.RandomState(seed).rand(), random.Random(seed).random()

    expected = np.mean([np.prod(drawn(seed_for(3, "forward", 0, position))) for position in range(4)])
    assert trainer.weights.full("w").item() == pytest.approx(-expected)
    assert later == [drawn(seed_for(3, "iteration_started", 1, 0))]


class ByEpoch(Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.epoch, self.items = 0, list(range(length))

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.items)

    def __getitem__(self, index):
        return torch.tensor([self.items[index], self.epoch, 0, 0]).float(), 0


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.inner = dataset

    def __iter__(self):
        return (self.inner[index] for index in range(len(self.inner)))


@on_ranks([CPU, DDP, FSDP, ZERO2])
def test_evaluating_the_training_loader_changes_nothing(ranks):
    for make in (
        lambda: DataLoader(ByEpoch(24), 2, shuffle=True),
        lambda: DataLoader(Numbers(24), 2, sampler=DistributedSampler(range(24), 1, 0)),
        lambda: DataLoader(Numbers(24), 2, sampler=WeightedRandomSampler([1] * 24, 24, generator=torch.Generator())),
    ):
        loader, trainer = make(), new_trainer()
        evaluator = create_supervised_evaluator(trainer.model)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=[3, 4]), lambda _, e=evaluator, d=loader: e.run(d))
        expected = seen_per_update(ranks, make(), new_trainer(), max_epochs=2)
        assert seen_per_update(ranks, loader, trainer, max_epochs=2) == expected


def test_evaluating_leaves_a_lazy_sampler_s_generator_and_a_stream_s_workers_alone():
    def lazy():
        sampler = torch.utils.data.RandomSampler(range(9), True, 600, torch.Generator())
        return DataLoader(range(9), sampler=sampler)

    def with_workers():
        return DataLoader(Stream(range(4)), num_workers=1, persistent_workers=True)

    def run(loader, evaluates):
        seen = []
        engine = Engine(lambda engine, batch: seen.append(batch.item()), seed=0)
        if evaluates:
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: Engine(lambda e, b: None).run(loader))
        engine.run(loader)
        return seen

    for make in (lazy, with_workers):
        assert run(make(), True) == run(make(), False)


def interrupted(ranks, first, second, after=2, folder="run", epochs=1, to_save=None):
    """The indices that a run sees when it crashes after an update and resumes on other data."""

    def crash():
        raise Crash

    seen = []
    for data in (first, second):
        trainer = new_trainer()
        objects = {"data": data.dataset} if to_save else {}
        Checkpoint(ranks.tmp / folder, to_save=objects).attach(
            trainer, Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
        )
        trainer.add_event_handler(Events.FORWARD_COMPLETED, lambda e: seen.extend(e.state.micro_batch.x[:, 0].tolist()))
        if to_save:
            trainer.add_event_handler(Events.EPOCH_STARTED, data.dataset.grow)
        if data is second:
            trainer.run(data, max_epochs=epochs)
        else:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=after + 1), crash)
            with pytest.raises(Crash):
                trainer.run(data, max_epochs=epochs)
    return sorted(int(index) for found in ranks.gather(seen) for index in found)


@pytest.mark.slow
@on_ranks([CPU, DDP], after=[1, 9, 24, 25, 31])
def test_a_shuffled_datasets_stream_resumes_with_each_row_once(ranks, after):
    import datasets

    def loader():
        table = datasets.Dataset.from_dict({"index": list(range(200))}).to_iterable_dataset(num_shards=4)

        def collate(rows):
            return torch.tensor([[row["index"], 0.0, 0, 0] for row in rows]), torch.zeros(len(rows))

        return DataLoader(table.shuffle(seed=0, buffer_size=32), 4, collate_fn=collate)

    with warns():
        assert interrupted(ranks, loader(), loader(), after, epochs=2) == sorted([*range(200)] * 2)


def rows(length, offset=0):
    return [(torch.tensor([index + offset, 0.0, 0, 0]), 0) for index in range(length)]


class Unseeded(Stream):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.inner, len(self.inner)))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@on_ranks(MAIN)
def test_a_resume_within_an_epoch_of_other_data_stops(ranks):
    with pytest.raises(CheckpointError, match="epoch of 32 samples, but the data now has 30"):
        interrupted(ranks, DataLoader(Numbers(32), 4, True), DataLoader(Numbers(30), 4, True))
    changes = [
        ("another order", DataLoader(Numbers(32), 4, True), DataLoader(Numbers(32), 4)),
        ("another order", DataLoader(Numbers(32), 4), DataLoader(Numbers(32), 2, True)),
        ("other data", DataLoader(rows(32), 4), DataLoader(rows(32, 100), 4)),
        ("other data", *(DataLoader(Subset(Numbers(64), range(first, 64, 2)), 4) for first in (0, 1))),
        ("other data", list(DataLoader(rows(32), 4)), list(DataLoader(rows(32, 100), 4))),
        ("other data", DataLoader(Stream(rows(32)), 4), DataLoader(Stream(rows(32, 100)), 4)),
    ]
    if ranks.size == 1:
        changes.append(("both from its saved state", *(DataLoader(Unseeded(rows(32)), 4) for _ in range(2))))
    for number, (pattern, first, second) in enumerate(changes):
        with pytest.raises(CheckpointError, match=pattern):
            interrupted(ranks, first, second, folder=str(number))


class Curriculum(Numbers):
    def grow(self):
        self.length += 16

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        self.length = state["length"]


@on_ranks([CPU, DDP])
def test_a_resume_on_the_same_data_is_silent(ranks):
    with warns():
        for number, make in enumerate([lambda: Numbers(32), lambda: rows(32), lambda: Stream(rows(32))]):
            first, second = (DataLoader(make(), size, shuffle=number < 2) for size in (4, 2))
            assert interrupted(ranks, first, second, folder=str(number)) == list(range(32))
        loaders = [DataLoader(Growing(24), 4, True) for _ in range(2)]
        assert interrupted(ranks, *loaders, 5, "growing", epochs=2) == sorted([*range(24), *range(48)])
        loaders = [DataLoader(Curriculum(4), 4, True) for _ in range(2)]
        assert interrupted(ranks, *loaders, 5, "saved", 2, to_save=True) == sorted([*range(20), *range(36)])


@on_ranks([CPU, DDP])
def test_other_data_after_an_epoch_s_end_is_announced(ranks):
    with warns():
        seen = interrupted(ranks, DataLoader(Numbers(16), 4), DataLoader(Numbers(24), 4), epochs=2)
    assert seen == sorted([*range(16), *range(24)])
    assert ranks.rank or "data differs from that of the checkpoint" in ranks.stdout.getvalue()


@on_ranks([CPU, DDP], length=[16, 19, 23])
def test_an_incomplete_last_window_can_be_dropped(ranks, length):
    for data in (DataLoader(rows(length), 2), DataLoader(Stream(rows(length)), 2), list(DataLoader(rows(length), 2))):
        trainer = new_trainer(drop_last_window=True)
        assert indices(seen_per_update(ranks, data, trainer, max_epochs=2)) == [*range(16)] * 2
        assert trainer.state.epoch_length == 2
    trainer = new_trainer(drop_last_window=True)
    assert indices(seen_per_update(ranks, DataLoader(rows(length), 2), trainer, epoch_length=3)) == [
        *range(16),
        *range(8),
    ]
    for data in (DataLoader(rows(7), 2), DataLoader(Stream(rows(7)), 2)):
        with pytest.raises(ConfigurationError, match=r"drop_last_window leaves nothing|incomplete window"):
            new_trainer(drop_last_window=True).run(data)


@on_ranks([CPU, DDP])
def test_ignite_s_flags_are_honoured_or_refused(ranks):
    trainer = toy_trainer()
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=2), lambda: setattr(trainer, "should_terminate", not ranks.rank)
    )
    assert trainer.run(toy_batches(*[[1]] * 12)).iteration == 2
    with pytest.raises(ConfigurationError, match="cannot pause a run"):
        trainer.should_interrupt = True


def test_small_mistakes_get_clear_errors():
    with pytest.raises(DisttrainError, match=r"none before run\(\).*full_state_dict"):
        toy_trainer().state_dict()
    for name in ("sync_each_batch", "drop_last_window"):
        with pytest.raises(ConfigurationError, match=f"{name} must be True or False, but is 'false'"):
            toy_trainer(**{name: "false"})

"""The ranks have the same data, and a resume is the same run, or the job stops. A right script never does."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from disttrain import CheckpointError, ConfigurationError, Engine, Events, RankMismatchError, sharded
from disttrain.handlers import Checkpoint, EarlyStopping
from tests.layouts import CPU, DDP, FSDP, MAIN
from tests.ranks import on_ranks
from tests.resuming import Crash, names_in
from tests.support import record, toy_batches, toy_trainer, warns

X = torch.arange(64.0).view(-1, 1)
ALL = TensorDataset(X, X[:, 0])


def order(seed):
    return torch.randperm(64, generator=torch.Generator().manual_seed(seed))[:32].tolist()


class Augmented(Dataset):
    """Its noise comes from a generator that nothing seeds, and that no check can see."""

    def __init__(self, inner):
        self.inner, self.noise = inner, [np.random.default_rng()]

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return x + float(self.noise[0].random()), y


class Files(Dataset):
    """With what differs between right ranks: their folders, their seeds, and a cache."""

    def __init__(self, numbers):
        self.paths = [f"/scratch/{random.SystemRandom().random()}/{number}.png" for number in numbers]
        self.seeds = np.random.default_rng().integers(99, size=len(numbers))
        self.cache = [None] * len(numbers)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.cache[index] = ALL[int(self.paths[index].rpartition("/")[2][:-4])]
        return self.cache[index]


def table(seed):
    import datasets

    rows = datasets.Dataset.from_dict({"x": X.tolist(), "y": X[:, 0].tolist()}).with_format("torch")
    collate = lambda samples: tuple(torch.stack([sample[key] for sample in samples]) for key in "xy")  # noqa: E731
    return DataLoader(rows.train_test_split(32, seed=seed)["train"], 4, collate_fn=collate)


class Tokenized(Dataset):
    def __init__(self, numbers):
        self.encodings, self.rows = {"x": X[numbers], "y": X[numbers, 0]}, list(range(len(numbers)))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.encodings["x"][index], self.encodings["y"][index]


SPLITS = {
    "columns_in_a_dict": lambda seed: DataLoader(Tokenized(order(seed)), 4),
    "random_split": lambda seed: DataLoader(random_split(ALL, [32, 32], torch.Generator().manual_seed(seed))[0], 4),
    "wrapped": lambda seed: DataLoader(Augmented(Subset(ALL, order(seed))), 4, shuffle=True, num_workers=1),
    "joined": lambda seed: DataLoader(ConcatDataset([Subset(ALL, range(8)), Subset(ALL, order(seed)[:24])]), 4),
    "sampler": lambda seed: DataLoader(ALL, 4, sampler=SubsetRandomSampler(order(seed))),
    "tensors": lambda seed: DataLoader(TensorDataset(*ALL[order(seed)]), 4),
    "list": lambda seed: DataLoader([ALL[index] for index in order(seed)], 4),
    "files": lambda seed: DataLoader(Files(order(seed)), 4),
    "datasets": table,
}


@on_ranks([DDP, FSDP])
def test_ranks_that_split_differently_stop_and_others_do_not(ranks):
    for split in SPLITS.values():
        trainer = toy_trainer()
        with pytest.raises(RankMismatchError, match=r"other samples.*manual_seed.*sharded"):
            trainer.run(split(ranks.rank))
        assert trainer.state.iteration == 0
        with warns():
            assert toy_trainer().run(split(0), max_epochs=2).iteration == 8
            assert toy_trainer().run(sharded(split(ranks.rank))).iteration == 8


@on_ranks([DDP])
def test_rounding_and_a_cache_that_follows_the_rank_are_no_other_data(ranks):
    class Cached(Dataset):
        def __init__(self):
            self.hits = torch.zeros(32)

        def __len__(self):
            return 32

        def __getitem__(self, index):
            self.hits[index] += 1
            return ALL[index]

    toy_trainer().run(DataLoader(TensorDataset(X * (1 + 1e-7 * ranks.rank), X[:, 0]), 4))
    data = Cached()
    assert [toy_trainer().run(DataLoader(data, 4), max_epochs=2).iteration for _ in range(2)] == [8, 8]


@on_ranks([DDP])
def test_a_stop_in_a_later_epoch_saves_first(ranks):
    trainer, part = toy_trainer(), Subset(ALL, order(0))
    Checkpoint(ranks.tmp).attach(trainer, Events.COMPLETED)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: setattr(part, "indices", order(ranks.rank)))
    with pytest.raises(RankMismatchError, match="other samples"):
        trainer.run(DataLoader(part, 4), max_epochs=2)
    assert names_in(ranks.tmp) == ["update-00000004-epoch-0002"]


@on_ranks([CPU, FSDP])
def test_a_stop_within_an_update_saves_the_point_before_it(ranks):
    batches = toy_batches([1], [2], [3], [4], [5, 6], [7], [8], [9])
    for options in ({}, {"skip_checks": ["batch_size"]}):
        trainer = toy_trainer(global_batch_size=2, **options)
        Checkpoint(ranks.tmp).attach(trainer, Events.COMPLETED)
        if not options:
            with pytest.raises(ConfigurationError, match="an update has 3 samples"):
                trainer.run(batches)
            assert names_in(ranks.tmp) == ["update-00000002-epoch-0001"]
    trainer.run(batches)
    assert trainer.weights.full("w").item() == pytest.approx(-1.5 - 3.5 - 6 - 8.5)
    assert ranks.rank or "skip_checks switches off these checks: batch_size" in ranks.stdout.getvalue()


def train(folder, data, epochs=2, crash_at=None, set_up=lambda trainer: None, event=Events.EPOCH_COMPLETED, **options):
    def crash():
        raise Crash

    trainer = toy_trainer(**{"seed": 0} | options)
    Checkpoint(folder).attach(trainer, event)
    set_up(trainer)
    updates = record(trainer, "iteration")
    if crash_at is None:
        trainer.run(data, max_epochs=epochs)
    else:
        trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
        with pytest.raises(Crash):
            trainer.run(data, max_epochs=epochs)
    return updates, trainer.weights.full("w").item()


class Stream(IterableDataset):
    def __init__(self, numbers, noise=lambda: 0.0, shuffles=False):
        self.numbers, self.noise, self.shuffles = numbers, noise, shuffles

    def __iter__(self):
        for number in random.sample(self.numbers, len(self.numbers)) if self.shuffles else self.numbers:
            yield X[number] + self.noise(), X[number, 0]


FOLDS = SPLITS | {
    "stream": lambda seed: DataLoader(Stream(order(seed)), 4),
    "batches": lambda seed: list(DataLoader(Subset(ALL, order(seed)), 4)),
    "another size": lambda seed: DataLoader(Subset(ALL, range(32 + seed)), 4),
}


@pytest.mark.parametrize("fold", FOLDS)
def test_a_second_fold_in_the_same_folder_stops(tmp_path, fold):
    train(tmp_path, FOLDS[fold](0))
    assert train(tmp_path, FOLDS[fold](0))[0] == []
    with pytest.raises(CheckpointError, match="finished run with other data, so this run would train nothing"):
        train(tmp_path, FOLDS[fold](1))


@on_ranks(MAIN)
def test_so_does_one_after_early_stopping_or_with_another_seed(ranks):
    def stop_early(trainer):
        EarlyStopping(1, lambda engine: 0.0, trainer).attach(trainer, Events.EPOCH_COMPLETED)

    train(ranks.tmp, SPLITS["list"](0), 9, set_up=stop_early)
    with pytest.raises(CheckpointError, match="other data"):
        train(ranks.tmp, SPLITS["list"](1), 9, set_up=stop_early)
    with pytest.raises(CheckpointError, match="another seed"):
        train(ranks.tmp, SPLITS["list"](0), 9, set_up=stop_early, seed=1)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.ITERATION_COMPLETED], ids=str)
def test_a_resume_on_another_split_stops_and_on_the_same_goes_on(tmp_path, split, event):
    train(tmp_path, SPLITS[split](0), crash_at=11, event=event)
    with pytest.raises(CheckpointError, match=r"other samples|other data|another order"):
        train(tmp_path, SPLITS[split](1))
    with warns():
        assert train(tmp_path, SPLITS[split](0))[0][-1] == 16


def test_data_may_grow_follow_the_epoch_or_change_after_a_finished_run(tmp_path):
    train(tmp_path / "grows", DataLoader(Subset(ALL, range(32)), 4), crash_at=11)
    assert len(train(tmp_path / "grows", DataLoader(Subset(ALL, range(40)), 4))[0]) == 10
    train(tmp_path / "next", SPLITS["tensors"](0))
    assert len(train(tmp_path / "next", SPLITS["tensors"](1), epochs=3)[0]) == 8

    def resampled(folder, **options):
        part = Subset(ALL, order(random.SystemRandom().randrange(10**9)))
        resample = lambda engine: setattr(part, "indices", order(engine.state.epoch))  # noqa: E731
        return train(folder, DataLoader(part, 4), set_up=lambda t: t.on(Events.EPOCH_STARTED)(resample), **options)[1]

    resampled(tmp_path / "follows", crash_at=11)
    assert resampled(tmp_path / "follows") == resampled(tmp_path / "unbroken")


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_stream_that_shuffles_and_augments_resumes_within_its_second_epoch(tmp_path, workers):
    def loader():
        return DataLoader(Stream(order(0), random.random, shuffles=True), 4, **workers)

    train(tmp_path / "broken", loader(), crash_at=11, event=Events.ITERATION_COMPLETED)
    assert train(tmp_path / "broken", loader())[1] == train(tmp_path / "unbroken", loader())[1]


@pytest.mark.parametrize("keeps_state", [False, True])
def test_a_stream_s_unseeded_augmentation_is_no_other_data(tmp_path, keeps_state):
    class Stateful(Stream):
        read = 0

        def __iter__(self):
            while self.read < len(self.numbers):
                self.read += 1
                yield X[self.numbers[self.read - 1]] + self.noise(), X[self.numbers[self.read - 1], 0]
            self.read = 0

        def state_dict(self):
            return {"read": self.read}

        def load_state_dict(self, state):
            self.read = state["read"]

    def loader():
        return DataLoader((Stateful if keeps_state else Stream)(order(0), random.SystemRandom().random), 4)

    train(tmp_path, loader(), crash_at=11, event=Events.ITERATION_COMPLETED)
    assert train(tmp_path, loader())[0] == list(range(11, 17))


@pytest.mark.parametrize("crash_at", [3, 9, 11, 17, None])
def test_a_script_with_two_stages_resumes_in_either(tmp_path, crash_at):
    def script(folder, crash_at=None):
        trainer = toy_trainer(seed=0)
        Checkpoint(folder).attach(trainer, Events.ITERATION_COMPLETED)
        trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at or 99), lambda: 1 / 0)
        trainer.run(DataLoader(Subset(ALL, order(0)), 4, shuffle=True), max_epochs=1)
        trainer.run(DataLoader(Subset(ALL, order(1)[:18]), 3, shuffle=True), max_epochs=3)
        return trainer.model.w.item()

    if crash_at:
        with pytest.raises(ZeroDivisionError):
            script(tmp_path / "broken", crash_at)
    else:
        script(tmp_path / "broken")
    assert script(tmp_path / "broken") == script(tmp_path / "unbroken")


@on_ranks(MAIN, batches=["of one size", "by a budget"])
def test_another_global_batch_stops_unless_the_script_says_which_wins(ranks, batches):
    def run(epochs, steps, **choice):
        sizes = {"batch_size": 2} if batches == "of one size" else {"batch_sampler": [[n, n + 1] for n in range(32)]}
        trainer = toy_trainer(gradient_accumulation_steps=steps)
        Checkpoint(ranks.tmp, **choice).attach(trainer)
        samples = record(trainer, "samples")
        trainer.run(DataLoader(ALL, **sizes), max_epochs=epochs)
        return set(samples)

    run(1, 2)
    fix = f"global_batch_size={4 * ranks.size}" if batches == "of one size" else "gradient_accumulation_steps"
    with pytest.raises(CheckpointError, match=f"another number of ranks. Pass {fix}"):
        run(2, 4)
    with warns():
        assert run(2, 4, prefer_script=False) == {4 * ranks.size}
        assert run(3, 4, prefer_script=True) == run(4, 4) == {8 * ranks.size}


def test_a_sampler_whose_length_raises_has_none():
    class Unknown(BatchSampler):
        def __len__(self):
            raise RuntimeError("unknown")

    assert toy_trainer().run(DataLoader(ALL, batch_sampler=Unknown(SequentialSampler(ALL), 8, False))).iteration == 8


@on_ranks(MAIN)
def test_a_size_fn_that_counts_tokens_cannot_make_a_global_batch(ranks):
    trainer = toy_trainer(global_batch_size=32, size_fn=lambda batch: 16 * len(batch[0]))
    with pytest.raises(ConfigurationError, match="global_batch_size is 32, but by size_fn an update has 512"):
        trainer.run(DataLoader(ALL, 4))


ASSIGNMENTS = {
    "the global batch": lambda trainer: setattr(trainer, "global_batch_size", 64),
    "the accumulation": lambda trainer: setattr(trainer, "gradient_accumulation_steps", 4),
    "the accelerator's": lambda trainer: setattr(trainer.accelerator, "gradient_accumulation_steps", 4),
    "an option": lambda trainer: setattr(trainer.options, "global_batch_size", 64),
    "the loss": lambda trainer: setattr(trainer, "loss_fn", torch.nn.MSELoss()),
    "the clipping": lambda trainer: setattr(trainer, "max_grad_norm", 1),
    "the epoch's length": lambda trainer: setattr(trainer.state, "epoch_length", 3),
}


@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_an_assignment_that_would_do_nothing_is_an_error(assignment):
    trainer = toy_trainer(global_batch_size=8)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), ASSIGNMENTS[assignment])
    with pytest.raises(ConfigurationError, match="assign"):
        trainer.run(DataLoader(ALL, 4))


def test_a_plain_engine_is_asked_to_change_its_batch_size(tmp_path):
    def run(batch_size, epochs):
        Checkpoint(tmp_path).attach(engine := Engine(lambda engine, batch: None))
        engine.run(DataLoader(ALL, batch_size), max_epochs=epochs)

    run(4, 1)
    with pytest.raises(CheckpointError, match="Change the loader's batch size"):
        run(8, 2)


def test_a_finished_run_with_other_clipping_is_another_run(tmp_path):
    def run(limit):
        trainer = toy_trainer(max_grad_norm=limit)
        Checkpoint(tmp_path).attach(trainer)
        return trainer.run(toy_batches([1], [2])).iteration

    assert run(1.0) == run(1.0) == 2
    with pytest.raises(CheckpointError, match=r"finished run.*max_grad_norm"):
        run(0.5)

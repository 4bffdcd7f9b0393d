"""A window of many batches stays within the system's limits."""

import resource
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from disttrain import ConfigurationError, Events
from tests.forking import Forked
from tests.support import toy_batches, toy_trainer

WIDTH = 2**17


class Rows(Dataset):
    def __len__(self):
        return 3 * 256

    def __getitem__(self, index):
        return torch.full((WIDTH,), float(index)), torch.zeros(()), *torch.zeros(4)


class RowStream(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(len(Rows())))


def train_with_a_worker(kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    trainer = toy_trainer(gradient_accumulation_steps=256, prepare_batch=lambda batch, **_: (batch[0][:, :1], batch[1]))
    toy_trainer().run(toy_batches([1]))  # The first run imports a lot.
    process, sizes = psutil.Process(), []
    before = process.memory_info().rss
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: sizes.append(process.memory_info().rss - before))
    trainer.run(DataLoader(kind(), batch_size=1, num_workers=1))
    assert trainer.model.w.item() == pytest.approx(-(127.5 + 383.5 + 639.5))
    window = 256 * WIDTH * 4
    print(f"peak: {max(sizes) / window:.2f} windows")
    assert max(sizes) < 1.4 * window


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Rows, pytest.param(RowStream, marks=pytest.mark.slow)])
def test_a_window_from_a_worker_keeps_no_files_open_and_is_held_once(kind):
    print(Forked(train_with_a_worker, kind).succeed())


class Endless:
    def __init__(self, width):
        self.width = width

    def __iter__(self):
        while True:
            yield torch.ones(1, self.width), torch.zeros(1)


@pytest.mark.parametrize("width", [2**20, pytest.param(1, marks=pytest.mark.slow)])
def test_a_vast_window_of_an_endless_stream_is_refused(width):
    began = time.process_time()
    with pytest.raises(ConfigurationError, match=r"1,000,000,000 batches .* The limit is 65,536"):
        toy_trainer(gradient_accumulation_steps=10**9).run(Endless(width))
    assert time.process_time() - began < 30


@pytest.mark.parametrize("kind", [list, iter])
def test_a_vast_window_of_data_that_ends_is_the_whole_epoch(kind):
    trainer = toy_trainer(gradient_accumulation_steps=10**9)
    assert trainer.run(kind(toy_batches([1], [2], [6]))).iteration == 1 and trainer.model.w.item() == -3

"""Workers load the next window meanwhile, within limits, and the next batch reaches the device before its turn."""

import gc
import multiprocessing
import time

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

from disttrain import Events, create_supervised_trainer
from disttrain.data import workers as own_workers
from tests.exactness import check_against_reference
from tests.layouts import CPU, DDP, MAIN_DEVICES, ONE_SIM
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, record, sgd, toy_trainer

STEPS, SAMPLES = 12, 96


class Counting(Dataset):
    def __init__(self, width=1, parts=0, fails_at=None):
        self.loaded, self.width, self.parts, self.fails_at = multiprocessing.Value("i", 0), width, parts, fails_at

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with self.loaded.get_lock():
            self.loaded.value += 1
        if index == self.fails_at:
            raise OSError("The sample cannot be read.")
        return torch.full((self.width,), float(index)), torch.zeros(()), *torch.zeros(self.parts)


class Stream(Counting, IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return map(self.__getitem__, range(worker.id, SAMPLES, worker.num_workers) if worker else range(SAMPLES))


def first_two(batch):
    return batch[0][:, :1], batch[1]


def assert_loaded_in_the_second_update(expected, data, **settings):
    # Examining the loss would load two samples again.
    declared = {"count_fn": len, "skip_checks": ["loss"]}
    trainer, found = toy_trainer(gradient_accumulation_steps=STEPS, prepare_batch=first_two, **declared), []

    @trainer.on(Events.ITERATION_STARTED(once=2))
    def wait_for_the_workers():
        deadline = time.monotonic() + 20
        while data.loaded.value < expected and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        found.append(data.loaded.value)

    state = trainer.run(DataLoader(data, **settings))
    assert found == [expected]
    return trainer, state


@on_ranks([CPU, DDP], kind=[Counting, Stream])
def test_workers_load_one_window_ahead(ranks, kind):
    # Every rank reads the whole of a stream.
    window = STEPS * (ranks.size if kind is Stream else 1)
    trainer, state = assert_loaded_in_the_second_update(3 * window, kind(), num_workers=2)
    assert trainer.model.w.item() == pytest.approx(-state.iteration * (SAMPLES - 1) / 2)


@pytest.mark.parametrize("kind", [Counting, Stream])
def test_without_workers_nothing_is_loaded_ahead(kind):
    assert_loaded_in_the_second_update(2 * STEPS, kind())


def test_large_batches_and_many_tensors_are_loaded_less_far_ahead(monkeypatch):
    assert_loaded_in_the_second_update(2 * STEPS + 4, Counting(parts=62), num_workers=1)
    monkeypatch.setattr(own_workers, "MOST_BYTES", 5 * 4004)
    assert_loaded_in_the_second_update(2 * STEPS + 5, Counting(width=1000), num_workers=1)
    assert_loaded_in_the_second_update(2 * STEPS + 7, Counting(width=1000), num_workers=1, prefetch_factor=7)


def test_an_error_in_the_next_window_waits_for_its_turn():
    trainer = toy_trainer(gradient_accumulation_steps=STEPS)
    done = record(trainer, "iteration")
    with pytest.raises(OSError, match="cannot be read"):
        trainer.run(DataLoader(Counting(fails_at=2 * STEPS), num_workers=2))
    assert done == [1, 2]


def test_the_workers_end_with_the_last_epoch():
    trainer, before = toy_trainer(gradient_accumulation_steps=STEPS), set(multiprocessing.active_children())
    trainer.run(DataLoader(Counting(), num_workers=2))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("kind", [Counting, Stream])
def test_the_workers_of_a_dropped_trainer_end_at_once(kind, persistent):
    before = set(multiprocessing.active_children())
    toy_trainer().run(DataLoader(kind(), num_workers=1, persistent_workers=persistent), max_iters=2)
    workers = set(multiprocessing.active_children()) - before
    (worker,) = (psutil.Process(worker.pid) for worker in workers)
    began = time.monotonic()
    gc.collect()
    # torch gives up on a worker after 5 seconds.
    assert not worker.is_running() and time.monotonic() - began < 4.9


class Uneven(IterableDataset):
    def __iter__(self):
        worker = get_worker_info().id
        return ((torch.tensor([100.0 * worker + n]), 0.0) for n in range([3, 40, 17][worker]))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_stream_whose_workers_end_unevenly_keeps_torchs_order():
    loader = DataLoader(Uneven(), num_workers=3, persistent_workers=True)
    trainer, seen = toy_trainer(gradient_accumulation_steps=25), []
    trainer.add_event_handler(Events.FORWARD_COMPLETED, lambda: seen.append(trainer.state.batch[0].item()))
    trainer.run(loader, max_epochs=2)
    assert seen == [x.item() for x, _ in DataLoader(Uneven(), num_workers=3)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint16, torch.complex64])
@pytest.mark.parametrize("chosen", [[4, 0, 2], [-1, 3, -5], range(1, 5), torch.tensor([2, 1, 0])], ids=str)
def test_rows_of_a_tensor_dataset_are_those_of_torchs_loader(dtype, chosen):
    images = (9 * torch.rand(5, 2, 3, 3)).to(dtype, memory_format=torch.channels_last)
    loader = DataLoader(Subset(Subset(TensorDataset(images, torch.arange(5)), chosen), [2, 0, 1]), batch_size=2)
    trainer = toy_trainer(prepare_batch=lambda batch: (batch[1][:, None].float(), batch[1]))
    seen = record(trainer, "batch")
    trainer.run(loader)
    for found, expected in zip(seen, loader, strict=True):
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=found[0].size(0) > 1)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("settings", [{}, {"num_workers": 1, "prefetch_factor": 1}, {"num_workers": 2}], ids=str)
def test_a_loader_that_pins_gives_each_batch_once(settings):
    trainer = toy_trainer(prepare_batch=first_two)
    seen = record(trainer, "batch")
    trainer.run(DataLoader(Counting(), batch_size=8, pin_memory=True, **settings))
    assert torch.cat([x for x, _ in seen]).flatten().tolist() == list(range(SAMPLES))


@on_ranks(MAIN_DEVICES)
def test_pinned_batches_give_the_same_update(ranks):
    check_against_reference(Net(), loader=loader_of(*ragged_data(), pin_memory=True))


@pytest.mark.per_backend
@on_ranks([ONE_SIM], pins=[True, False])
def test_a_pinned_batch_is_copied_before_the_one_ahead_of_it_runs(ranks, pins):
    model, order = Net(), []
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), gradient_accumulation_steps=3)
    model.register_forward_pre_hook(lambda *_: order.append("forward"))

    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and args[0].is_cpu and args[0].ndim == 3:
                order.append("copy")
            return function(*args, **kwargs or {})

    with Copies():
        trainer.run(loader_of(*ragged_data(6), pin_memory=pins))
    expected = ["copy", "copy", "forward", "copy", "forward", "forward"] if pins else ["copy", "forward"] * 3
    assert order == expected, order
    assert trainer.window.local_batches[0].x.is_cpu

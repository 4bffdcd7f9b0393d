"""Loading in workers, against a hand-written Accelerate loop; and the order of a very large shuffled epoch."""

import functools
import time
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks import loops
from benchmarks.models import mlp
from benchmarks.timing import interleave, milliseconds, print_table, ratio, timed
from disttrain.data.order import index_batches

UPDATES, ACCUMULATION, BATCH = 24, 16, 8
LOADING_SECONDS, STEP_SECONDS = 0.016, 0.010
SAMPLES = 100_000_000


class SlowSamples(Dataset[Any]):
    """It sleeps, as one that waits for a disk does. Work would need a core for each worker."""

    def __len__(self) -> int:
        return UPDATES * ACCUMULATION * BATCH

    def __getitems__(self, indices: list[int]) -> list[Any]:
        time.sleep(LOADING_SECONDS)
        return [(torch.randn(64), index % 10) for index in indices]


def train(loop: Any) -> None:
    model = mlp()
    model.register_forward_pre_hook(lambda *_: time.sleep(STEP_SECONDS))
    loop(model, nn.CrossEntropyLoss(), DataLoader(SlowSamples(), BATCH, num_workers=2), 0.01, ACCUMULATION, 1.0)


def shuffle(make: Any) -> float:
    """The seconds. Also notes the memory that the order keeps."""
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    order = make()
    seconds, kept[make] = time.perf_counter() - began, psutil.Process().memory_info().rss - before
    del order
    return seconds


def our_order() -> Any:
    return index_batches(BatchSampler(RandomSampler(range(SAMPLES)), BATCH, False), seed=0, data_pass=0, skip=0)


def order_in_int64() -> Any:
    return torch.randperm(SAMPLES)


contenders = {"disttrain": loops.ours, "Accelerate loop": loops.accelerate}
seconds = interleave({name: timed(functools.partial(train, loop)) for name, loop in contenders.items()}, rounds=5)
rows = [(name, milliseconds(values), ratio(values, seconds["Accelerate loop"])) for name, values in seconds.items()]
print_table("Loading in two workers", ("Trainer", "ms in all", "Against the Accelerate loop"), rows)

kept: dict[Any, int] = {}
orders = {"disttrain": our_order, "`torch.randperm`": order_in_int64}
seconds = interleave({name: functools.partial(shuffle, make) for name, make in orders.items()}, rounds=3)
found = [(name, f"{kept[make] / 1e6:.0f}", milliseconds(seconds[name])) for name, make in orders.items()]
print_table("The order of 100M shuffled samples", ("Order", "MB", "ms"), found)

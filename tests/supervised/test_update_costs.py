"""What decides speed on a cluster, counted on real ranks. The collectives are observed, not replaced."""

import collections
import functools
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from disttrain import Events, create_supervised_trainer, frozen, predict
from disttrain.compat import torch_versions
from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, SHIPPED, ZERO1, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd

pytestmark = pytest.mark.per_backend

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "cpu"}


def plain_update(ranks, watch, steps=4, after_first=None, **options):
    """Run `watch` from the end of update 2 to the end of update 3."""
    model = Net()
    trainer = create_supervised_trainer(
        model, sgd(model), nn.CrossEntropyLoss(), gradient_accumulation_steps=steps, **options
    )
    found = []
    if after_first is not None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: after_first(model))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: found.append(watch.__enter__()))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: watch.__exit__(None, None, None))
    trainer.run(loader_of(*ragged_data(8 * steps * ranks.size)))
    return found[0]


def called_by_us(depth):
    return sys._getframe(depth + 1).f_globals["__name__"].startswith("disttrain")


@contextmanager
def our_collectives():
    calls, distributed = [], torch.distributed

    def spy(real, *args, **kwargs):
        if called_by_us(1):
            calls.append(args[-1].numel() if isinstance(args[-1], torch.Tensor) else "an object")
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        gathers = ("all_gather", torch_versions.ALL_GATHER, "all_gather_object")
        for name in (*gathers, "all_reduce", "broadcast", "barrier", "broadcast_object_list"):
            patch.setattr(distributed, name, functools.partial(spy, getattr(distributed, name)))
        yield calls


@on_ranks(
    SHIPPED, options=[{}, {"max_grad_norm": 0.01}, {"max_grad_norm": 0.01, "norm_type": 3}, {"max_grad_value": 0.01}]
)
def test_two_small_collectives_of_our_own_per_update(ranks, options):
    assert plain_update(ranks, our_collectives(), **options) == ([32, 32] if ranks.size > 1 else [])


@on_ranks([FSDP, FSDP1, ZERO3])
def test_a_prediction_leaves_later_updates_no_more_collectives(ranks):
    def look(model):
        predict(model, loader_of(*ragged_data(4)))

    assert plain_update(ranks, our_collectives(), after_first=look) == [32, 32]


@on_ranks([FSDP, FSDP1, ZERO3], shard=[True, False])
def test_a_sharded_teacher_adds_three_collectives_per_batch_and_one_per_update(ranks, shard):
    teacher = frozen(Net(), shard=shard)
    assert len(plain_update(ranks, our_collectives(), steps=4)) == (2 + 3 * 4 + 1 if shard else 2)
    assert not teacher.training


class OurReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS and called_by_us(1):
            self.reads.append(function.__name__)
        return function(*args, **(kwargs or {}))


@on_ranks(SHIPPED, options=[{}, {"max_grad_norm": 0.01}, {"max_grad_value": 0.01}])
def test_one_read_of_device_values_per_update(ranks, options):
    assert plain_update(ranks, OurReads(), **options).reads == ["tolist"]


def backend_collectives(ranks, **options):
    profile = plain_update(ranks, torch.profiler.profile(), **options)
    names = (event.name for event in profile.events() if event.name.startswith("c10d::"))
    return sum(count for name, count in collections.Counter(names).items() if "reduce" in name)


@on_ranks([DDP, FSDP, FSDP1, HSDP, ZERO1, ZERO2, ZERO3])
def test_one_gradient_synchronisation_per_window(ranks):
    once, accumulated = backend_collectives(ranks, steps=1), backend_collectives(ranks, steps=4)
    assert once > 0 and accumulated == once


@on_ranks([DDP, FSDP, FSDP1])
def test_sync_each_batch_reduces_every_micro_batch_and_gives_the_same_update(ranks):
    from accelerate.utils import GradientAccumulationPlugin

    from disttrain import create_accelerator
    from tests.exactness import check_against_reference

    once = backend_collectives(ranks)
    assert backend_collectives(ranks, sync_each_batch=True) == 4 * once
    own = create_accelerator(gradient_accumulation_plugin=GradientAccumulationPlugin(4, sync_each_batch=True))
    assert backend_collectives(ranks, accelerator=own) == 4 * once
    check_against_reference(Net(), extra={"sync_each_batch": True})


@on_ranks([CPU, DDP, FSDP, FSDP1])
def test_the_step_goes_through_accelerate(ranks):
    model, calls = Net(), collections.Counter()
    trainer = create_supervised_trainer(
        model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=8, max_grad_norm=1.0
    )
    for name in ("accumulate", "clip_grad_norm_"):
        real = getattr(trainer.accelerator, name)
        setattr(trainer.accelerator, name, lambda *args, name=name, real=real: calls.update([name]) or real(*args))
    trainer.run(loader_of(*ragged_data(8)))
    assert calls == {"accumulate": 4 // ranks.size, "clip_grad_norm_": 1}


def test_copies_to_a_device_do_not_block_and_the_window_stays_on_the_host():
    from disttrain.data import MicroBatch
    from disttrain.supervised.batch_adapter import BatchAdapter

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            copies.extend([kwargs] * (function.__name__ == "to"))
            return function(*args, **(kwargs or {}))

    class OnAnotherDevice:
        device = torch.device("meta")

        def forward(self, model_fn, x):
            return x

    copies, waiting, adapter = [], MicroBatch(ragged_data(2), 0), BatchAdapter(None, None, None)
    adapter.split(waiting, seed=0, data_pass=0)
    with Copies():
        moved = adapter.predict(OnAnotherDevice(), waiting)
    assert copies == [{"non_blocking": True}] * 2 and moved.x.is_meta and waiting.x.is_cpu and waiting.y.is_cpu

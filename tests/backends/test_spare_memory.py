"""Spare memory buys less traffic, and changes no update. Collectives are observed, not replaced."""

import gc
import math
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from torch import nn

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.metrics import Loss
from tests.layouts import FSDP, FSDP1, HSDP, OFFLOAD2, ZERO2, ZERO3, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.resuming import assert_same_tensors
from tests.simdevice.runtime import with_room_for
from tests.support import Net, loader_of, ragged_data, record, reference_run, sgd, update_error, weights_of, windows_of

pytestmark = pytest.mark.per_backend

GATHERING = [FSDP, FSDP1, HSDP, ZERO3, ZERO3_TIGHT]
ON_A_DEVICE = [replace(layout, sim=True) for layout in (FSDP, FSDP1, ZERO2, ZERO3)]
STEPS, WIDTH = 4, 192
# Those of the two blocks, which are nearly all of the model.
BYTES = 2 * 4 * WIDTH**2


def trainer_of(model, **options):
    options = {"gradient_accumulation_steps": STEPS} | options
    return create_supervised_trainer(model, sgd(model, 0.1), nn.CrossEntropyLoss(), **options)


def data_for(ranks, updates):
    return ragged_data(2 * STEPS * ranks.size * updates)


@contextmanager
def counting_bytes():
    """By "gather" and "reduce", the bytes of the largest tensor in each collective, as if all were float32."""
    counts = {"gather": 0, "reduce": 0}
    with torch.profiler.profile(record_shapes=True) as profile:
        yield counts
    for event in profile.events():
        if event.name.startswith("gloo:") and (kind := next((k for k in counts if k in event.name), None)):
            counts[kind] += 4 * max(map(math.prod, event.input_shapes))


def bytes_in_the_third_update(ranks, model, **options):
    trainer, stack, found = trainer_of(model, **options), ExitStack(), []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=2), lambda: found.append(stack.enter_context(counting_bytes()))
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), stack.close)
    trainer.run(loader_of(*data_for(ranks, 3)))
    return found[0]


@on_ranks([*GATHERING, ZERO2])
def test_a_window_sends_no_more_than_one_batch_does(ranks):
    window = bytes_in_the_third_update(ranks, Net(WIDTH))
    assert ranks.stdout.getvalue().count("there is memory to spare") == (ranks.rank == 0)
    one_batch = bytes_in_the_third_update(ranks, Net(WIDTH), gradient_accumulation_steps=1, sync_each_batch=True)
    memory_first = bytes_in_the_third_update(ranks, Net(WIDTH), sync_each_batch=True)
    assert ranks.stdout.getvalue().count("there is memory to spare") == (ranks.rank == 0)
    assert all(window[kind] <= 1.01 * one_batch[kind] for kind in window), (window, one_batch)
    assert sum(memory_first.values()) > 2.4 * sum(window.values()) > BYTES, (window, memory_first)


@on_ranks([OFFLOAD2, replace(OFFLOAD2, sim=True), replace(FSDP1, offload=True, sim=True)])
def test_offloading_puts_memory_first(ranks):
    trainer_of(Net()).run(loader_of(*data_for(ranks, 3)))
    assert "memory to spare" not in ranks.stdout.getvalue()


def with_frozen_matrices(width=7):
    model = Net(width)
    for block in model.blocks:
        block.fc.weight.requires_grad_(False)
    return model


@on_ranks([FSDP, HSDP])
def test_frozen_weights_are_not_gathered_again(ranks):
    assert 0 < bytes_in_the_third_update(ranks, with_frozen_matrices(WIDTH))["gather"] < BYTES / 20


EDITS = {
    "view": lambda trainer, weight: trainer.weights.set(
        "blocks.0.fc.weight", 2 * trainer.weights.full("blocks.0.fc.weight")
    ),
    "parameter": lambda trainer, weight: weight.mul_(2),
    "data": lambda trainer, weight: weight.data.mul_(2),
    "local": lambda trainer, weight: weight.to_local().mul_(2),
    "unfreeze": lambda trainer, weight: weight.requires_grad_(True),
}


@on_ranks([FSDP], edit=EDITS, event=[Events.ITERATION_STARTED, Events.ITERATION_COMPLETED])
def test_an_edit_reaches_frozen_weights_that_were_kept(ranks, edit, event):
    def run(**options):
        model = with_frozen_matrices()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), **options)
        evaluator = create_supervised_evaluator(model, {"loss": Loss(nn.CrossEntropyLoss())})
        trainer.add_event_handler(
            event(once=3), torch.no_grad()(lambda: EDITS[edit](trainer, model.blocks[0].fc.weight))
        )
        losses = record(trainer, "loss")
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=[3, 5]), lambda: losses.append(evaluator.run(batches[:2]).metrics["loss"])
        )
        trainer.run(batches)
        return losses

    batches = list(loader_of(*ragged_data(24)))
    assert run() == run(sync_each_batch=True)


@on_ranks(GATHERING)
def test_an_evaluation_gathers_once(ranks):
    model, found = Net(WIDTH), []
    trainer_of(model).run(loader_of(*data_for(ranks, 2)))
    evaluator = create_supervised_evaluator(model, {"loss": Loss(nn.CrossEntropyLoss())})
    for batches in (1, 1, 6):  # ZeRO-3 has gathered its small weights after the step.
        with counting_bytes() as counts:
            evaluator.run(loader_of(*ragged_data(2 * batches * ranks.size)))
        found.append(counts["gather"])
    assert BYTES / 8 < found[2] <= 1.01 * found[1]


@on_ranks([ZERO2, ZERO3], stop=[1, 2])
def test_a_resume_reduces_in_the_same_order(ranks, stop):
    def run(folder, **limits):
        trainer = trainer_of(Net())
        Checkpoint(ranks.tmp / folder).attach(trainer, Events.ITERATION_COMPLETED)
        trainer.run(loader_of(*data_for(ranks, 4)), max_epochs=1, **limits)
        return weights_of(trainer)

    run("broken", max_iters=stop)
    assert_same_tensors(run("broken", max_iters=4), run("whole"))


def kept_in_each_update(trainer):
    kept = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: kept.append(trainer.backend.may_keep))
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    return kept


def needed_by(trainer, data):
    """The memory of a run that keeps nothing."""
    kept_in_each_update(trainer)
    before = torch.accelerator.memory_allocated()
    trainer.run(data)
    return torch.accelerator.max_memory_allocated() - before


@on_ranks(ON_A_DEVICE, factor=[1.5, 20])
def test_all_ranks_follow_the_one_with_the_least_room(ranks, factor):
    x, y = data_for(ranks, 3)
    needed = needed_by(trainer_of(Net(WIDTH), sync_each_batch=True), loader_of(x, y)) + BYTES
    model = Net(WIDTH)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    expected = reference_run(model, lambda m: sgd(m, 0.1), nn.CrossEntropyLoss(), windows_of(x, y, len(x) // 3))
    kept = kept_in_each_update(trainer := trainer_of(model))
    with with_room_for(factor * needed if ranks.rank else 2**34):
        trainer.run(loader_of(x, y))
    assert kept == [False, factor == 20, factor == 20]
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


@on_ranks(ON_A_DEVICE)
def test_it_gives_way_to_a_long_batch_once_and_to_a_fuller_device_for_good(ranks):
    batches, per_update = list(loader_of(*data_for(ranks, 7))), STEPS * ranks.size
    batches[2 * per_update + 1] = tuple(torch.cat([part] * 30) for part in batches[0])
    needed = needed_by(trainer_of(Net(WIDTH), sync_each_batch=True), batches) + BYTES
    kept, held = kept_in_each_update(trainer := trainer_of(Net(WIDTH))), []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=4), lambda: held.append(torch.empty(needed, device=trainer.backend.device))
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=5), held.clear)
    with with_room_for(8 * needed):
        trainer.run(batches)
    assert kept == [False, True, False, True, False, False, False]
    assert ranks.stdout.getvalue().count("memory is short") == (ranks.rank == 0)


@on_ranks([replace(ZERO2, sim=True)])
def test_a_resume_that_cannot_afford_the_same_order_says_so(ranks):
    data = loader_of(*data_for(ranks, 3))
    needed = needed_by(trainer_of(Net(WIDTH), sync_each_batch=True), data) + BYTES
    for room, updates in ((2**34, 2), (1.5 * needed, 3)):
        kept = kept_in_each_update(trainer := trainer_of(Net(WIDTH)))
        Checkpoint(ranks.tmp).attach(trainer, Events.ITERATION_COMPLETED)
        with with_room_for(room):
            trainer.run(data, max_iters=updates)
    assert kept == [False] and ("changes the order of sums" in ranks.stdout.getvalue()) == (ranks.rank == 0)

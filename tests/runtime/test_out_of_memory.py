"""A real allocation fails, and its error says where, on what, and what would help."""

import re

import pytest
import torch
from accelerate.utils import find_executable_batch_size

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from tests import ragged_text as text
from tests.forking import Forked
from tests.layouts import MAIN_DEVICES
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd


def allocate(*_):
    torch.empty(2**60, dtype=torch.uint8)


def fail_in_backward(module, inputs, output):
    output.register_hook(allocate)


def note_of(engine, data):
    with pytest.raises(RuntimeError, match="can't allocate memory") as caught:
        engine.run(data)
    (note,) = caught.value.__notes__
    return note


FIRST = list(next(iter(text.loader_of()))[0].shape)


@pytest.mark.parametrize(
    ("plant", "phase"),
    [
        (lambda trainer: trainer.model.head.register_forward_hook(allocate), "the forward pass"),
        (lambda trainer: trainer.loss_fn.register_forward_hook(allocate), "the loss"),
        (lambda trainer: trainer.model.head.register_forward_hook(fail_in_backward), "the backward pass"),
    ],
)
def test_in_a_pass(plant, phase):
    trainer = text.trainer_of(text.Tagger())
    plant(trainer)
    note = note_of(trainer, text.loader_of())
    assert f"on rank 0, in {phase} of iteration 1. The micro-batch has 2 samples, and its input holds {FIRST}." in note
    assert all(way in note for way in ("halve the loader's batch_size", "max_tokens", "checkpointing", "bf16", "FSDP"))


def test_under_balanced_the_budget_is_named():
    trainer, sizes = text.trainer_of(text.Tagger(), skip_checks="all"), []
    trainer.model.head.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[:2].numel()))
    trainer.model.head.register_forward_hook(allocate)
    note = note_of(trainer, text.balanced_loader(max_tokens=200))
    assert f"a max_tokens below this one's {sizes[-1]};" in note


def test_in_the_step_a_smaller_batch_is_not_advised():
    trainer = text.trainer_of(text.Tagger())
    trainer.optimizer.register_step_pre_hook(allocate)
    note = note_of(trainer, text.loader_of())
    assert "in the optimizer's step" in note and "shard the model" in note and "batch_size" not in note


def test_while_reading():
    note = note_of(text.trainer_of(text.Tagger()), text.loader_of(collate_fn=allocate))
    assert "in reading data. An update's batches all wait in the host's memory" in note


def test_an_evaluator_inside_a_trainer_speaks_for_itself():
    trainer = text.trainer_of(text.Tagger())
    evaluator = create_supervised_evaluator(trainer.model, model_transform=allocate)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(text.loader_of()))
    assert f"The batch holds {FIRST}, {FIRST}. Lower this loader's batch_size" in note_of(trainer, text.loader_of())


def test_other_errors_get_no_note():
    with pytest.raises(RuntimeError, match="shape") as caught:
        text.trainer_of(text.Tagger(), model_transform=lambda output: output.view(1000)).run(text.loader_of())
    assert not hasattr(caught.value, "__notes__")


def test_accelerates_search_for_a_batch_size_still_knows_the_error():
    @find_executable_batch_size(starting_batch_size=4)
    def train(batch_size):
        model = text.Tagger()
        model.register_forward_pre_hook(lambda _, inputs: allocate() if len(inputs[0]) > 3 else None)
        text.trainer_of(model).run(text.loader_of(batch_size=batch_size))
        return batch_size

    assert train() == 3


class Hungry(Net):
    """On a GPU each sample takes a third of the memory. Elsewhere, a third sample takes more than any host has."""

    def forward(self, x):
        if x.is_cuda:
            size = len(x) * torch.cuda.get_device_properties(x.device).total_memory // 3
        else:
            size = 2**60 if len(x) > 2 else 0
        torch.empty(size, dtype=torch.uint8, device=x.device)
        return super().forward(x)


@on_ranks(MAIN_DEVICES)
def test_a_batch_too_large_for_the_device_is_explained_and_a_smaller_one_trains(ranks):
    def train(batch_size):
        model = Hungry()
        trainer = create_supervised_trainer(model, sgd(model), torch.nn.CrossEntropyLoss(), global_batch_size=8)
        return trainer.run(loader_of(*ragged_data(16), batch_size))

    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(4)
    (note,) = caught.value.__notes__
    assert f"on rank {ranks.rank}, in the forward pass of iteration 1. The micro-batch has 4 samples" in note
    assert train(2).iteration == 2


def run_out_on_rank_1():
    trainer = text.trainer_of(text.Tagger())
    if trainer.accelerator.process_index == 1:
        trainer.add_event_handler(
            Events.ITERATION_STARTED(once=2), lambda: trainer.loss_fn.register_forward_hook(allocate)
        )
    trainer.run(text.loader_of())


@pytest.mark.parametrize(
    ("config", "way"),
    [
        ("fsdp", "sync_each_batch=True"),
        pytest.param("ddp", "shard the model", marks=pytest.mark.slow),
        pytest.param("deepspeed_zero2", "ZeRO-3", marks=pytest.mark.slow),
        pytest.param("deepspeed_zero3", "more ranks", marks=pytest.mark.slow),
    ],
)
def test_on_one_rank_it_ends_all(config, way):
    job = Forked(run_out_on_rank_1, config=config, ranks=2)
    assert all(job.wait())
    assert re.search(f"ran out of memory on rank 1, in the loss of iteration 2.*{way}", job.output), job.output

"""What a save, and a merge of another library's metrics, ask of the simulated device."""

import threading
from collections import Counter

import pytest
import torch
from torch import nn

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.checkpoint import load_weights
from disttrain.handlers import Checkpoint
from tests.layouts import SIM
from tests.metrics import test_foreign_metrics as foreign
from tests.ranks import on_ranks
from tests.simdevice.runtime import counting_waits, pinned_bytes_ever, used_devices
from tests.support import Net, distance, loader_of, ragged_data, weights_of

pytestmark = pytest.mark.per_backend

WITH_REPLICAS = [layout for layout in SIM if layout.config in ("cpu", "ddp")]


@pytest.mark.contract
@on_ranks(SIM, background=[False, True])
def test_a_save_pins_nothing_and_its_thread_leaves_the_device_alone(ranks, background):
    def train(checkpoint):
        model = Net()
        trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss())
        if checkpoint:
            checkpoint.attach(trainer, Events.ITERATION_COMPLETED(once=1))
        before = pinned_bytes_ever()
        with counting_waits() as waits:
            trainer.run(loader_of(*ragged_data()), max_iters=1)
        # A backend may wait in autograd's thread.
        in_other_threads = Counter(wait.function for wait in waits if wait.thread != threading.current_thread().name)
        return trainer, (pinned_bytes_ever() - before, in_other_threads)

    _, of_training_alone = train(None)
    devices = used_devices()
    trainer, with_the_save = train(Checkpoint(ranks.tmp, background=background))
    assert with_the_save == of_training_alone
    assert used_devices() == devices
    saved = Net(seed=1)
    load_weights(saved, ranks.tmp)
    assert distance(weights_of(trainer), saved.state_dict()) == 0


@on_ranks(WITH_REPLICAS)
def test_other_libraries_metrics_merge_on_the_device(ranks):
    assert foreign.OUTPUTS_TRAVEL not in foreign.evaluate(ranks, foreign.of_classes, foreign.scores_and_labels)
    assert foreign.OUTPUTS_TRAVEL not in foreign.evaluate(ranks, foreign.of_numbers, foreign.two_columns)
    foreign.test_a_save_and_a_resume_within_an_epoch_count_each_batch_once.body(ranks)


@on_ranks(WITH_REPLICAS)
def test_a_merge_waits_as_often_for_long_lists_as_for_short_ones(ranks):
    evaluator, counts = create_supervised_evaluator(Net(), foreign.of_tokens()), []
    for batches in (2, 2, 20):  # The first run holds the trial.
        with counting_waits() as waits:
            evaluator.run(loader_of(*ragged_data(2 * batches * ranks.size)))
        counts.append(sum(wait.owner == "disttrain" for wait in waits))
    assert counts[1] == counts[2], counts

"""Every part of a checkpoint is checked before any is restored."""

import pytest
import torch
from torch import nn

from disttrain import CheckpointError, Events, create_supervised_trainer
from disttrain.handlers import Checkpoint
from tests.layouts import MAIN
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd


@on_ranks(MAIN, fault=["batch size", "optimizer", "scheduler"])
def test_a_refused_checkpoint_leaves_the_run_as_it_was(ranks, fault):
    def trainer_of(fault):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters()) if fault == "optimizer" else sgd(model)
        scheduler = None if fault == "scheduler" else torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), lr_scheduler=scheduler)
        Checkpoint(ranks.tmp).attach(trainer, Events.ITERATION_COMPLETED)
        return trainer

    x, y = ragged_data(48)
    trainer_of(None).run(loader_of(x, y, 2), max_iters=1)
    trainer = trainer_of(fault)
    before, rate = trainer.full_state_dict(), trainer.optimizer.param_groups[0]["lr"]
    with pytest.raises(CheckpointError, match=r"cannot continue|was trained with"):
        trainer.run(loader_of(x, y, 3 if fault == "batch size" else 2))
    torch.testing.assert_close(trainer.full_state_dict(), before, rtol=0, atol=0)
    assert (trainer.state.iteration, trainer.state.epoch, trainer.optimizer.param_groups[0]["lr"]) == (0, 0, rate)

"""The promise: each update equals plain float64 PyTorch with one large batch."""

import math

import pytest
import torch
from torch import nn

from disttrain import Events, create_supervised_trainer
from tests.layouts import EVERY, GPU
from tests.ranks import on_ranks
from tests.support import (
    Net,
    loader_of,
    ragged_data,
    record,
    reference_run,
    sgd,
    update_error,
    weights_of,
    windows_of,
)

ALL = EVERY + GPU
# 12 batches of 2 divide among 1, 2, 3 or 4 ranks. 51 samples end on a window of one and a half batches.
WINDOW = 24


def check_against_reference(model, data=None, make_optimizer=sgd, loss_fn=None, loader=None, windows=None,
                            before_update=None, trained_model=None, extra=None, **options):  # fmt: skip
    x, y = data or ragged_data()
    loss_fn = loss_fn or nn.CrossEntropyLoss()
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    windows = windows or windows_of(x, y, WINDOW, epochs=2)
    expected = reference_run(model, make_optimizer, loss_fn, windows, before_update=before_update, **options)
    optimizer = make_optimizer(model)
    wrapped = trained_model(model) if trained_model else model
    trainer = create_supervised_trainer(wrapped, optimizer, loss_fn, global_batch_size=WINDOW, **options, **extra or {})
    if before_update:
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda e: before_update(model, e.state.iteration))
    seen = record(trainer, "loss", "grad_norm")
    trainer.run(loader_of(x, y) if loader is None else loader, max_epochs=2)

    assert [loss for loss, _ in seen] == pytest.approx([u.loss for u in expected], rel=1e-4, nan_ok=True)
    assert [norm for _, norm in seen] == pytest.approx([u.grad_norm for u in expected], rel=1e-4)
    error = update_error(start, weights_of(trainer), expected[-1].weights)
    assert error < 1e-5, error
    return trainer


def adamw_with_groups(model):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    return torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.02}], lr=0.05)


def linear_decay(optimizer, total_updates):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_updates)


@on_ranks(ALL)
def test_unclipped_sgd_on_ragged_targets(ranks):
    check_against_reference(Net())


@on_ranks(ALL, norm_type=[2, 1, 1.5, math.inf])
def test_clipping_by_norm(ranks, norm_type):
    trainer = check_against_reference(Net(), max_grad_norm=0.05 if norm_type > 2 else 0.15, norm_type=norm_type)
    assert trainer.state.clipped


@on_ranks(ALL)
def test_clipping_by_value(ranks):
    check_against_reference(Net(), max_grad_value=0.02)


@on_ranks(ALL)
def test_adamw_with_groups_and_a_scheduler(ranks):
    check_against_reference(Net(), make_optimizer=adamw_with_groups, lr_scheduler=linear_decay, max_grad_norm=0.3)

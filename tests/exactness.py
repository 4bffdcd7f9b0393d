"""The bar: weights within 1e-5 of how far they moved, each loss and norm within 1e-4."""

import os
import warnings
from contextlib import contextmanager

import pytest
from torch import nn

from disttrain import DisttrainWarning, Events, create_supervised_trainer
from tests.layouts import DEVICES, EVERY
from tests.support import loader_of, ragged_data, record, reference_run, sgd, update_error, weights_of, windows_of

ALL = EVERY + DEVICES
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
    note_error("fp32", error)
    return trainer


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DisttrainWarning)
        yield


def note_error(precision, error):
    """The docs' measured figures are the largest values in the file that this variable names."""
    if path := os.environ.get("DISTTRAIN_ERROR_LOG"):
        with open(path, "a") as log:
            print(precision, error, file=log)

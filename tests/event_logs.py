"""A run folder as TensorBoard's own reader sees it, and a short logged run beside its float64 reference."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from disttrain import create_supervised_trainer
from disttrain.handlers import TensorboardLogger
from tests.support import Net, loader_of, ragged_data, reference_run, sgd, windows_of


class Log:
    """`scalars` and `histograms` map a tag to {step: value}. A step that a tag has twice is a failure."""

    def __init__(self, folder):
        reader = EventAccumulator(str(folder), size_guidance={"scalars": 0, "histograms": 0}).Reload()
        tags = reader.Tags()
        self.scalars = {tag: _by_step(tag, reader.Scalars(tag), "value") for tag in tags["scalars"]}
        self.histograms = {t: _by_step(t, reader.Histograms(t), "histogram_value") for t in tags["histograms"]}

    def names(self, prefix):
        """The parameters or modules that have a tag under `prefix`."""
        tags = [tag for tag in (*self.scalars, *self.histograms) if tag.startswith(f"{prefix}/")]
        return {tag.removeprefix(f"{prefix}/").replace("/", ".") for tag in tags}

    def of(self, prefix, name):
        return (self.scalars | self.histograms)[f"{prefix}/{name.replace('.', '/')}"]


def _by_step(tag, events, field):
    steps = [event.step for event in events]
    assert steps == sorted(set(steps)), f"{tag} has the steps {steps}"
    return {event.step: getattr(event, field) for event in events}


def read_log(ranks, folder=None):
    ranks.barrier()
    return Log(folder or ranks.tmp)


def assert_histogram_of(histogram, values, tolerance=1e-4):
    """Check the moments and every bin, for values that may each be off by `tolerance` times the largest."""
    values = np.sort(np.asarray(values, dtype=np.float64).ravel())
    slack = tolerance * np.abs(values).max()
    assert histogram.num == sum(histogram.bucket) == values.size
    assert (histogram.min, histogram.max) == pytest.approx((values[0], values[-1]), rel=0, abs=slack)
    assert histogram.sum == pytest.approx(values.sum(), rel=0, abs=slack * values.size + 1e-12 * np.abs(values).sum())
    assert histogram.sum_squares == pytest.approx(values @ values, rel=4 * tolerance + 1e-12, abs=0)
    limits, counted = np.array(histogram.bucket_limit), np.cumsum(histogram.bucket)
    assert (np.diff(limits) >= 0).all() and histogram.min <= limits[0] and limits[-1] == histogram.max
    assert (np.searchsorted(values, limits - slack, "left") <= counted).all()
    assert (counted <= np.searchsorted(values, limits + slack, "right")).all()


def logged_run(ranks, attach, model=None, window=24, samples=51, epochs=1, make_optimizer=sgd, loss_fn=None, **options):
    """Train with the handlers of `attach(logger, trainer, model)`. Returns the log and the reference's updates."""
    model, loss_fn = model or Net(), loss_fn or nn.CrossEntropyLoss()
    x, y = ragged_data(samples)
    expected = reference_run(model, make_optimizer, loss_fn, windows_of(x, y, window, epochs), **options)
    trainer = create_supervised_trainer(model, make_optimizer(model), loss_fn, global_batch_size=window, **options)
    with TensorboardLogger(ranks.tmp) as logger:
        attach(logger, trainer, model)
        trainer.run(loader_of(x, y), max_epochs=epochs)
    return read_log(ranks), dict(enumerate(expected, 1))

"""A sink that knows no probe gets what TensorBoard's does."""

import pytest

from disttrain.handlers import TensorboardLogger
from disttrain.logs.logger import Logger
from disttrain.logs.sinks.base import Sink
from tests.event_logs import read_log
from tests.layouts import CPU, FSDP
from tests.ranks import on_ranks
from tests.support import toy_batches, toy_trainer


class Curves(Sink):
    def __init__(self):
        self.scalars, self.histograms = {}, set()

    def write(self, record, step):
        self.histograms |= record.histograms.keys()
        for tag, value in record.scalars.items():
            self.scalars.setdefault(tag, {})[step] = value


@on_ranks([CPU, FSDP])
def test_watch_feeds_any_sink_on_rank_0_only(ranks):
    trainer, curves = toy_trainer(), Curves()
    with TensorboardLogger(ranks.tmp) as usual, Logger([curves]) as other:
        usual.watch(trainer, norms_every=1)
        other.watch(trainer, norms_every=1)
        trainer.run(toy_batches([1], [2], [3], [4]))
    log = read_log(ranks)
    if ranks.rank:
        assert not curves.scalars and not curves.histograms
        return
    assert curves.scalars.keys() == log.scalars.keys() and curves.histograms == log.histograms.keys()
    for tag in ("train/loss", "grads_norm/w", "update_ratio/w"):
        assert curves.scalars[tag] == pytest.approx(log.scalars[tag])

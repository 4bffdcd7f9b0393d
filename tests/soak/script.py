"""The user's script: the newest checkpoints on a disk, and the best one and the logs in a store."""

import os
import random
import time

import torch
from torch import nn

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint, TensorboardLogger
from disttrain.logs.sinks import store_events
from disttrain.metrics import Loss
from disttrain.runtime import comm, watchdog
from tests import stores
from tests.resuming import Tied
from tests.support import loader_of, ragged_data, weights_of

UPDATES_PER_EPOCH, TIMEOUT_SECONDS = 4, 5


def train(folder, port, url, epochs, dropout, wrapper):
    torch.set_num_threads(1)
    stores.connect(port)
    store_events.UPLOAD_SECONDS, store_events.FILE_BYTES = 0.3, 4000
    model, loss_fn = Tied(dropout), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01, momentum=0.5)
    trainer = create_supervised_trainer(
        model, optimizer, loss_fn, global_batch_size=12, max_grad_norm=1.0, lr_scheduler=cosine, seed=0
    )
    assert wrapper in [kind.__name__ for kind in type(trainer.backend.module).__mro__]
    evaluator = create_supervised_evaluator(model, {"loss": Loss(loss_fn)})
    validation = loader_of(*ragged_data(6, seed=2))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))

    def score(trainer):
        # The best changes often, until three quarters of the run are done.
        trend = -abs(trainer.state.epoch - 0.75 * epochs) / 10
        return trend + random.Random(trainer.state.epoch).random() / 5 - evaluator.state.metrics["loss"]

    every = Events.ITERATION_COMPLETED(every=3) | Events.EPOCH_COMPLETED | Events.COMPLETED
    Checkpoint(folder / "newest", keep_last=3, background=True).attach(trainer, every)
    Checkpoint(f"{url}/best", keep_last=1, score_function=score).attach(trainer, Events.EPOCH_COMPLETED)
    trainer.add_event_handler(Events.ITERATION_STARTED, _Pace(folder))
    with TensorboardLogger(f"{url}/logs") as logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        logger.attach_output_handler(evaluator, Events.COMPLETED, tag="validation", metric_names="all")
        trainer.run(loader_of(*ragged_data(12 * UPDATES_PER_EPOCH), shuffle=True), max_epochs=epochs)
    weights = weights_of(trainer)
    if comm.world.rank == 0:
        torch.save(weights, folder / "weights.pt")


def cosine(optimizer, total):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)


class _Pace:
    """Tells the driver how far the run is, and waits at its limit, so that the faults spread over the whole run."""

    def __init__(self, folder):
        self._folder, self._updates = folder, 0

    def __call__(self, trainer):
        self._updates += 1
        if self._updates == 2:
            # A start on a busy machine may take longer than this limit.
            os.environ["DISTTRAIN_TIMEOUT_SECONDS"] = os.environ["DISTTRAIN_STALL_SECONDS"] = str(TIMEOUT_SECONDS)
            watchdog.start()
        if self._updates >= 2 and comm.world.rank == 0:
            write_number(self._folder / "reached", trainer.state.iteration)
        while self._updates >= 2 and self._must_wait(trainer):
            time.sleep(0.01)

    def _must_wait(self, trainer):
        own = trainer.state.iteration > read_number(self._folder / "limit") and not trainer._stop
        return all(comm.gather_objects("keep pace", own))


def write_number(path, number):
    path.with_suffix(".new").write_text(str(number))
    path.with_suffix(".new").replace(path)


def read_number(path):
    return int(path.read_text())

"""Logging gradients and weights, writing included, against Ignite's handlers."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine as IgniteEngine
from ignite.engine import Events as IgniteEvents
from ignite.handlers import tensorboard_logger as ignite

from benchmarks.models import Constant, blocks
from benchmarks.timing import clock, interleave, milliseconds, print_table, ratio, timed
from disttrain import Events, Priority, create_supervised_trainer, handlers

KINDS = {
    "Norms": ("GradsScalarHandler", "WeightsScalarHandler"),
    "Histograms": ("GradsHistHandler", "WeightsHistHandler"),
}


def ours(model: Constant, names: tuple[str, str], folder: str) -> Callable[[], float]:
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.0), lambda y_pred, y: y_pred)
    logger, moments = handlers.TensorboardLogger(tempfile.mkdtemp(dir=folder)), []
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: moments.append(clock()))
    for name in names:
        logger.attach(trainer, getattr(handlers, name)(model), Events.GRADIENTS_COMPUTED)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED(priority=Priority.LAST), lambda: moments.append(clock()))

    def log_once() -> float:
        trainer.run([(torch.zeros(1), torch.zeros(1))], max_epochs=trainer.state.epoch + 1)
        return moments[-1] - moments[-2]

    return log_once


def ignites(model: Constant, names: tuple[str, str], folder: str) -> Callable[[], float]:
    logger, engine = ignite.TensorboardLogger(tempfile.mkdtemp(dir=folder)), IgniteEngine(lambda *_: None)
    theirs: list[Any] = [getattr(ignite, name)(model) for name in names]

    def log_once() -> None:
        for handler in theirs:
            handler(engine, logger, IgniteEvents.ITERATION_COMPLETED)
        logger.writer.flush()

    return timed(log_once)


def read_once(model: Constant) -> Callable[[], float]:
    """The least that any logger must do."""
    return timed(lambda: [(weight.detach().sum(), weight.grad.sum()) for weight in model.parameters()])


with tempfile.TemporaryDirectory() as folder:
    small, large, rows = Constant(blocks()), Constant(blocks(layers=120)), []
    for kind, names in KINDS.items():
        contenders = {"ours": ours(small, names, folder), "Ignite": ignites(small, names, folder)}
        contenders |= {"reading": read_once(small), "large": ours(large, names, folder)}
        mine, theirs, reading, tenfold = interleave(contenders, rounds=21).values()
        rows.append((kind, *map(milliseconds, (mine, theirs, reading)), ratio(theirs, mine), ratio(tenfold, mine)))
header = ("Logged", "disttrain, ms", "Ignite, ms", "Only reading, ms", "Times cheaper", "Time at 10 x the parameters")
print_table("Logging 9.5M parameters in 144 tensors", header, rows)

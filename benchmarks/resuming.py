"""How long a save blocks training, and how long a resume takes early and late in an epoch."""

import contextlib
import functools
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models import Transformer, mlp, token_loader
from benchmarks.timing import clock, interleave, milliseconds, print_table, ratio
from disttrain import Events, create_supervised_trainer
from disttrain.handlers import Checkpoint

BATCHES = 10_000
SAMPLES = TensorDataset(torch.randn(32 * BATCHES, 64), torch.randint(10, (32 * BATCHES,)))


def blocked_by_a_save(background: bool, folder: str) -> float:
    model, moments = Transformer(), []
    trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss())
    Checkpoint(tempfile.mkdtemp(dir=folder), background=background).attach(trainer, Events.ITERATION_COMPLETED(once=1))
    around_the_save = Events.STEP_COMPLETED(once=1) | Events.ITERATION_STARTED(once=2)
    trainer.add_event_handler(around_the_save, lambda: moments.append(clock()))
    trainer.run(token_loader(2))
    return moments[1] - moments[0]


def resume(folder: Path, updates: int) -> float:
    """The seconds from run() to the end of update `updates + 1`. The first call trains up to there."""
    model = mlp()
    trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss(), seed=0)
    Checkpoint(folder).attach(trainer, Events.ITERATION_COMPLETED(once=updates))
    began = clock()
    trainer.run(DataLoader(SAMPLES, 32, shuffle=True), max_iters=updates + 1)
    return clock() - began


with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
    saves = interleave({str(flag): functools.partial(blocked_by_a_save, flag, folder) for flag in (True, False)}, 7)
    resumes = interleave({str(n): functools.partial(resume, Path(folder, str(n)), n) for n in (9_900, 100)}, 15)
rows = [
    (label, milliseconds(first), milliseconds(second), ratio(first, second))
    for label, (first, second) in {
        "Training blocked by a background save; by a blocking one": saves.values(),
        "Resume at 99% of an epoch of 320,000 samples; at 1%": resumes.values(),
    }.items()
]
print_table("Checkpoints", ("Measure", "First, ms", "Second, ms", "Ratio"), rows)

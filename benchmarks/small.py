"""The trainer's own cost: a 64-64-10 MLP, batch 32, with clipping and guards."""

import functools
from typing import Any

from torch import nn

from benchmarks import loops
from benchmarks.models import mlp, mlp_loader
from benchmarks.timing import interleave, milliseconds, print_table, ratio

UPDATES = 1000
loader = mlp_loader(UPDATES)


def per_update(train: Any) -> float:
    return train(mlp(), nn.CrossEntropyLoss(), loader, 0.01, 1, 0.5) / UPDATES


trainers = {"Bare PyTorch": loops.bare} | loops.TRAINERS
seconds = interleave({name: functools.partial(per_update, train) for name, train in trainers.items()}, rounds=9)
peers = seconds["Bare PyTorch"], seconds["Ignite"]
rows = [(name, milliseconds(values), *(ratio(values, peer) for peer in peers)) for name, values in seconds.items()]
print_table("Small model", ("Trainer", "ms per update", "Against bare PyTorch", "Against Ignite"), rows)

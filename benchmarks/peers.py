"""How far each trainer's update is from one large batch per update, on ragged data."""

import contextlib
import copy
import io

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.loops import TRAINERS
from benchmarks.timing import print_table
from disttrain import create_accelerator

BATCH, WINDOW, RATE = 2, 16, 0.5
ranks = create_accelerator().num_processes
torch.manual_seed(0)
start, loss_fn = nn.Sequential(nn.Conv1d(6, 8, 1), nn.Tanh(), nn.Conv1d(8, 5, 1)), nn.CrossEntropyLoss()
x, full = torch.randn(51, 6, 8), torch.randint(5, (51, 8))
ragged = full.masked_fill(torch.arange(8) >= torch.randint(1, 9, (51, 1)), -100)
CASES = {"Even batches": full[:48], "Unequal target counts": ragged[:48], "Short last window": full, "Both": ragged}


def weights(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach().cpu().double()


def large_batches(y: Tensor) -> Tensor:
    model = copy.deepcopy(start).double()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for inputs, targets in zip(x[: len(y)].double().split(WINDOW), y.split(WINDOW), strict=True):
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()
    return weights(model)


rows = []
for name, train in TRAINERS.items():
    errors = []
    for y in CASES.values():
        model, expected = copy.deepcopy(start), large_batches(y)
        with contextlib.redirect_stdout(io.StringIO()):
            train(
                model, loss_fn, DataLoader(TensorDataset(x[: len(y)], y), BATCH), RATE, WINDOW // BATCH // ranks, None
            )
        error = (weights(model) - expected).norm() / (weights(start) - expected).norm()
        errors.append(f"{error:.0%}" if error > 0.01 else f"{error:.0e}")
    rows.append((name, *errors))
print_table(f"Error of the update, {ranks} rank(s)", ("Trainer", *CASES), rows)

"""Small real runs on the digits, and the report's command line."""

import contextlib
import functools
import io
import json

import torch
from torch import nn

from disttrain import create_supervised_trainer
from disttrain.cli import main
from disttrain.handlers import TensorboardLogger
from tests.support import loader_of


def report_text(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["report", *map(str, arguments)]) == 0
    return printed.getvalue()


def report_json(folder, *flags):
    def refuse(constant):
        raise AssertionError(f"{constant} is no JSON")

    return json.loads(report_text(folder, "--json", *flags), parse_constant=refuse)


def findings_of(folder):
    """The layers that each kind of finding names."""
    return {finding["kind"]: finding["layers"] for finding in report_json(folder)["findings"]}


@functools.cache
def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


def mlp(depth=2, activation=nn.ReLU, width=32, seed=0):
    """Its linear layers are named 0, 2, 4 and so on."""
    torch.manual_seed(seed)
    hidden = [part for n in range(depth) for part in (nn.Linear(width if n else 64, width), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def train(folder, model, optimizer, updates=60, every=5, data=None, loss_fn=None, prepare=None, **options):
    trainer = create_supervised_trainer(model, optimizer, loss_fn or nn.CrossEntropyLoss(), **options)
    if prepare:
        prepare(trainer)
    with TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=every)
        trainer.run(loader_of(*data or digits(), batch_size=32, shuffle=True), max_iters=updates)
    return trainer

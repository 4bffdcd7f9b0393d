"""One run with everything in it that a resume can get wrong."""

import json
import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from disttrain import Events, create_supervised_trainer
from disttrain.checkpoint.manifest import describe_file
from disttrain.handlers import Checkpoint, EMAHandler
from disttrain.metrics import Average
from tests.support import Net, ragged_data, record, weights_of

# 51 samples in windows of 24 make three updates per epoch, the last one short.
GLOBAL_BATCH, EPOCHS, UPDATES = 24, 3, 9


class Crash(Exception):
    pass


class Augmented(Dataset):
    """Draws from all three global generators, and notes what it loads."""

    def __init__(self, noise):
        self.x, self.y = ragged_data()
        self.noise, self.loaded = noise, []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.randn(self.x.shape[1:]) + random.random() + np.random.rand()
        return self.x[index] + self.noise * noise, self.y[index]


class Tied(Net):
    """With a tied weight, a buffer that affects the output, a frozen weight and one that is never used."""

    def __init__(self, dropout=0.0, seed=0):
        super().__init__(seed=seed)
        self.first, self.second = nn.Linear(7, 7), nn.Linear(7, 7)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.randn(3, 2, 2))
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("offset", torch.randn(7))

    def forward(self, x):
        hidden = self.blocks(self.embed(x) + self.offset.to(x.dtype))
        return self.finish(self.second(self.dropout(torch.tanh(self.first(hidden)))))


class Losses:
    """A user's stateful handler."""

    def __init__(self):
        self.seen = []

    def __call__(self, engine):
        self.seen.append(engine.state.loss)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def adamw(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = ([p for p in trainable if (p.ndim > 1) == kind] for kind in (True, False))
    return torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.02}], lr=0.03)


def one_cycle(optimizer, total_updates):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=total_updates + 1)


@dataclass
class Outcome:
    weights: dict
    averages: dict
    losses: list
    metrics: dict
    loss_scale: tuple | None


class Run:
    """`seed` sets the first weights and the run's seed; a resume must overrule both."""

    def __init__(self, folder=None, event=Events.ITERATION_COMPLETED, *, seed=0, dropout=0.2, workers=0,
                 make_optimizer=adamw, model=None, batch_size=None, trainer_options=None, **options):  # fmt: skip
        self.model = model or Tied(dropout, seed)
        self.data = Augmented(noise=0.1)
        # By default, two batches per rank and update.
        batch_size = batch_size or GLOBAL_BATCH // 2 // int(os.environ.get("WORLD_SIZE", 1))
        self.loader = DataLoader(self.data, batch_size, shuffle=True, num_workers=workers)
        settings = {"global_batch_size": GLOBAL_BATCH, "max_grad_norm": 0.5, "lr_scheduler": one_cycle, "seed": seed}
        self.trainer = create_supervised_trainer(
            self.model, make_optimizer(self.model), nn.CrossEntropyLoss(), **settings | (trainer_options or {})
        )
        self.losses = Losses()
        if folder is not None:
            self.checkpoint = Checkpoint(folder, to_save={"losses": self.losses}, **options).attach(self.trainer, event)
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED, self.losses)
        Average().attach(self.trainer, "mean loss")
        self.ema = EMAHandler(self.model, momentum=0.25).attach(self.trainer)
        self.updates = record(self.trainer, "iteration")

    def finish(self):
        state = self.trainer.run(self.loader, max_epochs=EPOCHS)
        with self.ema.applied():
            averages = weights_of(self.trainer)
        scale = self.trainer.backend.loss_scale.state()
        return Outcome(weights_of(self.trainer), averages, self.losses.seen, state.metrics, scale)

    def crash_after(self, update):
        def crash():
            raise Crash

        self.trainer.add_event_handler(Events.ITERATION_STARTED(once=update + 1), crash)
        with pytest.raises(Crash):
            self.finish()
        return self


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def assert_identical(found, expected):
    assert_same_tensors(found.weights, expected.weights)
    assert_same_tensors(found.averages, expected.averages)
    assert found.losses == expected.losses
    assert found.loss_scale == expected.loss_scale
    # The ranks' partial sums are merged in a checkpoint, so they add up in another order.
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-12)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name not in (".lock", ".lease"))


def edit_state(folder, edit):
    """Change the state.json of each checkpoint in the folder, and keep it sound."""
    for checkpoint in folder.glob("update-*"):
        state, manifest = (json.loads((checkpoint / name).read_text()) for name in ("state.json", "manifest.json"))
        edit(state)
        (checkpoint / "state.json").write_text(json.dumps(state))
        manifest["files"]["state.json"] = describe_file(checkpoint / "state.json")
        (checkpoint / "manifest.json").write_text(json.dumps(manifest))

"""A 10M-parameter transformer with accumulation 4, against a hand-written loop on the same backend."""

import copy
import os
import statistics
import sys
import tempfile

import torch
from torch import nn

from benchmarks.loops import accelerate_pass
from benchmarks.models import Transformer, token_loader
from benchmarks.timing import DEVICE, clock, interleave, milliseconds, print_table, ratio, timed
from disttrain import Events, create_accelerator, create_supervised_trainer
from disttrain.handlers import TensorboardLogger

if DEVICE.type == "cpu" and hasattr(os, "sched_setaffinity"):
    # A core per rank, which the threads of its process group inherit. Wandering ranks add noise.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"]) % len(cores)]])

STEPS, CLIP = 4, 1.0
ROUNDS, WATCHED_UPDATES = (2, 2) if "--rehearse" in sys.argv else (60, 250)
RANKS = int(os.environ["WORLD_SIZE"])
loss_fn, loader = nn.CrossEntropyLoss(), token_loader(RANKS * STEPS)

model = Transformer()
trainer = create_supervised_trainer(
    model, torch.optim.AdamW(model.parameters(), 1e-4), loss_fn, gradient_accumulation_steps=STEPS, max_grad_norm=CLIP
)
accelerator = create_accelerator(gradient_accumulation_steps=STEPS)
by_hand = Transformer()
# Without a limit in its config, DeepSpeed clips at 1.0 by itself.
by_hand, optimizer, prepared = accelerator.prepare(
    by_hand, torch.optim.AdamW(by_hand.parameters(), 1e-4), copy.copy(loader)
)

moments: list[float] = []
trainer.add_event_handler(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, lambda: moments.append(clock()))


def ours() -> float:
    """From the first batch to the last: a run's checks at its start are no cost per update."""
    trainer.run(loader)
    return moments[-1] - moments[-2]


hand = timed(lambda: accelerate_pass(accelerator, by_hand, optimizer, loss_fn, prepared, CLIP))
seconds = interleave({"ours": ours, "hand": hand}, rounds=ROUNDS)
update = statistics.median(seconds["ours"])

# The cost of watch is far below the noise of two whole runs, so it is timed where it is spent: in the
# handlers, over one period of its histograms. The batches are tiny to save time; logging does not see them.
spent = [0.0]
fire = trainer.fire_event


def timed_fire(event: Events) -> None:
    began = clock()
    fire(event)
    spent[0] += clock() - began


with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
    logger.watch(trainer)
    trainer.fire_event = timed_fire
    trainer.options.gradient_accumulation_steps = 1
    tokens = torch.arange(4).view(1, 4)
    trainer.run([(tokens, tokens)] * RANKS * WATCHED_UPDATES)

row = (
    trainer.backend.name,
    milliseconds([update]),
    ratio(seconds["ours"], seconds["hand"]),
    f"{spent[0] / (WATCHED_UPDATES * update):.2%}",
)
print_table("Transformer", ("Backend", "ms per update", "Against the hand-written loop", "Share of watch"), [row])

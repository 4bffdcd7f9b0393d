"""A transformer of 7M parameters with 8 micro-batches of 128 tokens per rank, against the usual Accelerate loop.

Both run on the same config. The first two updates, with their checks, are not timed.
"""

import copy
import os
import statistics
import sys
import tempfile

import psutil
import torch
from torch import nn

from benchmarks.loops import accelerate_pass
from benchmarks.models import Transformer, token_loader
from benchmarks.timing import DEVICE, clock, milliseconds, print_table, ratio
from disttrain import Events, create_accelerator, create_supervised_trainer
from disttrain.handlers import TensorboardLogger

if DEVICE.type == "cpu" and hasattr(os, "sched_setaffinity"):
    # A core per rank, which the threads of its process group inherit. Wandering ranks add noise.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"]) % len(cores)]])

STEPS, CLIP, LAYERS, UNTIMED = 8, 1.0, 8, 2
ROUNDS, WATCHED_UPDATES = (2, 2) if "--rehearse" in sys.argv else (9, 250)
RANKS = int(os.environ["WORLD_SIZE"])
loss_fn, loader = nn.CrossEntropyLoss(), token_loader(RANKS * STEPS)

model = Transformer(LAYERS)
# The other loop runs in a handler, where its optimizer would be taken for one that the script forgot to pass.
options = {"gradient_accumulation_steps": STEPS, "max_grad_norm": CLIP, "skip_checks": ["replicas"]}
trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters(), 1e-4), loss_fn, **options)
accelerator = create_accelerator(gradient_accumulation_steps=STEPS)
by_hand = Transformer(LAYERS)
# Without a limit in its config, DeepSpeed clips at 1.0 by itself.
by_hand, optimizer, prepared = accelerator.prepare(
    by_hand, torch.optim.AdamW(by_hand.parameters(), 1e-4), copy.copy(loader)
)

# The seconds and the bytes on the loopback interface, before and after each of our updates.
marks: list[tuple[float, int]] = []


def mark() -> None:
    torch.distributed.barrier()
    counters = psutil.net_io_counters(pernic=True)
    marks.append((clock(), counters.get("lo", counters.get("lo0")).bytes_sent))


def take_turns() -> None:
    mark()
    accelerate_pass(accelerator, by_hand, optimizer, loss_fn, prepared, CLIP)
    mark()


with trainer.add_event_handler(Events.EPOCH_COMPLETED, take_turns):
    trainer.run(loader, max_epochs=UNTIMED + ROUNDS)
spans = torch.tensor(marks, dtype=torch.float64).diff(dim=0)[2 * UNTIMED - 1 :]
(our_seconds, our_bytes), (their_seconds, their_bytes) = spans[::2].T.tolist(), spans[1::2].T.tolist()
update = statistics.median(our_seconds)

# The cost of watch is far below the noise of two whole runs, so it is timed where it is spent: in the
# handlers, over one period of its histograms. The batches are tiny to save time; logging does not see them.
spent = [0.0]
fire = trainer.fire_event


def timed_fire(event: Events) -> None:
    began = clock()
    fire(event)
    spent[0] += clock() - began


if trainer.backend.name == "FSDP2":
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        logger.watch(trainer)
        trainer.fire_event = timed_fire
        trainer.options.gradient_accumulation_steps = 1
        tokens = torch.arange(4).view(1, 4)
        trainer.run([(tokens, tokens)] * RANKS * WATCHED_UPDATES)

row = (
    trainer.backend.name,
    milliseconds([update]),
    ratio(their_seconds, our_seconds),
    f"{sum(their_bytes) / sum(our_bytes):.1f}" if DEVICE.type == "cpu" and RANKS > 1 else "",
    f"{spent[0] / (WATCHED_UPDATES * update):.2%}" if spent[0] else "",
)
print_table("Transformer", ("Backend", "ms per update", "Times as fast", "Times fewer bytes", "Share of watch"), [row])

"""A 10M-parameter transformer on 2 ranks with accumulation 4, against a hand-written loop on the same backend."""

import copy
import statistics
import tempfile

import torch
from torch import nn

from benchmarks.loops import accelerate_pass
from benchmarks.models import Transformer, token_loader
from benchmarks.timing import clock, interleave, milliseconds, print_table, ratio, timed
from disttrain import Events, create_accelerator, create_supervised_trainer
from disttrain.handlers import TensorboardLogger

STEPS, CLIP, UPDATES, WATCHED_UPDATES = 4, 1.0, 2, 250
loss_fn, loader = nn.CrossEntropyLoss(), token_loader(2 * STEPS * UPDATES)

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

seconds = interleave(
    {
        "ours": timed(lambda: trainer.run(loader)),
        "hand": timed(lambda: accelerate_pass(accelerator, by_hand, optimizer, loss_fn, prepared, CLIP)),
    },
    rounds=9,
)
update = statistics.median(seconds["ours"]) / UPDATES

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
    trainer.run([(tokens, tokens)] * 2 * WATCHED_UPDATES)

row = (
    trainer.backend.name,
    milliseconds([update]),
    ratio(seconds["ours"], seconds["hand"]),
    f"{spent[0] / (WATCHED_UPDATES * update):.2%}",
)
print_table("Transformer", ("Backend", "ms per update", "Against the hand-written loop", "Share of watch"), [row])

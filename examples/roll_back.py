"""Train on digits of which one stretch was stored in the wrong unit, with and without RollBack:

python examples/roll_back.py --plain
python examples/roll_back.py
"""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint, RollBack, TensorboardLogger
from disttrain.metrics import Accuracy


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default=time.strftime("runs/roll-back-%Y%m%d-%H%M%S"), help="the run folder")
    parser.add_argument("--plain", action="store_true", help="leave RollBack out")
    parser.add_argument("--clean", action="store_true", help="leave the bad stretch out")
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, order = pixels.float() / 16, torch.randperm(len(labels))
    held_out, stream = order[:360], order[360:][torch.randint(len(labels) - 360, (300 * 64,))]
    x, y = pixels[stream], labels[stream]
    if not arguments.clean:
        x[150 * 64 : 162 * 64] *= 255  # Updates 151 to 162.

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=64)
    checkpoint = Checkpoint(f"{arguments.out}/checkpoints")
    checkpoint.attach(trainer, Events.ITERATION_COMPLETED(every=50) | Events.COMPLETED)
    if not arguments.plain:
        RollBack(checkpoint).attach(trainer)

    with TensorboardLogger(arguments.out) as logger:
        logger.watch(trainer, norms_every=5, histograms_every=None)
        trainer.run(DataLoader(TensorDataset(x, y), batch_size=16))

    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    state = evaluator.run(DataLoader(TensorDataset(pixels[held_out], labels[held_out]), batch_size=90))
    trainer.accelerator.print(f"Held-out accuracy: {state.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()

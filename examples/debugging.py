"""A digit classifier with three faults for `disttrain report` to find. docs/debugging.md walks through them.

python examples/debugging.py --run-dir runs/broken && disttrain report runs/broken
python examples/debugging.py --run-dir runs/fixed --fixed && disttrain report runs/fixed
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain import create_supervised_trainer
from disttrain.handlers import TensorboardLogger, Validation
from disttrain.metrics import Accuracy

TRAINING_SAMPLES = 1500


class BrokenNet(nn.Module):
    def __init__(self, width: int = 64, depth: int = 8) -> None:
        super().__init__()
        self.embed = nn.Linear(64, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = torch.sigmoid(block(x))  # Fault 1: each sigmoid shrinks the gradient at least four times.
        return self.head(x)  # Fault 2: self.norm is never called.


class FixedNet(BrokenNet):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = x + torch.relu(block(x))
        return self.head(self.norm(x))


def load_data(fixed: bool) -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32), torch.tensor(labels)
    x[700] = 0  # A blank scan, as real data has.
    brightest = x.amax(1, keepdim=True)
    x = x / (brightest.clamp(min=1) if fixed else brightest)  # Fault 3: the blank scan becomes 0 / 0.
    split = TRAINING_SAMPLES
    return TensorDataset(x[:split], y[:split]), TensorDataset(x[split:], y[split:])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run-dir", default="runs/debugging")
    parser.add_argument("--fixed", action="store_true", help="train with all three faults fixed")
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    training, held_out = load_data(arguments.fixed)
    model = FixedNet() if arguments.fixed else BrokenNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=32)

    with TensorboardLogger(arguments.run_dir) as logger:
        logger.watch(trainer, norms_every=5)
        validation = Validation(DataLoader(held_out, 128), {"accuracy": Accuracy()}, logger=logger).attach(trainer)
        trainer.run(DataLoader(training, batch_size=16, shuffle=True), max_epochs=5)
    trainer.accelerator.print(f"validation accuracy: {validation.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()

"""Train a two-convolution network on Fashion-MNIST.

accelerate launch --config_file configs/fsdp.yaml examples/fashion_mnist.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain import create_supervised_trainer
from disttrain.handlers import Validation
from disttrain.metrics import Accuracy


def read_idx(path: Path, dimensions: int) -> torch.Tensor:
    """Read the IDX file `path`, or else `path`.gz."""
    path = path if path.exists() else path.with_name(f"{path.name}.gz")
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", raw)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}. --data is the folder with the four IDX files.") from None
    values = bytearray(raw[4 + 4 * dimensions :])
    if magic != 0x800 + dimensions or not values or len(values) != math.prod(shape):
        raise SystemExit(f"{path} is not a whole IDX file of {dimensions}-dimensional bytes. Download it again.")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def read_split(folder: Path, split: str) -> TensorDataset:
    images = read_idx(folder / f"{split}-images-idx3-ubyte", 3)
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte", 1)
    return TensorDataset((images.unsqueeze(1) / 255 - 0.286) / 0.353, labels.long())


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Pooling before the activation gives the same result for a quarter of the work.
        self.features = nn.Sequential(
            nn.Conv2d(1, 24, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(),
            nn.Conv2d(24, 48, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(),
        )  # fmt: skip
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(0.25), nn.Linear(48 * 7 * 7, 96), nn.ReLU(), nn.Linear(96, 10)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images.to(memory_format=torch.channels_last)))


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="folder with the four IDX files, gzipped or not")
    parser.add_argument("--epochs", type=int, default=7)
    args = parser.parse_args(argv)
    train_loader = DataLoader(read_split(args.data, "train"), batch_size=64, shuffle=True)
    test_loader = DataLoader(read_split(args.data, "t10k"), batch_size=100)

    torch.manual_seed(0)
    model = Network()
    trainer = create_supervised_trainer(
        model,
        torch.optim.AdamW(model.parameters(), weight_decay=0.05),
        nn.CrossEntropyLoss(label_smoothing=0.1),
        global_batch_size=256,
        lr_scheduler=lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total),
    )
    validation = Validation(test_loader, {"accuracy": Accuracy()}).attach(trainer)
    trainer.run(train_loader, max_epochs=args.epochs)
    return validation.metrics["accuracy"]


if __name__ == "__main__":
    main()

"""Classify scikit-learn's handwritten digits. The same script runs on any layout:

python examples/digits.py
accelerate launch --config_file configs/fsdp.yaml examples/digits.py
"""

import argparse
import shlex
import time
from collections import OrderedDict

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from disttrain import create_supervised_trainer
from disttrain.handlers import ProgressBar, TensorboardLogger, Validation
from disttrain.metrics import Accuracy

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", default=time.strftime("runs/digits-%Y%m%d-%H%M%S"), help="the run folder")
out = parser.parse_args().out

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(labels))
train_set, validation_set = random_split(digits, [0.8, 0.2])
train_loader = DataLoader(train_set, batch_size=16, shuffle=True)
validation_loader = DataLoader(validation_set, batch_size=128)

model = nn.Sequential(
    OrderedDict(fc1=nn.Linear(64, 128), act1=nn.ReLU(), fc2=nn.Linear(128, 64), act2=nn.ReLU(), head=nn.Linear(64, 10))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
loss_fn = nn.CrossEntropyLoss()

# 64 samples per update: four batches accumulated in one process, two on each of two ranks.
trainer = create_supervised_trainer(
    model,
    optimizer,
    loss_fn,
    global_batch_size=64,
    max_grad_norm=1.0,
    lr_scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
)
ProgressBar().attach(trainer)

with TensorboardLogger(out) as logger:
    logger.watch(trainer, norms_every=10, histograms_every=20)
    validation = Validation(validation_loader, {"accuracy": Accuracy()}, logger=logger).attach(trainer)
    trainer.run(train_loader, max_epochs=10)

trainer.accelerator.print(f"Held-out accuracy: {validation.metrics['accuracy']:.1%}")
trainer.accelerator.print(f"See the curves in the Custom Scalars tab of: tensorboard --logdir {shlex.quote(out)}")

"""A user's script with every handler that logs or keeps a state. It uses released names only.

`python script.py FOLDER UPDATES` trains up to that update, and exports the weights and their average.
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer, handlers
from disttrain.checkpoint import export_weights
from disttrain.metrics import Loss, RunningAverage

POISONED_UPDATE = 2


def wave(*shape):
    """Values that do not depend on torch's generator."""
    return torch.sin(torch.arange(1.0, math.prod(shape) + 1, dtype=torch.float64) ** 2).float().view(shape)


def with_terms(y_pred, y):
    error, size = nn.functional.mse_loss(y_pred, y), y_pred.square().mean()
    return {"loss": error + 0.1 * size, "error": error}


def train(folder, updates):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    for parameter in model.parameters():
        parameter.data = wave(*parameter.shape)
    data = TensorDataset(wave(30, 3), wave(30, 1) + 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    trainer = create_supervised_trainer(
        model,
        optimizer,
        with_terms,
        global_batch_size=8,
        max_grad_norm=1.0,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        seed=3,
    )
    evaluator = create_supervised_evaluator(model, metrics={"loss": Loss(nn.MSELoss())})
    RunningAverage().attach(trainer, "smooth")
    handlers.EMAHandler(model, 0.25).attach(trainer)
    handlers.SpikeGuard().attach(trainer)
    handlers.EarlyStopping(9, lambda engine: -engine.state.metrics["loss"], trainer).attach(evaluator)

    @trainer.on(Events.LOSS_COMPUTED(once=POISONED_UPDATE))
    def poison():
        trainer.state.micro_batch.loss = trainer.state.micro_batch.loss * math.nan

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        evaluator.run(DataLoader(data, batch_size=2))

    with handlers.TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=1, histograms_every=100)
        logger.attach(trainer, handlers.ActivationStatsHandler(model), Events.ITERATION_COMPLETED(every=3))
        logger.attach(trainer, handlers.NoiseScaleHandler(), Events.ITERATION_COMPLETED)
        logger.attach(trainer, handlers.GradsScalarHandler(model, torch.mean, "more"), Events.EPOCH_COMPLETED)
        logger.attach(trainer, handlers.WeightsScalarHandler(model, norm_type="inf"), Events.EPOCH_COMPLETED)
        logger.attach_opt_params_handler(trainer, Events.EPOCH_COMPLETED, optimizer, "weight_decay")
        logger.attach_output_handler(trainer, Events.EPOCH_COMPLETED, tag="train", metric_names="all")
        logger.attach_output_handler(evaluator, Events.COMPLETED, tag="validation", metric_names="all")
        handlers.Checkpoint(folder / "checkpoints", keep_last=1).attach(trainer, Events.ITERATION_COMPLETED(every=3))
        trainer.run(DataLoader(data, batch_size=2, shuffle=True), max_iters=updates)
    export_weights(trainer, folder / "weights.safetensors")
    export_weights(trainer, folder / "average.safetensors", ema=True)
    return trainer


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]))

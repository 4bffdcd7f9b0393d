"""One pass of each trainer over a loader, as its own documentation sets it up.

Each takes `(model, loss_fn, loader, lr, accumulation, clip)`, trains with SGD, and returns the seconds
from the first batch to the last. Ours also counts the creation of its trainer.
"""

import logging
import tempfile
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.timing import DEVICE, clock, timed
from disttrain import create_accelerator, create_supervised_trainer


def bare(model: nn.Module, loss_fn: Any, loader: DataLoader, lr: float, accumulation: int, clip: float | None) -> float:
    assert accumulation == 1 and clip
    optimizer, began = torch.optim.SGD(model.to(DEVICE).parameters(), lr), clock()
    for x, y in loader:
        optimizer.zero_grad()
        loss_fn(model(x.to(DEVICE)), y.to(DEVICE)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return clock() - began


def ours(model: nn.Module, loss_fn: Any, loader: DataLoader, lr: float, accumulation: int, clip: float | None) -> float:
    optimizer, began = torch.optim.SGD(model.parameters(), lr), clock()
    trainer = create_supervised_trainer(
        model, optimizer, loss_fn, gradient_accumulation_steps=accumulation, max_grad_norm=clip
    )
    trainer.run(loader)
    return clock() - began


def accelerate_pass(
    accelerator: Any, model: Any, optimizer: Any, loss_fn: Any, loader: Any, clip: float | None
) -> None:
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_fn(model(x), y))
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()


def accelerate(
    model: nn.Module, loss_fn: Any, loader: DataLoader, lr: float, accumulation: int, clip: float | None
) -> float:
    accelerator = create_accelerator(gradient_accumulation_steps=accumulation)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr), loader)
    return timed(lambda: accelerate_pass(accelerator, model, optimizer, loss_fn, loader, clip))()


def ignite(
    model: nn.Module, loss_fn: Any, loader: DataLoader, lr: float, accumulation: int, clip: float | None
) -> float:
    import ignite.distributed as idist
    from ignite.engine import create_supervised_trainer as ignite_trainer

    logging.disable(logging.WARNING)
    model = idist.auto_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    if clip:  # Ignite's trainer has no argument for it.
        optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(model.parameters(), clip), None][1])
    if idist.get_world_size() > 1:
        loader = idist.auto_dataloader(
            loader.dataset, batch_size=loader.batch_size * idist.get_world_size(), shuffle=False
        )
    trainer = ignite_trainer(model, optimizer, loss_fn, device=idist.device(), gradient_accumulation_steps=accumulation)
    return timed(lambda: trainer.run(loader))()


def lightning(
    model: nn.Module, loss_fn: Any, loader: DataLoader, lr: float, accumulation: int, clip: float | None
) -> float:
    import lightning

    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    moments = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return loss_fn(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr)

        def on_train_epoch_start(self) -> None:
            moments.append(clock())

        on_train_epoch_end = on_train_epoch_start

    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    if ranks > 1:  # The sampler that Lightning would add shuffles.
        loader = DataLoader(
            loader.dataset, loader.batch_size, sampler=DistributedSampler(loader.dataset, shuffle=False)
        )
    lightning.Trainer(
        accelerator=DEVICE.type, devices=ranks, strategy="ddp" if ranks > 1 else "auto", max_epochs=1,
        accumulate_grad_batches=accumulation, gradient_clip_val=clip, barebones=True,
    ).fit(Module(), loader)  # fmt: skip
    return moments[1] - moments[0]


def transformers(
    model: nn.Module, loss_fn: Any, loader: DataLoader, lr: float, accumulation: int, clip: float | None
) -> float:
    import transformers

    moments = []

    class Module(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Any, labels: Any) -> Any:
            return {"loss": loss_fn(self.model(x), labels)}

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            moments.append(clock())

        on_epoch_end = on_epoch_begin

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=1, per_device_train_batch_size=loader.batch_size, learning_rate=lr, optim="sgd",
            lr_scheduler_type="constant", gradient_accumulation_steps=accumulation, max_grad_norm=clip or 0,
            train_sampling_strategy="sequential", save_strategy="no", logging_strategy="no", report_to=[],
            disable_tqdm=True, use_cpu=DEVICE.type == "cpu", remove_unused_columns=False,
        )  # fmt: skip
        transformers.Trainer(
            Module(), arguments, train_dataset=loader.dataset, callbacks=[Clock()],
            data_collator=lambda samples: dict(zip(("x", "labels"), loader.collate_fn(samples), strict=True)),
        ).train()  # fmt: skip
    return moments[1] - moments[0]


# Transformers comes last: it resets Accelerate's state.
TRAINERS = {
    "disttrain": ours,
    "Accelerate loop": accelerate,
    "Ignite": ignite,
    "Lightning": lightning,
    "Transformers": transformers,
}

"""The script as a user of disttrain would write it, and what one rank sees of it."""

import traceback
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.data import DataLoader

import disttrain
from disttrain import DisttrainError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint, EMAHandler, TensorboardLogger
from disttrain.metrics import Loss
from tests.generated.handlers import EVALUATED_UPDATE
from tests.generated.models import TEACHERS_MOMENTUM
from tests.generated.samples import ids_in
from tests.generated.script import EPOCHS, VALIDATION_IDS
from tests.generated.sources import Growth, Items


@dataclass
class Update:
    # From 0, over all calls of `run`.
    epoch: int
    # Of the samples that this rank's model saw.
    ids: list
    # The same, by micro-batch.
    batches: list
    samples: int
    loss: float
    skipped: bool


@dataclass
class Seen:
    updates: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    evaluation: float | None = None
    # How often a loss with state was called.
    loss_calls: int = 0
    # The text of disttrain's error. A warning excuses nothing.
    stop: list = field(default_factory=list)
    # The traceback of any other error.
    crash: str | None = None


def train(script, rank, folder):
    seen = Seen()
    with warnings.catch_warnings(action="ignore"):
        try:
            _Training(script, rank, folder, seen).run()
        except DisttrainError as error:
            seen.stop.append(f"{type(error).__name__}: {error}")
        except Exception:
            seen.crash = traceback.format_exc()
    return seen


class _Training:
    def __init__(self, script, rank, folder, seen):
        self.script, self.folder, self.seen = script, folder, seen
        self.batch, self.items = script.kind("batch"), Items(script)
        self.data = script.kind("source").make(script, self.items, rank)
        # The epochs of earlier calls of `run` in a loop, each of which counts from 1 again.
        self.epochs_before = 0
        self.ids, self.losses = [], []
        self.closing = ExitStack()

    def run(self):
        script = self.script
        with self.closing:
            trainer = self.build()
            if script.kind("handler").when == "before_run":
                script.kind("handler").edit(trainer.model, trainer.optimizer)
            if script.run == "loop":
                for epoch in range(EPOCHS):
                    self.epochs_before = epoch
                    trainer.run(self.data)
            else:
                if script.run != "once":
                    trainer.run(self.data, max_epochs=EPOCHS, max_iters=script.stop_after)
                if script.run == "loaded":
                    trainer.load_state_dict(trainer.state_dict())
                if script.run == "resumed":
                    self.closing.close()
                    trainer = self.build(seed=1)
                trainer.run(self.data, max_epochs=EPOCHS)
        self.seen.weights = {name: trainer.weights.full(name).cpu() for name in trainer.weights.names()}
        self.seen.loss_calls = sum(getattr(loss, "calls", 0) for loss in self.losses)

    def build(self, seed=0):
        script = self.script
        model = script.build_model(self.batch.read, seed)
        loss = script.kind("loss").make(torch.float32)
        self.losses.append(loss)
        optimizer, scheduler = script.kind("optimizer").build(model, loss, script.lr)
        loss_fn = self.wrapped(loss, model) if script.wraps_loss else loss
        if script.kind("optimizer").per == "epoch":
            scheduler = disttrain.per_epoch(scheduler)
        elif script.kind("optimizer").per == "plateau":
            scheduler = disttrain.on_plateau(scheduler, lambda _: 1.0, Events.STEP_COMPLETED)
        trainer = create_supervised_trainer(
            model,
            optimizer,
            disttrain.global_loss(loss_fn) if script.kind("loss").is_global else loss_fn,
            sync_batchnorm=model.sync_batchnorm,
            count_fn=self.count_fn(),
            lr_scheduler=scheduler,
            max_grad_norm=script.kind("optimizer").max_grad_norm,
            seed=script.seed,
            **self.window(),
            **self.adapter(model),
        )
        trainer.add_event_handler(Events.FORWARD_COMPLETED, self.note_ids)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.note_update)
        if event := script.kind("source").grows_at:
            trainer.add_event_handler(Events[event], self.grow, event == "EPOCH_COMPLETED")
        self.attach_handler(trainer, model, optimizer)
        if model.has_teacher:
            model.teachers = [EMAHandler(model, TEACHERS_MOMENTUM).attach(trainer, "teacher").teacher()]
        if script.run == "resumed":
            checkpoint = Checkpoint(self.folder / "checkpoints", to_save={"growth": Growth(self.items)})
            checkpoint.attach(trainer, Events.ITERATION_COMPLETED(once=script.stop_after))
        return trainer

    def target(self, y):
        return self.batch.read_target(y) if self.batch.read_target else y

    def wrapped(self, loss, model):
        def loss_fn(y_pred, y):
            result = loss(y_pred, self.target(y))
            if not model.has_penalty:
                return result
            if isinstance(result, dict):
                return result | {"loss": result["loss"] + model.penalty}
            return result + model.penalty

        return loss_fn

    def count_fn(self):
        loss = self.script.kind("loss")
        if loss.count and loss.states_count:
            return lambda y: loss.count(self.target(y))
        return None

    def window(self):
        script = self.script
        if script.states_global_batch and script.kind("source").has_batch_size and script.collate == "plain":
            return {"global_batch_size": script.batches_per_window * script.batch_size}
        return {"gradient_accumulation_steps": script.accumulation}

    def adapter(self, model):
        """The arguments that the trainer and the evaluator share."""
        split, read = self.batch.split, self.batch.read
        arguments = {"model_fn": model.model_fn, "model_transform": model.model_transform}
        if split:
            arguments["prepare_batch"] = lambda batch, device, non_blocking: split(batch)
        if self.batch.hides_size and self.script.states_size:
            arguments["size_fn"] = lambda batch: len(read((split(batch) if split else batch)[0]))
        return arguments

    def attach_handler(self, trainer, model, optimizer):
        handler = self.script.kind("handler")
        if handler.by_trainer:
            trainer.add_event_handler(Events[handler.when], handler.by_trainer)
        elif handler.when not in (None, "before_run"):
            trainer.add_event_handler(Events[handler.when], lambda: handler.edit(model, optimizer))
        if handler.evaluates:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self.evaluate, model, handler.evaluates)
        if handler.calls == "set_data":
            trainer.add_event_handler(Events.EPOCH_STARTED | Events.STARTED, self.set_data)
        if handler.calls == "terminate_epoch":
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self.terminate_epoch)
        if handler.attaches == "ema":
            EMAHandler(model).attach(trainer)
        if handler.attaches == "logger":
            logger = self.closing.enter_context(TensorboardLogger(self.folder / "logs"))
            logger.watch(trainer, norms_every=1, histograms_every=2)

    def set_data(self, trainer):
        if trainer.last_event_name is Events.EPOCH_STARTED or self.script.run in ("loaded", "resumed"):
            trainer.set_data(self.data)

    def terminate_epoch(self, trainer):
        if len(self.seen.updates) == EVALUATED_UPDATE and trainer.accelerator.is_last_process:
            trainer.terminate_epoch()

    def evaluate(self, trainer, model, which):
        if len(self.seen.updates) != EVALUATED_UPDATE:
            return
        data = self.data
        if which == "validation":
            data = DataLoader([self.script.item(id) for id in VALIDATION_IDS], 3, collate_fn=self.script.collate_fn)
        evaluator = create_supervised_evaluator(
            model,
            {"mean square": Loss(nn.MSELoss())},
            output_transform=lambda x, y, y_pred: (y_pred, torch.zeros_like(y_pred)),
            **self.adapter(model),
        )
        self.seen.evaluation = evaluator.run(data).metrics["mean square"]

    def epoch(self, trainer):
        return self.epochs_before + trainer.state.epoch - 1

    def grow(self, trainer, for_the_next_epoch):
        self.items.size = self.script.samples_in(self.epoch(trainer) + for_the_next_epoch)

    def note_ids(self, trainer):
        # A window that has to run again fires its events again.
        if not trainer.step.is_repeating:
            self.ids.append(list(ids_in(self.batch.read(trainer.state.micro_batch.x))))

    def note_update(self, trainer):
        state = trainer.state
        ids = [id for batch in self.ids for id in batch]
        self.seen.updates.append(
            Update(self.epoch(trainer), ids, self.ids, state.samples, state.loss, bool(state.skip_reason))
        )
        self.ids = []

"""The two functions that users start from."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from disttrain import backends
from disttrain.backends.optimizer_plan import as_list
from disttrain.checks import attach_checks, attach_evaluator_checks
from disttrain.errors import ConfigurationError, require_count, require_flag
from disttrain.guards import SkipGuard
from disttrain.loading import InitialWeights
from disttrain.losses.chunked import has_chunked_loss
from disttrain.losses.counting import TargetCounter
from disttrain.losses.global_loss import GlobalLoss
from disttrain.losses.model_loss import model_loss
from disttrain.metrics import as_metric
from disttrain.models.loss_parameters import move_loss
from disttrain.optim.schedules import Schedules
from disttrain.runtime import devices, private_names, verifying
from disttrain.runtime.checks import Checks
from disttrain.shards.norms import parse_norm_type
from disttrain.supervised import memory_advice
from disttrain.supervised.batch_adapter import BatchAdapter
from disttrain.supervised.evaluator import EvaluationStep, Evaluator
from disttrain.supervised.objective import ModelLossCounter, Objective, WholeBatchCounter
from disttrain.supervised.options import Options
from disttrain.supervised.step import TrainingStep
from disttrain.supervised.trainer import Trainer

_IGNITE_ARGUMENTS = {
    "device": "The Accelerate config file chooses the device; read it from trainer.accelerator.device.",
    "amp_mode": "Use `accelerate launch --mixed_precision bf16` or `fp16`.",
    "scaler": "`accelerate launch --mixed_precision fp16` builds the scaler; GradScalerKwargs tunes it.",
    "non_blocking": "Copies to the device never block; leave it out.",
    "deterministic": "Every run is seeded by position; choose the seed with seed=.",
}


@private_names.explained()
def create_supervised_trainer(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    loss_fn: Callable[[Any, Any], Any] | None = None,
    *,
    gradient_accumulation_steps: int | None = None,
    global_batch_size: int | None = None,
    max_grad_norm: float | None = None,
    norm_type: float | str = 2.0,
    max_grad_value: float | None = None,
    lr_scheduler: Any = None,
    count_fn: Callable[[Any], Any] | None = None,
    on_nonfinite: Literal["skip", "raise"] = "skip",
    max_consecutive_skips: int = 10,
    sync_each_batch: bool | Literal["never"] = False,
    seed: int | None = None,
    prepare_batch: Callable[..., Any] | None = None,
    model_fn: Callable[[Any, Any], Any] | None = None,
    model_transform: Callable[[Any], Any] | None = None,
    output_transform: Callable[..., Any] | None = None,
    accelerator: Accelerator | None = None,
    skip_checks: str | Collection[str] = (),
    size_fn: Callable[[Any], int] | None = None,
    drop_last_window: bool = False,
    weights: str | os.PathLike[str] | None = None,
    skip_weights: str | Collection[str] = (),
    sync_batchnorm: bool = False,
    master_weights: bool = True,
    record_batches: bool = False,
    **unknown: Any,
) -> Trainer:
    """Distribute a plain model and optimizer as the launcher's config says, and return their trainer.

    Start the script with `python` for one process, or with `accelerate launch --config_file ...` for DDP, FSDP or
    DeepSpeed; `disttrain init` writes such files. Give `trainer.run` a plain DataLoader, the same on every rank: the
    trainer deals its batches out and moves them to the device. A batch is a pair `(x, y)`, or a dict for
    `model(**batch)`, whose "labels" are `y`. One iteration is one update, and equals that of one process on one large
    batch.

    Args:
        model: Any `nn.Module`, not wrapped or prepared. Build the same one on every rank.
        optimizer: A plain torch optimizer over the parameters of the model and of a loss module, or a list of
            several that share none.
        loss_fn: `(y_pred, y) ->` a number, or a dict of named terms whose total is their "loss" or else their sum.
            Default: the `loss` that the model returns.
        gradient_accumulation_steps: Batches per rank and update. Default: the launcher's value, else 1.
        global_batch_size: Samples per update, instead of the above; the same on any layout.
        max_grad_norm: Clip the total gradient norm to this.
        norm_type: The order of that norm, and of `state.grad_norm`: any p above 0, or "inf".
        max_grad_value: Clip each gradient element to this size, after any clipping by norm.
        lr_scheduler: A scheduler, or `(optimizer, total_updates) -> scheduler`. Steps per applied update, unless
            it is wrapped in `per_epoch` or `on_plateau`. Or a list of these.
        count_fn: `y ->` the number of items that the loss averaged over, or a dict of that for each term. Needed only
            where an error or the log asks for it.
        on_nonfinite: Whether a NaN or infinite loss or gradient skips the update or raises.
        max_consecutive_skips: This many skipped updates in a row raise.
        sync_each_batch: Put memory first: reduce gradients after every micro-batch, and keep no gathered weights.
            False spends spare memory on less traffic, and "never" reduces once per update even without it.
        seed: Decides the data order, augmentation, dropout and the values of empty weights. Default: rank 0's
            `torch.initial_seed()`.
        prepare_batch: `(batch, device, non_blocking) -> (x, y)` or a dict. Runs on the host.
        model_fn: `(model, x) -> output`.
        model_transform: `output -> y_pred`.
        output_transform: `(x, y, y_pred, loss) ->` what metrics see and `state.output` holds.
        accelerator: Your own, from `create_accelerator`.
        skip_checks: The names of checks to switch off, as their messages give them, or "all".
        size_fn: `batch ->` its number of samples, for batches that do not show it.
        drop_last_window: Leave out an epoch's last update if it has fewer samples than the others.
        weights: Load these straight into the shards: a safetensors file, a Hugging Face folder or name, or a
            checkpoint. With a model from `empty_weights`, no rank holds all of them.
        skip_weights: Modules or tensors, of the model or of `weights`, that are not to be loaded.
        sync_batchnorm: BatchNorm takes its statistics over all ranks' batches. That is exact without accumulation.
        master_weights: Trainable weights that are stored in 16 bits become float32, and the model computes in its
            stored type. False saves that memory, and lets rounding swallow small steps.
        record_batches: Write the batch that caused a skipped update beside its incident record.
        unknown: Refused. For Ignite's arguments, such as `device`, the error names what to use instead.

    Example:
        from disttrain import Events, create_supervised_trainer

        optimizer = torch.optim.AdamW(model.parameters())
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), global_batch_size=64)

        @trainer.on(Events.ITERATION_COMPLETED(every=10))
        def report(engine):
            engine.accelerator.print(engine.state.iteration, engine.state.loss)

        trainer.run(train_loader, max_epochs=3)
        weights = trainer.full_state_dict()
    """
    _refuse_unknown(unknown)
    options = Options(
        gradient_accumulation_steps=gradient_accumulation_steps,
        global_batch_size=global_batch_size,
        max_grad_norm=max_grad_norm,
        norm_type=parse_norm_type(norm_type),
        max_grad_value=max_grad_value,
        on_nonfinite=on_nonfinite,
        max_consecutive_skips=max_consecutive_skips,
        sync_each_batch=sync_each_batch,
        drop_last_window=drop_last_window,
        sync_batchnorm=sync_batchnorm,
        record_batches=record_batches,
    )
    adapter = BatchAdapter(prepare_batch, model_fn, model_transform, size_fn, needs_target=loss_fn is not None)
    if seed is not None:
        require_count("seed", seed, 0)
    master_weights = require_flag("master_weights", master_weights)
    checks = Checks(skip_checks)
    if loss_fn is None:
        objective = Objective(adapter, model_loss, ModelLossCounter(model, count_fn))
        objective.counter.knows_the_loss = count_fn is None and adapter.gives_chunked_loss(model)
    elif has_chunked_loss(model) and model_fn is prepare_batch is None:
        raise ConfigurationError("With chunked_loss the model returns no logits for a loss_fn. Leave one of them out.")
    elif isinstance(loss_fn, GlobalLoss):
        objective = Objective(adapter, loss_fn.function, WholeBatchCounter(loss_fn.function, count_fn))
    else:
        objective = Objective(adapter, loss_fn, TargetCounter(loss_fn, count_fn))
    optimizers = as_list(optimizer)
    schedule = Schedules(lr_scheduler, optimizers, checks)
    accelerator = backends.join(accelerator)
    options.merge(backends.settings_of(accelerator))
    if isinstance(objective.loss_fn, nn.Module) and isinstance(model, nn.Module):
        # The loss is moved first, since FSDP replaces the model's parameters, and the loss may hold some.
        move_loss(objective.loss_fn, model, accelerator.device)
    initial = InitialWeights(model, weights, skip_weights, seed)

    def begin() -> None:
        initial.release()
        if verifying.observer is not None:
            verifying.observer.prepare(model, loss_fn)

    with devices.explaining_out_of_memory(lambda: memory_advice.FOR_CREATING, "the creation of the trainer"):
        prepared = backends.prepare(accelerator, model, optimizers, objective.loss_fn, begin, master_weights, checks)
        initial.fill(prepared.backend)
    step = TrainingStep(
        optimizers=prepared,
        objective=objective,
        schedule=schedule,
        options=options,
        checks=checks,
        output_transform=output_transform,
    )
    trainer = Trainer(step, accelerator, seed, optimizer, objective.loss_fn if loss_fn is None else loss_fn)
    attach_checks(trainer)
    SkipGuard(trainer)
    if verifying.observer is not None:
        verifying.observer.attach(trainer)
    return trainer


@private_names.explained()
def create_supervised_evaluator(
    model: nn.Module,
    metrics: Mapping[str, Any] | None = None,
    *,
    prepare_batch: Callable[..., Any] | None = None,
    model_fn: Callable[[Any, Any], Any] | None = None,
    model_transform: Callable[[Any], Any] | None = None,
    output_transform: Callable[..., Any] | None = None,
    accelerator: Accelerator | None = None,
    seed: int = 0,
    size_fn: Callable[[Any], int] | None = None,
    skip_checks: str | Collection[str] = (),
    **unknown: Any,
) -> Evaluator:
    """Return an engine that counts each sample once, and may run at any point of training. All ranks run it.

    Args:
        model: The trainer's model, a part of it, or any other.
        metrics: By name, disttrain's, torchmetrics' or Ignite's.
        prepare_batch, model_fn, model_transform, accelerator, size_fn, skip_checks, unknown: As for the trainer.
        output_transform: `(x, y, y_pred) ->` what metrics see. Default: `(y_pred, y)`.
        seed: Every run draws the same order and random numbers from it.

    Example:
        evaluator = create_supervised_evaluator(model, metrics={"accuracy": Accuracy()})
        accuracy = evaluator.run(validation_loader).metrics["accuracy"]
    """
    _refuse_unknown(unknown)
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
    adapter = BatchAdapter(prepare_batch, model_fn, model_transform, size_fn)
    step = EvaluationStep(model, adapter, output_transform, Checks(skip_checks))
    if accelerator is None and (prepared := backends.backend_of(model)) is not None:
        accelerator = prepared.accelerator
    evaluator = Evaluator(step, seed=seed, accelerator=accelerator)
    attach_evaluator_checks(evaluator)
    for name, metric in (metrics or {}).items():
        as_metric(metric).attach(evaluator, name)
    return evaluator


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    for name in arguments:
        if name in _IGNITE_ARGUMENTS:
            raise ConfigurationError(f"disttrain does not take Ignite's argument {name!r}. {_IGNITE_ARGUMENTS[name]}")
        raise TypeError(f"unexpected keyword argument {name!r}")

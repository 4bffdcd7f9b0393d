"""The script in plain PyTorch: one process, and one large batch per update. Nothing here comes from disttrain."""

import copy
import math
from dataclasses import dataclass, field

import torch
from torch import nn

from tests.generated.handlers import EVALUATED_UPDATE
from tests.generated.models import TEACHERS_MOMENTUM
from tests.generated.samples import sample
from tests.reference import copies_of, named_parameters, plain_updates


@dataclass
class Expected:
    start: dict
    weights: dict = field(default_factory=dict)
    # Per update; None for one without targets, which is skipped.
    losses: list = field(default_factory=list)
    evaluation: float | None = None


def train(script, epochs, evaluated_ids, dtype=torch.float64, batches=None):
    """`epochs` holds, for each epoch, the sample ids of each update. With `batches`, the model sees them in those."""
    model = script.build_model(read=lambda rows: rows).to(dtype)
    loss_fn = script.kind("loss").make(dtype)
    optimizer, scheduler = script.kind("optimizer").build(model, loss_fn, script.lr)
    handler, per = script.kind("handler"), scheduler and script.kind("optimizer").per
    # torch's SyncBatchNorm would look for the other ranks.
    if isinstance(getattr(model, "norm", None), nn.SyncBatchNorm):
        model.norm.__class__ = nn.BatchNorm1d

    def fire(when):
        if handler.when == when:
            handler.edit(model, optimizer)

    def loss_of(ids):
        fire("ITERATION_STARTED")
        if model.has_teacher and not any(expected.losses):
            model.teachers = []
            model.teachers = [copy.deepcopy(model).requires_grad_(False)]
        return _loss(script, model, loss_fn, batches[len(expected.losses)] if batches else [ids], dtype)

    named, limit = named_parameters(model, loss_fn), script.kind("optimizer").max_grad_norm
    expected = Expected(copies_of(named))
    fire("before_run")
    for windows in epochs:
        for update in plain_updates(
            named, [optimizer], loss_of, windows, limit, before_clipping=lambda: fire("GRADIENTS_COMPUTED")
        ):
            expected.losses.append(None if math.isnan(update.loss) else update.loss)
            if expected.losses[-1] is not None:
                if per == "update":
                    scheduler.step()
                fire("STEP_COMPLETED")
                if per == "plateau":
                    scheduler.step(1.0)
                if model.has_teacher:
                    for average, weight in zip(model.teachers[0].parameters(), model.parameters(), strict=True):
                        average.lerp_(weight.detach(), TEACHERS_MOMENTUM)
            if handler.evaluates and len(expected.losses) == EVALUATED_UPDATE:
                expected.evaluation = _mean_square_output(script, model, evaluated_ids, dtype)
        fire("EPOCH_COMPLETED")
        if per == "epoch":
            scheduler.step()
    expected.weights = copies_of(named)
    return expected


def _predict(script, model, ids, dtype):
    rows = torch.stack([sample(script.seed, id).rows for id in ids]).to(dtype)
    output = model.model_fn(model, rows) if model.model_fn else model(rows)
    return model.model_transform(output) if model.model_transform else output


def _loss(script, model, loss_fn, batches, dtype):
    y = torch.stack([script.kind("loss").task.target(sample(script.seed, id)) for ids in batches for id in ids])
    outputs = [_predict(script, model, ids, dtype) for ids in batches]
    loss = loss_fn(torch.cat(outputs) if outputs[1:] else outputs[0], y.to(dtype) if y.is_floating_point() else y)
    if isinstance(loss, dict):
        loss = loss["loss"] if "loss" in loss else sum(term for term in loss.values() if not term.isnan())
    return loss + model.penalty if model.has_penalty else loss


@torch.no_grad()
def _mean_square_output(script, model, ids, dtype):
    modes = {module: module.training for module in model.modules()}
    result = _predict(script, model.eval(), ids, dtype).square().mean().item()
    for module, training in modes.items():
        module.training = training
    return result

"""Collects a run's settings by name, so that two runs can be compared. It uses no collective."""

import math
import sys
from typing import Any

import accelerate
import torch

from disttrain.logs import tags
from disttrain.runtime import comm
from disttrain.supervised import Trainer
from disttrain.wording import is_keyword

# These options are logged with the values that they came to, under other names.
_BATCHING_OPTIONS = ("gradient_accumulation_steps", "global_batch_size", "batch_size")


def settings_of(trainer: Trainer) -> dict[str, Any]:
    backend, iterator, state = trainer.backend, trainer.iterator, trainer.state
    source, info, ranks = iterator.source, backend.info, comm.world.size
    loader, sampler = iterator.loader, getattr(iterator.loader, "sampler", None)
    settings = {
        "seed": state.seed,
        "global_batch_size": source.batch_size and source.batch_size * iterator.batches_per_rank * ranks,
        "precision": backend.precision,
        "max_epochs": state.max_epochs,
        "max_iters": state.max_iters,
        "data.class": type(loader if source.dataset is None else source.dataset).__name__,
        "data.samples": source.sample_count(),
        "data.sampler": None if sampler is None else type(sampler).__name__,
        "loss": getattr(trainer.loss_fn, "__name__", type(trainer.loss_fn).__name__),
        "model": info.classes[""].__name__,
        "model.parameters": sum(map(math.prod, info.shapes.values())),
        f"{tags.LAYOUT}backend": backend.name,
        f"{tags.LAYOUT}ranks": ranks,
        f"{tags.LAYOUT}accumulation": iterator.batches_per_rank,
        f"{tags.LAYOUT}batch_size": source.batch_size,
        f"{tags.LAYOUT}balanced": source.regroups,
        f"{tags.LAYOUT}workers": getattr(loader, "num_workers", None),
        f"{tags.LAYOUT}device": backend.placement,
        # The package imports this module, so this module cannot import the package.
        "version.disttrain": sys.modules["disttrain"].__version__,
        "version.torch": str(torch.__version__),
        "version.accelerate": accelerate.__version__,
    }
    settings |= _simple_values({k: v for k, v in vars(trainer.options).items() if k not in _BATCHING_OPTIONS}, "")
    settings |= _simple_values(getattr(trainer.loss_fn, "__dict__", {}), "loss.")
    settings |= _optimizer_settings(trainer)
    for path, module in info.modules.items():
        added = info.backend_attributes.get(path, ())
        own = {name: value for name, value in vars(module).items() if name not in added}
        settings |= {f"{tags.MODULES}{path}": info.classes[path].__name__} if path else {}
        settings |= _simple_values(own, f"{tags.MODULES}{path}." if path else "model.")
    frozen = sum(math.prod(info.shapes[name]) for name, p in backend.parameters.items() if not p.requires_grad)
    return settings | {"model.frozen_parameters": frozen}


def _optimizer_settings(trainer: Trainer) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for index, optimizer in enumerate(trainer.step.optimizers.plain):
        name = f"optimizer_{index + 1}" if index else "optimizer"
        settings[name] = type(optimizer).__name__
        for number, group in enumerate(optimizer.param_groups):
            # A schedule has moved the rate, by as much as the run has come before a resume.
            first = {key: value for key, value in group.items() if key != "lr" or "initial_lr" not in group}
            settings |= _simple_values(first, f"{name}.{tags.group(number)}.")
    schedulers = trainer.lr_scheduler if isinstance(trainer.lr_scheduler, list) else [trainer.lr_scheduler]
    for index, scheduler in enumerate(schedulers):
        name = f"lr_scheduler_{index + 1}" if index else "lr_scheduler"
        settings[name] = None if scheduler is None else type(scheduler).__name__
        own = getattr(scheduler, "__dict__", {})
        settings |= _simple_values({key: value for key, value in own.items() if key != "last_epoch"}, f"{name}.")
    return settings


def _simple_values(values: dict[Any, Any], prefix: str) -> dict[str, Any]:
    """Keep the public numbers and known keywords. Any other string may be a secret."""
    found = {}
    for name, value in values.items():
        if isinstance(name, str) and not name.startswith("_") and name != "training":
            if type(value) in (tuple, list) and 0 < len(value) <= 8 and all(type(v) in (int, float) for v in value):
                found[prefix + name] = str(tuple(value))
            elif type(value) in (bool, int, float, type(None)) or (type(value) is str and is_keyword(value)):
                found[prefix + name] = value
    return found

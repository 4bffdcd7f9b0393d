"""Handlers to attach to a trainer."""

import importlib
from typing import Any

_MODULES = {
    "checkpoint": ["Checkpoint"],
    "early_stopping": ["EarlyStopping"],
    "ema": ["EMAHandler"],
    "time_limit": ["TimeLimit"],
    "tensorboard": ["TensorboardLogger"],
    "progress": ["ProgressBar"],
    "tensors": ["GradsHistHandler", "GradsScalarHandler", "WeightsHistHandler", "WeightsScalarHandler"],
    "outputs": ["OptimizerParamsHandler", "OutputHandler"],
    "update_ratio": ["UpdateRatioHandler"],
    "activations": ["ActivationStatsHandler"],
    "noise_scale": ["NoiseScaleHandler"],
    "spike_guard": ["SpikeGuard"],
    "profiler": ["Profiler"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"disttrain.handlers.{module}"), name)
    raise AttributeError(name)

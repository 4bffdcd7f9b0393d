"""Handlers to attach to a trainer."""

from disttrain.handlers.activations import ActivationStatsHandler
from disttrain.handlers.checkpoint import Checkpoint
from disttrain.handlers.early_stopping import EarlyStopping
from disttrain.handlers.ema import EMAHandler
from disttrain.handlers.noise_scale import NoiseScaleHandler
from disttrain.handlers.outputs import OptimizerParamsHandler, OutputHandler
from disttrain.handlers.profiler import Profiler
from disttrain.handlers.progress import ProgressBar
from disttrain.handlers.spike_guard import SpikeGuard
from disttrain.handlers.tensorboard import TensorboardLogger
from disttrain.handlers.tensors import GradsHistHandler, GradsScalarHandler, WeightsHistHandler, WeightsScalarHandler
from disttrain.handlers.time_limit import TimeLimit
from disttrain.handlers.update_ratio import UpdateRatioHandler

__all__ = [
    "ActivationStatsHandler",
    "Checkpoint",
    "EMAHandler",
    "EarlyStopping",
    "GradsHistHandler",
    "GradsScalarHandler",
    "NoiseScaleHandler",
    "OptimizerParamsHandler",
    "OutputHandler",
    "Profiler",
    "ProgressBar",
    "SpikeGuard",
    "TensorboardLogger",
    "TimeLimit",
    "UpdateRatioHandler",
    "WeightsHistHandler",
    "WeightsScalarHandler",
]

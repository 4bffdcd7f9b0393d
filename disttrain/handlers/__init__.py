"""Handlers to attach to a trainer."""

from disttrain.handlers.checkpoint import Checkpoint
from disttrain.handlers.ema import EMAHandler
from disttrain.handlers.profiler import Profiler
from disttrain.handlers.progress import ProgressBar
from disttrain.handlers.roll_back import RollBack
from disttrain.handlers.spike_guard import SpikeGuard
from disttrain.handlers.stopping import EarlyStopping, TimeLimit
from disttrain.handlers.validation import Validation
from disttrain.logs.loggers import MLflowLogger, TensorboardLogger, WandBLogger
from disttrain.logs.probes.activations import ActivationStatsHandler
from disttrain.logs.probes.noise_scale import NoiseScaleHandler
from disttrain.logs.probes.outputs import OptimizerParamsHandler, OutputHandler
from disttrain.logs.probes.tensors import GradsHistHandler, GradsScalarHandler, WeightsHistHandler, WeightsScalarHandler
from disttrain.logs.probes.update_ratio import UpdateRatioHandler

__all__ = [
    "ActivationStatsHandler",
    "Checkpoint",
    "EMAHandler",
    "EarlyStopping",
    "GradsHistHandler",
    "GradsScalarHandler",
    "MLflowLogger",
    "NoiseScaleHandler",
    "OptimizerParamsHandler",
    "OutputHandler",
    "Profiler",
    "ProgressBar",
    "RollBack",
    "SpikeGuard",
    "TensorboardLogger",
    "TimeLimit",
    "UpdateRatioHandler",
    "Validation",
    "WandBLogger",
    "WeightsHistHandler",
    "WeightsScalarHandler",
]

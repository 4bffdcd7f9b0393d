"""A supervised PyTorch trainer that gives the same update and the same logged numbers on any layout."""

from disttrain.runtime import private_names as _private_names

with _private_names.explained():
    from disttrain.backends import create_accelerator
    from disttrain.data import balanced, sharded
    from disttrain.engine import Engine, State
    from disttrain.errors import (
        CheckpointError,
        ConfigurationError,
        DisttrainError,
        DisttrainWarning,
        NonFiniteError,
        RankMismatchError,
    )
    from disttrain.events import EventEnum, Events, Priority
    from disttrain.factories import create_supervised_evaluator, create_supervised_trainer
    from disttrain.loading import empty_weights, frozen
    from disttrain.losses.global_loss import global_loss
    from disttrain.optim.timing import on_plateau, per_epoch
    from disttrain.range_test import find_lr
    from disttrain.runtime.rng import make_reproducible
    from disttrain.supervised import predict

__version__ = "0.3.0"

__all__ = [
    "CheckpointError",
    "ConfigurationError",
    "DisttrainError",
    "DisttrainWarning",
    "Engine",
    "EventEnum",
    "Events",
    "NonFiniteError",
    "Priority",
    "RankMismatchError",
    "State",
    "balanced",
    "create_accelerator",
    "create_supervised_evaluator",
    "create_supervised_trainer",
    "empty_weights",
    "find_lr",
    "frozen",
    "global_loss",
    "make_reproducible",
    "on_plateau",
    "per_epoch",
    "predict",
    "sharded",
]

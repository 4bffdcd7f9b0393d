"""A supervised PyTorch trainer that gives the same update and the same logged numbers on any layout."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from disttrain.errors import (
    CheckpointError,
    ConfigurationError,
    DisttrainError,
    DisttrainWarning,
    NonFiniteError,
    RankMismatchError,
)
from disttrain.events import EventEnum, Events, Priority

# The logger is set up now, so that a script can change it right after the import.
from disttrain.runtime import messages as _messages  # noqa: F401
from disttrain.runtime import private_names as _private_names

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
    "chunked_loss",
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

# These names need torch, which takes seconds to import. `disttrain --help` does not wait for that.
_HOMES = {
    "Engine": "disttrain.engine",
    "State": "disttrain.engine",
    "balanced": "disttrain.data",
    "chunked_loss": "disttrain.losses.chunked",
    "create_accelerator": "disttrain.backends",
    "create_supervised_evaluator": "disttrain.factories",
    "create_supervised_trainer": "disttrain.factories",
    "empty_weights": "disttrain.loading.empty",
    "find_lr": "disttrain.range_test",
    "frozen": "disttrain.loading.frozen",
    "global_loss": "disttrain.losses.global_loss",
    "make_reproducible": "disttrain.runtime.rng",
    "on_plateau": "disttrain.optim.timing",
    "per_epoch": "disttrain.optim.timing",
    "predict": "disttrain.supervised",
    "sharded": "disttrain.data",
}

if TYPE_CHECKING:
    from disttrain.backends import create_accelerator
    from disttrain.data import balanced, sharded
    from disttrain.engine import Engine, State
    from disttrain.factories import create_supervised_evaluator, create_supervised_trainer
    from disttrain.loading.empty import empty_weights
    from disttrain.loading.frozen import frozen
    from disttrain.losses.chunked import chunked_loss
    from disttrain.losses.global_loss import global_loss
    from disttrain.optim.timing import on_plateau, per_epoch
    from disttrain.range_test import find_lr
    from disttrain.runtime.rng import make_reproducible
    from disttrain.supervised import predict
else:

    def __getattr__(name: str) -> Any:
        """Import the whole API when a part of it is first used, or else the subpackage of this name."""
        if name in _HOMES:
            with _private_names.explained():
                globals().update({key: getattr(importlib.import_module(home), key) for key, home in _HOMES.items()})
            return globals()[name]
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

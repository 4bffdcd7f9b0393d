"""Notices a data set that draws from a generator of its own, which disttrain does not seed."""

import pickle
import random
from typing import Any

import numpy as np
import torch

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class OwnGenerators:
    """Create it before a batch is loaded, and ask for its complaint afterwards."""

    def __init__(self, dataset: Any) -> None:
        self._found: dict[str, Any] = {}
        seen = set()
        # Subset and its kind keep the data set that they wrap under this name.
        while hasattr(dataset, "__dict__") and id(dataset) not in seen:
            seen.add(id(dataset))
            for name, value in vars(dataset).items():
                if type(value) in _KINDS:
                    self._found[f"{type(dataset).__name__}.{name}"] = value
            dataset = vars(dataset).get("dataset")
        self._before = {name: _state(generator) for name, generator in self._found.items()}

    def complaint(self) -> str | None:
        for name, generator in self._found.items():
            if _state(generator) != self._before[name]:
                return (
                    f"The data set draws from its own generator, {name}, so a sample depends on which rank loads "
                    "it, and differs after a resume. Draw from the global generators of torch, NumPy or random, "
                    "which are seeded for each batch."
                )
        return None


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)

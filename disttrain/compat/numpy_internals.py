"""NumPy's private names."""

from typing import Any

import numpy as np


def bit_generator_class(generator: np.random.RandomState) -> Any:
    """`RandomState.seed` works for one kind of bit generator only, and nothing else gives the kind's class."""
    return type(generator._bit_generator)

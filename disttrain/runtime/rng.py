"""Seeding by position, and the settings of torch under which a GPU repeats a run bit for bit.

The global generators are seeded from the run's seed and the place in the run: this batch, that update.
No draw depends on an earlier one, so layouts agree and a checkpoint needs no generator state.
"""

import hashlib
import os
import pickle
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.state import is_initialized

from disttrain.errors import DisttrainWarning


def derive(seed: int, purpose: str, major: int = 0, minor: int = 0) -> int:
    """Make a 32-bit seed. Stored runs resume on this formula, so it must not change."""
    key = f"{seed}/{purpose}/{major}/{minor}".encode()
    return int.from_bytes(hashlib.blake2s(key, digest_size=4).digest(), "little")


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    # torch.manual_seed visits every kind of device, which costs more than a small update.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_numpy_and_random(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    seed_numpy_and_random(seed)
    seed_torch(seed, device)


def host_states() -> bytes:
    """Changes when anything draws from the global generators of torch, NumPy or `random`."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


class NumpyAndRandom:
    """A copy of the state of their global generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


class Generators:
    """A copy of the state of all global generators."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_host, self._others = device, torch.get_rng_state(), NumpyAndRandom()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        self._others.restore()
        torch.set_rng_state(self._on_host)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Give the caller's generators back as they were."""
    before = Generators(device)
    try:
        yield
    finally:
        before.restore()


def make_reproducible(*, warn_only: bool = False) -> None:
    """Switch off TF32 and nondeterministic kernels in this process. Both are faster, so nothing else does this.

    Args:
        warn_only: Let an operation that has no deterministic kernel warn, instead of raise.

    Example:
        make_reproducible()
        trainer.run(train_loader)
    """
    if _accelerate_will_allow_tf32():
        warnings.warn(
            "The config sets dynamo_backend, for which Accelerate switches TF32 on when it starts. "
            "Call make_reproducible() after the trainer is created.",
            DisttrainWarning,
            stacklevel=2,
        )
    _use_full_float32()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    # That would also write NaN into every torch.empty, which costs a kernel each and changes no right result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Timing picks among deterministic convolutions too, and each of them rounds in its own way.
    torch.backends.cudnn.benchmark = False


def _use_full_float32() -> None:
    """Compute float32 products in float32: neither in TF32 on a GPU, nor in bf16 on a CPU."""
    # torch has old and new flags for this, and reading an old one raises unless the new ones agree. So set both,
    # the old first: they reset some of the new to "none", which inherits whatever a script chose for all of torch.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    backends: Any = torch.backends  # These modules gain their flags at run time.
    cudnn, onednn = backends.cudnn, backends.mkldnn
    for flags in (backends, cudnn, cudnn.conv, cudnn.rnn, onednn, onednn.conv, onednn.rnn):
        flags.fp32_precision = "ieee"


def _accelerate_will_allow_tf32() -> bool:
    compiles = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
    in_float32 = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no"
    return compiles and in_float32 and not is_initialized() and torch.cuda.is_available()

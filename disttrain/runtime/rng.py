"""Seeding by position.

The global generators are seeded from the run's seed and the place in the run: this batch, that update.
No draw depends on an earlier one, so layouts agree and a checkpoint needs no generator state.
"""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, purpose: str, major: int = 0, minor: int = 0) -> int:
    """Make a 32-bit seed. Stored runs resume on this formula, so it must not change."""
    key = f"{seed}/{purpose}/{major}/{minor}".encode()
    return int.from_bytes(hashlib.blake2s(key, digest_size=4).digest(), "little")


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    # torch.manual_seed visits every kind of device, which costs more than a small update.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed, device)


def host_states() -> bytes:
    """Changes when anything draws from the global generators of torch, NumPy or `random`."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@contextmanager
def numpy_and_random_preserved() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Give the caller's generators back as they were."""
    host_state = torch.get_rng_state()
    module = None if device.type == "cpu" else torch.get_device_module(device)
    device_state = module.get_rng_state(device) if module else None
    try:
        with numpy_and_random_preserved():
            yield
    finally:
        torch.set_rng_state(host_state)
        if module:
            module.set_rng_state(device_state, device)

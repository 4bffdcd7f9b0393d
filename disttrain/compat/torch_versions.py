"""Where the supported releases of torch differ. What concerns DDP and FSDP is in `backends/torch_compat.py`.

Each difference is found by asking torch itself where that is possible, since vendors' builds lie between releases.
"""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError

# Raise NEWEST once a new release has passed the tests.
OLDEST, NEWEST = (2, 9), (2, 14)
SHUTDOWN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
# Tells the ranks that their launcher follows the variable above, whatever its torch.
_LAUNCHER_WAITS = "DISTTRAIN_LAUNCHER_WAITS"
_FIXED_SHUTDOWN_SECONDS = 30


def release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def tested_releases() -> str:
    return "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def require_supported() -> None:
    if release() < OLDEST:
        raise ConfigurationError(f"torch {torch.__version__} is too old. disttrain runs on {tested_releases()}.")
    if _is_launched() and shutdown_seconds() > _FIXED_SHUTDOWN_SECONDS and not _launcher_waits():
        raise ConfigurationError(
            f"The launcher of torch {torch.__version__} ignores {SHUTDOWN_VARIABLE}, and would kill the ranks "
            f"{_FIXED_SHUTDOWN_SECONDS} s after a signal. Unset the variable, or start the script with "
            "`python -m disttrain.launch`, which takes the arguments of `accelerate launch`."
        )


def untested_notice() -> str | None:
    if release() <= NEWEST:
        return None
    return f"tested with {tested_releases()}, and this is {torch.__version__}. Check it with `disttrain doctor`"


# Collectives

# The older name warns where the newer one exists.
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def all_gather_single(whole: Tensor, part: Tensor, group: Any = None) -> None:
    getattr(dist, ALL_GATHER)(whole, part, group=group)


# The launcher


def shutdown_seconds() -> int:
    """How long the user wants the launcher to wait for its ranks after a signal, or 0."""
    text = os.environ.get(SHUTDOWN_VARIABLE, "").strip() or "0"
    if not text.isdecimal():
        raise ConfigurationError(f"{SHUTDOWN_VARIABLE} must be a whole number of seconds, but is {text!r}.")
    return int(text)


def make_launcher_wait() -> None:
    """In the launcher's process, before it starts the ranks."""
    if not (seconds := shutdown_seconds()) or _launcher_waits():
        return
    from torch.distributed.elastic.multiprocessing import PContext

    close = PContext.close

    @functools.wraps(close)
    def close_patiently(context: PContext, death_sig: Any = None, timeout: int = _FIXED_SHUTDOWN_SECONDS) -> None:
        # Without a signal, a rank has failed, and the others have nothing to save.
        close(context, death_sig, seconds if death_sig else timeout)

    PContext.close = close_patiently  # type: ignore[method-assign,assignment]
    os.environ[_LAUNCHER_WAITS] = "1"


def _is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _launcher_waits() -> bool:
    from torch.distributed.launcher import LaunchConfig

    return hasattr(LaunchConfig, "shutdown_timeout") or _LAUNCHER_WAITS in os.environ


# Schedulers


def refuse_shared_rates(optimizer: Optimizer) -> None:
    """torch 2.9's SequentialLR makes one tensor both the rate and the first rate.

    Each step then overwrites what the schedule starts from, until a resume parts the two. Later releases are left
    alone, since other schedulers, such as timm's, share the tensor without writing to it.
    """
    for group in optimizer.param_groups:
        if isinstance(group.get("lr"), Tensor) and group["lr"] is group.get("initial_lr") and release() < (2, 10):
            raise ConfigurationError(
                "The optimizer's lr and initial_lr are one tensor, so each step of the scheduler overwrites the rate "
                "that it starts from. SequentialLR does that in torch 2.9. Give the optimizer a float as lr."
            )


# Warnings that a user can do nothing about


@contextmanager
def silencing_checkpoint_writer() -> Iterator[None]:
    """Hide the warning that older writers give because they use a deprecated method."""
    with _ignoring("TypedStorage is deprecated", fixed_in=(2, 11), module=r"torch\.distributed\.checkpoint"):
        yield


@contextmanager
def silencing_profiler() -> Iterator[None]:
    """Hide the warning of losing earlier cycles' events, which some releases give also when there is only one."""
    with _ignoring("Warning: Profiler clears events", fixed_in=(2, 13)):
        yield


@contextmanager
def _ignoring(message: str, fixed_in: tuple[int, int], module: str = "") -> Iterator[None]:
    """Add a filter, and take out that one alone. `catch_warnings` would also undo what other threads add meanwhile."""
    if release() >= fixed_in:
        yield
        return
    filters: Any = warnings.filters
    warnings.filterwarnings("ignore", message, module=module)
    added = filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(added)


# Counting FLOPs


def require_countable() -> None:
    """Under a dispatch mode, torch 2.9 compiles anew at each call, and in the end stops compiling."""
    if release() < (2, 10) and torch_internals.has_compiled():
        raise ConfigurationError("torch 2.9 would repeat torch.compile's work for each count. Upgrade torch.")


def with_all_heads(query: Tensor, key_or_value: Tensor) -> Tensor:
    """Older formulas for attention refuse keys and values with fewer heads than the query. They read only shapes."""
    if key_or_value.ndim != 4 or key_or_value.is_nested:
        return key_or_value
    return key_or_value[:, :1].expand(-1, query.shape[1], -1, -1)

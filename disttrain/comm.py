"""disttrain's own collectives.

They run on a gloo group in host memory, so they never wait for a GPU. Each starts with a message of
one fixed size that names its purpose: ranks that ask for different things get an error, not a hang.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from disttrain.errors import DisttrainError, DisttrainWarning, RankMismatchError

T = TypeVar("T")

MESSAGE_WIDTH = 32
# Long enough for a rank to wait while another writes a large checkpoint.
TIMEOUT = timedelta(minutes=30)


@dataclass
class _World:
    rank: int = 0
    size: int = 1
    group: Any = None
    timeout: timedelta = TIMEOUT


world = _World()


def connect(timeout: timedelta | None = None) -> None:
    """Join the ranks of the default process group, once. Without one, this process is the only rank."""
    if world.group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        world.timeout = timeout or TIMEOUT
        world.rank, world.size, world.group = dist.get_rank(), dist.get_world_size(), new_host_group()


def disconnect() -> None:
    """Free our group, which joins its threads. It waits for no other rank."""
    group, world.group = world.group, None
    if group is not None and dist.is_initialized():
        with suppress(ValueError):  # The script destroyed all groups, and started a new default one.
            dist.destroy_process_group(group)


def new_host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=world.timeout)


def exchange(purpose: str, values: Sequence[float] = ()) -> list[list[float]]:
    """Return every rank's `values`, in rank order. All ranks must give the same number of them."""
    if world.size == 1:
        return [list(values)]
    message = [zlib.crc32(purpose.encode()), *values]
    rows = _all_gather(message[:MESSAGE_WIDTH] + [0.0] * (MESSAGE_WIDTH - len(message)))
    if any(row[0] != rows[0][0] for row in rows):
        raise RankMismatchError(
            f"The ranks are out of step: {describe_ranks(_gather_objects(purpose))}. Evaluation, checkpoints, "
            "`gradients`, `weights` and `full_state_dict()` need all ranks: call them, and attach their "
            "handlers, on every rank."
        )
    if len(message) > MESSAGE_WIDTH:
        rows = [head + tail for head, tail in zip(rows, _all_gather(message[MESSAGE_WIDTH:]), strict=True)]
    return [row[1 : len(message)] for row in rows]


def meet(purpose: str) -> None:
    """Wait for all ranks, and check that they came for the same purpose."""
    exchange(purpose)


def gather_objects(purpose: str, value: T) -> list[T]:
    if world.size == 1:
        return [value]
    meet(purpose)
    return _gather_objects(value)


def broadcast_object(purpose: str, value: T, source: int = 0) -> T:
    if world.size == 1:
        return value
    meet(purpose)
    box = [value if world.rank == source else None]
    dist.broadcast_object_list(box, src=source, group=world.group)
    return box[0]  # type: ignore[return-value]


def reduce_(tensor: torch.Tensor, op: str = "SUM") -> torch.Tensor:
    """All-reduce a host tensor in place. Call `meet` first."""
    if world.size > 1:
        dist.all_reduce(tensor, op=getattr(dist.ReduceOp, op), group=world.group)
    return tensor


@contextmanager
def failing_together(purpose: str, error_type: type[DisttrainError]) -> Iterator[None]:
    """Run a block that holds no collective. If it fails on any rank, raise `error_type` on all."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    message = None
    if failure is not None:
        known = isinstance(failure, DisttrainError)
        message = str(failure) if known else f"Could not {purpose}: {type(failure).__name__}: {failure}"
    messages = gather_objects(purpose, message)
    for rank, text in enumerate(messages):
        if text is not None:
            raise error_type(text if len(set(messages)) == 1 else f"{text} (on rank {rank})") from failure


def describe_ranks(values: Sequence[Any]) -> str:
    """Say which rank has which value, in one phrase per distinct value."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(rank)
    return "; ".join(
        f"rank {found[0]}{f' and {len(found) - 1} more' if len(found) > 1 else ''}: {value}"
        for value, found in ranks.items()
    )


def announce(message: str) -> None:
    if world.rank == 0:
        print(f"disttrain: {message}", flush=True)


def warn(message: str) -> None:
    # On every rank, so that a filter that turns warnings into errors stops them all.
    warnings.warn(message, DisttrainWarning, stacklevel=2)


def _all_gather(values: Sequence[float]) -> list[list[float]]:
    local = torch.tensor(values, dtype=torch.float64)
    gathered = torch.empty(world.size, len(values), dtype=torch.float64)
    dist.all_gather(list(gathered), local, group=world.group)
    return gathered.numpy().tolist()


def _gather_objects(value: T) -> list[T]:
    gathered: list[Any] = [None] * world.size
    dist.all_gather_object(gathered, value, group=world.group)
    return gathered

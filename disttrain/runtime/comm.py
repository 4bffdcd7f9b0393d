"""disttrain's own collectives: `merge` for numbers, and `merge_objects`, `gather_objects` and `broadcast_object`.

The other functions here are built on those. They run on a gloo group in host memory, so they never wait for a GPU.
Each starts with a message of one fixed size that names its purpose: ranks that ask for different things get an
error, not a hang.

That message is merged on its way up a tree, and rank 0 broadcasts the result. So all ranks get the same bits, and a
rank's work does not grow with their number. gloo's own all-gather and all-reduce go round a ring, one step per rank.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import pickle
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from disttrain import nested
from disttrain.compat import torch_versions
from disttrain.errors import DisttrainError, DisttrainWarning, RankMismatchError
from disttrain.runtime import backend_code, messages, progress
from disttrain.runtime.pickling import Pickler
from disttrain.wording import masked

T = TypeVar("T")
# Merges the values of neighbouring ranks, given in rank order. It is applied to its own results in turn.
Rule = Callable[[Sequence[float]], float]

MESSAGE_WIDTH = 32
_CHILDREN_PER_RANK = 4
# Each packed tensor starts at a multiple of this many bytes, so that it can be viewed in its own type.
_ALIGNMENT = 16
# Long enough for a rank to wait while another writes a large checkpoint.
TIMEOUT = timedelta(minutes=30)
PATIENCE_SECONDS = 30.0
GROUP_NAME = "disttrain"


@dataclass
class World:
    rank: int = 0
    size: int = 1
    group: Any = None
    timeout: timedelta = TIMEOUT
    # Why no collective can be made just now, if so.
    refusal: str | None = None


world = World()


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
    return dist.new_group(backend="gloo", timeout=world.timeout, group_desc=GROUP_NAME)


def world_for_a_thread(purpose: str) -> World:
    """Make a second group of the same ranks, since a group's collectives must come in one order on all ranks."""
    meet(purpose)
    return replace(world, group=new_host_group() if world.size > 1 else None)


def common(values: Sequence[float]) -> float:
    """A rule: the value that all ranks have, or NaN if they differ."""
    return values[0] if values.count(values[0]) == len(values) else math.nan


def merge(purpose: str, values: Sequence[float], rules: Sequence[Rule], on: World = world) -> list[float]:
    """Merge each value over the ranks by its rule, such as `sum`, `max` or `common`. All give the same rules."""
    if on.size == 1:
        return list(values)
    if on.refusal is not None:
        raise RankMismatchError(f"{on.refusal} It tried to {purpose}.")
    message, rules = [zlib.crc32(purpose.encode()), *values], [common, *rules]
    padding = [0.0] * (MESSAGE_WIDTH - len(message))
    merged = _merge_numbers(message[:MESSAGE_WIDTH] + padding, rules[:MESSAGE_WIDTH], on)
    while math.isnan(merged[0]):
        _first_request(purpose, on).run()
        merged = _merge_numbers(message[:MESSAGE_WIDTH] + padding, rules[:MESSAGE_WIDTH], on)
    if len(message) > MESSAGE_WIDTH:
        merged += _merge_numbers([message[0], *message[MESSAGE_WIDTH:]], [common, *rules[MESSAGE_WIDTH:]], on)[1:]
    return merged[1 : len(message)]


class Service:
    """An all-gather on demand, which the other ranks join at their next collective.

    All ranks create their services in the same order.
    """

    _by_purpose: ClassVar[weakref.WeakValueDictionary[str, Service]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()
    # Equal on all ranks, unlike the moment at which each frees its services.
    may_exist = False

    def __init__(self, run: Callable[[], Any]) -> None:
        # The owner holds the service, so a strong reference would keep its memory until the next collection.
        self._run = weakref.WeakMethod(run)
        self._number = next(Service._numbers)
        self._purpose = f"read sharded weights ({self._number})"
        Service._by_purpose[self._purpose], Service.may_exist = self, True

    def run(self) -> Any:
        method = self._run()
        assert method is not None
        return method()

    def request(self) -> Any:
        message = [zlib.crc32(self._purpose.encode()), *[0.0] * (MESSAGE_WIDTH - 1)]
        while math.isnan(_merge_numbers(message, [common], world)[0]):
            if (first := _first_request(self._purpose, world)) is self:
                break
            first.run()
        return self.run()


def _first_request(purpose: str, on: World) -> Service:
    """Find the service that some ranks have asked for, or raise. The earliest goes first, so its ranks catch up."""
    purposes: list[Any] = [None] * on.size
    dist.all_gather_object(purposes, purpose, group=on.group)
    requested = [service for found in set(purposes) if (service := Service._by_purpose.get(found)) is not None]
    if not requested:
        raise RankMismatchError(
            f"The ranks are out of step: {describe_ranks(purposes)}. Evaluation, checkpoints, "
            "`gradients`, `weights` and `full_state_dict()` need all ranks: call them, and attach their "
            "handlers, on every rank."
        )
    return min(requested, key=lambda service: service._number)


def serve_the_others() -> None:
    """Join the all-gathers that other ranks' frozen models wait for, if there are any.

    Call before a backend's own collectives, in which a rank could not do so.
    """
    if Service.may_exist:
        meet("go on with the model")


def look_for_services() -> None:
    """Make `serve_the_others` free once no rank has a service left. All ranks call this now and then."""
    if Service.may_exist:
        Service.may_exist = bool(merge("look for sharded frozen models", [len(Service._by_purpose)], [max])[0])


def meet(purpose: str, on: World = world) -> None:
    """Wait for all ranks, and check that they came for the same purpose."""
    merge(purpose, (), (), on)


def all_equal(purpose: str, value: float) -> bool:
    """Whether all ranks have the same number, such as a checksum."""
    return not math.isnan(merge(purpose, [value], [common])[0])


@contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Make every collective in the block raise at once, since the other ranks are known not to come."""
    world.refusal = reason
    try:
        yield
    finally:
        world.refusal = None


def expect_all(function: str) -> None:
    """Meet in a function that scripts tend to call on rank 0 alone, and say so if the others do not come."""
    if world.size == 1:
        return
    message = "rank %d has waited %g s for the other ranks in %s. All ranks must call it, not only the main process"
    timer = threading.Timer(
        PATIENCE_SECONDS, messages.logger.warning, (message, world.rank, PATIENCE_SECONDS, function)
    )
    timer.start()
    try:
        meet(f"call {function}")
    finally:
        timer.cancel()


def merge_objects(purpose: str, value: T, rule: Callable[[list[T]], T], on: World = world) -> T:
    """As `merge`, for anything that pickles. If `rule` raises, all ranks raise."""
    if on.size == 1:
        return value
    meet(purpose, on)
    parent, children = _place_in_tree(on.rank, on.size)
    merged: Any = value
    if children:
        own = Pickler.dumps(value)
        parts = [value, *(pickle.loads(_transfer(dist.recv, own, child, on)) for child in children)]
        merged = next((part for part in parts if isinstance(part, _Failure)), None)
        try:
            merged = merged or rule(parts)
        except Exception as error:  # The rule may be the user's, and the other ranks wait for this one.
            merged = _Failure(f"Could not {purpose}: {type(error).__name__}: {error}")
    data = Pickler.dumps(merged)
    if parent is not None:
        _transfer(dist.send, data, parent, on)
    merged = pickle.loads(_transfer(dist.broadcast, data, 0, on))
    if isinstance(merged, _Failure):
        raise DisttrainError(merged.message)
    return merged


def gather_objects(purpose: str, value: T) -> list[T]:
    """Return every rank's `value`, in rank order. If all are equal, none travels, and the entries are one object."""
    if world.size == 1:
        return [value]
    data = Pickler.dumps(value)
    # A float holds six bytes exactly.
    digest = hashlib.blake2b(data, digest_size=12).digest()
    summary = [len(data), int.from_bytes(digest[:6]), int.from_bytes(digest[6:])]
    longest, *halves = merge(purpose, summary, [max, common, common])
    if not any(map(math.isnan, halves)):
        return [pickle.loads(data)] * world.size
    padded = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8)
    gathered = np.empty((world.size, len(padded)), np.uint8)
    torch_versions.all_gather_single(torch.from_numpy(gathered.reshape(-1)), padded, world.group)
    return [pickle.loads(row.data) for row in gathered]


def gather_on_first(purpose: str, value: T, on: World = world) -> list[T]:
    """Rank 0 gets every rank's `value`, in rank order. The others get []."""
    if on.size == 1:
        return [value]
    meet(purpose, on)
    own = Pickler.dumps(value)
    if on.rank:
        _transfer(dist.send, own, 0, on)
        return []
    return [value, *(pickle.loads(_transfer(dist.recv, own, rank, on)) for rank in range(1, on.size))]


def broadcast_object(purpose: str, value: T, source: int = 0) -> T:
    if world.size == 1:
        return value
    meet(purpose)
    data = _transfer(dist.broadcast, Pickler.dumps(value), source, world)
    return value if world.rank == source else pickle.loads(data)


@backend_code.marked
def gather_nested(purpose: str, value: Any, device: torch.device) -> list[Any]:
    """As `gather_objects`, but the tensors in `value` go from device to device, through the default group.

    This rank's entry is `value` itself. The others' tensors are on `device`, without a graph.
    """
    if world.size == 1:
        return [value]
    pieces: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        flat = tensor.detach().reshape(-1).to(device, copy=True, memory_format=torch.contiguous_format)
        pieces.extend([flat.view(torch.uint8), flat.new_zeros(-flat.nbytes % _ALIGNMENT, dtype=torch.uint8)])
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    meta_tensors = nested.map_all_tensors(pack, value)
    everyone = gather_objects(purpose, (meta_tensors, sum(map(len, pieces))))
    longest = max(length for _, length in everyone)
    received = torch.empty((world.size, longest), dtype=torch.uint8, device=device)
    if longest:
        own = torch.cat([*pieces, received.new_zeros(longest - everyone[world.rank][1])])
        torch_versions.all_gather_single(received.view(-1), own)
    rows = zip(everyone, received, strict=True)
    return [value if rank == world.rank else _unpack(found, row) for rank, ((found, _), row) in enumerate(rows)]


def _unpack(meta_tensors: Any, data: Tensor) -> Any:
    done = 0

    def fill(meta: Tensor) -> Tensor:
        nonlocal done
        start, done = done, done + meta.nbytes + -meta.nbytes % _ALIGNMENT
        return data[start : start + meta.nbytes].view(meta.dtype).view(meta.shape)

    return nested.map_all_tensors(fill, meta_tensors)


def reduce_(tensor: Tensor, op: str = "SUM") -> Tensor:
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
    except Exception as error:  # Whatever it is, the other ranks must learn of it.
        failure = error
    if failure is None and world.size == 1:
        return
    message = None
    if failure is not None:
        known = isinstance(failure, DisttrainError)
        message = str(failure) if known else f"Could not {purpose}: {type(failure).__name__}: {failure}"
    texts = gather_objects(purpose, message)
    for rank, text in enumerate(texts):
        if text is not None:
            raise error_type(text if len(set(texts)) == 1 else f"{text} (on rank {rank})") from failure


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
    """Tell the user once, from rank 0."""
    if world.rank == 0:
        messages.logger.info("%s", message)


def warn(message: str) -> None:
    """Give a `DisttrainWarning` that names the cause and the fix. All ranks call this."""
    # Every rank warns, so that a filter that turns warnings into errors stops them all.
    warnings.warn(masked(message), DisttrainWarning, stacklevel=2)


@dataclass
class _Failure:
    message: str


@functools.cache
def _place_in_tree(rank: int, size: int) -> tuple[int | None, range]:
    """A rank's parent and children. Each subtree is a run of ranks that starts with its root, which keeps the order."""
    parent, root, stop = None, 0, size
    while True:
        width = max(1, math.ceil((stop - root - 1) / _CHILDREN_PER_RANK))
        if root == rank:
            return parent, range(root + 1, stop, width)
        child = rank - (rank - root - 1) % width
        parent, root, stop = root, child, min(child + width, stop)


def _merge_numbers(values: Sequence[float], rules: Sequence[Rule], on: World) -> list[float]:
    """Merge one message. Its first value names the purpose, and becomes NaN if the ranks differ in it."""
    own = progress.now
    own.collectives += 1
    own.beats += 1
    own.waiting += 1
    try:
        return _merge_up_the_tree(values, rules, on)
    finally:
        own.waiting -= 1


def _merge_up_the_tree(values: Sequence[float], rules: Sequence[Rule], on: World) -> list[float]:
    parent, children = _place_in_tree(on.rank, on.size)
    rows = np.empty((1 + len(children), len(values)))
    rows[:] = values
    own, *others = map(torch.from_numpy, rows)
    if children:
        for work in [on.group.recv([row], child, 0) for row, child in zip(others, children, strict=True)]:
            work.wait(on.timeout)
        columns = rows.T[: len(rules)].tolist()
        if math.isnan(common(columns[0])):
            rows[0, 0] = math.nan  # A rule could raise on another purpose's numbers, and leave the others waiting.
        else:
            rows[0, : len(rules)] = [rule(column) for rule, column in zip(rules, columns, strict=True)]
    if parent is not None:
        on.group.send([own], parent, 0).wait(on.timeout)
    dist.broadcast(own, src=0, group=on.group)
    return rows[0].tolist()


def _transfer(move: Callable[..., Any], data: bytes, rank: int, on: World) -> bytearray:
    """Send, receive or broadcast bytes, after their number. Where bytes arrive, they take the place of `data`."""
    length = np.array([len(data)])
    move(torch.from_numpy(length), rank, group=on.group)
    buffer = bytearray(data if length[0] == len(data) else int(length[0]))
    move(torch.frombuffer(buffer, dtype=torch.uint8), rank, group=on.group)
    return buffer

"""What an optimizer must see to take its step: single elements, whole tensors, or all tensors at once.

Names cannot tell that for the optimizers that users bring. So a copy steps a few small tensors in each of those ways.
"""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

# Private: torch documents dispatch modes, but has no public path to their base class.
from torch.utils._python_dispatch import TorchDispatchMode

from disttrain import nested
from disttrain.backends.fsdp import operations
from disttrain.backends.references import attributes_of, settings_of, tells_parameters_apart
from disttrain.backends.step_counts import one_step_in_pieces
from disttrain.runtime import rng
from disttrain.runtime.user_collectives import CollectiveRefused, refusing_collectives

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD", "Adagrad", "Adadelta"}
_KNOWN = {("torch", name) for name in _ELEMENTWISE}
_KNOWN |= {("deepspeed", "FusedAdam"), ("deepspeed", "DeepSpeedCPUAdam"), ("apex", "FusedAdam")}
# Some optimizers factor only matrices whose sides exceed 128, and clip only large gradients or after some steps.
_SIDES = ((130, 134), (136, 130))
_GRADIENT_SIZES = (1.0, 0.01, 100.0, 1.0, 30.0, 0.1, 1.0, 1.0)
_HOST = torch.device("cpu")
# All tensors in one call of `step`; each in a call of its own, as on an owner; each in a copy of its own, as a shard.
_How = Literal["together", "calls", "copies"]


class OptimizerKind(Enum):
    ELEMENTS = auto()
    TENSORS = auto()
    EVERYTHING = auto()


class Classification(NamedTuple):
    needs: OptimizerKind
    # Why the trial could not confirm that.
    doubt: str | None = None


def needs_of(optimizer: Optimizer, dimensions: list[list[int]]) -> Classification:
    """`dimensions` holds, for each group, the number of dimensions of each parameter."""
    step = type(optimizer).step
    if (step.__module__.partition(".")[0], step.__qualname__.partition(".")[0]) in _KNOWN:
        return Classification(OptimizerKind.ELEMENTS)
    # Each small tensor stands for a real one, whose attributes and settings it gets.
    models = [
        [
            (dict(zip(found, group["params"], strict=True))[ndim], _shape(ndim, sides))
            for ndim in sorted(set(found))
            for sides in _SIDES
        ]
        for group, found in zip(optimizer.param_groups, dimensions, strict=True)
    ]
    # A few small tensors cannot stand for all parameters then, but whole ones under their own names are always right.
    least = OptimizerKind.TENSORS if tells_parameters_apart(optimizer) else OptimizerKind.ELEMENTS
    signs, problems = _Signs(), []

    def trial(seed: int = 0, how: _How = "together", cut: Callable[[Tensor], list[Tensor]] = _uncut) -> Tensor | None:
        try:
            with _apart(seed):
                return _movement(optimizer, models, how, cut, signs)
        except Exception as error:
            problems.append(error)
            return None

    together = trial()
    if together is None and isinstance(problems[0], CollectiveRefused):
        return Classification(OptimizerKind.ELEMENTS, "it communicates")
    if together is None:
        return Classification(least, f"it raised {problems[0]!r:.80}")
    if not together.any() or not _agree(trial(seed=1), together):
        return Classification(least, "it draws random numbers" if together.any() else "it moved nothing")
    if (
        least is OptimizerKind.ELEMENTS
        and _agree(trial(how="copies", cut=_in_flat_pieces), together)
        and not signs.found
    ):
        return Classification(OptimizerKind.ELEMENTS)
    return Classification(OptimizerKind.TENSORS if _agree(trial(how="calls"), together) else OptimizerKind.EVERYTHING)


class _Signs:
    """Of a need for whole tensors that only other data would show, as a small angle does in AdamP."""

    found = False

    @contextmanager
    def watching(self, tensors: list[nn.Parameter]) -> Iterator[None]:
        ids = {id(found) for tensor in tensors for found in (tensor, tensor.grad)}
        with _Reductions(self), _Shapes(self, ids):
            yield


class _Reductions(TorchDispatchMode):
    """Notices an operation that makes fewer numbers out of many, such as a norm."""

    def __init__(self, signs: _Signs) -> None:
        super().__init__()
        self._signs = signs

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given, made = (max(map(Tensor.numel, nested.tensors(found)), default=None) for found in (args, result))
        self._signs.found |= bool(given and made and made < given and not function.is_view)
        return result


class _Shapes(TorchFunctionMode):
    """Notices a read of a size, which a shard would get wrong, and a new `.data`, which FSDP would miss."""

    def __init__(self, signs: _Signs, ids: set[int]) -> None:
        super().__init__()
        self._signs, self._ids = signs, ids

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operations.name_of(function)[0]
        if args and id(args[0]) in self._ids and (name == "data=" or operations.asks_for_size(name)):
            self._signs.found = True
        return function(*args, **kwargs or {})


def _shape(ndim: int, sides: tuple[int, int]) -> tuple[int, ...]:
    return (*sides, 2, *[1] * ndim)[:ndim]


def _uncut(tensor: Tensor) -> list[Tensor]:
    return [tensor]


def _in_flat_pieces(tensor: Tensor) -> list[Tensor]:
    return [piece for piece in tensor.flatten().tensor_split([tensor.numel() // 3]) if piece.numel()]


@contextmanager
def _apart(seed: int) -> Iterator[None]:
    with rng.preserved(_HOST), warnings.catch_warnings(action="ignore"), refusing_collectives(), torch.no_grad():
        rng.seed_all(seed)
        with torch.compiler.set_stance("force_eager"), _HOST:
            yield


def _movement(
    optimizer: Optimizer,
    models: list[list[tuple[Tensor, tuple[int, ...]]]],
    how: _How,
    cut: Callable[[Tensor], list[Tensor]],
    signs: _Signs,
) -> Tensor:
    """How far a copy of `optimizer` moves each element."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        # The rows differ in size, so that no part of a tensor has the statistics of the whole.
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
        return values * torch.logspace(-1, 1, values.numel(), dtype=torch.float64).view(shape)

    originals, flat_shapes = zip(*(model for group in models for model in group), strict=True)
    starts, directions = ([draw(shape) for shape in flat_shapes] for _ in range(2))
    pieces = [[nn.Parameter(piece.clone()) for piece in cut(start)] for start in starts]
    remaining = iter(pieces)
    groups = [[piece for _ in group for piece in next(remaining)] for group in models]
    everything = [piece for group in groups for piece in group]
    alone = [[piece] for piece in everything]
    twins = [(_copy_on(optimizer, groups), held) for held in (alone if how == "copies" else [everything])]
    for original, of_one_tensor in zip(originals, pieces, strict=True):
        for piece in of_one_tensor:
            vars(piece).update(attributes_of(original))
            for twin, _ in twins:
                twin.state[piece].update(settings_of(optimizer, original))
    for size in _GRADIENT_SIZES:
        for number, (direction, of_one_tensor) in enumerate(zip(directions, pieces, strict=True), 1):
            gradient = (direction + draw(direction.shape) / 2) * size * number
            for piece, values in zip(of_one_tensor, cut(gradient), strict=True):
                piece.grad = values.clone()
        for twin, held in twins:
            with one_step_in_pieces(twin) as call, signs.watching(everything):
                for members in alone if how == "calls" else [held]:
                    call(twin.step, members)
    return torch.cat([piece.flatten() for piece in everything]) - torch.cat([start.flatten() for start in starts])


def _copy_on(optimizer: Optimizer, groups: list[list[nn.Parameter]]) -> Any:
    """Optimizers copy only some of their attributes by themselves, and a scheduler ties `step` to the original."""
    twin: Any = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(optimizer): twin, id(optimizer.state): defaultdict(dict)}
    for group, tensors in zip(optimizer.param_groups, groups, strict=True):
        memo |= {id(group["params"]): tensors} | dict.fromkeys(map(id, group["params"]), torch.empty(0))
    for name, value in vars(optimizer).items():
        # Private: torch's tables of an optimizer's hooks.
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        elif name not in ("step", "train", "eval"):
            vars(twin)[name] = copy.deepcopy(value, memo)
    for group in twin.param_groups:
        if group.get("lr") is not None and not group["lr"]:
            group["lr"] = 0.01  # A warm-up starts at 0.
    if callable(getattr(twin, "train", None)):
        twin.train()  # A schedule-free optimizer steps only in that mode.
    return twin


def _agree(found: Tensor | None, expected: Tensor) -> bool:
    # Some optimizers compute in float32, whatever they are given.
    return found is not None and bool((found - expected).norm() <= 1e-5 * expected.norm())

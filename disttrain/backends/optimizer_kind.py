"""Finds what an optimizer must see to take its step: single elements, whole tensors, or all tensors at once.

Names cannot tell that for the optimizers that users bring. So a copy steps a few small tensors, first together and
then cut into pieces, and the results are compared.
"""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from disttrain import nested
from disttrain.backends import operations
from disttrain.backends.sharded_optimizers import attributes_of, settings_of, tells_parameters_apart
from disttrain.backends.step_counts import one_step_in_pieces
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks
from disttrain.runtime.user_collectives import CollectiveRefused, refusing_collectives

# By the package and the class that define `step`, the elementwise optimizers that need no trial.
_OF_TORCH = {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD", "Adagrad", "Adadelta"}
_KNOWN = {("torch", name) for name in _OF_TORCH}
_KNOWN |= {("deepspeed", "FusedAdam"), ("deepspeed", "DeepSpeedCPUAdam"), ("apex", "FusedAdam")}
# By name alone, for those whose trial fails.
_ELEMENTWISE = {"FusedAdam", "DeepSpeedCPUAdam", "Lion", "SGD", "Adam", "AdamW"}
_NEED_WHOLE_TENSORS = {"Adafactor", "Muon", "SparseAdam", "Lamb", "FusedLamb", "LARS", "Shampoo"}
# Some optimizers factor only matrices whose sides exceed 128, and clip only large gradients or after some steps.
_SHAPES = ((130, 134, 2), (136, 130, 2))
_GRADIENT_SIZES = (1.0, 0.01, 100.0, 1.0, 30.0, 0.1, 1.0, 1.0)
_HOST = torch.device("cpu")

Cut = Callable[[Tensor], list[Tensor]]


class OptimizerKind(Enum):
    ELEMENTS = auto()
    TENSORS = auto()
    EVERYTHING = auto()


class Classification(NamedTuple):
    kind: OptimizerKind
    # Why the trial could not confirm that.
    doubt: str | None = None


def needs_whole_tensors(optimizer: Optimizer, dimensions: list[list[int]], checks: Checks) -> bool:
    """Whether shards would give a wrong step. Raises if whole tensors would too. All ranks call this."""
    found = classify(optimizer, dimensions) if comm.world.rank == 0 else Classification(OptimizerKind.ELEMENTS)
    kind, doubt = comm.broadcast_object("try the optimizer", found)
    names = [base.__name__ for base in type(optimizer).__mro__]
    tried = f"A copy of it could not be tried on small tensors on the CPU: {doubt}."
    if kind is OptimizerKind.EVERYTHING:
        raise ConfigurationError(
            f"{names[0]} couples its tensors: the step of one depends on the others, or on its place among them, and "
            "no rank of a sharded model has them all. If that comes from a clipping of its own, switch it off and pass "
            "max_grad_norm to the trainer. Otherwise use DDP."
        )
    if doubt and kind is OptimizerKind.TENSORS:
        checks.stop(
            "optimizers",
            f"{names[0]} will see each tensor whole, but on one rank only. That gives the one-process update unless "
            f"the step of one tensor depends on another; `disttrain verify` checks it. {tried}",
        )
    elif doubt and _NEED_WHOLE_TENSORS.intersection(names):
        raise ConfigurationError(
            f"{names[0]} needs whole tensors, and may not work when it is given them one by one. {tried} Use its "
            "version for a single device, or DDP."
        )
    elif doubt and not _ELEMENTWISE.intersection(names):
        checks.stop(
            "optimizers",
            f"{names[0]} will see shards, not whole tensors. That gives the one-process update only if it treats "
            f"each element alone; `disttrain verify` checks it. {tried}",
        )
    return kind is OptimizerKind.TENSORS


def classify(optimizer: Optimizer, dimensions: list[list[int]]) -> Classification:
    """Try the optimizer out. `dimensions` holds, for each group, the number of dimensions of each parameter."""
    step = type(optimizer).step
    if (step.__module__.partition(".")[0], step.__qualname__.partition(".")[0]) in _KNOWN:
        return Classification(OptimizerKind.ELEMENTS)
    # A few small tensors cannot stand for all parameters then, but whole ones under their own names are always right.
    least = OptimizerKind.TENSORS if tells_parameters_apart(optimizer) else OptimizerKind.ELEMENTS
    trial = _Trial(optimizer, dimensions)
    try:
        together = trial.movement()
    except CollectiveRefused:
        return Classification(OptimizerKind.ELEMENTS, "it communicates")
    except Exception as error:  # The user's optimizer may raise anything.
        return Classification(least, f"it raised {error!r:.80}")
    if not together.any():
        return Classification(least, "it moved nothing")
    if not trial.repeats(together, seed=1):
        return Classification(least, "it draws random numbers")
    if least is OptimizerKind.ELEMENTS and not trial.reads_whole_tensors and trial.repeats(together, _in_flat_pieces):
        return Classification(OptimizerKind.ELEMENTS)
    return Classification(OptimizerKind.TENSORS if trial.repeats(together, _uncut) else OptimizerKind.EVERYTHING)


def _uncut(tensor: Tensor) -> list[Tensor]:
    return [tensor]


def _in_flat_pieces(tensor: Tensor) -> list[Tensor]:
    return [piece for piece in tensor.flatten().tensor_split([tensor.numel() // 3]) if piece.numel()]


def _is_view_of(tensor: Tensor, args: Any) -> bool:
    bases = (given if (base := torch_internals.base_of(given)) is None else base for given in nested.tensors(args))
    return any(torch_internals.base_of(tensor) is base for base in bases)


class _Trial(TorchFunctionMode):
    """Steps copies of an optimizer on small tensors, and watches the operations of those steps."""

    def __init__(self, optimizer: Optimizer, dimensions: list[list[int]]) -> None:
        super().__init__()
        self._optimizer = optimizer
        # For each small tensor: its group, the parameter whose attributes and settings it gets, and its shape.
        self._tensors = [
            (index, parameter, (*shape, *[1] * ndim)[:ndim])
            for index, group in enumerate(optimizer.param_groups)
            for ndim, parameter in dict(zip(dimensions[index], group["params"], strict=True)).items()
            for shape in _SHAPES
        ]
        self._stepped: set[int] = set()
        # Whether a step took a norm, read a size or assigned `.data`. That may matter only on other values.
        self.reads_whole_tensors = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name, is_attribute = operations.name_of(function)
        if args and id(args[0]) in self._stepped and (name == "data=" or operations.asks_for_size(name)):
            self.reads_whole_tensors = True
        given = max(map(Tensor.numel, nested.tensors(args)), default=0)
        # A view selects elements, and does not combine them.
        made = max((tensor.numel() for tensor in nested.tensors(result) if not _is_view_of(tensor, args)), default=0)
        if 0 < made < given and name not in ("to", "type_as") and not operations.needs_no_values(name, is_attribute):
            self.reads_whole_tensors = True
        return result

    def repeats(self, expected: Tensor, cut: Cut | None = None, seed: int = 0) -> bool:
        try:
            found = self.movement(cut, seed)
        except Exception:  # The user's optimizer may raise anything at a piece.
            return False
        # Some optimizers compute in float32, whatever they are given.
        return bool((found - expected).norm() <= 1e-5 * expected.norm())

    @torch.no_grad()
    def movement(self, cut: Cut | None = None, seed: int = 0) -> Tensor:
        """How far each element moves. With `cut`, each of its pieces gets a call of `step` to itself."""
        with rng.preserved(_HOST), warnings.catch_warnings(action="ignore"), refusing_collectives():
            rng.seed_all(seed)
            with torch.compiler.set_stance("force_eager"), _HOST:
                return self._take_steps(cut or _uncut, separately=cut is not None)

    def _take_steps(self, cut: Cut, separately: bool) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def draw() -> list[Tensor]:
            # The rows differ in size, so that no part of a tensor has the statistics of the whole.
            drawn = [torch.randn(shape, generator=generator, dtype=torch.float64) for *_, shape in self._tensors]
            return [values * torch.logspace(-1, 1, values.numel()).view(values.shape) for values in drawn]

        starts, directions = draw(), draw()
        pieces: list[nn.Parameter] = []
        groups: list[list[nn.Parameter]] = [[] for _ in self._optimizer.param_groups]
        settings: dict[Tensor, dict[str, Any]] = {}
        for (index, original, _), start in zip(self._tensors, starts, strict=True):
            for values in cut(start):
                pieces.append(piece := nn.Parameter(values.clone()))
                groups[index].append(piece)
                vars(piece).update(attributes_of(original))
                settings[piece] = settings_of(self._optimizer, original)
        calls = [[piece] for piece in pieces] if separately else [pieces]
        if cut is _in_flat_pieces:  # Each shard lies on another rank, with an optimizer of its own.
            clones = [(_clone_onto(self._optimizer, groups, settings), [members]) for members in calls]
        else:
            clones = [(_clone_onto(self._optimizer, groups, settings), calls)]
        for size in _GRADIENT_SIZES:
            pairs = enumerate(zip(directions, draw(), strict=True), 1)
            gradients = [part for n, (direction, noise) in pairs for part in cut((direction + noise / 2) * size * n)]
            for piece, gradient in zip(pieces, gradients, strict=True):
                piece.grad = gradient.clone()
            self._stepped = {id(tensor) for piece in pieces for tensor in (piece, piece.grad)}
            for clone, its_calls in clones:
                with one_step_in_pieces(clone) as call, self:
                    for members in its_calls:
                        call(clone.step, members)
        return torch.cat([piece.flatten() for piece in pieces]) - torch.cat([start.flatten() for start in starts])


def _clone_onto(optimizer: Optimizer, groups: list[list[nn.Parameter]], settings: dict[Tensor, dict[str, Any]]) -> Any:
    """Copy an optimizer, with other parameters. `deepcopy` would drop attributes, and keep a scheduler's `step`."""
    clone: Any = object.__new__(type(optimizer))
    state = defaultdict(dict, {tensor: dict(found) for tensor, found in settings.items()})
    memo: dict[int, Any] = {id(optimizer): clone, id(optimizer.state): state}
    for group, tensors in zip(optimizer.param_groups, groups, strict=True):
        memo |= {id(group["params"]): tensors} | dict.fromkeys(map(id, group["params"]), torch.empty(0))
    for name, value in vars(optimizer).items():
        if torch_internals.is_hook_table(name):
            vars(clone)[name] = OrderedDict()
        elif name not in ("step", "train", "eval"):
            vars(clone)[name] = copy.deepcopy(value, memo)
    for group in clone.param_groups:
        if group.get("lr") is not None and not group["lr"]:
            group["lr"] = 0.01  # A warm-up starts at 0.
    if callable(getattr(clone, "train", None)):
        clone.train()  # A schedule-free optimizer steps only in that mode.
    return clone

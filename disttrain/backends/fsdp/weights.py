"""Makes the parameters of a sharded model behave like whole ones.

A script may hold a shard, the parameter that FSDP2 replaced, or a gathered copy. Each gets a subclass whose
`__torch_function__` sends what is done with it to the right place. Our own step and FSDP's work see the plain classes.
"""

from __future__ import annotations

import copy
import enum
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.hooks import RemovableHandle

from disttrain import nested
from disttrain.backends import operations
from disttrain.backends.fsdp.compat import Unit
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.runtime import backend_code
from disttrain.shards import ShardSpec

_ALIASES = ("data", "detach")
# DTensor would give a copy for these, in which an edit is lost.
_SELECTIONS = ("__getitem__", "select", "narrow", "diagonal")
_COPIES = ("clone", "cpu", "detach", "double", "float", "half", "bfloat16", "to")
_LAYERS = ("embedding", "linear", "conv1d", "conv2d", "conv3d")
RUN_ON_SHARDS = (
    "The script runs the model where each rank holds only shards of its weights. Run it in the model_fn of "
    "disttrain.predict or of an evaluator, which gather them."
)
_GET_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


class Role(enum.Enum):
    SHARD = enum.auto()  # The parameter that the optimizer steps, or its `.data`.
    REPLACED = enum.auto()  # The parameter from before FSDP2.
    WHOLE = enum.auto()  # A gathered copy, or a view of one.
    DERIVED = enum.auto()  # Computed element by element from a shard of FSDP1.
    GRADIENT = enum.auto()  # The gradient of such a shard, or computed element by element from it.


class Finding(NamedTuple):
    """A reason to stop that only some ranks may have seen."""

    check: str
    message: str


class Host(Protocol):
    """What a `Weight` needs of `FsdpGathering`."""

    # Whether `model_fn` or `loss_fn` is running. All ranks run them, so they may gather.
    in_pass: bool
    weights: dict[Unit, list[Weight]]
    findings: set[Finding]

    def hold(self, unit: Unit) -> None: ...
    def shard_changed(self, unit: Unit) -> None: ...
    def report(self, check: str, message: str) -> None: ...


class Weight:
    """One parameter of the model, in all its forms."""

    def __init__(
        self, host: Host, unit: Unit, spec: ShardSpec, owners: list[tuple[nn.Module, str]], original: nn.Parameter
    ) -> None:
        self.host, self.unit, self.spec, self.name = host, unit, spec, spec.name
        # Each module that holds it, and under which attribute. A tied weight has several.
        self.owners = owners
        self._hidden: Tensor | None = None
        self.shard: Any = self.current()
        # The handles that the script holds remove them from these very dicts.
        self.gradient_hooks = _own(torch_internals.gradient_hooks(original))
        self.accumulation_hooks = _own(torch_internals.accumulation_hooks(original))
        torch_internals.set_gradient_hooks(self.shard, self.gradient_hooks)
        self._plain = type(self.shard)
        self._classes: dict[tuple[Role, type], type] = {}
        self._gathered: Tensor | None = None
        if original is not self.shard:
            self.mark(original, Role.REPLACED)

    def current(self) -> Tensor:
        """The whole weight while its unit is gathered, else the shard."""
        return getattr(*self.owners[0]) if self._hidden is None else self._hidden

    def gather(self) -> None:
        """Hold the unit from the middle of the script's code, which may be in a loop over `parameters()`."""
        siblings = self.host.weights[self.unit]
        protect_loops_over(siblings)
        self.host.hold(self.unit)
        for weight in siblings:
            # The loop knows a tied weight by its identity, and would count the shard and the whole as two.
            if len(weight.owners) > 1:
                weight._hidden = weight.current()
                weight._put_on_modules(weight.shard)

    def _put_on_modules(self, tensor: Any) -> None:
        for module, attribute in self.owners:
            vars(module).pop(attribute, None)
            torch_internals.parameter_table(module)[attribute] = tensor

    def mark(self, tensor: Tensor, role: Role, whole: Tensor | None = None) -> Tensor:
        plain = getattr(tensor, "disttrain_plain", type(tensor))
        kind = self._classes.get((role, plain)) if whole is None else None
        if kind is None:
            fields = {"disttrain_plain": plain, "disttrain_role": role, "disttrain_weight": self}
            fields |= {"disttrain_whole": whole, "__slots__": ()}
            kind = type(plain)(plain.__name__, (Marked, plain), fields)  # type: ignore[misc]
            if whole is None:
                self._classes[role, plain] = kind
        tensor.__class__ = kind
        return tensor

    def watch(self) -> None:
        self.mark(self.shard, Role.SHARD)

    def watch_gathered(self) -> None:
        if (current := self.current()) is not self.shard:
            self._gathered = self.mark(current, Role.WHOLE)

    def unwatch(self) -> None:
        self.shard.__class__ = self._plain
        if self._hidden is not None:
            self._put_on_modules(self._hidden)
            self._hidden = None
        if self._gathered is not None:
            self._gathered.__class__ = self._gathered.disttrain_plain  # type: ignore[attr-defined]
            self._gathered = None

    def local(self) -> Tensor:
        """This rank's elements, as a plain tensor without a gradient."""
        with _plain_classes([self.shard]), torch.no_grad():
            return (self.shard.to_local() if isinstance(self.shard, DTensor) else self.shard).detach()

    def own_part(self, whole: Tensor) -> Tensor:
        local, start = self.local(), self.spec.start
        with _plain_classes([whole]):
            return whole.detach().reshape(-1)[start : start + self.spec.length].view(local.shape).to(local.device)

    def store(self, whole: Tensor) -> None:
        """Write an edited copy back. Elements of a rounded copy that did not change keep their precision."""
        local, own = self.local(), self.own_part(whole)
        local.copy_(torch.where(own == local.to(own.dtype), local, own))

    def differs_from_gathered(self) -> bool:
        if (current := self.current()) is self.shard:
            return False
        own = self.own_part(current)
        local = self.local().to(own.dtype)
        return not (torch.equal(own, local) or torch.allclose(own, local, rtol=0, atol=0, equal_nan=True))


def protect_loops_over(weights: list[Weight]) -> None:
    """FSDP1 deletes and adds a module's entries as it gathers or frees, which would break a loop over them."""
    for module in {module for weight in weights for module, _ in weight.owners}:
        torch_internals.detach_parameter_table(module)


def _own(hooks: Any) -> OrderedDict[int, Callable[[Tensor], Any]]:
    return OrderedDict() if hooks is None else hooks


class Marked:
    """Mixed into the class of a tensor that stands for a `Weight`."""

    __slots__ = ()
    disttrain_plain: ClassVar[type]
    disttrain_role: ClassVar[Role]
    disttrain_weight: ClassVar[Weight]
    # For a part of a temporary copy, that copy.
    disttrain_whole: ClassVar[Tensor | None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _dispatch(function, args, kwargs or {})
        if function == _GET_GRADIENT and type(result) is Tensor and not backend_code.is_running():
            weight = cls.disttrain_weight
            if weight.unit.shows_flat_gradients():
                # An alias is marked, so that FSDP's own tensor stays plain.
                return weight.mark(result.detach(), Role.GRADIENT)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _plain_classes([live := _live(self)]):
            return copy.deepcopy(live, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _plain_classes([live := _live(self)]):
            return live.__reduce_ex__(protocol)


def weight_behind(tensor: Any, *roles: Role) -> Weight | None:
    return tensor.disttrain_weight if isinstance(tensor, Marked) and tensor.disttrain_role in roles else None


def _live(tensor: Any) -> Any:
    weight = weight_behind(tensor, Role.REPLACED)
    return tensor if weight is None else weight.shard


@contextmanager
def _plain_classes(tensors: list[Any]) -> Iterator[None]:
    marked = [(tensor, type(tensor)) for tensor in tensors if isinstance(tensor, Marked)]
    for tensor, kind in marked:
        tensor.__class__ = kind.disttrain_plain
    try:
        yield
    finally:
        for tensor, kind in marked:
            tensor.__class__ = kind


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    with _plain_classes(list(nested.tensors((args, kwargs)))):
        return function(*args, **kwargs)


@torch.compiler.disable
def _dispatch(function: Any, args: Any, kwargs: Any) -> Any:
    name, is_attribute = operations.name_of(function)
    first = args[0] if args else None
    if isinstance(first, Marked) and operations.needs_no_values(name, is_attribute):
        return _describe(function, name, args, kwargs)
    if name in ("register_hook", "register_post_accumulate_grad_hook") and isinstance(first, nn.Parameter):
        weight = first.disttrain_weight  # type: ignore[attr-defined]
        hooks = weight.gradient_hooks if name == "register_hook" else weight.accumulation_hooks
        handle = RemovableHandle(hooks)
        hooks[handle.id] = args[1]
        return handle
    args, kwargs = nested.map_tensors(_live, (args, kwargs))
    marked: list[Any] = [tensor for tensor in nested.tensors((args, kwargs)) if isinstance(tensor, Marked)]
    if not marked or (name in ("to", "type_as") and not isinstance(first, Marked)):
        with torch_internals.without_subclasses():
            return function(*args, **kwargs)
    weight = marked[0].disttrain_weight
    if weight.host.in_pass:
        return _call(function, *nested.map_tensors(_gathered, (args, kwargs)))
    if name in _LAYERS and marked[0].disttrain_role is Role.SHARD and not weight.unit.shards_are_whole():
        raise ConfigurationError(RUN_ON_SHARDS)
    targets = kwargs.get("out")
    if operations.is_in_place(name) or name == "data=":
        targets = args[0] if args else kwargs.get("tensor")  # nn.init passes the tensor by keyword.
    edited: list[Any] = [tensor for tensor in nested.tensors(targets) if isinstance(tensor, Marked)]
    if name == "data=" and (isinstance(weight.shard, DTensor) or marked[0].disttrain_role is Role.WHOLE):
        # FSDP2 would go on using the old memory.
        function, name = torch.no_grad()(Tensor.copy_), "copy_"
    if all(tensor.disttrain_role is Role.WHOLE for tensor in marked):
        result = _on_whole_copy(function, name, args, kwargs, marked[0])
    elif isinstance(weight.shard, DTensor):
        result = _on_shard2(function, name, args, kwargs, marked[0], targets)
    else:
        result = _on_shard1(function, name, args, kwargs, marked[0])
    for tensor in edited:
        _follow_edit(tensor)
    return result


def _describe(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    tensor, weight = args[0], args[0].disttrain_weight
    # Without a gradient, a replaced parameter stays out of the step of an optimizer that still holds it.
    if name.rstrip("=") != "grad":
        tensor = _live(tensor)
    if name == "grad=" and isinstance(args[1], Marked):
        args = (args[0], _call(Tensor.detach, args[1:], {}))
    if weight.host.in_pass and tensor is weight.shard and operations.asks_for_size(name):
        tensor = torch.empty(weight.spec.shape, device="meta")
    with torch_internals.without_subclasses():
        return function(tensor, *args[1:], **kwargs)


def _gathered(tensor: Tensor) -> Tensor:
    weight = weight_behind(tensor, Role.SHARD)
    if weight is None:
        return tensor
    if weight.current() is weight.shard:
        weight.gather()
    return weight.current() if tensor is weight.shard else weight.current().detach()


def _follow_edit(tensor: Any) -> None:
    weight = tensor.disttrain_weight
    if tensor.disttrain_role is Role.SHARD:
        weight.host.shard_changed(weight.unit)
    elif tensor.disttrain_role is Role.WHOLE:
        weight.store(_whole_of(tensor))
        if tensor.disttrain_whole is not None:
            weight.host.shard_changed(weight.unit)


def _whole_of(tensor: Any) -> Tensor:
    return tensor.disttrain_weight.current() if tensor.disttrain_whole is None else tensor.disttrain_whole


def _is_view_of(result: Any, whole: Tensor) -> bool:
    if type(result) is not Tensor or result.layout != torch.strided:
        return False
    return result.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def _on_whole_copy(function: Any, name: str, args: Any, kwargs: Any, source: Any) -> Any:
    weight = source.disttrain_weight
    result = _call(function, args, kwargs)
    # A view inside a graph belongs to a pass of the script's own, which edits nothing.
    if _is_view_of(result, source) and result.grad_fn is None:
        weight.mark(result, Role.WHOLE, source.disttrain_whole)
    return result


def _on_shard2(function: Any, name: str, args: Any, kwargs: Any, source: Any, targets: Any) -> Any:
    """Run an operation on a DTensor, which needs help with plain operands, random numbers and edits of a part."""
    weight = source.disttrain_weight
    if name in _ALIASES:
        return weight.mark(_call(function, args, kwargs), Role.SHARD)
    targets = list(nested.tensors(targets))
    if operations.is_elementwise(name) and all(isinstance(target, DTensor) for target in targets):
        with implicit_replication():
            return _call(function, args, kwargs)
    if not (targets or name in _SELECTIONS or name.startswith("rand")):
        return _call(function, args, kwargs)
    sharded = [tensor for tensor in nested.tensors((args, kwargs)) if isinstance(tensor, DTensor)]
    if any(isinstance(target, DTensor) and not isinstance(target, Marked) for target in targets):
        return _call(function, args, kwargs)
    with _plain_classes(sharded):
        wholes = {id(tensor): tensor.full_tensor() for tensor in sharded}
    result = _call(function, *nested.map_tensors(lambda tensor: wholes.get(id(tensor), tensor), (args, kwargs)))
    for target in targets:
        if edited := weight_behind(target, Role.SHARD):
            edited.store(wholes[id(target)])
        if result is wholes.get(id(target)):
            result = target
    whole = wholes.get(id(source))
    if name in _SELECTIONS and whole is not None and _is_view_of(result, whole):
        weight.mark(result, Role.WHOLE, whole)
    return result


def _on_shard1(function: Any, name: str, args: Any, kwargs: Any, source: Any) -> Any:
    """Run an operation on a flat piece of FSDP1, and stop the run unless it is elementwise."""
    weight, role = source.disttrain_weight, source.disttrain_role
    if weight.unit.shards_are_whole() or name in _COPIES or name.endswith("_like"):
        return _call(function, args, kwargs)
    if name == "data":
        return weight.mark(_call(function, args, kwargs), role)
    shapes = {tensor.shape for tensor in nested.tensors((args, kwargs))}
    if name == "data=" and role is Role.SHARD and args[1].shape == weight.spec.shape != source.shape:
        return weight.store(args[1])
    if name == "data=":
        return _call(function, args, kwargs)
    message = (
        f"Under FSDP1, each rank holds only a flat piece of {weight.name}, so `{name}` outside the model and the loss "
        "does not see the whole weight. Read it from trainer.weights, or set fsdp_version: 2."
    )
    # A mask that was computed from the shard picks elements one by one, and so does `weight[:]`.
    picks = name in ("__getitem__", "__setitem__") and _picks_elements(args[1], source)
    fits = len(shapes) == 1 or name.startswith("_foreach")
    is_right = fits and (picks or operations.is_elementwise(name))
    if role is Role.GRADIENT:
        message = (
            f"Under FSDP1, each rank holds only a flat piece of the gradient of {weight.name}, so `{name}` does not "
            "see the whole. Use max_grad_norm or trainer.gradients, or set fsdp_version: 2."
        )
    if not is_right and role is Role.GRADIENT:
        weight.host.findings.add(Finding("gradients", message))  # A rank without a piece has no gradient to use.
    elif not is_right:
        weight.host.report("weight_edits", message)
    try:
        result = _call(function, args, kwargs)
    except (RuntimeError, IndexError) as error:
        if is_right:
            raise
        raise ConfigurationError(message) from error
    if is_right and type(result) is Tensor and not operations.is_in_place(name):
        weight.mark(result, Role.GRADIENT if role is Role.GRADIENT else Role.DERIVED)
    return result


def _picks_elements(index: Any, shard: Tensor) -> bool:
    if isinstance(index, Tensor):
        return index.dtype == torch.bool and index.shape == shard.shape
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))

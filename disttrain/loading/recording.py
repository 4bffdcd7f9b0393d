"""Records what a model's constructor does to its tensors, in place of doing it.

The tensors are ordinary ones on the host. Their memory is reserved but never touched, so it costs nothing. Whatever
cannot be put off, such as `.item()`, first has its operands computed. So any constructor gives the right values,
and at worst uses more memory.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from disttrain.compat import torch_internals
from disttrain.compat.torch_internals import TorchDispatchMode, tree_leaves
from disttrain.loading.history import Block, Draw, Memory, RecordedOp, View, replay

aten = torch.ops.aten
_ALLOCATE = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)
_CONSTANTS = (aten.zeros, aten.ones, aten.full, aten.eye)
_CHANGE_STORAGE = (aten.set_, aten.resize_, aten.resize_as_)
# These do not read what they write to.
_OVERWRITE = (aten.normal_, aten.uniform_, aten.zero_, aten.fill_, aten.copy_)
# These reach a tensor's memory without an operator.
_DIRECT_ACCESS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__reduce_ex__", "__deepcopy__"}
_DIRECT_ACCESS |= {"storage", "untyped_storage", "share_memory_", "apply_", "map_", "map2_"}
_DIRECT_ACCESS |= {"tensor", "as_tensor", "asarray", "new_tensor", "__float__", "__int__", "__index__", "__bool__"}
_positions = itertools.count()


class Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        self._is_paused = False
        self._block, self._draws = Block(), itertools.count()
        self._was_seeded = False
        self._meta_results: dict[str, _MetaResult | None] = {}
        self._generator_state = torch.get_rng_state()
        # After one draw, the generator's state is no longer one that seeding could give it.
        self._next_seed()

    @contextmanager
    def active(self) -> Iterator[None]:
        settings: Any = torch.utils.deterministic
        # Under deterministic algorithms, torch.empty would write to all its memory.
        fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
        try:
            # trunc_normal_ draws until all values are in range, so it must be recorded as one operation.
            with torch_internals.wrapping_trunc_normal(self._draw_as_one), _DirectAccess(self), self:
                yield
        finally:
            settings.fill_uninitialized_memory = fills

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def view_of(self, tensor: Tensor) -> View | None:
        """None for a tensor that has its values."""
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return None
        memory = self._memories.get(tensor.untyped_storage())
        return None if memory is None else View.of(tensor, memory)

    def materialise(self, arguments: Any) -> None:
        if self._is_paused:
            return
        with self._paused():
            self._materialise([leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)])

    def deferred_bytes(self) -> int:
        return sum(storage.nbytes() for storage in list(self._memories))

    def materialise_the_rest(self) -> dict[UntypedStorage, Memory]:
        rest = dict(self._memories)
        for storage in rest:
            self._materialise_storage(storage)
        return rest

    def _materialise(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if self.view_of(tensor) is not None:
                self._materialise_storage(tensor.untyped_storage())

    def _materialise_storage(self, storage: UntypedStorage) -> None:
        memory = self._memories.pop(storage)
        if memory.last is not None and storage.nbytes():
            storage.copy_(replay(memory, {}))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return function(*args, **kwargs or {})
        with self._paused():
            return self._handle(function, args, kwargs or {})

    def _handle(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind, tensors = function.overloadpacket, _tensors_in((args, kwargs))
        if kind in _ALLOCATE and kwargs.get("out") is None:
            result = function(*args, **kwargs)
            if _is_ordinary(result) and result.numel():
                self._track(result)
            return result
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        has_work = is_random or kind in _CONSTANTS or any(self.view_of(tensor) for tensor in tensors)
        if not has_work or (torch.Tag.inplace_view in function.tags and kind not in _CHANGE_STORAGE):
            return function(*args, **kwargs)
        written = _written_by(function, args, kwargs)
        on_meta = None
        if kind not in _CHANGE_STORAGE and self._can_defer(tensors, written, kwargs):
            on_meta = self._on_meta(function, args, kwargs)
        if on_meta is None:
            self._materialise(tensors)
            result = function(*args, **kwargs)
            self._generator_state = torch.get_rng_state() if is_random else self._generator_state
            return result
        if on_meta.has_views and not written:
            return function(*args, **kwargs)
        result = on_meta.allocate(tensors)
        new = [leaf for leaf in _tensors_in(result) if not any(leaf is tensor for tensor in tensors)]
        for tensor in new:
            self._track(tensor)
        replaces = kind in _OVERWRITE and len(written) == 1 and _covers_its_storage(written[0])
        self._record(function, (args, kwargs), result, written, new, replaces, is_random)
        return result

    def _on_meta(self, function: Any, args: Any, kwargs: dict[str, Any]) -> "_MetaResult | None":
        """Many meta kernels are slow Python, and a model's layers make the same calls."""
        layouts = _mapped(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs))
        call = repr((function, layouts, torch.get_default_dtype()))
        if call not in self._meta_results:
            self._meta_results[call] = _MetaResult.of(function, args, kwargs)
        return self._meta_results[call]

    def _draw_as_one(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        tensor: Tensor = args[0]
        if not self._is_paused:
            with self._paused():
                if self._can_defer([tensor], [tensor], kwargs):
                    self._record(function, (args, kwargs), tensor, [tensor], [], _covers_its_storage(tensor), True)
                    return tensor
        return function(*args, **kwargs)

    def _can_defer(self, tensors: list[Tensor], written: list[Tensor], kwargs: dict[str, Any]) -> bool:
        on_host = torch.device(kwargs.get("device") or "cpu").type == "cpu" and not kwargs.get("pin_memory")
        is_ordinary = on_host and all(map(_is_ordinary, tensors)) and kwargs.get("generator") is None
        return is_ordinary and all(self.view_of(tensor) for tensor in written)

    def _track(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._memories[storage] = Memory(storage.nbytes())

    def _record(
        self,
        function: Callable[..., Any],
        arguments: Any,
        result: Any,
        written: list[Tensor],
        new: list[Tensor],
        replaces: bool,
        is_random: bool,
    ) -> None:
        """Record an operation. With `replaces`, it sets all of its first argument's storage, whatever that held."""
        # A tensor with values is copied, since the script may go on to change it.
        recorded = _mapped(lambda tensor: self.view_of(tensor) or tensor.detach().clone(), arguments)
        read = [view for view in map(self.view_of, _tensors_in(arguments)) if view][1 if replaces else 0 :]
        operation = RecordedOp(
            position=next(_positions),
            function=function,
            arguments=recorded,
            results=[self.view_of(leaf) if any(leaf is t for t in new) else None for leaf in tree_leaves(result)],
            needs=[view.memory.last for view in read if view.memory.last is not None],
            draw=self._next_draw() if is_random else None,
        )
        for tensor in [*written, *new]:
            self._memories[tensor.untyped_storage()].last = operation

    def _next_draw(self) -> Draw:
        self._was_seeded |= not torch.equal(self._generator_state, torch.get_rng_state())
        return Draw(self._block, next(self._draws), self._next_seed(), self._was_seeded)

    def _next_seed(self) -> int:
        seed = int(torch.randint(2**32, (), device="cpu"))
        self._generator_state = torch.get_rng_state()
        return seed


class _DirectAccess(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _DIRECT_ACCESS:
            self._recording.materialise(args[:1] if function.__name__ == "__deepcopy__" else (args, kwargs))
        return function(*args, **kwargs or {})


class _MetaResult:
    """An operator's result without its values, from a run on the meta device."""

    def __init__(self, result: Any, stand_ins: list[Tensor]) -> None:
        self._result, self._stand_ins = result, stand_ins
        storages = [stand_in.untyped_storage() for stand_in in stand_ins]
        self.has_views = any(t.untyped_storage() is storage for t in _tensors_in(result) for storage in storages)

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> "_MetaResult | None":
        """None if the result depends on the values, or the call is wrong: running it will show."""
        shapes = [tensor.shape for tensor in _tensors_in((args, kwargs))]
        args, kwargs = _mapped(lambda tensor: _empty_as(tensor, "meta"), (args, kwargs))
        stand_ins = _tensors_in((args, kwargs))
        if any(argument.name == "device" for argument in torch_internals.arguments_of(function)):
            kwargs = kwargs | {"device": torch.device("meta")}
        try:
            result = function(*args, **kwargs)
        except Exception:
            return None
        is_meta = all(isinstance(t, Tensor) and t.is_meta and t.layout == torch.strided for t in tree_leaves(result))
        return cls(result, stand_ins) if is_meta and [tensor.shape for tensor in stand_ins] == shapes else None

    def allocate(self, operands: list[Tensor]) -> Any:
        def real(meta: Tensor) -> Tensor:
            operand = next((tensor for tensor, own in zip(operands, self._stand_ins, strict=True) if own is meta), None)
            return _empty_as(meta, "cpu") if operand is None else operand

        return _mapped(real, self._result)


def _empty_as(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors in a call's arguments. torch's `tree_map` is too slow for this."""
    if isinstance(value, (tuple, list)):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, value)
    return found


def _is_ordinary(tensor: Tensor) -> bool:
    unusual = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided and not unusual


def _covers_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    arguments = torch_internals.arguments_of(function)
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return _tensors_in([given.get(a.name) for a in arguments if a.alias_info is not None and a.alias_info.is_write])

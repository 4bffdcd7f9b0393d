"""Building a model without memory for its weights."""

import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from disttrain.compat import torch_internals
from disttrain.loading.history import Memory, View
from disttrain.loading.recording import Recording
from disttrain.models.tensors import replace_memory
from disttrain.runtime import private_names

_ORIGIN = "_disttrain_origin"
# A full collection takes about as long as computing this many bytes of random numbers.
_WORTH_A_COLLECTION = 2**24
_thread, _one_block_at_a_time = threading.local(), threading.Lock()
# How the buffers got their values, in case that was from a weight which is loaded later.
_filled: weakref.WeakKeyDictionary[UntypedStorage, Memory] = weakref.WeakKeyDictionary()


@contextmanager
def empty_weights() -> Iterator[None]:
    """Build a model whose weights take no memory. The trainer then loads or initialises each rank's shards.

    After the block, the parameters are on the meta device, and the buffers have their values. What the block did to
    initialise a parameter is noted, and is done later if `weights=` does not hold that parameter.

    Example:
        with disttrain.empty_weights():
            model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), seed=0)
    """
    if getattr(_thread, "is_recording", False):
        yield
        return
    recording, _thread.is_recording = Recording(), True
    made: list[weakref.ref[nn.Parameter]] = []
    try:
        with private_names.explained(), _noting_parameters(made), recording.active():
            yield
    finally:
        _thread.is_recording = False
        # Also after an exception, since no tensor may be left with memory that was never written.
        _empty_the_parameters(recording, made)
        _filled.update(recording.materialise_the_rest())


@contextmanager
def _noting_parameters(made: list[weakref.ref[nn.Parameter]]) -> Iterator[None]:
    """torch's hooks report a parameter only when a module registers it, and so miss those of a `copy.deepcopy`."""
    with _one_block_at_a_time:
        original = vars(nn.Parameter)["__new__"]

        def new(kind: type, *args: Any, **kwargs: Any) -> nn.Parameter:
            parameter = original(kind, *args, **kwargs)
            if type(parameter) is nn.Parameter and getattr(_thread, "is_recording", False):
                made.append(weakref.ref(parameter))
            return parameter

        nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            nn.Parameter.__new__ = original  # type: ignore[method-assign]


def _empty_the_parameters(recording: Recording, made: list[weakref.ref[nn.Parameter]]) -> None:
    """Move the block's parameters to the meta device."""
    parameters = [parameter for reference in made if (parameter := reference()) is not None]
    made.clear()  # torch cannot replace the memory of a tensor that has weak references.
    for parameter in parameters:
        if (view := recording.view_of(parameter)) is not None:
            replace_memory(parameter, torch.empty_like(parameter, device="meta"))
            _mark(parameter, view)
    if recording.deferred_bytes() > _WORTH_A_COLLECTION:
        gc.collect()  # Otherwise tensors that are garbage would be computed.


@dataclass
class ParameterOrigin:
    """How a parameter was to be initialised."""

    view: View
    # The parameter's count of writes at the end of the block.
    version: int


class EmptyParameter(nn.Parameter):
    """Shows whether it was edited after the block, which a meta tensor silently ignores."""

    @property
    def data(self) -> Tensor:
        # A write through the real `.data` would not be counted.
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # Module.to sets this too: to the parameter itself, or to another type or memory format.
        is_converted = value.shape == self.shape and (value.dtype, value.stride()) != (self.dtype, self.stride())
        is_edit = value is not self and not is_converted
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        if is_edit:
            torch.autograd.graph.increment_version(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy = memo[id(self)] = nn.Parameter(torch.empty_like(self), self.requires_grad)
        if not was_edited(self):
            _mark(copy, vars(self)[_ORIGIN].view)
        return copy


def _mark(parameter: nn.Parameter, view: View) -> None:
    vars(parameter)[_ORIGIN] = ParameterOrigin(view, torch_internals.version_of(parameter))
    parameter.__class__ = EmptyParameter


def origin_of(parameter: Tensor) -> View | None:
    return vars(parameter)[_ORIGIN].view if isinstance(parameter, EmptyParameter) else None


def origin_of_buffer(buffer: Tensor) -> View | None:
    is_plain = type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_nested
    memory = _filled.get(buffer.untyped_storage()) if is_plain else None
    return None if memory is None else View.of(buffer, memory)


def was_edited(parameter: Tensor) -> bool:
    return (
        isinstance(parameter, EmptyParameter)
        and torch_internals.version_of(parameter) != vars(parameter)[_ORIGIN].version
    )


def make_ordinary(parameter: Tensor) -> None:
    if isinstance(parameter, EmptyParameter):
        del vars(parameter)[_ORIGIN]
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]

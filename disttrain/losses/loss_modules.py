"""Traces a loss that begins inside the model: the code of the modules that compute it, but no layer that they call."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from disttrain import nested
from disttrain.compat import torch_internals
from disttrain.losses.tracing import Trace
from disttrain.models.snapshot import MODULE_TABLES
from disttrain.runtime import eager


class LossModules:
    """A module computes a part of the loss if it, or one that it calls, returns or stores a single number."""

    def __init__(self) -> None:
        self.computing: list[nn.Module] = []
        self.is_compiled = False
        # A backend's wrappers around those, and the other modules that they or the model_fn call.
        self._wrappers: list[nn.Module] = []
        self._layers: list[nn.Module] = []

    @contextmanager
    def found(self, wrappers: Collection[nn.Module], is_compiled: bool = False) -> Iterator[None]:
        """Around one eager call. `wrappers` are the modules that a backend has put among the user's."""
        running: list[tuple[nn.Module, list[Tensor]]] = []
        marked: dict[nn.Module, None] = {}
        calls: dict[tuple[nn.Module | None, nn.Module], None] = {}
        thread = threading.get_ident()

        def enter(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread and not isinstance(module, torch.jit.ScriptModule):
                calls[running[-1][0] if running else None, module] = None
                running.append((module, _numbers_in(vars(module))))

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            if threading.get_ident() == thread and running and running[-1][0] is module:
                stored = set(map(id, _numbers_in(vars(module)))) - set(map(id, running[-1][1]))
                is_outermost = all(found in wrappers for found, _ in running[:-1])
                if stored or _numbers_in(output, loosely=is_outermost and module not in wrappers):
                    marked.update(dict.fromkeys(found for found, _ in running))
                running.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
            yield
        self.computing = [module for module in marked if module not in wrappers]
        self._wrappers = [module for module in marked if module in wrappers]
        called = dict.fromkeys(module for caller, module in calls if caller is None or caller in self.computing)
        self._layers = [module for module in called if module not in marked and _has_state(module)]
        # Hooks on a module that was compiled in place would run inside its compiled code.
        has_compiled_hooks = any(torch_internals.compiled_call(layer) is not None for layer in self._layers)
        self.is_compiled = has_compiled_hooks or (
            bool(marked) and (is_compiled or any(map(torch_internals.is_compiled, marked)))
        )

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    @contextmanager
    def followed_by(self, trace: Trace) -> Iterator["_Switch"]:
        switch = _Switch(trace)
        with ExitStack() as hooks:
            if self.is_compiled:
                hooks.enter_context(eager.forced())
            for module in (*self.computing, *self._wrappers, *self._layers):
                hooks.enter_context(module.register_forward_pre_hook(switch.enter, prepend=True))
                if module in self.computing:
                    hooks.enter_context(module.register_forward_pre_hook(switch.begin))
                    hooks.enter_context(module.register_forward_hook(switch.end, prepend=True))
                if module not in self._layers:
                    hooks.enter_context(module.register_forward_hook(switch.relink))
                hooks.enter_context(module.register_forward_hook(switch.leave))
            yield switch

    def forward(self, trace: Trace, backend: Any, model_fn: Callable[[Any, Any], Any], x: Any) -> Any:
        with self.followed_by(trace) as switch:

            def call(model: Any, x: Any) -> Any:
                with trace:
                    output = model_fn(model, x)
                    switch.end(None, None, output)
                return output

            # A backend remembers what each model_fn needs.
            call.stands_for = model_fn  # type: ignore[attr-defined]
            output = backend.forward(call, x)
        switch.relink(None, None, output)
        return output


class _Switch:
    """Hooks that keep the trace on in a module's own code, and off in its layers and in a backend's hooks."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._was_on: list[bool] = []
        self._returned: list[Tensor] = []

    def enter(self, *_: Any) -> None:
        self._was_on.append(self._trace.is_on)
        self._trace.switch(False)

    def begin(self, *_: Any) -> None:
        self._trace.switch(True)

    def end(self, _: Any, __: Any, output: Any) -> None:
        self._trace.switch(False)
        self._returned = _numbers_in(output, loosely=True)

    def relink(self, _: Any, __: Any, output: Any) -> None:
        """A backend may replace a module's outputs by views or casts, which the trace must know for the originals."""
        copies = _numbers_in(output, loosely=True)
        for earlier, later in zip(self._returned, copies, strict=False):
            if later.dtype != earlier.dtype or later.data_ptr() == earlier.data_ptr():
                self._trace.relink(earlier, later)
        self._returned = copies

    def leave(self, *_: Any) -> None:
        self._trace.switch(self._was_on.pop())


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _numbers_in(value: Any, loosely: bool = False) -> list[Tensor]:
    """With `loosely`, also a loss of the shape [1]."""
    found = (leaf for leaf in nested.leaves(_members_of(value)) if type(leaf) is not nn.Parameter)
    return [
        t for t in found if isinstance(t, Tensor) and t.shape in ((), (1,))[: 1 + loosely] and t.is_floating_point()
    ]


def _members_of(value: Any) -> Any:
    if isinstance(value, dict):  # A module's attributes hold its tables of children, parameters and hooks.
        return [item for key, item in value.items() if key not in MODULE_TABLES]
    return nested.members(value) or [value]

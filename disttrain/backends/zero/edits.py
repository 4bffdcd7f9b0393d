"""Follows a script's edits of the weights, which ZeRO keeps twice: in the model, and as master weights.

An edit through `model.parameters()` is copied into the master weights before they are read or stepped. An edit through
`optimizer.param_groups` is sent to the model before it next runs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from disttrain.compat import torch_internals
from disttrain.runtime import backend_code, comm
from disttrain.runtime.checks import Checks
from disttrain.runtime.devices import read_together

FIX = "Edit the weights with trainer.weights.apply_ or trainer.weights.set, or before creating the trainer."

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class TwoCopies(Protocol):
    """What `Edits` needs of a model under ZeRO."""

    parameters: dict[str, nn.Parameter]
    stepped: set[str]
    checks: Checks

    def model_part(self, name: str) -> Tensor: ...
    def master_part(self, name: str) -> Tensor: ...
    def collect_edit(self, name: str, written: bool, has_aliases: bool) -> bool: ...
    def weights_changed(self) -> None: ...


class Edits:
    """Keeps both copies equal."""

    def __init__(self, backend: TwoCopies, masters: list[Tensor]) -> None:
        self._backend = backend
        self._masters = [(master, watch(master)) for master in masters]
        self._watches = {name: watch(parameter) for name, parameter in backend.parameters.items()}

    def forget(self) -> None:
        """Forget all writes so far, since both copies agree now."""
        for master, found in self._masters:
            found.reset(master)
        for name, found in self._watches.items():
            found.reset(self._backend.parameters[name])

    def sync(self) -> None:
        self.publish()
        self.absorb(self._watches)

    def _masters_were_written(self) -> bool:
        return any(found.was_written(master) for master, found in self._masters)

    def publish(self) -> None:
        """If the master weights were edited, send them to the model. That needs all ranks."""
        if not self._masters_were_written():
            return
        comm.meet("send the optimizer's weights to the model")
        backend = self._backend
        for name, found in self._watches.items():
            if name in backend.stepped and found.was_written(backend.parameters[name]):
                backend.checks.stop_alone(
                    "weight_edits",
                    f"{name} was edited both in the model and through the optimizer's groups. Under ZeRO these are "
                    f"two copies, and the edit to the model is lost. {FIX}",
                )
        backend.weights_changed()

    @torch.no_grad()
    def absorb(self, names: Iterable[str]) -> None:
        """Copy the edits to these parameters into the master weights. Each rank does that alone."""
        if self._masters_were_written():
            return  # They are newer than the model's, and about to be published.
        for name in names:
            parameter, found = self._backend.parameters[name], self._watches[name]
            if self._backend.collect_edit(name, found.was_written(parameter), found.has_aliases):
                model, master = self._pair(name)
                # What the edit left alone keeps the digits that 16 bits cannot hold.
                master.copy_(torch.where(model == master.to(model.dtype), master, model))
            found.reset(parameter)

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        """This rank's elements in both copies, on one device. Writing to the second does not count as an edit."""
        master = self._backend.master_part(name).data
        return self._backend.model_part(name).to(master.device), master

    @torch.no_grad()
    def check(self) -> None:
        """Look for an edit that left no trace but its values. All ranks call this, after `sync`."""
        backend = self._backend
        if "weight_edits" in backend.checks.skipped:
            return
        names, differences = sorted(backend.stepped), []
        for name in names:
            # The two are compared on the model's device, since a copy to the host would wait for it once per parameter.
            model, master = backend.model_part(name), backend.master_part(name).data
            master = master.to(model.device, non_blocking=not model.is_cpu)
            differences.append(_differ(model, master.to(model.dtype)))
        first = next((index for index, odd in enumerate(read_together(differences)) if odd), len(names))
        first = int(comm.merge("compare the master weights", [first], [min])[0])
        if first < len(names):
            backend.checks.stop(
                "weight_edits",
                f"{names[first]} differs between the model and ZeRO's master weights, so an edit reached only one of "
                f"them, as one through NumPy does. {FIX}",
            )

    def take_gradient_read(self) -> str | None:
        """A parameter whose `.grad` the script has asked for since the last call."""
        name = next((name for name, found in self._watches.items() if found.gradient_read), None)
        if name is not None:
            for found in self._watches.values():
                found.gradient_read = False
        return name


def _differ(first: Tensor, second: Tensor) -> Tensor:
    """Whether they differ, with two NaNs as equal. `torch.isclose` takes several times as long."""
    if first.is_cpu and torch.equal(first, second):
        return torch.tensor(False)
    return ((first != second) & ~(first.isnan() & second.isnan())).any()


@dataclass
class Watch:
    """Notices that a script wrote to a tensor, without reading its values.

    Autograd counts in-place writes. A write through `.data` escapes that count, so a watched
    tensor becomes an instance of a subclass that remembers what `.data` gave out. Nothing else about it changes.
    """

    version: int
    aliases: list[Tensor] = field(default_factory=list)
    written_through_data: bool = False
    # The script may keep what `.data` gave it, and write to that at any time.
    has_aliases: bool = False
    gradient_read: bool = False

    def was_written(self, tensor: Tensor) -> bool:
        self.drop_aliases()
        return self.written_through_data or torch_internals.version_of(tensor) != self.version

    def drop_aliases(self) -> None:
        self.written_through_data |= any(
            not alias.is_inference() and torch_internals.version_of(alias) for alias in self.aliases
        )
        self.aliases.clear()

    def reset(self, tensor: Tensor) -> None:
        self.version, self.written_through_data = torch_internals.version_of(tensor), False
        self.aliases.clear()


_watches = WeakTensorKeyDictionary()


def _watch_if_from_script(tensor: Tensor) -> Watch | None:
    return None if backend_code.is_running() else _watches.get(tensor)


def _get_data(tensor: Tensor) -> Tensor:
    alias: Tensor = _DATA.__get__(tensor)
    if found := _watch_if_from_script(tensor):
        found.aliases.append(alias)
        found.has_aliases = True
    return alias


def _set_data(tensor: Tensor, value: Tensor) -> None:
    # `model.to(device)` assigns each parameter to itself.
    if (found := _watch_if_from_script(tensor)) and value is not tensor:
        found.written_through_data = True
    elif found := _watches.get(tensor):
        found.drop_aliases()  # They would keep the memory that ZeRO-3 is freeing.
    _DATA.__set__(tensor, value)


def _get_grad(tensor: Tensor) -> Any:
    if found := _watch_if_from_script(tensor):
        found.gradient_read = True
    return _GRAD.__get__(tensor)


class WatchedParameter(nn.Parameter):
    data = property(_get_data, _set_data)
    grad = property(_get_grad, _GRAD.__set__, _GRAD.__delete__)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        # Registering a parametrization sets the weight to itself, which autograd would count as a write.
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)


class WatchedTensor(Tensor):
    # As for nn.Parameter, results are plain tensors.
    __torch_function__ = torch_internals.PLAIN_RESULTS
    data = property(_get_data, _set_data)


def watch(tensor: Tensor) -> Watch:
    """Start a new watch. Of another subclass, only the writes that autograd counts are seen."""
    if type(tensor) is nn.Parameter:
        tensor.__class__ = WatchedParameter
    elif type(tensor) is Tensor:
        tensor.__class__ = WatchedTensor
    found = _watches[tensor] = Watch(torch_internals.version_of(tensor))
    return found

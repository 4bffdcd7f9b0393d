"""Optimizers that step outside a sharded backend, on tensors of their own that stand for the parameters.

They need nothing of the backend but its shards, so they serve FSDP and ZeRO alike.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.optimizers import Updater, WholeState
from disttrain.backends.step_counts import one_step_in_pieces
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.shards import ShardSpec
from disttrain.shards.routes import Routes, choose_owners

# The elements of whole tensors that a rank steps at a time. It holds about six times as many while they travel.
BUCKET_ELEMENTS = 2**24
# How deep an optimizer's attributes are searched for parameters.
_DEEPEST = 3


class Idle(Optimizer):
    """Stands in for optimizers that step outside a backend that cannot run without one."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class _ProxyUpdater(Updater):
    """Replaces the optimizer's parameters by proxy tensors, and copies what it does to them into the shards."""

    def _adopt(self, before: WholeState | None) -> None:
        if before is None:
            before = WholeState.of(self.optimizer, self.parameters.by_name)
            if before.state and not self.backend.whole_weights:
                raise ConfigurationError(
                    f"This {type(self.optimizer).__name__} has made its state from shards, which it cannot step here. "
                    "Build it before the model's first trainer, or use one that makes its state in the first step."
                )
        self._groups: list[list[str]] = []
        self._tensors: dict[str, nn.Parameter] = {}
        self._take_groups(before.groups)
        self._drop_state_of_tensors(self.states)
        self._shard_state(before)
        # A schedule-free optimizer moves the weights in these two.
        for name in ("train", "eval"):
            if callable(method := getattr(self.optimizer, name, None)):
                setattr(self.optimizer, name, self._on_the_weights(method))

    def _take_groups(self, added: list[list[str]]) -> None:
        for group, names in zip(self.optimizer.param_groups[len(self._groups) :], added, strict=True):
            self._tensors |= {name: self._tensor_for(name) for name in names}
            tensors = [self._tensors[name] for name in names]
            for parameter, tensor in zip(group["params"], tensors, strict=True):
                vars(tensor).update(attributes_of(parameter))
            _redirect(self.optimizer, dict(zip(map(id, group["params"]), tensors, strict=True)))
            group["params"][:] = tensors
        self._groups += added

    def _tensor_for(self, name: str) -> nn.Parameter:
        raise NotImplementedError

    def begin_update(self) -> None:
        if len(self.optimizer.param_groups) > len(self._groups):
            self._take_groups(self._names_in(self.optimizer.param_groups[len(self._groups) :]))

    def group_names(self) -> list[list[str]]:
        self.begin_update()
        return self._groups

    def _on_the_weights(self, method: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> None:
            comm.meet(f"call the optimizer's {method.__name__}")
            self.backend.reshard()
            self._apply(functools.partial(method, *args, **kwargs), is_step=False)
            self.backend.weights_changed()

        return call

    def step(self) -> None:
        self._apply(self.optimizer.step, is_step=True)

    def _apply(self, method: Callable[[], Any], is_step: bool) -> None:
        raise NotImplementedError

    def _local_part(self, name: str, tensor: Tensor) -> Tensor:
        return tensor


class ShardUpdater(_ProxyUpdater):
    """For an optimizer that treats each element alone. Its tensors share the memory of this rank's master weights."""

    def _tensor_for(self, name: str) -> nn.Parameter:
        if self.parameters.is_outside_the_backend(name):
            return self.parameters.by_name[name]
        (shard,) = self.parameters.weights([name])
        assert shard.data is not None
        return nn.Parameter(shard.data, requires_grad=shard.data.is_floating_point() or shard.data.is_complex())

    def _stepped(self, name: str) -> Tensor | None:
        return self._tensors[name] if self.spec(name).length else None

    @torch.no_grad()
    def _apply(self, method: Callable[[], Any], is_step: bool) -> None:
        parameters = self.parameters
        names = [name for name in self._tensors if self.spec(name).length]
        names = [name for name in names if not parameters.is_outside_the_backend(name)]
        masters = {shard.spec.name: shard.data for shard in parameters.weights(names) if shard.data is not None}
        for name, master in masters.items():
            if not self._tensors[name].is_set_to(master):  # FSDP allocates its shards anew as it starts.
                self._tensors[name].data = master
        for shard in parameters.gradients(filter(parameters.has_gradient, names)) if is_step else []:
            tensor = self._tensors[shard.spec.name]
            if shard.data is not None:
                gradient = shard.data.to(tensor).view(tensor.shape)
                tensor.grad = gradient if shard.scale == 1 else gradient / shard.scale
        method()
        for name, master in masters.items():
            self._tensors[name].grad = None
            if not self._tensors[name].is_set_to(master):  # The optimizer has assigned to `.data`.
                master.copy_(self._tensors[name])


class OwnerUpdater(_ProxyUpdater):
    """For an optimizer that needs whole tensors. Each tensor has one owner, which keeps its state and steps it.

    Between steps, the optimizer's tensors have the parameters' shapes, but no values.
    """

    def _adopt(self, before: WholeState | None) -> None:
        self._home = torch.device("cpu") if self.backend.is_offloaded else self.backend.device
        self._owners: dict[str, int] = {}
        self._loads = [0] * comm.world.size
        super()._adopt(before)

    @property
    def holds_whole_tensors(self) -> bool:
        return True

    def _take_groups(self, added: list[list[str]]) -> None:
        super()._take_groups(added)
        parameters, trainable = self.parameters, set(self.parameters.trainable_names())
        sizes = {name: parameters.spec(name).numel for names in added for name in names}
        self._owners |= choose_owners({n: size for n, size in sizes.items() if n in trainable}, self._loads)
        self._owners |= choose_owners({n: size for n, size in sizes.items() if n not in trainable}, self._loads[:])
        dtypes = {name: parameters.master_dtype(name) for name in self._owners}
        self._routes = Routes([parameters.spec(name) for name in self._owners], dtypes, self._owners, BUCKET_ELEMENTS)

    def _tensor_for(self, name: str) -> nn.Parameter:
        placeholder = self._placeholder(name)
        return nn.Parameter(placeholder, requires_grad=placeholder.is_floating_point() or placeholder.is_complex())

    def _placeholder(self, name: str) -> Tensor:
        zero = torch.zeros((), dtype=self.parameters.master_dtype(name), device=self._home)
        return zero.expand(self.parameters.spec(name).shape)

    def spec(self, name: str) -> ShardSpec:
        whole, is_owner = self.parameters.spec(name), self._owners[name] == comm.world.rank
        return ShardSpec(name, whole.shape, 0, whole.numel if is_owner else 0, is_owner)

    def _stepped(self, name: str) -> Tensor | None:
        return self._tensors[name] if self._owners[name] == comm.world.rank else None

    def speaker_of(self, names: list[str]) -> int:
        return next((self._owners[name] for name in names if self.parameters.by_name[name].requires_grad), 0)

    @torch.no_grad()
    def _apply(self, method: Callable[[], Any], is_step: bool) -> None:
        parameters, device = self.parameters, self.backend.device
        with one_step_in_pieces(self.optimizer) as call:
            # Every rank makes one call at least, so that its scheduler and the optimizer's own counts see a step.
            has_called = False
            for bucket in self._routes.buckets:
                names = list(filter(parameters.has_gradient, bucket)) if is_step else bucket
                if not names:
                    continue
                masters = parameters.weights(names)
                sources = [masters, parameters.gradients(names)] if is_step else [masters]
                own = self._fill(self._routes.collect(list(zip(*sources, strict=True)), device))
                if own:
                    call(method, own.values())
                    has_called = True
                self._routes.deliver(own, masters, device)
                for name, tensor in own.items():
                    tensor.grad, tensor.data = None, self._placeholder(name)
            if not has_called:
                call(method, [])

    def _fill(self, wholes: dict[str, list[Tensor]]) -> dict[str, nn.Parameter]:
        for name, (weight, *gradient) in wholes.items():
            self._tensors[name].data = weight.to(self._home)
            self._tensors[name].grad = gradient[0].to(self._home) if gradient else None
        return {name: self._tensors[name] for name in wholes}


# What an optimizer knows of single parameters beside its groups: their attributes, and tables by parameter or id


def attributes_of(parameter: Tensor) -> dict[str, Any]:
    """The attributes that a script may have set, such as `lr_scale`, and not those of a backend."""
    found = vars(parameter).items()
    return {key: value for key, value in found if not key.startswith(("_", "ds_")) and not callable(value)}


def settings_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """The choices that an optimizer has noted in a parameter's state, such as `use_muon`."""
    return {key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, (bool, str))}


def tells_parameters_apart(optimizer: Optimizer) -> bool:
    """Whether it may treat one parameter unlike another of the same group."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(attributes_of(parameter) or settings_of(optimizer, parameter) for parameter in held):
        return True
    stand_ins = {id(parameter): Tensor() for parameter in held}
    return any(_redirected(table[key], stand_ins) is not table[key] for table, key in _entries(optimizer))


def _redirect(optimizer: Optimizer, replacements: Mapping[int, Tensor]) -> None:
    """Make the optimizer's tables name other tensors, which are given by the ids of those that they replace."""
    for table, key in _entries(optimizer):
        table[key] = _redirected(table[key], replacements)


def _entries(optimizer: Optimizer) -> list[tuple[dict[str, Any], str]]:
    tables = [vars(optimizer), *optimizer.param_groups]
    return [(table, key) for table in tables for key in table if key not in ("param_groups", "state", "params")]


def _redirected(value: Any, replacements: Mapping[int, Tensor], depth: int = 0) -> Any:
    """A copy of `value` with the replacements, or `value` itself if it names none of those tensors."""
    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if type(value) is int:
        return id(replacements[value]) if value in replacements else value
    if depth == _DEEPEST or not (isinstance(value, dict) or type(value) in (list, tuple, set, frozenset)):
        return value
    before = [part for pair in value.items() for part in pair] if isinstance(value, dict) else list(value)
    after = [_redirected(part, replacements, depth + 1) for part in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if not isinstance(value, dict):
        return type(value)(after)
    table = copy.copy(value)
    table.clear()
    table.update(zip(after[::2], after[1::2], strict=True))
    return table

"""Steps a trainer's optimizers, and gives their state as shards by plain name."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.parameters import Parameters
from disttrain.errors import ConfigurationError
from disttrain.nested import to_device
from disttrain.shards import Shard, ShardSpec, copy_part

# The optimizers of all trainers. They may step shards, which differ between ranks by design.
trainers_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# Optimizer state that is one number per parameter, even when the parameter is a single number too.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


@dataclass
class WholeState:
    """What an optimizer held before its model was distributed, by plain name, since sharding replaces parameters."""

    groups: list[list[str]]
    state: dict[str, dict[str, Any]]
    dtypes: dict[str, torch.dtype]

    @classmethod
    def of(cls, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> "WholeState":
        names = {id(parameter): name for name, parameter in parameters.items()}
        return cls(
            # A replicated model may have lost a layer that its earlier optimizer still holds.
            groups=[[names[id(p)] for p in group["params"] if id(p) in names] for group in optimizer.param_groups],
            state={name: optimizer.state[p] for name, p in parameters.items() if p in optimizer.state},
            dtypes={name: parameter.dtype for name, parameter in parameters.items()},
        )


def _is_expanded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and 0 in value.stride()


class Updater:
    """Steps one optimizer on a distributed model. This class serves one process, DDP and FSDP.

    `before` is what the optimizer held before the model was distributed. It is None if the optimizer came later.
    """

    def __init__(self, parameters: Parameters, optimizer: Optimizer, before: WholeState | None) -> None:
        self.backend, self.parameters, self.optimizer = parameters.backend, parameters, optimizer
        self._adopt(before)

    def _adopt(self, before: WholeState | None) -> None:
        """Leave the optimizer holding the tensors that it will step, with its state beside them."""
        if before is None:
            return
        if self.backend.sharded:
            for group, names in zip(self.optimizer.param_groups, before.groups, strict=True):
                group["params"][:] = [self.backend.parameters[name] for name in names]
            self._drop_state_of_tensors(self.states)
            self._shard_state(before)
            return
        device = self.backend.device
        for state in self.optimizer.state.values():
            state.update({key: to_device(value, device) for key, value in state.items() if key != "step"})
            state.update({key: value.contiguous() for key, value in state.items() if _is_expanded(value)})

    def begin_run(self) -> None:
        """Refuse a run that this optimizer cannot make."""

    def begin_update(self) -> None:
        """Follow what was done to the optimizer since the last step, or refuse it."""

    def check_step(self) -> None:
        """Stop, before any optimizer steps, if this one would not give the plain update."""

    def step(self) -> None:
        """Step the optimizer, inside the backend's `stepping`."""
        self.optimizer.step()

    def group_names(self) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        return self._names_in(self.optimizer.param_groups)

    def _names_in(self, groups: list[dict[str, Any]]) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self.parameters.by_name.items()}
        if any(id(parameter) not in names for group in groups for parameter in group["params"]):
            raise ConfigurationError(
                "A group that was added to the optimizer has parameters that the trainer does not know. Those of "
                "the loss must be in an optimizer when the trainer is created."
            )
        return [[names[id(parameter)] for parameter in group["params"]] for group in groups]

    @property
    def holds_whole_tensors(self) -> bool:
        """Whether a rank that has any of a parameter's state has all of it."""
        return not self.backend.sharded

    def spec(self, name: str) -> ShardSpec:
        """The elements of a parameter whose state this rank keeps."""
        return self.parameters.spec(name)

    def speaker_of(self, names: list[str]) -> int:
        """A rank that steps some of these parameters, and so has the counts that their group keeps."""
        return 0

    def _stepped(self, name: str) -> Tensor | None:
        of_loss = self.parameters.of_loss
        return of_loss[name] if name in of_loss else self.backend.stepped_tensor(name)

    def _local_part(self, name: str, tensor: Tensor) -> Tensor:
        return self.backend.local_part(name, tensor)

    @property
    def states(self) -> Any:
        """The `state` of the optimizer that really steps."""
        return self.optimizer.state

    @torch.no_grad()
    def state_of(self, name: str) -> dict[str, Any]:
        """A parameter's optimizer state here: a `Shard` for what exists per element, else the value."""
        if (stepped := self._stepped(name)) is None:
            return {}
        state = {}
        for key, value in self.states.get(stepped, {}).items():
            per_element = isinstance(value, Tensor) and value.shape == stepped.shape and key not in _SCALAR_STATE
            state[key] = Shard(self.spec(name), self._local_part(name, value)) if per_element else value
        return state

    @torch.no_grad()
    def allocate_state(self, name: str, key: str, dtype: torch.dtype | None = None) -> Shard:
        """This rank's part of a state that exists per element. It starts as zeros if it is new."""
        if (stepped := self._stepped(name)) is None:
            return Shard(self.spec(name), None)
        state = self.states[stepped]
        if key not in state:
            state[key] = torch.zeros_like(stepped, dtype=dtype)
        return Shard(self.spec(name), self._local_part(name, state[key]))

    def set_state_value(self, name: str, key: str, value: Any) -> None:
        """Set a state that exists once per parameter, such as the step count."""
        if (stepped := self._stepped(name)) is None:
            return
        if isinstance(value, Tensor):
            # As in torch, a step count stays on the host unless the optimizer's kernel reads it.
            in_kernel = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
            value = value.to(stepped.device if key != "step" or in_kernel else "cpu", copy=True)
        elif isinstance(value, (list, tuple, dict)):
            value = to_device(value, stepped.device)
        state = self.states[stepped]
        # Parameters that lie in one flat tensor share its step count.
        state[key] = max(state[key], value) if key == "step" and key in state else value

    def note_step_counts(self, counts: dict[str, float]) -> None:
        """Learn at a resume how often each parameter has been stepped. ZeRO keeps only one count per group."""

    def _drop_state_of_tensors(self, states: dict[Any, Any]) -> None:
        for tensor in [key for key in states if isinstance(key, Tensor)]:
            del states[tensor]

    def _shard_state(self, before: WholeState) -> None:
        for name, state in before.state.items():
            spec = self.spec(name)
            for key, value in state.items():
                if not isinstance(value, Tensor) or key in _SCALAR_STATE or value.shape != spec.shape:
                    self.set_state_value(name, key, value)
                    continue
                # State of the parameter's type follows the master weights, and any other keeps its own.
                dtype = None if value.dtype == before.dtypes[name] else value.dtype
                copy_part(value, self.allocate_state(name, key, dtype))


class Optimizers:
    """A trainer's optimizers, which step together.

    `members` has an `Updater` for each of the user's optimizers. `last` is one that the backend adds to them.
    """

    def __init__(self, parameters: Parameters, members: Sequence[Updater], last: Updater | None = None) -> None:
        self.backend, self.parameters, self.members = parameters.backend, parameters, list(members)
        # The user's own objects.
        self.plain = [member.optimizer for member in members]
        self._all = [*members, last] if last else self.members
        # The steps since the current run began.
        self.steps = 0
        self._group_counts = self._count_groups()

    def are_for(self, optimizers: Sequence[Optimizer]) -> bool:
        return list(map(id, optimizers)) == list(map(id, self.plain))

    def _count_groups(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self.plain]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Open during a trainer's `run`."""
        self.steps = 0
        trainers_optimizers.update(self.plain)
        for updater in self._all:
            updater.begin_run()
        yield

    def begin_update(self) -> None:
        for updater in self._all:
            updater.begin_update()
        if len(self.members) > 1 and (counts := self._count_groups()) != self._group_counts:
            self._group_counts = counts
            names = [[name for group in member.group_names() for name in group] for member in self.members]
            refuse_overlap(self.plain, names)

    def rates(self) -> list[float]:
        """The learning rates of all groups. An optimizer that chooses its own, as an Adafactor may, gives NaN."""
        found = [group.get("lr") for optimizer in self.plain for group in optimizer.param_groups]
        return [float("nan" if rate is None else rate) for rate in found]

    def step(self, usage_agrees: bool) -> None:
        """Apply the gradients. `usage_agrees` says that all ranks' backward passes reached the same parameters."""
        self.steps += 1
        with self.backend.stepping(usage_agrees, self.steps):
            for updater in self._all:
                updater.check_step()
            for updater in self._all:
                updater.step()


def refuse_overlap(optimizers: Sequence[Optimizer], names: Sequence[Sequence[str]]) -> None:
    holders: dict[str, int] = {}
    for index, held in enumerate(names):
        for name in held:
            if (first := holders.setdefault(name, index)) != index:
                both = " and ".join(f"{i + 1} ({type(optimizers[i]).__name__})" for i in (first, index))
                raise ConfigurationError(
                    f"{name} is in the optimizers {both}, and would be stepped twice. Give each parameter to one; a "
                    "tied weight has several names."
                )

"""Checks a trainer's optimizers before the model is changed, and afterwards gives each the `Updater` that it needs."""

from collections.abc import Sequence

from torch.optim import Optimizer

from disttrain.backends.model import DistributedModel
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.optimizers import check_parameters, needs_whole_tensors
from disttrain.backends.parameters import Parameters, held_by
from disttrain.backends.sharded_optimizers import OwnerUpdater, ShardUpdater
from disttrain.backends.updater import Idle, Updater, WholeState
from disttrain.backends.updaters import Optimizers
from disttrain.errors import RankMismatchError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks


class OptimizerPlan:
    """`may_have_lost_layers` accepts optimizers that an earlier trainer of a replicated model had."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        info: ModelInfo,
        loss_fn: object,
        sharded: bool,
        checks: Checks,
        may_have_lost_layers: bool = False,
    ) -> None:
        self._optimizers = optimizers
        self._of_loss = held_by(optimizers, loss_fn, info.model)
        if not may_have_lost_layers:
            check_parameters(optimizers, info.parameters(), self._of_loss)
        self.note_state(info)
        self._require_same_on_all_ranks()
        shapes = info.shapes | {name: tuple(parameter.shape) for name, parameter in self._of_loss.items()}
        self._need_whole_tensors = [
            sharded
            and needs_whole_tensors(optimizer, [[len(shapes[n]) for n in names] for names in before.groups], checks)
            for optimizer, before in zip(optimizers, self._before, strict=True)
        ]

    def note_state(self, info: ModelInfo) -> None:
        known = info.parameters() | self._of_loss
        self._before = [WholeState.of(optimizer, known) for optimizer in self._optimizers]

    def _require_same_on_all_ranks(self) -> None:
        kinds = " and ".join(type(optimizer).__name__ for optimizer in self._optimizers)
        everyone = comm.gather_objects("compare the optimizers", kinds)
        if len(set(everyone)) > 1:
            raise RankMismatchError(
                f"The ranks built different optimizers ({comm.describe_ranks(everyone)}). Build the same on every rank."
            )

    def updaters(self, backend: DistributedModel, own_class: type[Updater], came_later: bool) -> Optimizers:
        """`own_class` is the backend's. `came_later` says that the optimizers were built on the distributed model."""
        parameters = Parameters(backend, self._of_loss)
        classes: list[type[Updater]] = []
        for before, needs_whole in zip(self._before, self._need_whole_tensors, strict=True):
            is_mixed = any(parameters.is_beside_the_backend(name) for names in before.groups for name in names)
            is_one_of_several = backend.takes_one_optimizer and len(self._optimizers) > 1
            if needs_whole:
                classes.append(OwnerUpdater)
            elif (backend.sharded and is_mixed) or is_one_of_several:
                classes.append(ShardUpdater)
            else:
                classes.append(own_class)
        last = None
        if backend.takes_one_optimizer and classes != [own_class]:
            names = [name for before in self._before for names in before.groups for name in names]
            last = own_class(parameters, Idle([backend.parameters[n] for n in names if n not in self._of_loss]), None)
        members = [
            kind(parameters, optimizer, None if came_later else before)
            for kind, optimizer, before in zip(classes, self._optimizers, self._before, strict=True)
        ]
        return Optimizers(parameters, members, last)

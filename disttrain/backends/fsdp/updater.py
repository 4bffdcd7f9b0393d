"""An optimizer on FSDP's shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from disttrain.backends.fsdp.model import Fsdp
from disttrain.backends.fsdp.weights import Role, weight_behind
from disttrain.backends.updater import Updater, WholeState


class FsdpUpdater(Updater):
    backend: Fsdp

    def _adopt(self, before: WholeState | None) -> None:
        if before is None:
            return
        for group, names in zip(self.optimizer.param_groups, before.groups, strict=True):
            group["params"][:] = [self.backend.parameters[name] for name in names]
        self._drop_state_of_tensors(self.states)
        self._shard_state(before)

    @contextmanager
    def training(self) -> Iterator[None]:
        with super().training(), register_optimizer_step_pre_hook(self._check_other_optimizer):
            yield

    def _check_other_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        checks = self.backend.checks
        if optimizer is self.optimizer or not checks.wants("optimizers"):
            return
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if weight := weight_behind(parameter, Role.REPLACED):
                checks.tell(
                    "optimizers",
                    f"A second {type(optimizer).__name__} holds {weight.name} from before FSDP replaced it, so its "
                    "step moves nothing. Create that optimizer after the trainer.",
                )
                return

    def _step(self, usage_agrees: bool) -> None:
        self.backend.agree_on_usage(usage_agrees)
        # A handler may have called the model since the backward pass.
        self.backend.reshard()
        with self.backend.gathering.unwatched():
            super()._step(usage_agrees=True)

"""An optimizer on FSDP's shards."""

from disttrain.backends.updater import Updater, WholeState


class FsdpUpdater(Updater):
    def _adopt(self, before: WholeState | None) -> None:
        if before is None:
            return
        for group, names in zip(self.optimizer.param_groups, before.groups, strict=True):
            group["params"][:] = [self.backend.parameters[name] for name in names]
        self._drop_state_of_tensors(self.states)
        self._shard_state(before)

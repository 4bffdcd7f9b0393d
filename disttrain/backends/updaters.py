"""A trainer's optimizers, which step together."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from disttrain.backends.optimizers import refuse_overlap, trainers_optimizers
from disttrain.backends.parameters import Parameters
from disttrain.backends.updater import Updater


class Optimizers:
    """`members` has an `Updater` for each of the user's optimizers. `last` is one that the backend adds to them."""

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
        with ExitStack() as stack:
            for updater in self._all:
                stack.enter_context(updater.training())
            yield

    def begin_update(self) -> None:
        for updater in self._all:
            updater.begin_update()
        if len(self.members) > 1 and (counts := self._count_groups()) != self._group_counts:
            self._group_counts = counts
            names = [[name for group in member.group_names() for name in group] for member in self.members]
            refuse_overlap(self.plain, names)

    def rates(self) -> list[float]:
        """Of all groups in turn. An optimizer that chooses its own rate, as Transformers' Adafactor may, gives NaN."""
        found = (group.get("lr") for optimizer in self.plain for group in optimizer.param_groups)
        return [float("nan" if rate is None else rate) for rate in found]

    def step(self, usage_agrees: bool) -> None:
        """Apply the gradients. `usage_agrees` says that all ranks' backward passes reached the same parameters."""
        self.steps += 1
        with self.backend.stepping(usage_agrees, self.steps):
            for updater in self._all:
                updater.check_step()
            for updater in self._all:
                updater.step()

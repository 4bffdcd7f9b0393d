"""Which checks of the user's script run, and how each stops the run or gives its advice."""

from collections.abc import Collection

from disttrain.errors import ConfigurationError, DisttrainError
from disttrain.runtime import comm

# What `skip_checks` takes. The manual says what each one looks at.
NAMES = (
    "batch_size",
    "batchnorm",
    "collectives",
    "data",
    "eval_mode",
    "gradients",
    "handlers",
    "loss",
    "optimizers",
    "padding",
    "replicas",
    "schedule",
    "second_pass",
    "weight_edits",
)


def is_due(number: int) -> bool:
    """Whether the costly checks run in this update: early, and then rarely. `number` counts from 1 in each run."""
    return number in (1, 2, 16, 128) or number % 1024 == 0


class Checks:
    """Knows which checks `skip_checks` has switched off. All ranks must `stop` or `warn` together."""

    def __init__(self, skip: str | Collection[str] = ()) -> None:
        if isinstance(skip, str):
            skip = NAMES if skip == "all" else [skip]
        if not isinstance(skip, Collection) or any(name not in NAMES for name in skip):
            raise ConfigurationError(f'skip_checks must be "all" or a list of names from {NAMES}, but is {skip!r}.')
        self.skipped = sorted(set(skip))
        self._has_advised: set[str] = set()
        # The error with which a check has stopped the run. The engine saves the run before it lets that through.
        self.failure: DisttrainError | None = None

    def is_on(self, name: str) -> bool:
        return name not in self.skipped

    def stop(self, name: str, message: str, kind: type[DisttrainError] = ConfigurationError) -> None:
        """Raise, unless this check is off. `message` names the cause and the fix."""
        if self.is_on(name):
            self.failure = kind(_with_a_way_out(name, message))
            raise self.failure

    def stop_alone(self, name: str, message: str) -> None:
        """As `stop`, where the other ranks may not know of it. Nothing is saved, since that needs them all."""
        if comm.world.size == 1:
            self.stop(name, message)
        elif self.is_on(name):
            raise ConfigurationError(_with_a_way_out(name, message))

    def warn(self, name: str, message: str) -> None:
        """Give advice once, unless this check is off. It is for a run that does what its script says."""
        if self.is_on(name) and name not in self._has_advised:
            self._has_advised.add(name)
            comm.warn(f'{message} If this is intended, pass skip_checks=["{name}"].')


def _with_a_way_out(name: str, message: str) -> str:
    return f'{message} To go on regardless, pass skip_checks=["{name}"].'

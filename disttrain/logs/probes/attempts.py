"""A measurement that fails is left out of the logs, and the run goes on."""

from collections.abc import Callable
from typing import Any, TypeVar

from disttrain.errors import DisttrainError
from disttrain.runtime import comm, messages

T = TypeVar("T")


class Attempts:
    """Takes one kind of measurement on this rank, which must not communicate, and reports the first failure."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._has_failed = False

    def take(self, fallback: T, measure: Callable[..., T], *arguments: Any) -> T:
        try:
            return measure(*arguments)
        except Exception as error:  # Formulas and drivers fail in ways that we cannot list.
            if not self._has_failed:
                # No Python warning, since a filter could turn that into an error on this rank alone.
                reason = str(error) if isinstance(error, DisttrainError) else repr(error)
                messages.logger.warning(
                    "rank %d cannot measure %s, so the logs leave that out: %s", comm.world.rank, self._subject, reason
                )
            self._has_failed = True
            return fallback

"""Fires `EXCEPTION_RAISED`, whether all ranks have raised or only some.

The ranks find that out through the launcher's store, since the others may be inside any collective.
"""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from disttrain.errors import RankMismatchError
from disttrain.runtime import comm, process_group

# How long a rank that has raised waits for the others to do the same.
PATIENCE = timedelta(seconds=10)
_POLL_SECONDS = 0.05
_numbers = itertools.count()


class Failures:
    """All ranks create this at the start of a run in which any of them has a handler."""

    def __init__(self, fire: Callable[[Exception], None]) -> None:
        self._fire = fire
        self._key = f"disttrain/exception/{comm.broadcast_object('prepare for exceptions', next(_numbers))}"

    def is_handled(self, error: Exception) -> bool:
        """Run this rank's handlers, which may raise. The run may end quietly only if it does so on all ranks."""
        if comm.world.size == 1:
            self._fire(error)
            return True
        if not self._all_have_raised():
            error.add_note(
                f"Only some ranks raised, so no handler of EXCEPTION_RAISED can keep rank {comm.world.rank} going."
            )
            with comm.refusing("A handler of EXCEPTION_RAISED needs all ranks, but only some have raised."):
                self._fire(error)
            return False
        try:
            self._fire(error)
        except Exception:
            with suppress(RankMismatchError):
                _on_any_rank(True)
            raise
        return not _on_any_rank(False)

    def _all_have_raised(self) -> bool:
        store = process_group.default_store()
        if store.add(f"{self._key}/count", 1) == comm.world.size:
            store.compare_set(self._key, "", "all")
        # The store's own wait would fill the terminal when its time is up.
        deadline = time.monotonic() + PATIENCE.total_seconds()
        while not store.check([self._key]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        # The first verdict stands, so a rank that comes late agrees with one that has given up.
        return bool(store.compare_set(self._key, "", "some") == b"all")


def _on_any_rank(raised_again: bool) -> bool:
    return bool(comm.merge("end the handlers of EXCEPTION_RAISED", [raised_again], [max])[0])

"""What a handler asks of the run for the end of the iteration: other data, or the end of the epoch."""

from typing import Any

from disttrain.engine.position import Cut
from disttrain.errors import RankMismatchError
from disttrain.runtime import comm

NO_DATA: Any = object()


class Requests:
    """One rank may ask alone. That travels with the ranks' stop codes, so a run without requests pays nothing."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.data, self.cut = NO_DATA, Cut.NO

    def __bool__(self) -> bool:
        return self.cut is not Cut.NO or self.data is not NO_DATA

    def take(self) -> tuple[Any, Cut]:
        """Call on all ranks. Returns this rank's new data, and how the epoch is to be ended, if any rank wants that."""
        data, cut = self.data, self.cut
        self.clear()
        have_data, cuts = zip(*comm.gather_objects("compare requests", (data is not NO_DATA, cut)), strict=True)
        if any(have_data) and not all(have_data):
            found = comm.describe_ranks(["called it" if has else "did not" for has in have_data])
            raise RankMismatchError(
                f"Only some ranks called set_data ({found}), and the others cannot get the data from them. Call it on "
                "every rank."
            )
        return data, max(cuts)

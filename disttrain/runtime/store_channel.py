"""How the ranks' watchdogs reach each other: through the launcher's store, which needs no main thread."""

import json
import time
from typing import Any

from disttrain.runtime import processes

_POLL_SECONDS = 0.1


class StoreChannel:
    """Messages that every rank reads in one order. A rank with no news to read makes one request per look."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._read = 0

    def _set(self, key: str, value: Any) -> None:
        self._store.set(f"disttrain/watchdog/{key}", json.dumps(value))

    def _get(self, key: str) -> Any:
        """None if it is not there."""
        key = f"disttrain/watchdog/{key}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _count(self, key: str) -> int:
        return int(self._store.add(f"disttrain/watchdog/{key}", 1))

    def post(self, kind: str, content: Any) -> None:
        self._set(f"message/{self._count('messages')}", [kind, content])

    def next_message(self) -> tuple[str, Any] | None:
        if (message := self._get(f"message/{self._read + 1}")) is None:
            return None
        self._read += 1
        return message[0], message[1]

    def is_first_to_ask(self, inquiry: int) -> bool:
        return self._count(f"inquiry/{inquiry}") == 1

    def answer(self, inquiry: int, content: dict[str, Any]) -> None:
        self._set(f"answer/{self._rank}", content | {"inquiry": inquiry})

    def answers(self, inquiry: int, seconds: float) -> list[dict[str, Any]]:
        """In rank order, those that come in time."""
        found: dict[int, dict[str, Any]] = {}
        deadline = time.monotonic() + seconds
        while True:
            is_last_look = time.monotonic() >= deadline
            for rank in set(range(self._size)) - found.keys():
                if (content := self._get(f"answer/{rank}")) is not None and content.pop("inquiry") == inquiry:
                    found[rank] = content
            if is_last_look or len(found) == self._size:
                return [found[rank] for rank in sorted(found)]
            time.sleep(_POLL_SECONDS)

    def introduce(self) -> None:
        self._set(f"process/{self._rank}", processes.describe_own())

    def processes_of(self, ranks: list[int]) -> list[Any]:
        return list(filter(None, (self._get(f"process/{rank}") for rank in ranks)))

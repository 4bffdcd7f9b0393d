"""Small pieces of messages."""

from collections.abc import Iterable


def plural(count: float, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    """As in "1 rank" and "2 ranks"."""
    return f"{count} {plural(count, noun)}"


def some(items: Iterable[str], separator: str = ", ", shown: int = 4) -> str:
    """The first few, and how many more there are."""
    items = list(items)
    more = [f"and {len(items) - shown} more"] if len(items) > shown else []
    return separator.join(items[:shown] + more)

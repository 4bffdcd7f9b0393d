"""Small pieces of messages."""


def plural(count: float, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    """As in "1 rank" and "2 ranks"."""
    return f"{count} {plural(count, noun)}"

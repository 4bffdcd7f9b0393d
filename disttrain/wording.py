"""Small pieces of messages. People share logs, so these keep the user's secrets out of them."""

import inspect
import numbers
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

# A password may hold slashes and @. Azure's URLs have the container before the @.
_LOGIN = re.compile(r"(?<=:/)(/?)(?:[^\s/:@]*:\S*|(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)[^\s/:@]+)@")
_QUERY = re.compile(r"(:/[^\s?]+\?)[^\s=]+=\S*[^\s.,;:)'\"]")
# The values of the settings of torch, torchmetrics and disttrain that are chosen by a word.
_KEYWORDS = re.compile(
    r"mean|sum|none|batchmean|zeros|reflect|replicate|circular|same|valid|min|max|rel|abs|cos|linear|tanh|relu|"
    r"nearest|bilinear|bicubic|cycle|triangular2?|exp_range|iterations|original|match_rms_adamw|"
    r"micro|macro|weighted|global|samplewise|skip|raise|never"
)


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


def masked(text: str) -> str:
    """`text` without the login and the query of any URL, which hold passwords and tokens."""
    return _QUERY.sub(r"\1***", _LOGIN.sub(r"\1***@", text))


def is_keyword(text: str) -> bool:
    """Whether a string that was found on the user's object is a known setting. Any other may be a secret."""
    return _KEYWORDS.fullmatch(text) is not None


def shown(argument: Any) -> str:
    """A wrong argument, for an error. Of an object only the type, since its `repr` may hold anything."""
    if isinstance(argument, (str, PurePath)):
        return f"{masked(repr(argument)):.80}"
    if inspect.isclass(argument):
        return f"the class {argument.__name__}"
    is_short = type(argument) in (list, tuple) and len(argument) <= 8
    parts = argument if is_short else [argument]
    if all(part is None or isinstance(part, numbers.Number) for part in parts):
        return repr(argument)
    return f"a {type(argument).__name__}"


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"

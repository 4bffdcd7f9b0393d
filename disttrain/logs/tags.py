"""A parameter's or module's name as a part of a tag, and back.

Dots become the slashes by which TensorBoard groups, so `a.b` and `a/b` would share a tag.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator

# A percent sign is escaped only where it would read as an escape, so that ordinary names keep their tags.
_PERCENT = re.compile(r"%(?=2F|25)")
_ESCAPE = re.compile(r"%(2F|25)")


def told_apart(names: Collection[str]) -> dict[str, str]:
    """Each of a model's names as it is logged. Its own slashes become %2F only if another name would look the same."""
    paths = {path for name in names for path in _paths_to(name)}
    lookalikes = Counter(path.replace("/", ".") for path in paths)
    logged = {}
    for name in names:
        logged[name] = _PERCENT.sub("%25", name)
        if any(lookalikes[path.replace("/", ".")] > 1 for path in _paths_to(name) if "/" in path):
            logged[name] = logged[name].replace("/", "%2F")
    return logged


def _paths_to(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def tag_to_name(tag: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), tag.replace("/", "."))

"""Prepares the docstrings for the manual's reference, as an extension of Griffe."""

import re
from typing import Any

import griffe

_SHARED_LINE = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", re.M)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return
        text, heading, example = obj.docstring.value.partition("Example:\n")
        # Google's style has a line for each argument, and takes an example for prose.
        text = _SHARED_LINE.sub(lambda line: "\n".join(f"    {n}: {line[2]}" for n in line[1].split(", ")), text)
        obj.docstring.value = f"{text}{heading}    ```python\n{example}\n    ```" if example else text

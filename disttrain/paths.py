"""One rule for every path that a user gives."""

import os
import re
from pathlib import Path
from typing import Any

from disttrain.errors import ConfigurationError

# One slash is enough, since Path("s3://x") has already dropped the other. One letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(:|[/\\])")


def local_path(name: str, value: Any) -> Path:
    """Expand `~`, and fix the place now, so that a later `chdir` moves nothing. `name` is the argument's."""
    if not isinstance(value, (str, os.PathLike)) or _URL.match(os.fspath(value)):
        raise ConfigurationError(f"{name} must be the path of a local or mounted folder or file, but is {value!r:.80}.")
    return Path(os.path.expanduser(value)).absolute()


def typed_path(name: str, value: Any) -> Path:
    """The same rule for a command, which never changes its folder: a relative path stays as the user typed it."""
    local_path(name, value)
    return Path(os.path.expanduser(value))

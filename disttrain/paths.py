"""One rule for every path that a user gives."""

import os
import re
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from disttrain.errors import ConfigurationError
from disttrain.stores import Location, RemotePath
from disttrain.wording import shown

# One slash is enough, since Path("s3://x") has already dropped the other. One letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(:|[/\\])")
_WHOLE_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://.+")
# The types that a user may pass as a location.
PATH_TYPES = (str, os.PathLike, RemotePath)


def local_path(name: str, value: Any) -> Path:
    """Expand `~`, and make the path absolute now, so that a later `chdir` moves nothing. `name` is the argument's."""
    if not isinstance(value, (str, os.PathLike)) or _URL.match(os.fspath(value)):
        raise ConfigurationError(
            f"{name} must be the path of a local or mounted folder or file, but is {shown(value)}."
        )
    return Path(os.path.expanduser(value)).absolute()


def typed_path(name: str, value: Any) -> Path:
    """The same rule for a command, which never changes its folder: a relative path stays as the user typed it."""
    local_path(name, value)
    return Path(os.path.expanduser(value))


def location(name: str, value: Any) -> Location:
    """As `local_path`, or the URL of a store."""
    return _at_a_url(name, value) or local_path(name, value)


def typed_location(name: str, value: Any) -> Location:
    return _at_a_url(name, value) or typed_path(name, value)


def _at_a_url(name: str, value: Any) -> Location | None:
    if isinstance(value, RemotePath):
        return value
    if not isinstance(value, PATH_TYPES) or not _URL.match(text := str(value)):
        return None
    if not isinstance(value, str) or not _WHOLE_URL.fullmatch(text):
        raise ConfigurationError(
            f"{name} is {shown(text)}, which is neither a local or mounted path nor a URL such as 's3://bucket/run'. "
            "Pass a URL as a str, since a Path drops one of its slashes."
        )
    found = RemotePath.of(name, text)
    return Path(found.key) if isinstance(found.client, LocalFileSystem) else found


def require_replaceable(path: Location, mark: str) -> None:
    """Raise if a file is there that we did not write, which its `mark` would show."""
    if path.is_file() and (content := path.read_bytes()) and mark.encode() not in content:
        raise ConfigurationError(
            f"{path} exists, and disttrain did not write it. Move it away, or choose another name."
        )

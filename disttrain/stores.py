"""A place in an object store, with the few methods of `Path` that disttrain uses. fsspec's clients do the work."""

from __future__ import annotations

import fnmatch
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec

from disttrain.errors import ConfigurationError

_READ_AHEAD_BYTES = 2**20


class StoreError(OSError):
    """A request has failed, after whatever retries the client makes."""


@contextmanager
def _requesting() -> Iterator[None]:
    """Each client has exceptions of its own, and few of them are an OSError."""
    try:
        yield
    except (FileNotFoundError, StoreError):
        raise
    except Exception as error:
        raise StoreError(f"{type(error).__name__}: {error}") from error


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    url: str
    client: Any = field(compare=False)
    # The URL as the client spells it.
    key: str = field(compare=False)

    @classmethod
    def of(cls, name: str, url: str) -> RemotePath:
        """`name` is the argument's."""
        try:
            # A cached listing would hide what other ranks and jobs have written.
            client, key = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            extra = " It comes with disttrain's extra `s3`." if url.startswith("s3") else ""
            raise ConfigurationError(f"{name} is {url}, whose client is missing. {error}.{extra}") from error
        except ValueError as error:
            raise ConfigurationError(f"{name} is {url}, which fsspec cannot open: {error}.") from error
        return cls(url.rstrip("/"), client, key.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    __repr__ = __str__

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(f"{self.url}/{name}", self.client, f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> RemotePath:
        return RemotePath(posixpath.dirname(self.url), self.client, posixpath.dirname(self.key))

    def resolve(self) -> RemotePath:
        return self

    def _info(self) -> dict[str, Any]:
        with suppress(FileNotFoundError), _requesting():
            return dict(self.client.info(self.key))
        return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def size(self) -> int:
        with _requesting():
            return int(self.client.size(self.key))

    def iterdir(self) -> list[RemotePath]:
        """A folder without objects does not exist, so it is empty."""
        with suppress(FileNotFoundError), _requesting():
            keys = {key.rstrip("/") for key in self.client.ls(self.key, detail=False)} - {self.key}
            return sorted(self / posixpath.basename(key) for key in keys)
        return []

    def glob(self, pattern: str) -> list[RemotePath]:
        """Among the folder's own entries. Unlike fsspec's, it takes brackets in the folder's name as text."""
        return [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]

    def objects(self) -> list[str]:
        """The names of all objects at any depth, relative to this folder. It takes one request per 1,000."""
        with _requesting():
            keys = self.client.find(self.key)
        return sorted(key.removeprefix(f"{self.key}/") for key in keys if key.startswith(f"{self.key}/"))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        # An object store needs no folders, and its client would create a bucket whose name was mistyped.
        if not self.client.async_impl:
            with _requesting():
                self.client.makedirs(self.key, exist_ok=True)

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        with _requesting():
            return bytes(self.client.cat_file(self.key, start=start, end=stop))

    def write_bytes(self, data: bytes) -> None:
        with _requesting():
            self.client.pipe_file(self.key, data)

    def write_text(self, text: str, encoding: str) -> None:
        self.write_bytes(text.encode(encoding))

    def open(self, mode: str) -> Any:
        with _requesting():
            options = {"block_size": _READ_AHEAD_BYTES} if mode == "rb" else {}
            return _Stream(self.client.open(self.key, mode, **options))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), _requesting():
            self.client.rm_file(self.key)

    def copy(self, target: RemotePath) -> None:
        """Within the store, without a download."""
        with _requesting():
            self.client.cp_file(self.key, target.key)

    def replace(self, target: RemotePath) -> None:
        """The target appears whole, but for a moment both exist."""
        self.copy(target)
        self.unlink()

    def abort_uploads(self, prefix: str) -> None:
        """S3 keeps the parts of an upload that a kill cut short, and bills for them, although no listing shows them."""
        if not hasattr(self.client, "call_s3"):
            return
        bucket, key, _ = self.client.split_path(f"{self.key}/{prefix}")
        with suppress(OSError), _requesting():  # It takes permissions that a job may lack.
            while uploads := self.client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads"):
                for upload in uploads:
                    ids = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    self.client.call_s3("abort_multipart_upload", Bucket=bucket, **ids)
                if len(uploads) < 1000:
                    return


class _Stream:
    """A client's file, which fails with a `StoreError`."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        return _requesting()(found) if callable(found) else found

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._file.writable() and not self._file.closed:
            # Closing would publish half an object.
            with suppress(OSError):
                self.discard()
            self._file.closed = True


Location = Path | RemotePath


def size_of(path: Location) -> int:
    return path.size() if isinstance(path, RemotePath) else path.stat().st_size

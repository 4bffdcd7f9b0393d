"""A path in an object store, with the few methods of `Path` that disttrain uses. fsspec's clients do the work."""

from __future__ import annotations

import fnmatch
import functools
import inspect
import io
import math
import posixpath
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec

from disttrain.errors import ConfigurationError
from disttrain.wording import masked

_READ_AHEAD_BYTES = 2**20
# A request gets this long, and a second more for so many bytes. Left alone, a client's retries take minutes.
ANSWER_SECONDS, _BYTES_PER_SECOND = 15.0, 2**20
# Listing a large folder takes many requests, and a file's next block may be as large as this.
_LISTING_BYTES, _BLOCK_BYTES = 2**23, 2**26


class StoreError(OSError):
    """A request has failed, after whatever retries the client makes, or has had no answer."""


def _answer_of(request: Callable[[], Any], seconds: float) -> Any:
    """Make a request with a time limit, and raise any failure as a `StoreError`.

    Each client has exceptions of its own, few of them are an OSError, and some hold a URL with its password.
    """
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="disttrain-store", daemon=True).start()
    wait([answer], None if math.isinf(seconds) else seconds)
    error = answer.exception() if answer.done() else TimeoutError()
    if error is None:
        return answer.result()
    text = masked(str(error))
    cause = error if text == str(error) else None
    if isinstance(error, FileNotFoundError):
        raise FileNotFoundError(text) from cause
    if isinstance(error, TimeoutError) and not text:
        raise StoreError(f"no answer within {seconds:.0f} s") from None
    raise StoreError(f"{type(error).__name__}: {text}") from cause


def _seconds_for(size: float) -> float:
    return ANSWER_SECONDS + size / _BYTES_PER_SECOND


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    url: str
    client: Any = field(compare=False)
    # The URL as the client spells it.
    key: str = field(compare=False)

    @classmethod
    def of(cls, name: str, url: str) -> RemotePath:
        """Open `url`. An error calls it `name`."""
        # Cloudflare's R2 takes only uploads in parts of one size.
        options = {"fixed_upload_size": True} if url.startswith(("s3://", "s3a://")) else {}
        try:
            # A cached listing would hide what other ranks and jobs have written.
            client, key = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
        except ImportError as error:
            extra = " It comes with disttrain's extra `s3`." if url.startswith("s3") else ""
            raise ConfigurationError(f"{name} is {url}, whose client is missing. {error}.{extra}") from error
        except (ValueError, OSError) as error:
            # A parser's message may quote a part of the password.
            reason = f": {error}" if masked(url) == url or isinstance(error, OSError) else ""
            raise ConfigurationError(f"{name} is {url}, which fsspec cannot open{reason}.") from None
        if re.match(r"/*[^/:@]*:(?!//).*@", key):
            raise ConfigurationError(
                f"{name} is {url}, whose client takes no login in a URL. Give it the credentials in its own way, such "
                "as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3."
            )
        return cls(url.rstrip("/"), client, key.rstrip("/"))

    def _ask(self, method: str, *arguments: Any, size: float = 0, **options: Any) -> Any:
        function, seconds = getattr(self.client, method), _seconds_for(size)
        if inspect.iscoroutinefunction(getattr(function, "__wrapped__", None)):
            # This cancels the request, which could otherwise delete or overwrite what a later attempt has written.
            options["timeout"] = seconds
        return _answer_of(lambda: function(*arguments, **options), seconds)

    def __str__(self) -> str:
        return masked(self.url)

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
        with suppress(FileNotFoundError):
            return dict(self._ask("info", self.key))
        return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def size(self) -> int:
        return int(self._ask("size", self.key))

    def iterdir(self) -> list[RemotePath]:
        """List the folder. One without objects does not exist, and counts as empty."""
        with suppress(FileNotFoundError):
            keys = {key.rstrip("/") for key in self._ask("ls", self.key, detail=False, size=_LISTING_BYTES)}
            return sorted(self / posixpath.basename(key) for key in keys - {self.key})
        return []

    def glob(self, pattern: str) -> list[RemotePath]:
        """Match the folder's own entries. Unlike fsspec's, this takes brackets in the folder's name as text."""
        return [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]

    def objects(self) -> list[str]:
        """The names of all objects at any depth, relative to this folder. It takes one request per 1,000."""
        keys = self._ask("find", self.key, size=_LISTING_BYTES)
        return sorted(key.removeprefix(f"{self.key}/") for key in keys if key.startswith(f"{self.key}/"))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        # An object store needs no folders, and its client would create a bucket whose name was mistyped.
        if not self.client.async_impl:
            self._ask("makedirs", self.key, exist_ok=True)

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        size = self.size() if stop is None else stop - (start or 0)
        return bytes(self._ask("cat_file", self.key, start=start, end=stop, size=size))

    def write_bytes(self, data: bytes) -> None:
        self._ask("pipe_file", self.key, data, size=len(data))

    def write_text(self, text: str, encoding: str) -> None:
        self.write_bytes(text.encode(encoding))

    def open(self, mode: str) -> Any:
        options = {"block_size": _READ_AHEAD_BYTES} if mode == "rb" else {}
        return _Stream(_answer_of(lambda: self.client.open(self.key, mode, **options), ANSWER_SECONDS))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._ask("rm_file", self.key)

    def copy(self, target: RemotePath) -> None:
        """Copy within the store, without a download, and return once the copy is whole."""
        size = self.size()
        deadline = time.monotonic() + _seconds_for(size)
        self._ask("cp_file", self.key, target.key, size=size)
        # Azure's client only starts the copy, and the target is empty until that has ended.
        while target._info().get("size") != size:
            if time.monotonic() > deadline:
                raise StoreError(f"the copy to {target} has not become whole")
            time.sleep(0.2)

    def replace(self, target: RemotePath) -> None:
        """Move the object. For a moment both exist."""
        self.copy(target)
        self.unlink()

    def abort_uploads(self, prefix: str) -> None:
        """Delete the parts of uploads that a kill cut short. S3 bills for them, although no listing shows them."""
        if not hasattr(self.client, "call_s3"):
            return
        bucket, key, _ = self.client.split_path(f"{self.key}/{prefix}")
        with suppress(OSError):  # It takes permissions that a job may lack.
            while uploads := self._ask("call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads"):
                for upload in uploads:
                    ids = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    self._ask("call_s3", "abort_multipart_upload", Bucket=bucket, **ids)
                if len(uploads) < 1000:
                    return


class _Stream:
    """A client's file, which fails with a `StoreError`."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._has_failed = False

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        makes_requests = name.startswith(("read", "write", "flush", "close", "discard")) and not name.endswith("able")
        return functools.partial(self._ask, found) if callable(found) and makes_requests else found

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._has_failed:
            raise StoreError("an earlier request for this file has failed")
        # A read or a write moves its own bytes, and those that have waited in the file's buffer.
        size = sum(n if isinstance(n, int) else memoryview(n).nbytes for n in arguments if n is not None)
        size += min(self._file.tell(), _BLOCK_BYTES) if not self._file.closed and self._file.writable() else 0
        try:
            return _answer_of(lambda: method(*arguments), _seconds_for(size) if size >= 0 else math.inf)
        except StoreError:
            self._has_failed = True
            raise

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._file.closed and self._file.writable():
            # Closing would publish half an object.
            with suppress(OSError):
                self.discard()
            self._file.closed = True


Location = Path | RemotePath


def size_of(path: Location) -> int:
    return path.size() if isinstance(path, RemotePath) else path.stat().st_size


def read_range(path: Location, start: int, stop: int) -> bytes:
    if isinstance(path, RemotePath):
        return path.read_bytes(start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_into(path: Location, start: int, buffer: memoryview) -> int:
    """Fill `buffer` from the byte at `start`. Returns how many bytes the file had for it."""
    if isinstance(path, RemotePath):
        return io.BytesIO(path.read_bytes(start, start + len(buffer))).readinto(buffer)
    with path.open("rb") as file:
        file.seek(start)
        return file.readinto(buffer)


def is_outage(error: BaseException | None) -> bool:
    """Whether a store's failure lies behind this error."""
    return error is not None and (isinstance(error, StoreError) or is_outage(error.__cause__ or error.__context__))

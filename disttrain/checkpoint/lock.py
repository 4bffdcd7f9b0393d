"""Keeps two jobs out of one folder of checkpoints. Rank 0 holds the lock.

A disk has the system's lock, which ends with its process. A store has none, and NFS may keep that of a machine that
crashed. So the owner also renews a lease: a newcomer that sees it renewed gives up, and otherwise takes over. No two
clocks are compared. An owner that was only frozen finds the other's name there, and saves no more.

The lease is not atomic: a job that is displaced between its last look and its manifest still commits and prunes. On
Windows, only the lease guards a folder.
"""

import errno
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from disttrain.errors import CheckpointError
from disttrain.runtime import comm, processes, progress
from disttrain.stores import Location

RENEW_SECONDS = 5.0
LEASE_SECONDS = 30.0
_LEASE, _LOCK = ".lease", ".lock"
# How long a network file system may take to show a new file on another machine.
_APPEAR_SECONDS = 10.0
# A process never conflicts with its own POSIX lock.
_held_here: set[Location] = set()


class LockLost(CheckpointError):
    """The folder is another job's now, so nothing in it may be touched."""


class InUse(CheckpointError):
    """Another job has the folder."""


class FolderLock:
    def __init__(self, path: Location) -> None:
        self._path = path
        self._owner: dict[str, Any] = {}
        self._renewals = 0
        self._lock: BinaryIO | None = None
        self._mutex = threading.Lock()
        self.store_is_down = False

    @contextmanager
    def held(self) -> Iterator[None]:
        self._path.mkdir(parents=True, exist_ok=True)
        if (resolved := self._path.resolve()) in _held_here:
            raise CheckpointError(
                f"Another Checkpoint in this process is using {self._path}. Give each its own folder."
            )
        self._require_our_own_files()
        self._owner = {"token": uuid.uuid4().hex, **processes.describe_own(), "launcher": processes.launcher()}
        released = threading.Event()
        _held_here.add(resolved)
        try:
            self._take()
            threading.Thread(target=self._keep_renewing, args=(released,), name="disttrain-lease", daemon=True).start()
            try:
                yield
            finally:
                released.set()
                # Asking a store that is down would only hold up the end of the job. The lease then lapses.
                if not self.store_is_down:
                    with self._mutex, suppress(OSError):
                        if self._is_ours(self._read()):
                            (self._path / _LEASE).unlink()
        finally:
            _held_here.remove(resolved)
            self._owner = {}
            self._unlock()

    def _require_our_own_files(self) -> None:
        for name, opening in ((_LEASE, b'{"token"'), (_LOCK, b"process ")):
            with suppress(FileNotFoundError):
                # A crash may have left only a part of ours, or zeros.
                if not opening.startswith((self._path / name).read_bytes().strip(b"\0")[: len(opening)]):
                    raise CheckpointError(
                        f"{self._path / name} exists, and disttrain did not write it. Give the checkpoints a folder "
                        "of their own."
                    )

    def confirm(self) -> None:
        """Before the folder is changed: raise if another job has taken it over."""
        with self._mutex:
            if self._owner:
                self._renew()

    def require_shared(self) -> None:
        """Raise unless every rank sees the lease. All ranks call this, once rank 0 holds the lock."""
        token = comm.broadcast_object("name the folder's owner", self._owner.get("token") if self._renewals else None)
        if token is None or comm.world.size == 1:
            return
        deadline = time.monotonic() + _APPEAR_SECONDS
        with comm.failing_together(f"read {self._path}", CheckpointError):
            while not (sees := (self._read() or {}).get("token") == token) and time.monotonic() < deadline:
                time.sleep(0.2)
        seen = comm.gather_objects("look for the folder", "sees it" if sees else "does not")
        if len(set(seen)) > 1:
            raise CheckpointError(
                f"The ranks do not share {self._path} ({comm.describe_ranks(seen)}), so a checkpoint there could not "
                "be resumed. Choose a folder that all machines mount, or a URL such as s3://bucket/run."
            )

    def _take(self) -> None:
        self._renewals = 0
        self._wait_for_an_orphan()
        is_free = self._try_to_lock()
        if not is_free:
            lease = self._read()
            if lease is not None:
                self._wait_for_the_lease(lease)
            if is_free is False:
                self._break_the_lock(has_lapsed=lease is not None)
        self._write()

    def _wait_for_an_orphan(self) -> None:
        """Wait for a job that has lost its launcher, since it is saving and about to end."""
        lease = self._read()
        if lease is None or not lease.get("launcher") or processes.find(lease["launcher"]) or not _is_running(lease):
            return
        comm.announce(f"{_describe(lease)} has lost its launcher; waiting for it to save to {self._path} and end")
        deadline = time.monotonic() + comm.TIMEOUT.total_seconds()
        while _is_running(lease) and time.monotonic() < deadline:
            time.sleep(0.2)
            progress.beat()

    def _wait_for_the_lease(self, lease: dict[str, Any]) -> None:
        if lease["host"] == self._owner["host"]:
            if _is_running(lease):
                raise self._in_use(_describe(lease))
            return
        comm.announce(f"{self._path} is claimed by {_describe(lease)}; waiting {LEASE_SECONDS:g} s for a sign of it")
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            progress.beat()
            if (later := self._read()) is not None and later != lease:
                raise self._in_use(_describe(later))
        comm.announce(f"taking over {self._path}")

    def _in_use(self, owner: str, advice: str = "") -> CheckpointError:
        return InUse(f"Another run ({owner}) is using {self._path}. Stop it, or choose another folder.{advice}")

    def _try_to_lock(self) -> bool | None:
        """Take the system's lock, or return None if there is none. Unlike `flock`, loader workers do not inherit it."""
        if not isinstance(self._path, Path) or not hasattr(os, "lockf"):
            return None
        self._unlock()
        self._lock = open(os.open(self._path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
        try:
            os.lockf(self._lock.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
        with suppress(OSError):  # On a full disk, it is the save that should complain.
            self._lock.truncate(self._lock.write(f"{_describe(self._owner)}\n".encode()))
        return True

    def _break_the_lock(self, has_lapsed: bool) -> None:
        assert self._lock is not None
        owner = self._lock.read(200).decode(errors="replace").strip() or "unknown process"
        # Without a lease, its owner may be an older disttrain. A lock of this machine is never stale.
        if has_lapsed and not owner.endswith(f" on {self._owner['host']}"):
            (self._path / _LOCK).unlink()
        if self._try_to_lock() is False:
            raise self._in_use(owner, f" If its machine has crashed, delete {self._path / _LOCK}.")

    def _unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.close()

    def _keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            # The next save meets the same failure, and can raise on all ranks.
            with self._mutex, suppress(OSError, CheckpointError):
                if not released.is_set():
                    self._renew()

    def _renew(self) -> None:
        if (lease := self._read()) is not None and not self._is_ours(lease):
            raise LockLost(f"another run ({_describe(lease)}) has taken the folder over")
        if self._renewals and lease is None and not (self._path / _LEASE).exists():
            comm.announce(f"{self._path} was deleted or emptied during the run; it is written anew")
            self._path.mkdir(parents=True, exist_ok=True)
            if self._try_to_lock() is False:
                raise LockLost("another run has taken the folder over")
        self._write()

    def _is_ours(self, lease: dict[str, Any] | None) -> bool:
        return lease is not None and lease["token"] == self._owner["token"]

    def _read(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError, RecursionError):  # On a disk, a reader may meet half a lease.
            lease = json.loads((self._path / _LEASE).read_bytes())
            if isinstance(lease, dict) and lease.keys() >= {"token", "host", "pid", "started"}:
                return lease
        return None

    def _write(self) -> None:
        try:
            (self._path / _LEASE).write_bytes(json.dumps(self._owner | {"renewals": self._renewals}).encode())
        except OSError:
            if not isinstance(self._path, Path):
                raise
        else:
            self._renewals += 1


def _describe(owner: dict[str, Any]) -> str:
    return f"process {owner['pid']} on {owner['host']}"


def _is_running(owner: dict[str, Any]) -> bool:
    """Whether another process holds the lease. One of this process was left behind during an outage."""
    return owner["pid"] != os.getpid() and processes.find(owner) is not None

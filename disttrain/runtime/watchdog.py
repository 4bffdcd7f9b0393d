"""Ends this rank when another has died of an exception or the job has stalled, wherever its main thread is blocked.

Each rank that makes progress raises a counter in the launcher's store. When the counter has stood still for too long,
the ranks gather their statuses there, and all act on one verdict. One thread talks to the store, and another watches
the clock, since the store may stall too.
"""

import dataclasses
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from disttrain.compat import torch_internals
from disttrain.events import InnerEvents
from disttrain.runtime import comm, messages, processes, progress, stalls
from disttrain.runtime.process_group import StoreChannel
from disttrain.runtime.stalls import Limits, StallVerdict, Status

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.5
# A longer tick means that the whole job was suspended, which is no stall.
_LONGEST_TICK_SECONDS = 2.0
# Ranks that raise the same error by themselves get this long to do so.
_GRACE_SECONDS = 3.0
# How long a rank has to answer, and how long one waits for the store. With the last words, they stay below 10 s.
_ANSWER_SECONDS, _VERDICT_SECONDS, _LAST_WORDS_SECONDS = 3.0, 5.5, 2.0
# How long an ending rank waits for a store that is slow to answer.
_JOIN_SECONDS = 30.0


class _Watchdog:
    def __init__(self) -> None:
        self.limits = Limits.read()
        self.link: threading.Thread | None = None
        self._stopping = threading.Event()
        # The system writes a signal's number here at once. Its Python handler runs only when the main thread does.
        self._signals, self.signal_sink = socket.socketpair()
        self._signals.setblocking(False)
        self.signal_sink.setblocking(False)
        self.stop_signals: Collection[int] = ()
        # The counter in the store, and the seconds since that or this rank's own heartbeat has moved.
        self._job_beats, self._idle = 0, 0.0
        # The limits that the latest verdict has dealt with, and for how long this rank has wanted another.
        self._judged: tuple[bool, str | None] | None = None
        self._waited = 0.0
        # Whether any rank has reported the current stall, and whether this one has.
        self._is_reported = self._has_spoken = False
        self._acting = threading.Lock()
        self._launcher_pid = (processes.launcher() or {}).get("pid")
        threading.Thread(target=self._watch, name="disttrain-watchdog", daemon=True).start()

    def connect(self, store: Any) -> None:
        rank, size = comm.world.rank, comm.world.size
        self._main_channel = StoreChannel(store, "watchdog", rank, size)
        self._main_channel.put(f"process/{rank}", processes.describe_own())
        # An exit hook would come too late: Python first waits for threads, which may wait for the other ranks.
        self._earlier_hook, sys.excepthook = sys.excepthook, self._report_failure
        # A connection of its own, so that polling never waits behind the main thread.
        channel = StoreChannel(store.clone(), "watchdog", rank, size)
        self.link = threading.Thread(target=self._listen, args=(channel,), name="disttrain-watchdog-link", daemon=True)
        self.link.start()

    def stop(self) -> None:
        self.restore_excepthook()
        self._stopping.set()
        if self.link is not None:
            self.link.join(_JOIN_SECONDS)

    def restore_excepthook(self) -> None:
        if sys.excepthook == self._report_failure:
            sys.excepthook = self._earlier_hook

    def _report_failure(self, *exception: Any) -> None:
        self._earlier_hook(*exception)
        sys.stderr.flush()
        if not issubclass(exception[0], KeyboardInterrupt):
            with suppress(RuntimeError):  # The store goes away with its host.
                self._main_channel.put("failed", comm.world.rank)

    def read_signals(self) -> None:
        with suppress(BlockingIOError):
            if set(self._signals.recv(4096)).intersection(self.stop_signals):
                progress.now.signalled_at = min(progress.now.signalled_at, time.monotonic())

    # The thread that watches the clock

    def _watch(self) -> None:
        before, beats = time.monotonic(), (-1, -1)
        while not self._stopping.wait(_TICK_SECONDS):
            clock = time.monotonic()
            tick, before = min(clock - before, _LONGEST_TICK_SECONDS), clock
            self._follow_the_launcher()
            self.read_signals()
            if (latest := (progress.now.beats, self._job_beats)) != beats:
                beats, self._idle, self._waited = latest, 0.0, 0.0
                self._judged, self._is_reported = None, False
                if self._has_spoken:
                    self._has_spoken = False
                    messages.logger.warning("the job makes progress again.")
                continue
            self._idle += tick
            self._waited = self._waited + tick if self._wants_a_verdict() else 0.0
            if self._waited and (self.link is None or self._waited >= _VERDICT_SECONDS):
                # There is no store, or it does not answer. So this rank speaks for itself.
                own = Status.now(self._idle)
                self._act(stalls.judge(self.limits, [own], comm.world.size, store_answers=self.link is None), own)

    def _follow_the_launcher(self) -> None:
        """Stop if the launcher has died. SIGKILL leaves it no time to stop its ranks, which would block a restart."""
        if self._launcher_pid not in (None, os.getppid()):
            self._launcher_pid = None
            with suppress(OSError):  # The launcher may have held the other end of our output.
                messages.logger.warning("rank %d stops because its launcher has ended.", comm.world.rank)
            os.kill(os.getpid(), signal.SIGTERM)

    def _wants_a_verdict(self) -> bool:
        if not progress.now.runs and not progress.now.waiting:
            return False
        # Other ranks may have seen the counter's last move a poll later, and they too must have passed the limit.
        lag = 0.0 if self.link is None else _POLL_SECONDS
        passed = self._limits_passed(Status.now(self._idle - lag, in_full=False))
        return passed is not None and passed != self._judged

    def _limits_passed(self, own: Status) -> tuple[bool, str | None] | None:
        """Whether the job has stalled as far as this rank can tell, and why it may have to end. None if neither."""
        passed = own.idle >= self.limits.stall, stalls.why_to_end(self.limits, [own], some_wait=self.link is not None)
        return passed if any(passed) else None

    # The thread that talks to the store

    def _listen(self, channel: StoreChannel) -> None:
        beats = progress.now.beats
        with suppress(RuntimeError):  # The store goes away with its host.
            while not self._stopping.wait(_POLL_SECONDS):
                before, beats = beats, progress.now.beats
                with suppress(RuntimeError):  # A store in a file takes no writes while its disk is full.
                    self._job_beats = channel.add("beats", int(beats != before))
                if (failed := channel.get("failed")) is not None and not self._stopping.wait(_GRACE_SECONDS):
                    messages.logger.error("rank %d ends because rank %s failed.", comm.world.rank, failed)
                    os._exit(1)
                # Any rank may ask for a verdict, and all join it.
                if self._waited:
                    channel.put(f"asked/{channel.rounds}", True)
                if channel.get(f"asked/{channel.rounds}"):
                    own = Status.now(self._idle)
                    verdict = channel.gather(vars(own), _ANSWER_SECONDS, lambda answers: self._judge(channel, answers))
                    self._act(StallVerdict(**verdict), own)

    def _judge(self, channel: StoreChannel, answers: list[dict[str, Any] | None]) -> dict[str, Any]:
        verdict = stalls.judge(self.limits, [Status(**answer) for answer in answers if answer], channel.size)
        if verdict.ends:
            silent = (rank for rank, answer in enumerate(answers) if answer is None)
            verdict.to_kill = [found for rank in silent if (found := channel.get(f"process/{rank}"))]
        return vars(verdict)

    # A verdict

    def _act(self, verdict: StallVerdict, own: Status) -> None:
        with self._acting:
            is_news = verdict.ends or (verdict.message is not None and not self._is_reported)
            self._is_reported |= is_news
            if is_news and verdict.reporter == comm.world.rank:
                # In a thread, since the terminal or the run's folder may be what has stalled.
                name = "disttrain-watchdog-report"
                threading.Thread(target=self._report_stall, args=(verdict,), name=name, daemon=True).start()
            if verdict.ends:
                # All wait alike: a rank that left would make the reporter's main thread raise, and end it too soon.
                time.sleep(_LAST_WORDS_SECONDS)
                _kill(verdict.to_kill)
                os._exit(1)
            self._judged = self._limits_passed(dataclasses.replace(own, idle=verdict.idle))
            self._waited = 0.0

    def _report_stall(self, verdict: StallVerdict) -> None:
        self._has_spoken = True
        messages.logger.error("%s", verdict.message)
        for engine in progress.now.runs[:1]:
            engine.fire_with(InnerEvents.STALLED, verdict.record)


def _kill(frozen_ranks: list[Any]) -> None:
    """Kill what cannot end itself: frozen ranks on this machine, and a loader's workers, which may hang."""
    for process in filter(None, map(processes.find, frozen_ranks)):
        with suppress(psutil.Error):
            process.kill()
    for worker in multiprocessing.active_children():
        worker.kill()


_watchdog: _Watchdog | None = None


def start() -> _Watchdog:
    """Start this process's watchdog unless it runs, and read the limits anew."""
    global _watchdog
    _watchdog = _watchdog or _Watchdog()
    _watchdog.limits = Limits.read()
    if comm.world.size > 1 and _watchdog.link is None:
        _watchdog.connect(torch_internals.default_store())
    return _watchdog


def stop() -> None:
    """End the threads. A daemon thread that is inside torch while the interpreter ends aborts the process."""
    if _watchdog is not None:
        _watchdog.stop()


@contextmanager
def noting_signals(stop_signals: Collection[int]) -> Iterator[None]:
    """Set `progress.now.signalled_at` when one of these arrives, even if the main thread is blocked. Call from that."""
    watchdog = start()
    watchdog.read_signals()
    watchdog.stop_signals, progress.now.signalled_at = stop_signals, math.inf
    previous = signal.set_wakeup_fd(watchdog.signal_sink.fileno(), warn_on_full_buffer=False)
    if previous != -1:
        signal.set_wakeup_fd(previous)  # It belongs to an event loop, such as a notebook's.
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        watchdog.stop_signals, progress.now.signalled_at = (), math.inf


def _forget_in_child() -> None:
    """A forked child has none of the threads, and its signals and exceptions are not the rank's."""
    global _watchdog
    processes.launcher.cache_clear()
    watchdog, _watchdog = _watchdog, None
    if watchdog is not None:
        watchdog.restore_excepthook()
        if watchdog.stop_signals:
            signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

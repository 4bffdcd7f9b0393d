"""Ends this rank when another has died of an exception or the job has stalled, wherever its main thread is blocked.

One thread watches the clock. Another talks to the other ranks, since the store may stall too. A rank that has made no
progress for long holds an inquiry: all say how long they have been idle, and where, and it posts the verdict.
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

from disttrain.runtime import comm, messages, process_group, processes, progress, stalls
from disttrain.runtime.stalls import Limits, StallVerdict, Status
from disttrain.runtime.store_channel import StoreChannel

_TICK_SECONDS = 0.25
_POLL_SECONDS = 1.0
# A longer tick means that the whole job was suspended, which is no stall.
_LONGEST_TICK_SECONDS = 2.0
# Ranks that raise the same error by themselves get this long to do so.
_GRACE_SECONDS = 3.0
# How long a rank has to answer, and how long one waits for a verdict. With the last words, they stay below 10 s.
_ANSWER_SECONDS, _VERDICT_SECONDS, _LAST_WORDS_SECONDS = 3.0, 6.0, 2.0
_BETWEEN_INQUIRIES_SECONDS = 10.0
# The ranks answer an inquiry at different moments, so their idle times differ by up to this for no reason.
_SKEW_SECONDS = 2.0
# How long an ending rank waits for a store that is slow to answer.
_JOIN_SECONDS = 30.0


class _Watchdog:
    def __init__(self) -> None:
        self.limits = Limits.read()
        self.stopping = threading.Event()
        self.link: threading.Thread | None = None
        # The system writes a signal's number here at once. Its Python handler runs only when the main thread does.
        self._signals, self.signal_sink = socket.socketpair()
        self._signals.setblocking(False)
        self.signal_sink.setblocking(False)
        self.stop_signals: Collection[int] = ()
        self._beats, self._idle = -1, 0.0
        # For how much of that time another rank is known to have made progress.
        self._excused = 0.0
        # The idle time at which the last inquiry ended, and the time of the clock before which none is urgent.
        self._inquired_at, self._quiet_until = 0.0, 0.0
        # For how long this rank has wanted a verdict. None if it wants none.
        self._waited: float | None = None
        self._is_told = False
        self._wake = threading.Event()
        self._acting = threading.Lock()
        self._launcher_pid = (processes.launcher() or {}).get("pid")
        threading.Thread(target=self._watch, name="disttrain-watchdog", daemon=True).start()

    def connect(self, store: Any) -> None:
        rank, size = comm.world.rank, comm.world.size
        print_traceback = sys.excepthook

        def report(*exception: Any) -> None:
            print_traceback(*exception)
            sys.stderr.flush()
            if not issubclass(exception[0], KeyboardInterrupt):
                with suppress(RuntimeError):
                    StoreChannel(store, rank, size).post("failed", rank)

        sys.excepthook = report
        # A connection of its own, so that polling never waits behind the main thread.
        channel = StoreChannel(store.clone(), rank, size)
        channel.introduce()
        self.link = threading.Thread(target=self._listen, args=(channel,), name="disttrain-watchdog-link", daemon=True)
        self.link.start()

    def stop(self) -> None:
        self.stopping.set()
        self._wake.set()
        if self.link is not None:
            self.link.join(_JOIN_SECONDS)

    def read_signals(self) -> None:
        with suppress(BlockingIOError):
            if set(self._signals.recv(4096)).intersection(self.stop_signals):
                progress.now.signalled_at = min(progress.now.signalled_at, time.monotonic())

    # The clock

    def _watch(self) -> None:
        before = time.monotonic()
        while not self.stopping.wait(_TICK_SECONDS):
            clock = time.monotonic()
            tick, before = min(clock - before, _LONGEST_TICK_SECONDS), clock
            self._follow_the_launcher()
            self.read_signals()
            if (beats := progress.now.beats) != self._beats:
                self._idle = self._excused = self._inquired_at = 0.0
                self._beats, self._waited = beats, None
                self._note_progress()
                continue
            self._idle += tick
            if (waited := self._waited) is not None:
                self._waited = waited + tick
                if waited >= _VERDICT_SECONDS:
                    self._judge_alone()
            elif self._wants_a_verdict():
                self._waited = 0.0
                self._wake.set()
                if self.link is None:
                    self._judge_alone()

    def _follow_the_launcher(self) -> None:
        """SIGKILL gives a launcher no time to stop its ranks, which would train on and block the restart."""
        if self._launcher_pid not in (None, os.getppid()):
            self._launcher_pid = None
            with suppress(OSError):  # The launcher may have held the other end of our output.
                messages.logger.warning("rank %d stops because its launcher has ended.", comm.world.rank)
            os.kill(os.getpid(), signal.SIGTERM)

    def _wants_a_verdict(self) -> bool:
        if not progress.now.runs and not progress.now.waiting:
            return False
        if self._idle - self._excused >= self._inquired_at + self.limits.stall:
            return True
        return self._may_have_to_end() and time.monotonic() >= self._quiet_until

    def _may_have_to_end(self) -> bool:
        own = Status.now(self._idle - self._excused, in_full=False)
        return stalls.why_to_end(self.limits, [own], some_wait=self.link is not None) is not None

    def _judge_alone(self) -> None:
        own = Status.now(self._idle - self._excused)
        verdict = stalls.judge(self.limits, [own], comm.world.size, store_answers=self.link is None)
        # Without the store, every rank writes the record and speaks for itself.
        self._act(verdict, self._idle, speaks=True, silent_processes=[])

    def _note_progress(self) -> None:
        if self._is_told:
            self._is_told = False
            messages.logger.warning("the job makes progress again.")

    # The other ranks

    def _listen(self, channel: StoreChannel) -> None:
        inquiry, asked, idle, is_open, speaks = 0, -1, 0.0, False, False
        with suppress(RuntimeError):  # The store goes away with its host.
            while not self.stopping.is_set():
                if (message := channel.next_message()) is None:
                    if self._waited is not None and not is_open and asked < inquiry:
                        asked = inquiry
                        if speaks := channel.is_first_to_ask(inquiry):
                            channel.post("inquiry", None)
                    else:
                        self._wake.wait(_TICK_SECONDS if is_open or asked == inquiry else _POLL_SECONDS)
                        self._wake.clear()
                    continue
                kind, content = message
                if kind == "failed":
                    self._end_after_a_failure(content)
                elif kind == "inquiry":
                    is_open = True
                    idle = self._idle if progress.now.beats == self._beats else 0.0
                    # The rank that was making progress at the last inquiry may miss this one.
                    excused = min(idle, max(self._excused - _SKEW_SECONDS, 0))
                    channel.answer(inquiry, dataclasses.asdict(Status.now(idle - excused)))
                    if speaks:
                        self._hold(channel, inquiry)
                else:
                    self._act(StallVerdict(**content["verdict"]), idle, speaks, content["processes"])
                    inquiry, is_open, speaks = inquiry + 1, False, False

    def _hold(self, channel: StoreChannel, inquiry: int) -> None:
        statuses = [Status(**answer) for answer in channel.answers(inquiry, _ANSWER_SECONDS)]
        verdict = stalls.judge(self.limits, statuses, comm.world.size)
        silent = channel.processes_of(verdict.silent) if verdict.ends else []
        channel.post("verdict", {"verdict": dataclasses.asdict(verdict), "processes": silent})

    def _end_after_a_failure(self, failed: int) -> None:
        if not self.stopping.wait(_GRACE_SECONDS):
            messages.logger.error("rank %d ends because rank %s failed.", comm.world.rank, failed)
            os._exit(1)

    # A verdict

    def _act(self, verdict: StallVerdict, idle: float, speaks: bool, silent_processes: list[Any]) -> None:
        """`idle` is this rank's own time when it answered."""
        with self._acting:
            is_news = verdict.message is not None and (verdict.ends or not self._inquired_at)
            if is_news:
                # The terminal or the run's folder may be what has stalled.
                words = threading.Thread(target=self._tell, args=(verdict, speaks), name="disttrain-watchdog-words")
                words.daemon = True
                words.start()
            if verdict.ends:
                # All wait alike: a rank that left would make the writer's main thread raise, and end it too soon.
                time.sleep(_LAST_WORDS_SECONDS)
                _kill(silent_processes)
                os._exit(1)
            if verdict.message is None:
                self._excused, self._inquired_at = min(max(idle - verdict.idle, 0), self._idle), 0.0
                self._note_progress()
            else:
                self._inquired_at = self._idle - self._excused
            if self._may_have_to_end():
                self._quiet_until = time.monotonic() + min(_BETWEEN_INQUIRIES_SECONDS, self._next_limit(verdict.idle))
            self._waited = None

    def _next_limit(self, idle: float) -> float:
        """The seconds until a job that has been idle for so long passes a further limit."""
        limits = self.limits.stall, self.limits.timeout, self.limits.after_a_signal
        return min((limit - idle for limit in limits if limit > idle), default=math.inf)

    def _tell(self, verdict: StallVerdict, speaks: bool) -> None:
        if speaks:
            self._is_told = True
            messages.logger.error("%s", verdict.message)
        if verdict.writer == comm.world.rank and (record := progress.now.record_stall) is not None:
            record(verdict.record)


def _kill(silent_processes: list[Any]) -> None:
    """A frozen rank cannot end itself, and a loader's worker that hangs would outlive its rank."""
    for process in filter(None, map(processes.find, silent_processes)):
        with suppress(psutil.Error):
            process.kill()
    for worker in multiprocessing.active_children():
        worker.kill()


_watchdog: _Watchdog | None = None


def start() -> None:
    """Also reads the limits anew."""
    global _watchdog
    _watchdog = _watchdog or _Watchdog()
    _watchdog.limits = Limits.read()
    if comm.world.size > 1 and _watchdog.link is None:
        _watchdog.connect(process_group.default_store())


def stop() -> None:
    """A daemon thread that is inside torch while the interpreter ends aborts the process."""
    if _watchdog is not None:
        _watchdog.stop()


@contextmanager
def hearing(stop_signals: Collection[int]) -> Iterator[None]:
    """For the main thread, while it has handlers for these. Theirs is to set `progress.now.signalled_at`."""
    start()
    watchdog = _watchdog
    assert watchdog is not None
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


def _forget() -> None:
    """A forked child has none of the threads, and its signals are not the rank's."""
    global _watchdog
    processes.launcher.cache_clear()
    watchdog, _watchdog = _watchdog, None
    if watchdog is not None and watchdog.stop_signals:
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

"""What counts as a stall, whose fault it is, and when it ends the job."""

import math
import os
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta

from disttrain.compat import torch_versions
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm, process_group, progress

STALL_VARIABLE, TIMEOUT_VARIABLE = "DISTTRAIN_STALL_SECONDS", "DISTTRAIN_TIMEOUT_SECONDS"
# Longer than most compilations, and shorter than the 10 minutes after which NCCL may end the job without a culprit.
_STALL_SECONDS = 480.0
_AFTER_A_SIGNAL_SECONDS = 60.0
# By this much our verdict precedes the process groups' own time-out.
_LEAD_SECONDS = 15.0
_LONGEST_SECONDS = 30 * 86400.0
_MOST_FRAMES = 30
_MOST_CULPRITS = 3
_COMMUNICATING = (
    progress.STEP,
    progress.FORWARD,
    progress.LOSS,
    progress.BACKWARD,
    progress.REDUCING,
    progress.STEPPING,
)


@dataclass(frozen=True)
class Limits:
    """When a job has stalled and when it ends, in seconds without progress on any rank."""

    stall: float = _STALL_SECONDS
    timeout: float = math.inf
    after_a_signal: float = _AFTER_A_SIGNAL_SECONDS
    # By default a job in which no rank waits for another may take as long as it likes.
    ends_any_job: bool = False

    @classmethod
    def read(cls) -> "Limits":
        stall, timeout = _seconds_in(STALL_VARIABLE), _seconds_in(TIMEOUT_VARIABLE)
        end = timeout or max(comm.world.timeout.total_seconds() - _LEAD_SECONDS, 60.0)
        # Whoever gives the ranks longer to stop expects them to use that time.
        after_a_signal = stall or max(_AFTER_A_SIGNAL_SECONDS, torch_versions.shutdown_seconds() - _LEAD_SECONDS)
        return cls(stall or min(_STALL_SECONDS, end / 2), end, after_a_signal, timeout is not None)


def _seconds_in(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigurationError(f"{name} must be a number of seconds above 0, or inf, but is {text!r}.")
    return seconds


def group_timeout() -> timedelta | None:
    """Return the time-out that the process groups need in order to outlast ours, if above their default."""
    seconds = min((_seconds_in(TIMEOUT_VARIABLE) or 0) + _LEAD_SECONDS, _LONGEST_SECONDS)
    return timedelta(seconds=seconds) if seconds > comm.TIMEOUT.total_seconds() else None


@dataclass
class Status:
    """One rank, as its watchdog sees it."""

    rank: int
    # The seconds since any rank has made progress, as far as this one knows.
    idle: float
    phase: str
    update: int | None
    epoch: int | None
    # The seconds since a stop signal, which are negative without one.
    signalled: float
    is_out_of_time: bool
    # The collectives that it has entered, the backend's included. A rank waits only for one that has entered fewer.
    collectives: int = 0
    stacks: str = ""
    # Whether it may be inside a collective, although no rank has entered fewer.
    may_wait: bool = False

    @classmethod
    def now(cls, idle: float, in_full: bool = True) -> "Status":
        own, clock = progress.now, time.monotonic()
        runs, phase = list(own.runs), str(own.phase)
        update = epoch = None
        if runs:
            update, epoch = runs[0].state.iteration, runs[0].state.epoch
            if phase == progress.READING and len(runs) == 1:
                update += 1  # The counter rises only once the data has been read.
        phase += " of an inner run, such as an evaluation" if len(runs) > 1 else ""
        status = cls(comm.world.rank, idle, phase, update, epoch, clock - own.signalled_at, clock >= own.deadline)
        status.may_wait = own.waiting > 0 or (own.phase in _COMMUNICATING and process_group.counts_launches())
        if in_full:
            status.collectives, status.stacks = own.collectives + process_group.collectives_entered(), _stacks()
        return status

    @property
    def place(self) -> str:
        return self.phase if self.update is None else f"{self.phase}, at update {self.update}"


def _stacks() -> str:
    """Format all threads' stacks, without the source lines, which may lie on the very disk that has stalled."""
    frames, lines = sys._current_frames(), []
    for thread in threading.enumerate():
        if thread.ident in frames and not thread.name.startswith(("disttrain-watchdog", "disttrain-lease")):
            lines.append(f"  Thread {thread.name} (most recent call last):")
            for frame, line in reversed(list(traceback.walk_stack(frames[thread.ident]))[:_MOST_FRAMES]):
                lines.append(f'    File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}')
    return "\n".join(lines)


def why_to_end(limits: Limits, statuses: list[Status], some_wait: bool) -> str | None:
    """Return the reason to end a job without a save, if there is one."""
    idle, signalled = min(status.idle for status in statuses), max(status.signalled for status in statuses)
    # Syncing a large file shows no progress.
    is_saving = any(status.phase == progress.SAVING for status in statuses)
    if signalled >= 0 and (idle >= limits.stall or (min(idle, signalled) >= limits.after_a_signal and not is_saving)):
        return "it got a stop signal"
    if idle >= limits.stall and any(status.is_out_of_time for status in statuses):
        return "its TimeLimit has passed"
    if idle >= limits.timeout and (some_wait or limits.ends_any_job):
        return f"the limit is {limits.timeout:g} s ({TIMEOUT_VARIABLE})"
    return None


@dataclass
class StallVerdict:
    idle: float
    # None if the job makes progress.
    message: str | None
    ends: bool
    # The lowest rank that answers. It prints the message and writes the incident record.
    reporter: int
    record: dict[str, object] = field(default_factory=dict)
    # The processes of the ranks that do not answer, and so cannot end themselves.
    to_kill: list[object] = field(default_factory=list)


def judge(limits: Limits, statuses: list[Status], size: int, store_answers: bool = True) -> StallVerdict:
    """Decide whether the job has stalled, on which rank, and whether it ends. `statuses` are in rank order."""
    idle, answered = min(status.idle for status in statuses), {status.rank for status in statuses}
    silent = [rank for rank in range(size) if rank not in answered and store_answers]
    fewest = min(status.collectives for status in statuses)
    behind = [status for status in statuses if status.collectives == fewest]
    waiting = [status for status in statuses if status.collectives > fewest]
    may_hang = any(status.may_wait for status in statuses)
    some_wait = bool(waiting) or len(statuses) < size or may_hang
    reason = why_to_end(limits, statuses, some_wait)
    if idle < limits.stall and reason is None:
        return StallVerdict(idle, None, False, statuses[0].rank)
    culprits = [] if silent else behind[:_MOST_CULPRITS]
    if not store_answers:
        what = (
            f"The launcher's store, on rank 0's machine, no longer answers. Rank {behind[0].rank} is in "
            f"{behind[0].place}."
        )
    elif silent:
        what = (
            f"{_ranks(silent)} no longer answer{'s' if len(silent) == 1 else ''}: stopped, cut off, or in a call that "
            f"holds the GIL. The others wait in {statuses[0].place}."
        )
    elif waiting:
        what = (
            f"The others wait for {_ranks([status.rank for status in behind]).lower()}, in {behind[0].place}. "
            f"They are in {waiting[0].place}."
        )
    else:
        places = comm.describe_ranks([status.place for status in statuses])
        what = f"No rank waits for another ({places})." if size > 1 else f"It is in {behind[0].place}."
        if may_hang:
            what = (
                f"All ranks have entered the same collectives ({places}). A GPU or a link may hang inside "
                "the last, or all ranks are compiling."
            )
        culprits = list({status.phase: status for status in reversed(behind)}.values())[::-1][:_MOST_CULPRITS]
    if reason is not None:
        outcome = f"It ends now, without a save, since {reason}."
    elif limits.timeout < math.inf and (some_wait or limits.ends_any_job):
        outcome = f"It ends after {limits.timeout:g} s ({TIMEOUT_VARIABLE})."
    else:
        outcome = f"If it is only slow, raise {STALL_VARIABLE}."
    summary = f"The job has made no progress for {idle:.0f} s. {what} {outcome}"
    stacks = "".join(f"\nRank {status.rank}:\n{status.stacks}" for status in culprits)
    shown = (culprits or statuses)[0]
    ranks = silent or [status.rank for status in behind if waiting or size == 1]
    record: dict[str, object] = {"iteration": shown.update or 0, "epoch": shown.epoch or 0, "message": summary}
    record |= {"stage": shown.phase, "rank": ranks[0] if ranks else None, "ranks": ranks, "seconds": round(idle, 1)}
    record |= {"ended": reason is not None, "stacks": stacks.lstrip()}
    return StallVerdict(idle, summary + stacks, reason is not None, statuses[0].rank, record)


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"

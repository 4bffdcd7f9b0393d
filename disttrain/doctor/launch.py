"""Running the trial under a config, on this machine."""

import pickle
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from disttrain.doctor.findings import Diagnosis, failures
from disttrain.doctor.fixes import fix_for, fix_for_a_hang
from disttrain.doctor.trial import UNWRITABLE, Asked, scratch_folder
from disttrain.runtime import comm
from disttrain.verify.launch import launch_module, ranks_output

_SHOWN_LINES = 12


@dataclass
class TrialProgress:
    """How far one rank has come."""

    step: str | None
    findings: list[Diagnosis]
    raised: bool
    time: float


def run_trial(
    config: dict[str, Any], flags: Sequence[Any], asked: Asked, folder: Path, timeout: float
) -> list[Diagnosis]:
    try:
        # The folder is made here, so that it is also removed after ranks that had to be killed.
        scratch = scratch_folder(folder)
    except OSError as error:
        return [Diagnosis("FAIL", "folder", f"Cannot write to {folder}: {error.strerror}.", UNWRITABLE)]
    try:
        with tempfile.TemporaryDirectory(prefix="disttrain-doctor-") as name:
            mailbox = Path(name)
            (mailbox / "request").write_bytes(pickle.dumps((scratch, asked)))
            status = launch_module(["disttrain.doctor.rank", mailbox], config, flags, mailbox, timeout)
            ranks = [_read(mailbox / f"progress-{rank}") for rank in range(asked.ranks)]
            output = (mailbox / "output").read_text(errors="replace").replace(f" at {mailbox / 'config.yaml'}", "")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return conclude(ranks, status, output, timeout)


def conclude(ranks: list[TrialProgress | None], status: int | None, output: str, timeout: float) -> list[Diagnosis]:
    """`status` is the launcher's, or None if its time ran out. A rank that never began is None."""
    begun = [rank for rank in ranks if rank is not None]
    if failed := [rank for rank in begun if failures(rank.findings)]:
        # The first to fail has the cause; the others fail because it has gone.
        first = min(failed, key=lambda rank: rank.time)
        *before, last = first.findings
        if first.raised and len(ranks) > 1:
            last = replace(last, text=f"Rank {ranks.index(first)}: {last.text}")
        return [*before, last]
    findings = min((rank.findings for rank in begun), key=len, default=[])
    steps = ["not begun" if rank is None else rank.step or "done" for rank in ranks]
    if status == 0 and set(steps) == {"done"}:
        return findings
    # The rank that is furthest behind holds up the others.
    behind = min(begun, key=lambda rank: rank.time).step if len(begun) == len(ranks) else "start"
    step, where = behind or "exit", comm.describe_ranks(steps)
    if status is None:
        return [*findings, Diagnosis("FAIL", step, f"No end after {timeout:g} s ({where}).", fix_for_a_hang(step))]
    lines = [f"The launcher ended with status {status} ({where}).", *ranks_output(output)[-_SHOWN_LINES:]]
    return [*findings, Diagnosis("FAIL", step, "\n".join(lines), fix_for(output))]


def _read(file: Path) -> TrialProgress | None:
    return pickle.loads(file.read_bytes()) if file.exists() else None

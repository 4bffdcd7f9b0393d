"""Running the trial: on ranks that the doctor launches itself, or as a rank of the user's own launcher."""

import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from disttrain.doctor import machine
from disttrain.doctor.findings import Diagnosis, conclusion, failures, fix_for, fix_for_a_hang
from disttrain.doctor.trial import UNWRITABLE, Asked, Trial, TrialProgress, scratch_folder
from disttrain.runtime import comm
from disttrain.verify.launch import launch_module, ranks_output

_SHOWN_LINES = 12


def run_trial(
    config: dict[str, Any], flags: Sequence[Any], asked: Asked, folder: Path, timeout: float
) -> list[Diagnosis]:
    """Launch ranks under `config` on this machine, and return what they have found."""
    try:
        # The folder is made here, so that it is also removed after ranks that had to be killed.
        scratch = scratch_folder(folder)
    except OSError as error:
        return [Diagnosis("FAIL", "folder", f"Cannot write to {folder}: {error.strerror}.", UNWRITABLE)]
    try:
        with tempfile.TemporaryDirectory(prefix="disttrain-doctor-") as name:
            mailbox = Path(name)
            (mailbox / "request").write_bytes(pickle.dumps((scratch, asked)))
            status = launch_module(["disttrain.doctor.launch", mailbox], config, flags, mailbox, timeout)
            ranks = [_read(mailbox / f"progress-{rank}") for rank in range(asked.ranks)]
            output = (mailbox / "output").read_text(errors="replace").replace(f" at {mailbox / 'config.yaml'}", "")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return conclude(ranks, status, output, timeout)


def conclude(ranks: list[TrialProgress | None], status: int | None, output: str, timeout: float) -> list[Diagnosis]:
    """Join the ranks' findings. `status` is the launcher's, or None after a time-out. A rank not begun is None."""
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


def _run_as_our_own_rank(mailbox: Path) -> None:
    rank = os.environ.get("RANK", "0")

    def write(progress: TrialProgress) -> None:
        # The file is replaced at once, since the launcher may end this rank at any moment.
        draft = mailbox / f"draft-{rank}"
        draft.write_bytes(pickle.dumps(progress))
        draft.replace(mailbox / f"progress-{rank}")

    folder, asked = pickle.loads((mailbox / "request").read_bytes())
    trial = Trial(folder, asked, write)
    trial.run()
    if trial.raised:
        os._exit(1)  # This makes the launcher end the others, which may be waiting for this rank.


def is_launched() -> bool:
    # torchrun sets the first, and `accelerate launch` the second, also for one process.
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def run_as_a_rank(folder: Path, timeout: float) -> int:
    """Run the trial under the user's launcher, which may span machines. Returns the exit status."""
    rank, trial, stdout = os.environ.get("RANK", "0"), Trial(folder), sys.stdout
    own = [machine.versions(), machine.devices(cpu_is_meant=os.environ.get("ACCELERATE_USE_CPU") == "True")]

    def show(findings: list[Diagnosis]) -> None:
        # It is written at once, so that the ranks' lines do not mix.
        stdout.write("\n".join([f"Rank {rank}:", *map(str, findings), conclusion(findings), ""]))
        stdout.flush()

    def give_up() -> NoReturn:
        step = trial.step or "exit"
        show([*own, *trial.findings, Diagnosis("FAIL", step, f"No end after {timeout:g} s.", fix_for_a_hang(step))])
        trial.clean_up()
        os._exit(1)

    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    findings = own + trial.run()
    timer.cancel()
    # The first rank of each machine speaks for it. The launcher ends all of them once one has failed.
    if os.environ.get("LOCAL_RANK", "0") == "0" or trial.raised:
        show(findings)
    if trial.raised:
        os._exit(1)  # An orderly exit could wait for ranks that wait for this one.
    comm.meet("print the findings")
    return 1 if failures(findings) else 0


if __name__ == "__main__":
    _run_as_our_own_rank(Path(sys.argv[1]))

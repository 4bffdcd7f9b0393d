"""Running the trial as a rank of the user's own launcher, which may span several machines."""

import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from disttrain.doctor import machine
from disttrain.doctor.findings import Diagnosis, conclusion, failures
from disttrain.doctor.fixes import fix_for_a_hang
from disttrain.doctor.trial import Trial
from disttrain.runtime import comm


def is_launched() -> bool:
    # torchrun sets the first, and `accelerate launch` the second, also for one process.
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def run_as_a_rank(folder: Path, timeout: float) -> int:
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

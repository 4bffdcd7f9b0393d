"""A stand-in for srun on one node, which treats signals as SLURM does."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

notes, arguments = Path(sys.argv[1]), sys.argv[2:]
options = arguments[: arguments.index("bash")]
notes.write_text(" ".join(options))
step = set()


def signal_the_step(number):
    for process in step:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


signal.signal(signal.SIGUSR1, lambda *_: signal_the_step(signal.SIGUSR1))
# srun gets this one only from a job that is ending, whose steps SLURM has signalled itself.
signal.signal(signal.SIGTERM, lambda *_: None)
task, status = psutil.Popen(arguments[len(options) :]), None
while status is None:
    step.update(psutil.Process().children(recursive=True))
    with suppress(psutil.TimeoutExpired):
        status = task.wait(0.1)
# A step does not outlast its task.
signal_the_step(signal.SIGKILL)
sys.exit(status if status >= 0 else 128 - status)

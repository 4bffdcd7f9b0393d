"""The scripts in launch/, on loopback."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.forking import wait_for
from tests.launching import ROOT, Job, environment, free_port, run

SCRIPTS = ROOT / "tests" / "scripts"


def test_shellcheck():
    run(["shellcheck", *(ROOT / "launch").glob("*.sh"), ROOT / ".ci" / "run"])


@pytest.mark.slow
def test_one_machine():
    command = ["launch/single_node.sh", "configs/ddp.yaml", SCRIPTS / "exact_run.py", "DistributedDataParallel"]
    assert "exact on rank 1 of 2" in run(command, environment(PORT=free_port())).output


@pytest.mark.slow
def test_two_machines_as_two_launchers():
    """On loopback, for systems that skip tests/runtime/test_two_machines.py."""
    command = ["launch/multi_node.sh", "configs/multi_node.yaml", SCRIPTS / "exact_run.py", "FSDPModule"]
    shared = {"NODES": 2, "MAIN_ADDRESS": "127.0.0.1", "PORT": free_port()}
    jobs = [Job(command, environment(NODE_RANK=node, **shared)) for node in range(2)]
    for node, finished in enumerate([job.wait(240) for job in jobs]):
        assert finished.returncode == 0 and f"exact on rank {node} of 2" in finished.output, finished.output


def slurm_job(folder, *arguments, node=0, **stand_ins):
    """SLURM's commands are stand-ins; the signals are real."""
    stand_ins |= {
        "srun": f'SLURM_NODEID={node} exec {sys.executable} {SCRIPTS}/srun.py {folder}/options "$@"',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > {folder}/asked',
        "squeue": f"[ -e {folder}/preempted ] && echo 2030-01-01T00:00:00 || echo N/A",
    }
    for name, body in stand_ins.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_NODELIST": "here", "SLURM_JOB_ID": 42, "SLURM_CPUS_PER_TASK": 7}
    env = environment(**job, RANKS_PER_NODE=2, PORT=free_port())
    env["PATH"] = f"{folder}{os.pathsep}{env['PATH']}"
    return Job(["launch/slurm.sh", *arguments], env)


def requeues(folder):
    return [path.read_text() for path in folder.glob("asked")] == ["requeue 42\n"]


def warn(job, folder):
    job.process.send_signal(signal.SIGUSR1)


def preempt(job, folder):
    """The start of a grace time reaches every process of the step, but not the batch script."""
    (folder / "preempted").touch()
    (srun,) = job.process.children()
    for process in srun.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def cancel(job, folder):
    for process in [job.process, *job.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def warn_and_cancel(job, folder):
    warn(job, folder)
    wait_for("stopping", job.output)
    cancel(job, folder)


def cancel_in_a_burst(job, folder):
    """A signal that arrives while the node's shell handles another cuts its next wait short too."""
    (srun,) = job.process.children()
    (shell,) = srun.children()
    with suppress(psutil.NoSuchProcess):
        for number in [signal.SIGTERM, signal.SIGUSR1] * 5:
            shell.send_signal(number)
    cancel(job, folder)


def stopped(job, stop, folder):
    try:
        wait_for("training", job.output, 300)
        time.sleep(0.3)  # For the stand-in to see all processes.
        stop(job, folder)
        return job.wait(120)
    finally:
        job.kill()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [warn, preempt])
def test_the_slurm_script_lets_real_ranks_save_and_requeues(tmp_path, stop):
    job = slurm_job(tmp_path, "configs/ddp.yaml", SCRIPTS / "endless_run.py", tmp_path / "saved")
    finished = stopped(job, stop, tmp_path)
    assert len(list(tmp_path.glob("saved/*/manifest.json"))) == 1, finished.output
    assert finished.returncode == 143 and requeues(tmp_path), finished.output


# Ends as the real launcher does, without its seconds of start-up.
SLOW_TO_STOP = """
trap 'trap "" TERM; echo stopping; sleep 1; echo saved; exit 143' TERM
echo training
while :; do sleep 0.1; done
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [preempt, cancel, warn_and_cancel, cancel_in_a_burst])
def test_the_slurm_script_waits_for_the_save_and_leaves_a_cancelled_job_cancelled(tmp_path, stop):
    finished = stopped(slurm_job(tmp_path, "configs/ddp.yaml", "train.py", python=SLOW_TO_STOP), stop, tmp_path)
    assert "saved" in finished.output and finished.returncode == 143, finished.output
    assert requeues(tmp_path) == (stop is preempt)


def test_a_node_that_has_saved_does_not_end_the_step_for_node_0(tmp_path):
    job = slurm_job(tmp_path, "configs/ddp.yaml", "train.py", node=1, python=SLOW_TO_STOP)
    finished = stopped(job, warn, tmp_path)
    assert "saved" in finished.output and finished.returncode == 0, finished.output


@pytest.mark.parametrize("node", [0, 1])
def test_the_slurm_script_s_options_and_a_failed_step(tmp_path, node):
    assert slurm_job(tmp_path, "configs/ddp.yaml", "train.py", node=node, python="exit 3").wait(60).returncode == 3
    assert not requeues(tmp_path)
    assert {"--cpus-per-task=7", "--kill-on-bad-exit=1"} <= set((tmp_path / "options").read_text().split())
    # sbatch reads no option after the first command.
    header = (ROOT / "launch/slurm.sh").read_text().partition("\nset ")[0]
    assert "#SBATCH --signal=B:USR1@" in header and "#SBATCH --cpus-per-task=" in header

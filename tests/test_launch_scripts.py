"""The scripts in launch/, on loopback."""

import os
import signal
import time

from tests.launching import ROOT, Job, environment, free_port, run

SCRIPTS = ROOT / "tests" / "scripts"


def test_shellcheck():
    run(["shellcheck", *(ROOT / "launch").glob("*.sh"), ROOT / ".ci" / "run"])


def test_one_machine():
    command = ["launch/single_node.sh", "configs/ddp.yaml", SCRIPTS / "exact_run.py", "DistributedDataParallel"]
    assert "exact on rank 1 of 2" in run(command, environment(PORT=free_port())).output


def test_two_machines_as_two_launchers():
    command = ["launch/multi_node.sh", "configs/multi_node.yaml", SCRIPTS / "exact_run.py", "FSDPModule"]
    shared = {"NODES": 2, "MAIN_ADDRESS": "127.0.0.1", "PORT": free_port()}
    jobs = [Job(command, environment(NODE_RANK=node, **shared)) for node in range(2)]
    for node, finished in enumerate([job.wait(240) for job in jobs]):
        assert finished.returncode == 0 and f"exact on rank {node} of 2" in finished.output, finished.output


def test_the_slurm_script_saves_and_requeues_on_its_warning(tmp_path):
    """srun and scontrol are stand-ins; the launcher, the ranks and the signals are real."""
    stand_ins = {
        "srun": 'SLURM_NODEID=0 exec "$@"',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path}/asked',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = environment(
        SLURM_JOB_NUM_NODES=1, SLURM_JOB_NODELIST="here", SLURM_JOB_ID=42, RANKS_PER_NODE=2, PORT=free_port()
    )
    env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
    job = Job(["launch/slurm.sh", "configs/ddp.yaml", SCRIPTS / "endless_run.py", tmp_path / "saved"], env)
    deadline = time.monotonic() + 200
    while "training" not in job.output() and job.process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
    job.process.send_signal(signal.SIGUSR1)
    finished = job.wait(60)
    assert finished.returncode == 143, finished.output
    assert (tmp_path / "asked").read_text() == "requeue 42\n"
    assert len(list(tmp_path.glob("saved/*/manifest.json"))) == 1
    assert "#SBATCH --signal=B:USR1@" in (ROOT / "launch/slurm.sh").read_text()

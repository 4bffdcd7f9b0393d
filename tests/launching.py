"""Starting real ranks on loopback, and ending them whatever happens."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent

# No client of a store or a tracker may reach beyond this machine, or find a real account.
CLIENT_SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:0",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_TRACKING_URI": "mlruns",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
}


def share_cores():
    """Inherited by the ranks. With more ranks than cores, gloo's threads otherwise preempt each other and spin."""
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(gpu=False, **extra):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    return env | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | {key: str(value) for key, value in extra.items()}


def launch_command(config, *script, ranks=None, flags=()):
    """`config` is the name of a shipped config, or a path."""
    path = config if isinstance(config, Path) else ROOT / "configs" / f"{config}.yaml"
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", path]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    command += ["--num_processes", ranks] if ranks else []
    return [str(part) for part in [*command, *flags, *script]]


@dataclass
class Finished:
    returncode: int
    output: str
    timed_out: bool = False


class Job:
    """A command in the background, with stdout and stderr in one file."""

    def __init__(self, command, env=None, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = psutil.Popen(
            [str(part) for part in command],
            env=env or environment(),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def wait(self, timeout):
        try:
            return Finished(int(self.process.wait(timeout)), self.output())
        except psutil.TimeoutExpired:
            return Finished(-1, self.output(), timed_out=True)
        finally:
            self.kill()


def run(command, env=None, cwd=ROOT, timeout=240, check=True):
    """Run to the end. A hang is always a failure; with `check`, so is a status other than 0."""
    finished = Job(command, env, cwd).wait(timeout)
    assert not finished.timed_out, f"Still running after {timeout} s:\n{finished.output[-6000:]}"
    assert not check or finished.returncode == 0, finished.output[-6000:]
    return finished

"""Running a script under the recorder, on this machine, with `accelerate launch`."""

import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from disttrain.errors import ConfigurationError, DisttrainError
from disttrain.verify.record import Request, RunRecord

# Left by a surrounding launcher, these would make a process wait for ranks that do not exist.
_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SHOWN_LINES = 40


def read_config(path: Path, num_processes: int | None, flag: str) -> dict[str, Any]:
    """Check a config file before anything is launched. `flag` is the option that sets `num_processes`."""
    config = load_config(path)
    if str(config.get("num_machines", 1)) != "1" and num_processes is None:
        raise ConfigurationError(f"{path} is for several machines, but verify runs on this one. Pass {flag}.")
    return config


def load_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"Cannot read the config {path}: {error}") from None
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise ConfigurationError(
            f"{path} is no Accelerate config: it has no distributed_type. `disttrain init` writes some to start from."
        )
    # YAML reads an unquoted `no` as False, which the launcher cannot take.
    for key in ("mixed_precision", "distributed_type"):
        if config.get(key) is False:
            config[key] = "no" if key == "mixed_precision" else "NO"
    return config


def one_process_config(like: RunRecord, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "NO",
        "num_processes": 1,
        "use_cpu": like.device == "cpu",
        "mixed_precision": like.mixed_precision,
        "gpu_ids": config.get("gpu_ids"),
    }


def record_run(
    title: str, config: dict[str, Any], flags: Sequence[Any], script: Sequence[str], request: Request, timeout: float
) -> RunRecord:
    """Launch `script` with a config and the launcher's `flags`. Its output is shown only if it fails."""
    with tempfile.TemporaryDirectory(prefix="disttrain-verify-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps(request))
        status = launch_module(["disttrain.verify.rank", folder, *script], config, flags, folder, timeout)
        # A run that failed in an update that verify added has still recorded the script's own.
        for file in (folder / "record", folder / "record-so-far"):
            if status is not None and file.exists():
                record: RunRecord = pickle.loads(file.read_bytes())
                return record
        if status is None:
            problem = f"did not finish within {timeout:g} s. It hangs, or needs a higher --timeout"
        elif status:
            problem = "failed"
        else:
            problem = "ended without a record. The script must run a trainer from create_supervised_trainer"
        raise DisttrainError(f"The {title} {problem}.{_explanation(folder)}")


def launch_module(
    module: Sequence[Any], config: dict[str, Any], flags: Sequence[Any], folder: Path, timeout: float
) -> int | None:
    """Run a module with its arguments on this machine's ranks. All that they print goes to `folder / "output"`."""
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", folder / "config.yaml", *flags]
    command += ["--quiet", "--num_machines", 1, "--machine_rank", 0]
    command += ["--rdzv_backend", "static", "--main_process_ip", "127.0.0.1", "--main_process_port", _free_port()]
    command += ["--max_restarts", 0, "-m", *module]
    return _run([str(part) for part in command], folder / "output", timeout)


def ranks_output(output: str) -> list[str]:
    """Return the lines before the launcher's own summary, which only says that a rank failed."""
    return re.split(r"={20,}\n.* FAILED\n", output)[0].strip().splitlines()


def _run(command: list[str], log: Path, timeout: float) -> int | None:
    """Return the exit status, or None after a timeout. No process is left behind, however this ends."""
    environment = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # TF32 rounds like fp16, and cuDNN uses it unasked.
    environment |= {"PYTHONUNBUFFERED": "1", "NVIDIA_TF32_OVERRIDE": "0"}
    with log.open("wb") as output:
        launcher = psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        return int(launcher.wait(timeout))
    except psutil.TimeoutExpired:
        return None
    finally:
        with suppress(psutil.NoSuchProcess):
            processes = [launcher, *launcher.children(recursive=True)]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            launcher.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _explanation(folder: Path) -> str:
    """Quote the earliest exception of any rank, from which the others follow, or else the end of the output."""
    if (folder / "error").exists():
        opening, lines = "It raised", (folder / "error").read_text(errors="replace").strip().splitlines()
    else:
        opening, lines = "Its output ended with", ranks_output((folder / "output").read_text(errors="replace"))
    return "\n".join([f" {opening}:", *lines[-_SHOWN_LINES:]]) if lines else ""

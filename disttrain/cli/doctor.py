"""`disttrain doctor`: exit 0 if a layout trains, saves and resumes here, 1 if not, 2 for a wrong argument."""

import argparse
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from disttrain.doctor import machine
from disttrain.doctor.config import check_config, check_quotes, means_the_cpu, ranks_of
from disttrain.doctor.findings import Diagnosis, conclusion, failures
from disttrain.doctor.launch import is_launched, run_as_a_rank, run_trial
from disttrain.doctor.trial import Asked
from disttrain.errors import ConfigurationError, require_count, require_positive
from disttrain.paths import typed_path
from disttrain.verify.launch import load_config
from disttrain.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config_file", metavar="FILE", help="the Accelerate config to try (default: DDP on all GPUs, or on CPU ranks)"
    )
    add("--num_processes", type=int, metavar="N", help="instead of the config's number")
    add("--mixed_precision", choices=["no", "bf16", "fp16"], help="instead of the config's")
    add("--folder", default=".", help="where your checkpoints will go; nothing is left there (default: here)")
    add(
        "--timeout",
        type=float,
        default=180,
        metavar="SECONDS",
        help="after which the ranks count as hung (default: 180)",
    )


def run(arguments: argparse.Namespace) -> int:
    folder, timeout = typed_path("--folder", arguments.folder), require_positive("--timeout", arguments.timeout)
    path = None if arguments.config_file is None else typed_path("--config_file", arguments.config_file)
    if arguments.num_processes is not None:
        require_count("--num_processes", arguments.num_processes)
    if is_launched():
        for name in ("config_file", "num_processes", "mixed_precision"):
            if getattr(arguments, name) is not None:
                raise ConfigurationError(
                    f"A launcher started this command, and chooses the layout. Give --{name} to it."
                )
        return run_as_a_rank(folder, timeout)

    findings = []
    # As an exception, a stop signal also ends the ranks.
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        for finding in _examine(path, arguments.num_processes, arguments.mixed_precision, folder, timeout):
            print(finding, flush=True)
            findings.append(finding)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(conclusion(findings))
    return 1 if failures(findings) else 0


def _examine(
    path: Path | None, num_processes: int | None, precision: str | None, folder: Path, timeout: float
) -> Iterator[Diagnosis]:
    yield machine.versions()
    gpus = machine.gpu_count()
    config: dict[str, Any] = {"distributed_type": "MULTI_GPU", "num_processes": gpus or machine.CPU_RANKS}
    try:
        config = config if path is None else load_config(path)
    except ConfigurationError as error:
        yield machine.devices()
        yield Diagnosis("FAIL", "config", str(error), "Pass an Accelerate config as --config_file, or leave that out.")
        return
    yield machine.devices(means_the_cpu(config))
    objections = [*(check_quotes(path) if path and not precision else ()), *check_config(config, num_processes, gpus)]
    yield from objections
    if failures(objections):
        return

    asked = Asked(config["distributed_type"], ranks_of(config, num_processes), gpus > 0 and not means_the_cpu(config))
    source = path or "none given, so as ddp.yaml"
    yield Diagnosis(
        "ok", "config", f"{source}: distributed_type {asked.distributed_type}, {counted(asked.ranks, 'rank')}"
    )
    flags = ["--num_processes", asked.ranks, *(["--mixed_precision", precision] if precision else [])]
    yield from run_trial(config, flags, asked, folder, timeout)

"""What the doctor found, how that is printed, and the fixes for errors and hangs."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_INDENT = " " * 16
_INTERFACES = "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that `ip address` lists."
_MEMORY = "Free the memory that other programs hold (see `nvidia-smi` and `free`), or start fewer ranks."
_NCCL = "Try NCCL_P2P_DISABLE=1, and between machines NCCL_IB_DISABLE=1. NCCL_DEBUG=INFO shows what NCCL chose."
_CONFIG = "Correct that setting in the config. `disttrain init` writes configs to compare it with."
REPORT_IT = "Try another config, such as ddp.yaml. If that does not explain it, report this output as a bug."

# The first pattern that an error's text matches decides.
_KNOWN = {
    r"Duplicate GPU detected|invalid device ordinal": "Start one rank per GPU: lower num_processes.",
    r"no kernel image is available": "This torch was not built for this GPU. Install a build that lists it.",
    r"driver.* (too old|insufficient)": "Update the NVIDIA driver, or install torch for an older CUDA.",
    r"out of memory|Cannot allocate memory|busy or unavailable": _MEMORY,
    r"EADDRINUSE|[Aa]ddress already in use": "End the program that holds the port, or set another main_process_port.",
    r"/dev/shm|shared memory": "Give the container more shared memory, as with `docker run --shm-size=1g`.",
    r"Unable to find (address|interface)|no socket interface found|connectFullMesh": _INTERFACES,
    r"client socket has (timed out|failed)|DistStoreError|DistNetworkError": (
        "Start the launcher on every machine, and check that each can reach main_process_ip on main_process_port."
    ),
    r"NCCL error|ncclSystemError|ncclInternalError|ncclUnhandledCudaError": _NCCL,
    r"`--mixed_precision` arg cannot be set": (
        'Choose the precision in one place: set fp16.enabled and bf16.enabled to "auto" in the deepspeed_config_file.'
    ),
    r"fp16 is not supported|fp16 mixed precision requires": "This device cannot do fp16 here. Use bf16, or 'no'.",
    r"bf16.* (not supported|requires)|not support bfloat16": "This device cannot do bf16. Use fp16, or 'no'.",
    r"CUDA_HOME|nvcc|Ninja is required|Error building extension|CUDAMismatch": (
        "DeepSpeed compiles its operations: it needs ninja, a C++ compiler, and the CUDA toolkit of torch's version "
        "at CUDA_HOME. `ds_report` shows what it finds."
    ),
    r"No space left|Disk quota": "Free some space, or pass another --folder.",
    r"Permission denied|Read-only file system": "Pass a --folder that every rank may write to.",
    r"No module named": "Install that package into the Python that runs disttrain.",
    r"unknown keys|is not a valid|Unknown (mixed_precision|dynamo)|validation error": _CONFIG,
    r"SIGKILL": f"The system ended a rank, mostly for lack of memory. {_MEMORY}",
}


@dataclass(frozen=True)
class Diagnosis:
    """One line of the doctor's output, with the fix if something is wrong."""

    status: Literal["ok", "note", "FAIL"]
    topic: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        first, _, rest = self.text.partition("\n")
        lines = [f"{self.status:<6}{self.topic:<10}{first}"]
        if rest:
            lines.append(textwrap.indent(rest, _INDENT))
        if self.fix:
            lines.append(f"{_INDENT}Fix: {self.fix}")
        return "\n".join(lines)


def failures(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    return [finding for finding in findings if finding.status == "FAIL"]


def conclusion(findings: Iterable[Diagnosis]) -> str:
    if topics := dict.fromkeys(finding.topic for finding in failures(findings)):
        return f"FAILED: {', '.join(topics)}."
    return "PASSED: this layout trains, saves and resumes."


def fix_for(error: str) -> str:
    return next((fix for pattern, fix in _KNOWN.items() if re.search(pattern, error)), REPORT_IT)


def fix_for_a_hang(step: str) -> str:
    slow = "If the machine is only slow, raise --timeout."
    if step == "start":
        return f"Check that all ranks start, and that no firewall blocks them. {_INTERFACES} {slow}"
    if step in ("folder", "save", "resume"):
        return f"Check that the file system answers, or pass another --folder. {slow}"
    return f"On GPUs, this mostly means that they cannot reach each other. {_NCCL} {slow}"

"""The versions and the devices of this machine."""

import importlib.metadata
import os
import platform
import subprocess
from collections import Counter

import torch

import disttrain
from disttrain.compat import torch_versions
from disttrain.doctor.findings import Diagnosis
from disttrain.errors import ConfigurationError
from disttrain.runtime.devices import has_collectives
from disttrain.runtime.preflight import refuse_missing_gpus

# The ranks of the shipped configs, on a machine without a GPU.
CPU_RANKS = 2


def gpu_count() -> int:
    """Count the devices that can each take a rank. Apple's has no collectives, so a Mac runs CPU ranks."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if device is not None and has_collectives(device) else 0


def versions() -> Diagnosis:
    parts = [f"disttrain {disttrain.__version__}", f"torch {torch.__version__}"]
    parts += [_installed("accelerate"), _installed("deepspeed")]
    if torch.version.cuda:
        parts.append(f"CUDA {torch.version.cuda}")
    if torch.version.hip:
        parts.append(f"ROCm {torch.version.hip}")
    if torch.cuda.is_available() and torch.distributed.is_nccl_available():
        parts.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    parts += [f"Python {platform.python_version()}", f"{platform.system()} {platform.machine()}"]
    if torch_versions.release() > torch_versions.NEWEST:
        return Diagnosis(
            "note", "versions", f"{', '.join(parts)}. disttrain is tested with {torch_versions.tested_releases()}"
        )
    return Diagnosis("ok", "versions", ", ".join(parts))


def devices(cpu_is_meant: bool = False) -> Diagnosis:
    driver = _nvidia_driver()
    if gpu_count():
        try:
            kinds = Counter(_describe(index) for index in range(gpu_count()))
        except RuntimeError as error:
            return Diagnosis("FAIL", "devices", f"torch cannot open a GPU: {error}", _fix_for_unusable_gpus(driver))
        text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        return Diagnosis("ok", "devices", f"{text}, driver {driver}" if driver else text)
    if torch.accelerator.is_available():
        return Diagnosis("ok", "devices", "Apple's GPU, for one process. Several ranks run on the CPU")
    if driver is None:
        try:
            refuse_missing_gpus()
        except ConfigurationError as error:
            return Diagnosis("note" if cpu_is_meant else "FAIL", "devices", str(error))
        return Diagnosis("ok", "devices", "no GPU, so ranks run on the CPU")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Diagnosis("note", "devices", "CUDA_VISIBLE_DEVICES hides the GPUs, so ranks run on the CPU")
    text = "nvidia-smi shows a GPU, but torch sees none, so ranks would run on the CPU."
    return Diagnosis("note" if cpu_is_meant else "FAIL", "devices", text, _fix_for_unusable_gpus(driver))


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _describe(index: int) -> str:
    module = torch.get_device_module()
    if not hasattr(module, "get_device_properties"):
        return str(module.get_device_name(index))
    properties = module.get_device_properties(index)
    return f"{properties.name} ({properties.total_memory / 2**30:.0f} GiB)"


def _nvidia_driver() -> str | None:
    """The driver's version, if it has a GPU. This does not depend on how torch was built."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(answer.stdout.split()), None)


def _fix_for_unusable_gpus(driver: str | None) -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build, as pytorch.org shows."
    return (
        f"Check CUDA_VISIBLE_DEVICES, and that the driver ({driver or 'not found'}) supports CUDA "
        f"{torch.version.cuda}. If it is too old, update it, or install torch for an older CUDA."
    )

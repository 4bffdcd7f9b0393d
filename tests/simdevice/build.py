"""Compile the device against the installed torch, once for each version of both."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
FOLDER = SOURCES.parent.parent / "build" / "simdevice"


def library():
    """The path of the shared library. Raises if it cannot be built, so that no test skips for that."""
    digest = hashlib.sha256(torch.__version__.encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    path = FOLDER / f"sim-{digest.hexdigest()[:16]}.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(FOLDER / "unfinished.so")
            (FOLDER / "unfinished.so").rename(path)
    return path


def _compile(target):
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        raise RuntimeError(f"The simulated device needs a C++20 compiler, but {compiler} is missing. Install g++.")
    home = Path(torch.__file__).parent
    command = [compiler, "-std=c++20", "-shared", "-fPIC", "-DUSE_DISTRIBUTED", SOURCES / "device.cpp", "-o", target]
    command += ["-isystem", home / "include", "-L", home / "lib", "-lc10", "-ltorch_cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The simulated device did not build:\n{done.stderr[:6000]}")


if __name__ == "__main__":
    print(library())

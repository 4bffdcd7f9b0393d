"""Runs the benchmarks and prints Markdown tables: python -m benchmarks [--device cuda] [NAME...]"""

import argparse
import os
import socket
import subprocess
import sys

# Each runs in processes of its own, under these configs. None is plain python.
SUITES = {
    "small": [None],
    "features": [None],
    "distributed": ["ddp", "fsdp", "fsdp1", "deepspeed_zero2", "deepspeed_zero3"],
    "overlap": [None],
    "ragged": [None, "ddp", "fsdp"],
    "chat": ["ddp"],
    "losses": [None],
    "caching": [None],
    "logits": [None],
    "monitoring": [None],
    "memory": [None],
    "loading": [None],
    "resuming": [None],
    "peers": [None, "ddp"],
    "scale": [None],
    "llama": [None],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(SUITES)}; default: all")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(SUITES):
    parser.error(f"no such benchmark: {', '.join(unknown)}")

env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
if arguments.device == "cpu":
    env["CUDA_VISIBLE_DEVICES"] = ""
for name in arguments.names or SUITES:
    for config in SUITES[name]:
        launcher = []
        if config:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = str(probe.getsockname()[1])
            launcher = ["-m", "accelerate.commands.launch", "--config_file", f"configs/{config}.yaml"]
            launcher += ["--main_process_port", port]
        subprocess.run([sys.executable, *launcher, "-m", f"benchmarks.{name}"], env=env, check=True)

"""Runs the tests and benchmarks that fit this machine's GPUs, and prints a table for a bug report."""

import argparse
import shutil
import sys
import time
from pathlib import Path

import torch

from disttrain.doctor import machine
from tests.gpu.plan import runs_for
from tests.gpu.runs import Result
from tests.launching import ROOT
from tests.simdevice.build import library

# A run that hangs must leave time for the others.
_SECONDS_PER_RUN = 190


def attempt(run, folder, deadline):
    """The result, and the seconds that it took."""
    began = time.monotonic()
    if began >= deadline:
        return Result("no time"), 0.0
    end = min(deadline, began + _SECONDS_PER_RUN)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    result = run.run(folder, lambda: max(end - time.monotonic(), 0))
    if result.status == "FAILED" and time.monotonic() >= deadline:
        result = Result("no time", result.passed)
    elif result.status == "FAILED" and time.monotonic() >= end:
        result.remarks.insert(0, f"Ended after {_SECONDS_PER_RUN} s.")
    return result, time.monotonic() - began


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the runs with one of these in their name")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all runs together")
    parser.add_argument("--simulate", type=int, choices=range(1, 5), help="so many simulated devices, and no GPU")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "test-gpu", help="a folder for the runs' output")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.simulate:
        library()
    deadline = time.monotonic() + 60 * arguments.minutes
    devices = f"{arguments.simulate} x simulated device, no GPU" if arguments.simulate else machine.devices().text
    if not (gpus := arguments.simulate or torch.cuda.device_count()):
        sys.exit(f"torch finds no CUDA GPU. `make test` needs none.\n{machine.devices()}")
    runs, words = runs_for(gpus, bool(arguments.simulate)), {word.lower() for word in arguments.words}
    known = {word for run in runs for word in run.name.lower().split()}
    if words - known:
        sys.exit(f"No run is named {', '.join(sorted(words - known))}. Pick from: {', '.join(sorted(known))}.")

    print(machine.versions().text, devices, "", "| Run | Ranks | Result | Tests passed | Seconds |", sep="\n")
    print("| --- | --- | --- | --- | --- |", flush=True)
    results = []
    for run in (run for run in runs if not words or words & set(run.name.lower().split())):
        folder = arguments.logs.absolute() / f"{run.name.replace(' ', '-')}-{run.ranks}"
        result, seconds = attempt(run, folder, deadline)
        print(f"| {run.name} | {run.ranks} | {result.status} | {result.passed} | {seconds:.0f} |", flush=True)
        results.append((run, result))
    for run, result in results:
        if result.remarks or result.figures:
            print(f"\n{run.name}:\n", result.figures or "\n".join(f"- {line}" for line in result.remarks), sep="\n")
    statuses = {result.status for _, result in results}
    if "no time" in statuses:
        print(f"\n{arguments.minutes:g} minutes were too few. `make test-gpu MINUTES=30` allows more.")
    if "FAILED" in statuses:
        print(f"\nThe output of each run is in {arguments.logs}.")
    sys.exit(bool(statuses & {"FAILED", "no time"}))


if __name__ == "__main__":
    main()

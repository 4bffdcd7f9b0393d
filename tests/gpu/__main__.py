"""Runs the tests and benchmarks that fit this machine's GPUs, and prints a table for a bug report."""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from disttrain.doctor import machine
from tests.gpu.plan import parts_for
from tests.gpu.runs import Result
from tests.launching import CLIENT_SETTINGS, ROOT
from tests.simdevice.build import library

# A run that hangs must leave time for the others.
_SECONDS_PER_RUN = 190
_CORES_PER_RANK = 4


def attempt(run, folder, deadline, limit=_SECONDS_PER_RUN):
    """The result, and the seconds that it took."""
    began = time.monotonic()
    if began >= deadline:
        return Result("no time"), 0.0
    end = min(deadline, began + limit)
    result = run.run(folder, lambda: max(end - time.monotonic(), 0))
    if result.status == "FAILED" and time.monotonic() >= deadline:
        result = Result("no time", result.passed)
    elif result.status == "FAILED" and time.monotonic() >= end:
        result.remarks.insert(0, f"Ended after {limit:.0f} s.")
    return result, time.monotonic() - began


def run_part(part, seconds, jobs, tell, log):
    """Returns the statuses. `log` gains each run's output and tracebacks as it ends."""
    deadline = time.monotonic() + seconds
    limit = max(_SECONDS_PER_RUN, seconds / len(part.runs))

    def in_a_scratch_folder(run):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            result, took = attempt(run, Path(folder), deadline, limit)
            files = sorted([*Path(folder).rglob("output.txt"), *Path(folder).glob("*/*.result")])
            texts = [f"--- {file.name}\n{text}" for file in files if (text := file.read_text(errors="replace"))]
        return run, result, took, texts

    for run in part.runs:
        run.prepare()
    tell("| Run | Ranks | Result | Tests passed | Seconds |\n| --- | --- | --- | --- | --- |")
    results = []
    with ThreadPoolExecutor(1 if part.needs_the_whole_device else jobs) as pool:
        for run, result, took, texts in pool.map(in_a_scratch_folder, part.runs):
            tell(f"| {run.name} | {run.ranks} | {result.status} | {result.passed} | {took:.0f} |")
            print(f"=== {part.name}: {run.name}: {result.status}", *texts, sep="\n", file=log, flush=True)
            results.append((run, result))
    for run, result in results:
        if blocks := list(filter(None, ["\n".join(f"- {line}" for line in result.remarks), result.figures])):
            tell("\n\n".join([f"\n{run.name}:", *blocks]))
    return {result.status for _, result in results}


def chosen(parts, names, words):
    """By their numbers, the parts that were asked for, each with the runs that were."""
    numbered = dict(enumerate(parts, 1))
    if unknown := set(names) - {name for number, part in numbered.items() for name in (str(number), part.name)}:
        choices = ", ".join(f"{number} or {part.name}" for number, part in numbered.items())
        sys.exit(f"There is no part {', '.join(sorted(unknown))}. Pick from: {choices}.")
    numbered = {n: part for n, part in numbered.items() if not names or {str(n), part.name} & set(names)}
    known = {word for part in numbered.values() for run in part.runs for word in run.name.lower().split()}
    if words - known:
        sys.exit(f"No run is named {', '.join(sorted(words - known))}. Pick from: {', '.join(sorted(known))}.")
    for part in numbered.values():
        part.runs = [run for run in part.runs if not words or words & set(run.name.lower().split())]
    return {number: part for number, part in numbered.items() if part.runs}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the runs with one of these in their name")
    parser.add_argument("--part", action="append", default=[], help="only this part, by number or name; repeatable")
    parser.add_argument("--minutes", type=float, default=8.5, help="for each part")
    parser.add_argument("--jobs", type=int, help="runs at a time, where they do not disturb each other")
    parser.add_argument("--simulate", type=int, choices=range(1, 5), help="so many simulated devices, and no GPU")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "test-gpu", help="a folder for the output")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    os.environ.update(CLIENT_SETTINGS, HF_HUB_OFFLINE="1")
    if not (gpus := arguments.simulate or torch.cuda.device_count()):
        sys.exit(f"torch finds no CUDA GPU. `make test` needs none.\n{machine.devices()}")
    words = {word.lower() for word in arguments.words}
    parts = chosen(parts_for(gpus, bool(arguments.simulate)), arguments.part, words)
    if arguments.simulate:
        library()
    devices = f"{gpus} x simulated device, no GPU" if arguments.simulate else machine.devices().text
    jobs = arguments.jobs or max(1, (os.cpu_count() or 1) // (_CORES_PER_RANK * min(gpus, 2)))
    arguments.logs.mkdir(parents=True, exist_ok=True)
    # One file, which is easy to bring back from a cluster. Another run of the command does not overwrite it.
    path = arguments.logs / f"test-gpu-{time.strftime('%Y%m%d-%H%M%S')}.log"
    statuses = set()
    with path.open("a", encoding="utf-8") as log:
        report = []

        def tell(text):
            print(text, flush=True)
            report.append(text)

        tell(f"{machine.versions().text}\n{devices}")
        try:
            for number, part in parts.items():
                tell(f"\nPart {number}, {part.name}:\n")
                statuses |= run_part(part, 60 * arguments.minutes, jobs, tell, log)
        finally:
            print("=== The report", *report, sep="\n", file=log)
    if "no time" in statuses:
        print(f"\n{arguments.minutes:g} minutes were too few. `make test-gpu MINUTES=30` allows more.")
    print(f"\nThe output of each run is in {path}.")
    sys.exit(bool(statuses & {"FAILED", "no time"}))


if __name__ == "__main__":
    main()

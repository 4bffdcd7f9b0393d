"""Launch the starter script of `disttrain init` again and again, and count the launches that end with status 0.

python -m tests.exits --launches 200 --log exits.log
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.launching import Job, launch_command, run, share_cores

# One round. A late gloo thread is likeliest under FSDP, and HSDP and ZeRO cost most.
ROUND = [
    *("fsdp", "ddp", "fsdp", "deepspeed_zero2", "fsdp", "fsdp1", "fsdp", "hsdp", "fsdp", "deepspeed_zero3"),
    *("fsdp", "ddp", "fsdp", "deepspeed_zero1", "fsdp", "fsdp1", "fsdp", "cpu", "fsdp", "ddp"),
]
TIMEOUT = 1800


def launch_the_starter(project, config):
    """Return what went wrong, or None, and the launch's output."""
    with tempfile.TemporaryDirectory() as out:
        command = launch_command(project / "configs" / f"{config}.yaml", "train.py", "--epochs", 1, "--out", out)
        finished = Job(command, cwd=project).wait(TIMEOUT)
    if finished.timed_out:
        return "hung", finished.output
    if finished.returncode:
        return f"status {finished.returncode}", finished.output
    if "validation accuracy" not in finished.output:
        return "did not train", finished.output
    return None, finished.output


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=len(ROUND))
    parser.add_argument("--configs", nargs="+", default=ROUND, choices=sorted(set(ROUND)), help="taken in turn")
    parser.add_argument("--log", type=Path, help="a file to which one line per launch is appended")
    args = parser.parse_args(argv)

    share_cores()
    launched, failed = Counter(), Counter()
    with tempfile.TemporaryDirectory() as project:
        run([sys.executable, "-m", "disttrain", "init", project], timeout=TIMEOUT)
        for number, config in zip(range(1, args.launches + 1), itertools.cycle(args.configs)):
            started = time.monotonic()
            failure, output = launch_the_starter(Path(project), config)
            launched[config] += 1
            line = f"{number} {config} {failure or 'ok'} {time.monotonic() - started:.0f} s"
            print(line, flush=True)
            if failure:
                failed[config] += 1
                print(output, flush=True)
            if args.log:
                with args.log.open("a") as log:
                    print(line, file=log)

    print(f"\n{'config':<16}{'launches':>9}{'failed':>7}")
    for config, count in launched.most_common():
        print(f"{config:<16}{count:>9}{failed[config]:>7}")
    print(f"{'all':<16}{launched.total():>9}{failed.total():>7}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

"""python -m tests.soak [--faults 200] [--seed 0] [--layouts same|changing]"""

import argparse
import logging
import tempfile
from pathlib import Path

from tests import stores
from tests.launching import share_cores
from tests.soak.driver import LIMITS, OTHER_LIMIT, Soak


def main():
    parser = argparse.ArgumentParser(
        description="Train one run through seeded faults, and compare it with an unbroken one."
    )
    parser.add_argument("--faults", type=int, default=200, help="not counting the changes of layout")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", nargs="+", choices=["same", "changing"], default=["same", "changing"])
    arguments = parser.parse_args()
    share_cores()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # Its reader mentions every resume.
    for kind in arguments.layouts:
        with tempfile.TemporaryDirectory() as folder, stores.serve(Path(folder)) as server:
            result = Soak(Path(folder), server, arguments.faults, arguments.seed, kind == "changing").run()
        print(f"{kind} layout: {result.updates} updates, {result.starts} starts, error {result.error:.2g}")
        for fault, count in result.faults.most_common():
            limit = LIMITS.get(fault, OTHER_LIMIT)
            longest = f", ended within {result.longest[fault]:.1f} s of {limit}" if fault in result.longest else ""
            print(f"{count:5} {fault}{longest}")


if __name__ == "__main__":
    main()

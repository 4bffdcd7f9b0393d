"""Interleaved timing, reported as ratios within each round, so that drift of the machine cancels."""

import contextlib
import io
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        began = clock()
        work()
        return clock() - began

    return run


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int, warms_up: bool = True
) -> dict[str, list[float]]:
    """Each contender returns its own seconds. One more round warms up; the order turns round each time."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with contextlib.redirect_stdout(io.StringIO()):
        for number in range(rounds + 1 if warms_up else rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                seconds[name].append(contenders[name]())
    return {name: values[-rounds:] for name, values in seconds.items()}


def ratio(top: Sequence[float], bottom: Sequence[float]) -> str:
    """The median, with the quartiles."""
    ratios = [a / b for a, b in zip(top, bottom, strict=True)]
    # The default method would reach beyond two values.
    low, middle, high = statistics.quantiles(ratios, n=4, method="exclusive" if len(ratios) > 2 else "inclusive")
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{1000 * statistics.median(seconds):.3f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if os.environ.get("RANK", "0") == "0":
        lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
        print(f"\n{title} ({DEVICE.type})\n", *lines, sep="\n", flush=True)

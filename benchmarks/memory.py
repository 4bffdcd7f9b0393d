"""The memory that logging adds, and memory over a long run."""

import multiprocessing
import os
import resource
import sys
import tempfile

import psutil
import torch

from benchmarks.models import Constant, blocks, mlp, mlp_loader
from benchmarks.timing import DEVICE, print_table
from disttrain import Events, create_supervised_trainer
from disttrain.handlers import TensorboardLogger


def peak_megabytes(width: int, watched: bool) -> float:
    sys.stdout = None
    model = Constant(blocks(width=width))
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), lambda y_pred, y: y_pred)
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        if watched:
            logger.watch(trainer)  # Its first update logs everything.
        trainer.run([(torch.zeros(1), torch.zeros(1))] * 3)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else host) / 1e6


def megabytes_over_time() -> list[float]:
    sys.stdout = None
    model, readings = mlp(), []
    trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), torch.nn.CrossEntropyLoss())
    when = Events.ITERATION_COMPLETED(once=[2_000, 20_000])
    trainer.add_event_handler(when, lambda: readings.append(psutil.Process().memory_info().rss / 1e6))
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        logger.watch(trainer)
        trainer.run(mlp_loader(100, shuffle=True), max_iters=20_000)
    return readings


if __name__ == "__main__":
    # glibc then returns each freed tensor at once, so that the peak shows what was in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        rows = []
        for label, width in (("9.5M", 256), ("100M", 832)):
            plain, watched = (fresh.apply(peak_megabytes, (width, flag)) for flag in (False, True))
            rows.append((f"Added to the peak by watch, {label} parameters", f"{watched - plain:.1f}"))
        early, late = fresh.apply(megabytes_over_time)
    print_table("Memory", ("Measure", "MB"), [*rows, ("Growth from update 2,000 to 20,000", f"{late - early:.1f}")])

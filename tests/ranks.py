"""Tests that run on real ranks, many per launch.

    @on_ranks(MAIN, norm_type=[2, "inf"])
    def test_something(ranks, norm_type):
        ...  # Runs on every rank of each layout; ranks.tmp is a folder that they share.

pytest reports each combination as its own result. All the selected ones of a layout share one
`accelerate launch`; if one fails on a rank or hangs, or they take long, the rest get a new launch.
"""

import contextlib
import faulthandler
import gc
import importlib
import io
import itertools
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.gpu.sharing import share_the_first_device
from tests.launching import Job, environment, launch_command
from tests.layouts import Layout
from tests.simdevice.build import library
from tests.simdevice.runtime import used_devices

# After this many seconds a launch begins no further case, so that its time limit ends only one that hangs.
LAUNCH_SECONDS = 500
CASE_TIMEOUT = 120


@dataclass
class Case:
    module: str
    name: str
    layout: Layout
    number: int
    arguments: dict
    # All that the test may run on. tests/selection.py picks among them.
    named_layouts: Sequence[Layout] = ()

    @property
    def key(self):
        return f"{self.module}.{self.name}.{self.number}"


@dataclass
class Ranks:
    layout: Layout
    rank: int
    size: int
    tmp: Path
    # What this rank has printed during the case.
    stdout: io.StringIO

    def gather(self, value):
        import torch.distributed as dist

        gathered = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, value)
        return gathered

    def barrier(self):
        self.gather(None)


def on_ranks(layouts, **grid):
    """Run the test on every rank of each layout, once for each combination of the lists in `grid`."""

    def decorate(body):
        combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        cases = [
            Case(body.__module__, body.__name__, layout, number, arguments, layouts)
            for layout in layouts
            for number, arguments in enumerate(combinations)
        ]

        @pytest.mark.parametrize("case", [_as_parameter(case) for case in cases])
        def test(case, launches):
            if failure := launches.failure_of(case):
                pytest.fail(failure, pytrace=False)

        test.body, test.combinations, test.__doc__ = body, combinations, body.__doc__
        return test

    return decorate


def _as_parameter(case):
    label = "-".join([case.layout.id, *(str(getattr(v, "__name__", v)) for v in case.arguments.values())])
    marks = [pytest.mark.xdist_group(case.layout.id)]
    if case.layout.device != "cpu":
        marks.append(pytest.mark.gpu if case.layout.gpu else pytest.mark.sim)
    return pytest.param(case, id=label, marks=marks)


class Launches:
    def __init__(self, cases, new_folder, time_left=lambda: 800):
        self._cases, self._new_folder, self._time_left, self._failures = cases, new_folder, time_left, {}

    def failure_of(self, case):
        while (case.layout, case.key) not in self._failures:
            self._launch(
                [c for c in self._cases if c.layout == case.layout and (c.layout, c.key) not in self._failures]
            )
        return self._failures[case.layout, case.key]

    def _launch(self, cases):
        layout, folder = cases[0].layout, self._new_folder(cases[0].layout.id)
        plan = {"layout": vars(layout), "cases": [[case.module, case.name, case.number] for case in cases]}
        plan["seconds"] = LAUNCH_SECONDS
        if layout.sim:
            library()  # Built here, so that no rank's time limit covers the compiler.
        (folder / "plan.json").write_text(json.dumps(plan))
        config, flags = layout.launch_arguments()
        command = launch_command(config, "-m", "tests.ranks", folder, ranks=layout.ranks, flags=flags)
        output = Job(command, environment(layout.gpu)).wait(self._time_left()).output
        (folder / "output.txt").write_text(output)
        reports = []
        for case in cases:
            files = [folder / f"{case.key}.{rank}.result" for rank in range(layout.ranks)]
            texts = [file.read_text() if file.exists() else None for file in files]
            if None in texts and (reports or (folder / "paused").exists()):
                return  # The launch ended before this case.
            reports = [f"Rank {rank}:\n{text}" for rank, text in enumerate(texts) if text]
            self._failures[layout, case.key] = "\n".join(reports)
            if None in texts:
                self._failures[layout, case.key] += "" if reports else f"A rank died or hung:\n{output[-8000:]}"
                if not (folder / "started").exists():
                    self._failures |= {(layout, c.key): self._failures[layout, case.key] for c in cases}
                return


def _run_cases(folder):
    plan = json.loads((folder / "plan.json").read_text())
    layout = Layout(**plan["layout"])
    if layout.sim:
        from tests.simdevice.ranks import start

        start(has_float64=not layout.no_float64)
    if layout.is_zero and layout.precision == "fp16" and layout.device == "cpu":
        from deepspeed.accelerator import get_accelerator

        # DeepSpeed asks for fp16 hardware; its scaling and skipping run without.
        type(get_accelerator()).is_fp16_supported = lambda self: True
    from disttrain import create_accelerator, make_reproducible
    from disttrain.runtime import comm
    from tests.support import assert_no_fallback

    if layout.gpu:
        make_reproducible(warn_only=True)
    if layout.shared and (reason := share_the_first_device(layout)):
        (folder / "unfit").write_text(reason)
        os._exit(1)
    accelerator = create_accelerator()
    assert_no_fallback(layout, accelerator)
    (folder / "started").touch()
    deadline = time.monotonic() + plan["seconds"]
    for module, name, number in plan["cases"]:
        test, key = getattr(importlib.import_module(module), name), f"{module}.{name}.{number}"
        ranks = Ranks(layout, accelerator.process_index, accelerator.num_processes, folder / key, io.StringIO())
        ranks.tmp.mkdir(exist_ok=True)
        began = time.monotonic()
        result = folder / f"{key}.{ranks.rank}.result"
        # An earlier case's sharded teacher would add collectives to later ones, and under ZeRO-3 it is never freed.
        comm.Service._by_purpose.clear()
        gc.freeze()  # DeepSpeed collects garbage many times per engine, which would take most of the time.
        faulthandler.dump_traceback_later(CASE_TIMEOUT, exit=True)
        try:
            with warnings.catch_warnings(), contextlib.redirect_stdout(ranks.stdout):
                test.body(ranks, **test.combinations[number])
            if layout.sim:
                own = 0 if layout.shared else ranks.rank
                assert used_devices() == {own}, "On GPUs, this rank would hold memory on another's device."
        except BaseException:
            result.write_text(traceback.format_exc())
            if ranks.size > 1 and not _all_finished(folder, key, ranks.size):
                os._exit(1)  # The others may be waiting for this rank.
        else:
            result.write_text("")
        if ranks.rank == 0:
            with (folder / "seconds.txt").open("a") as times:
                print(f"{time.monotonic() - began:.2f}", layout.id, key, file=times)
        if any(ranks.gather(time.monotonic() > deadline)):
            (folder / "paused").touch()
            break
    sys.stderr.flush()
    os._exit(0)


def _all_finished(folder, key, size):
    for _ in range(20):
        files = [folder / f"{key}.{rank}.result" for rank in range(size)]
        if all(file.exists() for file in files):
            return True
        time.sleep(0.1)
    return False


if __name__ == "__main__":
    _run_cases(Path(sys.argv[1]))

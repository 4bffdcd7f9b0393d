"""The two kinds of run. Each keeps its output in `folder`, and ends when `time_left()` seconds have passed."""

import importlib
import importlib.util
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.launching import ROOT, Job, environment, launch_command
from tests.layouts import Layout
from tests.ranks import Case, Launches


@dataclass
class Result:
    status: str
    passed: str = ""
    # One line each, for under the table.
    remarks: list[str] = field(default_factory=list)
    # A benchmark's own table.
    figures: str = ""


def last_error(text):
    """The line of a traceback, or of a launch's output, that says most."""
    # The launcher's own error comes last, and says only that a rank failed.
    text = re.split(r"(?m)^E\d{4} .* failed \(exitcode", re.sub(r"\[rank\d+\]:", "", text))[0]
    lines = [line.strip() for line in text.splitlines() if line.strip(" ^~")]
    if lines[-1:] == ["AssertionError"]:
        return f"AssertionError: {lines[-2]}"[:300]
    errors = [line for line in lines if re.match(r"[\w.]+Error: |Timeout \(", line)]
    return (errors or lines or ["no output"])[-1][:300]


@dataclass
class Tests:
    __test__ = False

    name: str
    layout: Layout
    tests: list[str]

    @property
    def ranks(self):
        return self.layout.ranks

    def cases(self):
        cases = []
        for file, name in (test.rsplit(".", 1) for test in self.tests):
            (path,) = ROOT.glob(f"tests/**/{file.replace('.', '/')}.py")
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            combinations = getattr(importlib.import_module(module), name).combinations
            cases += [Case(module, name, self.layout, *numbered) for numbered in enumerate(combinations)]
        return cases

    def prepare(self):
        """Imports the tests' modules, which threads must not do side by side."""
        self.cases()

    def run(self, folder, time_left):
        if self.layout.is_zero and importlib.util.find_spec("deepspeed") is None:
            return Result("skipped", remarks=["DeepSpeed is not installed."])
        if self.layout.gpu and self.layout.precision == "bf16" and not torch.cuda.is_bf16_supported():
            return Result("skipped", remarks=["The GPU has no bf16."])
        cases = self.cases()
        launches = Launches(cases, lambda name: Path(tempfile.mkdtemp(prefix="launch-", dir=folder)), time_left)
        failed = {}
        for case in cases:
            if failure := launches.failure_of(case):
                failed.setdefault(last_error(failure), []).append(case.name)
        if unfit := next(folder.glob("*/unfit"), None):
            return Result("skipped", remarks=[f"gloo fails on this device: {last_error(unfit.read_text())}"])
        remarks = [f"{names[0]}{_and_more(names)}: {error}" for error, names in failed.items()]
        passed = len(cases) - sum(map(len, failed.values()))
        return Result("FAILED" if failed else "ok", f"{passed} of {len(cases)}", remarks)


def _and_more(names):
    return f" and {len(names) - 1} more" if len(names) > 1 else ""


@dataclass
class Benchmark:
    name: str
    module: str
    config: str | None = None
    ranks: int = 1
    gpu: bool = True
    arguments: tuple[str, ...] = ()

    def prepare(self):
        pass

    def run(self, folder, time_left):
        script = ["-m", f"benchmarks.{self.module}", *self.arguments]
        command = launch_command(self.config, *script, ranks=self.ranks) if self.config else [sys.executable, *script]
        finished = Job(command, environment(self.gpu)).wait(time_left())
        (folder / "output.txt").write_text(finished.output)
        figures = "\n".join(line for line in finished.output.splitlines() if line.startswith("| "))
        if finished.returncode == 0 and figures:
            return Result("ok", figures=figures)
        return Result("FAILED", remarks=[last_error(finished.output)], figures=figures)

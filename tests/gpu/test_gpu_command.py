"""`make test-gpu`, on the simulated device."""

import sys
import time

import pytest

from tests.gpu.__main__ import attempt, chosen
from tests.gpu.plan import parts_for
from tests.gpu.runs import Benchmark, Tests
from tests.launching import run
from tests.layouts import BF16, FP16, ONE_SIM


def command(tmp_path, *arguments):
    return run([sys.executable, "-m", "tests.gpu", "--logs", tmp_path, *arguments], check=False, timeout=3600)


def rows(output):
    cells = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return [row[:3] for row in cells if row[2] in ("ok", "FAILED", "skipped", "no time")]


def runs_for(gpus, simulated=False):
    return [run for part in parts_for(gpus, simulated) for run in part.runs]


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8])
def test_the_plan_uses_all_gpus_and_no_more(gpus):
    runs = runs_for(gpus)
    layouts = [x.layout for x in runs if isinstance(x, Tests) and x.cases()]
    assert max(layout.ranks for layout in layouts if not layout.shared) == gpus
    assert {layout.precision for layout in layouts} == {"no", "fp16", "bf16"}
    assert {(x.config, x.ranks, x.shared) for x in layouts} >= {("ddp", min(gpus, 2), False), ("ddp", 2, True)}
    assert {x.ranks for x in runs if isinstance(x, Benchmark) and x.config} == {gpus}
    assert all(len({x.name for x in part.runs}) == len(part.runs) for part in parts_for(gpus))
    first = {(x.layout.config, x.layout.precision) for x in parts_for(gpus)[0].runs}
    assert first >= {(layout.config, layout.precision) for layout in BF16 + FP16}


@pytest.mark.matrix
@pytest.mark.timeout(3700)
def test_one_device_runs_every_layout(tmp_path):
    finished = command(tmp_path, "--simulate", 1, "--minutes", 19)
    assert rows(finished.output) == [[x.name, str(x.ranks), "ok"] for x in runs_for(1, True)], finished.output
    assert finished.returncode == 0 and "1 x simulated device, no GPU" in finished.output


@pytest.mark.slow
def test_the_time_limit_ends_the_command_and_fails_it(tmp_path):
    finished = command(tmp_path, "--simulate", 2, "--minutes", 0.02, "--part", "logs", "FP16")
    assert rows(finished.output) == [["DDP fp16", "2", "no time"], ["ZeRO-2 fp16", "2", "no time"]]
    assert finished.returncode == 1 and "MINUTES=30" in finished.output
    (log,) = tmp_path.iterdir()
    assert "=== logs: DDP fp16: no time" in log.read_text() and rows(log.read_text()) == rows(finished.output)


def test_parts_are_chosen_by_number_or_name():
    assert list(chosen(parts_for(1), ["llama", "2"], set())) == [2, 6]
    with pytest.raises(SystemExit, match=r"no part 9\. Pick from: 1 or updates, 2 or offload"):
        chosen(parts_for(1), ["9"], set())


@pytest.mark.slow
def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    finished = command(tmp_path)
    assert finished.returncode == 1 and "torch finds no CUDA GPU" in finished.output


@pytest.mark.slow
def test_a_failed_case_is_named_with_its_error_and_the_others_still_run(tmp_path):
    # The first of these expects a loss scale, which fp32 does not have.
    tests = ["test_resume.test_the_loss_scale_resumes", "test_exact_updates.test_clipping_by_value"]
    result, _ = attempt(Tests("one", ONE_SIM, tests), tmp_path, time.monotonic() + 200)
    assert (result.status, result.passed) == ("FAILED", "1 of 2")
    (remark,) = result.remarks
    assert remark.startswith("test_the_loss_scale_resumes: ") and "Error" in remark
    assert "Traceback" in next(tmp_path.glob("*/*loss_scale*.result")).read_text()


def test_a_benchmark_that_fails_gives_its_error(tmp_path):
    result, _ = attempt(Benchmark("missing", "missing"), tmp_path, time.monotonic() + 60)
    assert result.status == "FAILED" and "No module named benchmarks.missing" in result.remarks[0]

"""The same unchanged script, launched as a user would."""

import functools
import re
import sys

import pytest

from tests.event_logs import Log
from tests.launching import ROOT, launch_command, run

SCRIPT = ROOT / "examples" / "digits.py"
FIRST_LINES = {
    "python": "single process, 1 rank, cpu, fp32, global batch 64 = 1 x 4 x 16",
    "cpu": "single process, 1 rank, cpu, fp32, global batch 64 = 1 x 4 x 16",
    "ddp": "DDP, 2 ranks, cpu, fp32, global batch 64 = 2 x 2 x 16",
    "fsdp": "FSDP2, 2 ranks, cpu, fp32, global batch 64 = 2 x 2 x 16",
    "deepspeed_zero2": "DeepSpeed ZeRO-2, 2 ranks, cpu, fp32, global batch 64 = 2 x 2 x 16",
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    @functools.cache
    def train(config):
        out = tmp_path_factory.mktemp(config)
        start = [sys.executable, SCRIPT] if config == "python" else launch_command(config, SCRIPT)
        return out, run([*start, "--out", out], timeout=400).output

    return train


@pytest.mark.slow
@pytest.mark.xdist_group("digits")
@pytest.mark.parametrize("config", FIRST_LINES)
def test_digits_reaches_95_percent_and_logs_the_one_process_curves(train, config):
    out, printed = train(config)
    assert re.findall(r"disttrain: (.*) \(ranks", printed) == [FIRST_LINES[config]]
    assert "DisttrainWarning" not in printed
    assert "accumulation steps mismatch" not in printed  # Accelerate's warning would be untrue.
    assert printed.count(f"tensorboard --logdir {out}") == len(list(out.iterdir())) == 1
    log, plain = Log(out), Log(train("python")[0])
    assert log.scalars["validation/accuracy"][230] >= 0.95
    among_ranks = {"speed/rank_wait_seconds", "speed/slowest_rank"}
    assert (
        log.scalars.keys() - among_ranks
        == plain.scalars.keys()
        >= {"train/loss", "train/grad_norm_clipped", "lr/group_0"}
    )
    assert log.histograms.keys() == plain.histograms.keys() >= {"grads/fc1/weight", "weights/head/bias"}
    # Adam lets rounding differences grow, so the first epoch is compared.
    for tag in (tag for tag in log.scalars if not tag.startswith(("speed", "memory"))):
        first, expected = ({n: value for n, value in found.scalars[tag].items() if n <= 23} for found in (log, plain))
        assert first == pytest.approx(expected, rel=1e-3), tag

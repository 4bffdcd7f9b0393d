"""examples/contrastive.py."""

import re
import sys

import pytest

from examples import contrastive
from tests.launching import ROOT, launch_command, run
from tests.support import warns

SCRIPT = ROOT / "examples" / "contrastive.py"


def test_both_losses_train_without_a_warning():
    with warns():
        scores = contrastive.main(["--epochs", "2", "--batch-size", "16"])
    assert min(scores.values()) > 10 / 261


@pytest.mark.slow
def test_the_global_loss_finds_more_halves_and_the_same_on_two_sharded_ranks(tmp_path):
    arguments = ["--epochs", "10", "--batch-size", "4"]
    alone = contrastive.main(arguments)
    assert alone["global_loss"] > alone["plain accumulation"] + 0.04
    output = run(launch_command("deepspeed_zero2", SCRIPT, "--epochs", 10, "--batch-size", 48), cwd=tmp_path).output
    assert "ZeRO-2, 2 ranks" in output and "DisttrainWarning" not in output
    assert float(re.search(r"global_loss: (\S+)", output)[1]) == pytest.approx(alone["global_loss"], abs=0.01)


@pytest.mark.slow
def test_verify_passes(tmp_path):
    command = [sys.executable, "-m", "disttrain", "verify", "--config_file", ROOT / "configs" / "fsdp.yaml", SCRIPT]
    assert "and each matches one plain large batch" in run(command, cwd=tmp_path).output

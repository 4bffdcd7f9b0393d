"""The examples that fine-tune real pretrained models, which these tests download."""

import math
import re
import sys

import pytest
import torch

from tests.launching import ROOT, launch_command, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def output_of(name, config, *arguments, cwd):
    output = run(launch_command(config, ROOT / "examples" / f"{name}.py", *arguments), cwd=cwd, timeout=800).output
    assert "DisttrainWarning" not in output and ("FSDP2, 2 ranks" in output or "ZeRO-3, 2 ranks" in output)
    return output


def test_t5_learns_to_rewrite_dates_and_is_exported(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    from examples.dates import dates

    output = output_of("dates", "fsdp", "--samples", 800, cwd=tmp_path)
    printed = float(re.search(r"exact matches: (\S+)", output)[1])
    assert printed > 0.1

    texts, answers = zip(*dates(800)[:40], strict=True)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "runs" / "dates", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokens = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=12)
    right = sum(map(str.__eq__, tokenizer.batch_decode(tokens, skip_special_tokens=True), answers))
    # The export is rounded to bfloat16, which can turn a close call.
    assert right > 4 and right == pytest.approx(40 * printed, abs=2)


def test_distilbert_gets_a_new_head_and_beats_chance(tmp_path):
    output = output_of("classify", "deepspeed_zero3", "--samples", 600, "--epochs", 1, cwd=tmp_path)
    assert "initialised afresh: pre_classifier.weight" in output
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.4


def test_the_student_comes_closer_to_its_teacher(tmp_path):
    output = output_of("distil", "fsdp", "--samples", 72, cwd=tmp_path)
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", output).groups())
    assert after < 0.97 * before


@pytest.mark.matrix
def test_preference_tuning_lowers_both_terms_and_verify_passes(tmp_path):
    output = output_of("preference", "fsdp", "--pairs", 60, cwd=tmp_path)
    (nll, tuned_nll), (dpo, tuned_dpo) = (map(float, pair) for pair in re.findall(r"(\S+) before, (\S+) after", output))
    assert tuned_nll < nll and dpo == pytest.approx(math.log(2), abs=1e-3) and tuned_dpo < 0.6
    command = [sys.executable, "-m", "disttrain", "verify", "--config_file", ROOT / "configs" / "fsdp.yaml"]
    command += ["--updates", 2, ROOT / "examples" / "preference.py", "--pairs", 40]
    assert "and each matches one plain large batch" in run(command, cwd=tmp_path, timeout=800).output


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "config"), [("dates", "fsdp"), ("classify", "fsdp"), ("distil", "deepspeed_zero3")])
def test_verify_passes(tmp_path, name, config):
    command = [sys.executable, "-m", "disttrain", "verify", "--config_file", ROOT / "configs" / f"{config}.yaml"]
    command += ["--updates", 2, ROOT / "examples" / f"{name}.py", "--samples", 100]
    assert "and each matches one plain large batch" in run(command, cwd=tmp_path, timeout=800).output

"""The how-to on chat tuning, with the real model."""

import json
import re
import sys

import pytest
import torch

from tests.docs.manual import DOCS, blocks_of, commands_of
from tests.launching import ROOT, launch_command, run

SHARED, TRAINING, STREAM = (block.text for block in blocks_of(DOCS / "chat.md", "python"))
(WITH_TRAINER,) = (block.text for block in blocks_of(DOCS / "migration.md", "python") if block.title)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds 20 conversations as Windows saves them, every third with two answers."""

    def turns(n):
        return [{"role": "user", "content": f"What is {n} + {n}?"}, {"role": "assistant", "content": f"Arr, {2 * n}!"}]

    lines = [json.dumps({"messages": turns(n) + (turns(n + 20) if n % 3 == 0 else [])}) for n in range(20)]
    (tmp_path / "chats.jsonl").write_text("\n".join(lines) + "\n\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "chat.py").write_text(SHARED + TRAINING)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_it_is_no_longer_than_under_trainer():
    ours, theirs = (len([line for line in text.splitlines() if line]) for text in (TRAINING, WITH_TRAINER))
    assert ours <= theirs


@pytest.mark.slow
def test_it_trains_resumes_on_another_backend_and_exports_the_best(folder):
    from peft import AutoPeftModelForCausalLM

    (folder / "cut_short.py").write_text(SHARED + TRAINING.replace("train_rows]))", "train_rows]), max_iters=1)"))
    first = run(launch_command("fsdp", "cut_short.py"), cwd=folder, timeout=400).output
    (folder / "again.py").write_text(SHARED + TRAINING.replace("train_rows]))", "train_rows]), max_iters=2)"))
    second = run([sys.executable, "again.py"], cwd=folder, timeout=400).output
    assert "FSDP2, 2 ranks" in first and "(update 1, epoch 1)" in second and "DisttrainWarning" not in first + second
    losses = [float(loss) for loss in re.findall(r"validation after update \d: loss (\S+)", first + second)]

    exec(SHARED, names := {})
    row = names["rows"][0]
    answers = names["tokenizer"].decode([token for token in row["labels"] if token != -100])
    assert answers == "Arr, 0!<|im_end|>\nArr, 40!<|im_end|>\n"
    batch = names["collator"](names["held_out"])
    with torch.no_grad():
        tuned = AutoPeftModelForCausalLM.from_pretrained("chat-adapter", dtype=torch.float32)(**batch).loss.item()
        assert len(losses) == 2 and tuned == pytest.approx(min(losses), rel=1e-3)
        assert tuned < 0.95 * names["model"](**batch).loss.item()


@pytest.mark.slow
def test_verify_passes(folder):
    command = commands_of(DOCS / "chat.md")[1]
    output = run([sys.executable, "-m", *command], cwd=folder, timeout=800).output
    assert "and each matches one plain large batch" in output


@pytest.mark.slow
def test_each_rank_tokenises_only_its_share_of_a_stream(folder):
    counting = (
        "\nencoded, plain_encode = [], encode\nencode = lambda chat: encoded.append(chat) or plain_encode(chat)\n"
    )
    (folder / "stream.py").write_text(SHARED + counting + STREAM + "print(f'encoded {len(encoded)}.')")
    output = run(launch_command("ddp", "stream.py"), cwd=folder, timeout=400).output
    assert sorted(map(int, re.findall(r"encoded (\d+)\.", output))) == [8, 12] and "DisttrainWarning" not in output


@pytest.mark.matrix
def test_the_version_for_trainer_runs(folder):
    exec(SHARED + WITH_TRAINER, {})
    assert (folder / "chat-adapter" / "adapter_model.safetensors").exists()

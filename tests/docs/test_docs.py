"""The manual's Python blocks run, and its links lead somewhere."""

import re
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from disttrain.cli import main
from tests import stores
from tests.docs.manual import DOCS, PAGES, blocks_of, commands_of
from tests.launching import ROOT, environment, launch_command, run
from tests.support import loader_of
from tools import messages

# test_tutorial.py and test_migration.py run the first two, and the tests below the others.
OWN_TESTS = ["tutorial.md", "migration.md", "long-runs.md", "debugging.md"]
# A block with a title is a part of a script, which is launched as the reader would.
PAGES_WITH_SCRIPTS = {"tutorial.md", "development.md", "large-models.md", "chat.md", "migration.md"}


def what_the_reader_has():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.attn, model.fc = nn.Linear(8, 8), nn.Linear(8, 3)
    x = torch.randn(1024, 8)
    y = x[:, :3].argmax(1)
    return {
        "torch": torch,
        "nn": nn,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loss_fn": nn.CrossEntropyLoss(),
        "train_loader": loader_of(x, y, 32, shuffle=True),
        "validation_loader": loader_of(x[:96], y[:96], 32),
    }


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snippets_of(page):
    return [block for block in blocks_of(page, "python") if not block.title]


def run_blocks(page):
    names = what_the_reader_has()
    model, before = names["model"], names["model"].fc.weight.detach().clone()
    for block in snippets_of(page):
        exec(compile(block.text, str(page), "exec"), names)
    assert names["model"] is not model or not torch.equal(model.fc.weight, before)
    return names


def as_a_script(page, path):
    path.write_text("\n\n".join(block.text for block in blocks_of(page, "python") if block.title))
    return path


@pytest.mark.filterwarnings("error::disttrain.DisttrainWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets_of(p) and p.name not in OWN_TESTS], ids=lambda page: page.name
)
def test_snippets_run_and_train(page):
    run_blocks(page)


def test_no_block_escapes_by_its_language_or_title():
    for page in PAGES:
        assert 2 * len(blocks_of(page)) == page.read_text(encoding="utf-8").count("```"), page
        assert {block.language for block in blocks_of(page)} <= {"python", "sh", "text", "diff"}, page
        assert page.name in PAGES_WITH_SCRIPTS or not any(block.title for block in blocks_of(page)), page


@pytest.mark.slow
def test_the_long_run_in_a_store_with_its_commands(tmp_path):
    with stores.moto() as server:
        server.client.mkdir("bucket")
        names = run_blocks(DOCS / "long-runs.md")
        assert [main(command[1:]) for command in commands_of(DOCS / "long-runs.md")] == [0, 0]
    assert load_file(tmp_path / "model.safetensors")["fc.weight"].equal(names["model"].fc.weight.cpu())


def test_the_nan_is_found_as_the_page_says(caplog, capsys, tmp_path):
    page = DOCS / "debugging.md"
    run_blocks(page)
    shown = blocks_of(page, "text")[0]
    assert " ".join(shown.text.split()[1:]) in caplog.text.replace(str(tmp_path), "...")
    assert "tensor([[2, 5]])" in capsys.readouterr().out


@pytest.mark.slow
def test_the_sample_of_a_test_on_ranks(tmp_path):
    test = as_a_script(DOCS / "development.md", tmp_path / "test_sample.py")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-c", ROOT / "pyproject.toml", test]
    env = environment(PYTHONPATH=f"{ROOT}:{tmp_path}")
    assert "2 passed" in run([*command, "--rootdir", tmp_path, "--layout", "fsdp-2"], env).output


@pytest.mark.slow
def test_fine_tuning_on_two_sharded_ranks(tmp_path):
    from transformers import AutoModelForCausalLM

    script = as_a_script(DOCS / "large-models.md", tmp_path / "train.py")
    output = run(launch_command("fsdp", script, flags=["--mixed_precision", "bf16"]), cwd=tmp_path, timeout=500).output
    assert "FSDP2, 2 ranks, cpu, bf16" in output and "DisttrainWarning" not in output
    assert len(re.findall("^Counting:", output, re.M)) == 2
    tuned, start = (
        AutoModelForCausalLM.from_pretrained(name) for name in (tmp_path / "tuned", "distilbert/distilgpt2")
    )
    moved = tuned.lm_head.weight - start.lm_head.weight.bfloat16()
    assert 0 < moved.float().abs().max() < 0.02


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text(encoding="utf-8").split("```")[::2])
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() or target == DOCS / messages.PAGE, path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

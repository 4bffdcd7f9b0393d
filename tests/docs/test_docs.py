"""The manual's Python blocks run, and its links lead somewhere."""

import re

import pytest
import torch
from torch import nn

from tests.launching import ROOT
from tests.support import loader_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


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


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_snippets_run_and_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_the_reader_has()
    model, before = names["model"], names["model"].fc.weight.detach().clone()
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), names)
    assert names["model"] is not model or not torch.equal(model.fc.weight, before)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

"""Each warning and error can be looked up on the page that tools/messages.py generates."""

import pytest
import torch
from torch import nn

import disttrain
from disttrain.handlers import Checkpoint
from tests.docs.test_docs import what_the_reader_has
from tools import messages

SOURCE = '''
def check(size):
    """A docstring is not a message."""
    advice = "Give a *smaller* batch instead."
    html = "<p>Some words of a web page</p>"
    raise ValueError(f"The size {size} is too large. {advice}")
'''


@pytest.fixture(scope="module")
def page():
    return messages.page()


def test_a_new_folder_gets_a_section_with_its_messages(tmp_path):
    folder = tmp_path / "package" / "new" / "deeper"
    folder.mkdir(parents=True)
    (folder / "module.py").write_text(SOURCE)
    (tmp_path / "package" / "__init__.py").write_text("")
    assert messages.page(tmp_path / "package").split("\n## ")[1:] == [
        "`package.new`\n\n- Give a \\*smaller\\* batch instead.\n- The size … is too large. …\n"
    ]


def train(**changes):
    names = what_the_reader_has()
    loader, attach = changes.pop("loader", names["train_loader"]), changes.pop("attach", lambda trainer: None)
    arguments = {name: names[name] for name in ("model", "optimizer", "loss_fn")} | changes
    trainer = disttrain.create_supervised_trainer(**arguments)
    attach(trainer)
    trainer.run(loader)


def with_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
    train(model=model, optimizer=torch.optim.SGD(model.parameters()), global_batch_size=64, sync_batchnorm=True)


MISTAKES = {
    "a global batch that does not divide": lambda: train(global_batch_size=50),
    "an optimizer of another model": lambda: train(optimizer=torch.optim.SGD(nn.Linear(1, 1).parameters())),
    "a loss per sample": lambda: train(loss_fn=nn.CrossEntropyLoss(reduction="none")),
    "a NaN": lambda: train(loss_fn=lambda y_pred, y: y_pred.mean() * torch.nan, on_nonfinite="raise"),
    "no data": lambda: train(loader=[]),
    "too few lengths": lambda: disttrain.balanced(what_the_reader_has()["train_loader"], [1]),
    "no checkpoint to resume": lambda: train(attach=Checkpoint("new", resume="missing").attach),
    "a BatchNorm": with_batch_norm,
}


@pytest.mark.filterwarnings("error::disttrain.DisttrainWarning")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_six_words_of_a_real_message_find_it(mistake, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((disttrain.DisttrainError, disttrain.DisttrainWarning)) as raised:
        MISTAKES[mistake]()
    words = str(raised.value).split()
    assert any(" ".join(words[start : start + 6]) in page for start in range(len(words) - 5)), raised.value

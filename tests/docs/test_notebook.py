"""Cells on a real Jupyter kernel, some of them run again."""

import ast
import re

import nbformat
import pytest
from nbclient import NotebookClient

from disttrain.report.event_files import read_folder
from tests.launching import environment

pytestmark = pytest.mark.slow

SETUP = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint, ProgressBar, TensorboardLogger
from disttrain.metrics import Loss

torch.manual_seed(0)
x = torch.randn(40, 4)
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)
"""
MODEL = """
torch.manual_seed(1)
model = nn.Sequential(nn.Linear(4, {width}), nn.Tanh(), nn.Linear({width}, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
"""
TRAINER = """
trainer = create_supervised_trainer(model, optimizer, nn.MSELoss())
evaluator = create_supervised_evaluator(model, dict(loss=Loss(nn.MSELoss())))
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader))
updates = []
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: updates.append(engine.state.iteration))
"""
TRAIN = """
updates.clear()
ProgressBar().attach(trainer)
Checkpoint("{run}/checkpoints").attach(trainer, Events.EPOCH_COMPLETED)
with TensorboardLogger("{run}") as logger:
    logger.watch(trainer, norms_every=1)
    trainer.run(loader, max_epochs={epochs})
"""
# The same training in plain PyTorch, to compare the model with.
CHECK = """
torch.manual_seed(1)
plain = nn.Sequential(nn.Linear(4, {width}), nn.Tanh(), nn.Linear({width}, 1))
sgd = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.9)
for inputs, targets in list(loader) * {epochs}:
    sgd.zero_grad()
    nn.functional.mse_loss(plain(inputs), targets).backward()
    sgd.step()
torch.testing.assert_close(model.state_dict(), plain.state_dict())
updates
"""
INTERRUPT = """
import signal
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: signal.raise_signal(signal.SIGINT))
"""


class Notebook:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def run(self, source, error=None, **values):
        cell = nbformat.v4.new_code_cell(source.format(**values))
        self.client.nb.cells.append(cell)
        self.client.execute_cell(cell, len(self.client.nb.cells) - 1)
        errors = [output for output in cell.outputs if output.output_type == "error"]
        assert [found.ename for found in errors] == ([error] if error else []), errors
        return cell.outputs

    def start(self, width=6):
        self.run(MODEL + TRAINER, width=width)

    def checked_updates(self, epochs, width=6):
        """The updates of the last training cell, once the model proved equal to plain PyTorch's."""
        return ast.literal_eval(self.run(CHECK, epochs=epochs, width=width)[-1].data["text/plain"])

    def logged_steps(self, run):
        log = read_folder(self.folder / run)
        assert not log.notes
        return list(log.scalars["train/loss"])


def bars_in(outputs):
    """A text bar redraws its line, and ends it once; with ipywidgets, each bar is a display."""
    text = "".join(output.get("text", "") for output in outputs)
    return len(re.findall(r"100%\|[^\r\n]*loss[^\r\n]*\n", text)) + sum(
        o.output_type == "display_data" for o in outputs
    )


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    client = NotebookClient(nbformat.v4.new_notebook(), kernel_name="python3", timeout=200, allow_errors=True)
    with client.setup_kernel(cwd=str(folder), env=environment()):
        notebook = Notebook(client, folder)
        notebook.run(SETUP)
        yield notebook


def test_the_training_cell_runs_again_with_more_epochs(notebook):
    notebook.start()
    first = notebook.run(TRAIN, run="again", epochs=1)
    assert notebook.checked_updates(1) == [1, 2, 3, 4, 5]
    second = notebook.run(TRAIN, run="again", epochs=2)
    assert notebook.checked_updates(2) == [6, 7, 8, 9, 10]
    assert notebook.logged_steps("again") == list(range(1, 11))
    assert [bars_in(first), bars_in(second)] == [1, 1]


def test_a_finished_cell_runs_again_unchanged(notebook):
    notebook.start()
    for _ in range(2):
        notebook.run(TRAIN, run="finished", epochs=1)
    assert notebook.checked_updates(1) == []
    assert notebook.logged_steps("finished") == [1, 2, 3, 4, 5]


def test_a_new_trainer_takes_over_the_same_model(notebook):
    notebook.start()
    notebook.run(TRAIN, run="same", epochs=1)
    notebook.run(TRAINER)
    notebook.run(TRAIN, run="same", epochs=2)
    assert notebook.checked_updates(2) == [6, 7, 8, 9, 10]
    assert notebook.logged_steps("same") == list(range(1, 11))


def test_a_new_model_resumes_from_the_folder_or_starts_in_a_new_one(notebook):
    notebook.start()
    notebook.run(TRAIN, run="old", epochs=1)
    notebook.start()
    notebook.run(TRAIN, run="old", epochs=2)
    assert notebook.checked_updates(2) == [6, 7, 8, 9, 10]

    notebook.start(width=3)
    notebook.run(TRAIN, run="old", epochs=3, error="CheckpointError")
    assert notebook.logged_steps("old") == list(range(1, 11))
    notebook.start(width=3)
    notebook.run(TRAIN, run="new", epochs=1)
    assert notebook.checked_updates(1, width=3) == [1, 2, 3, 4, 5]


def test_an_interrupted_cell_goes_on_from_where_it_stopped(notebook):
    notebook.start()
    notebook.run(INTERRUPT + TRAIN, run="interrupted", epochs=1, error="KeyboardInterrupt")
    notebook.run(TRAIN, run="interrupted", epochs=1)
    assert notebook.checked_updates(1) == [4, 5]
    assert notebook.logged_steps("interrupted") == [1, 2, 3, 4, 5]

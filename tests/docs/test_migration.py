"""What docs/migration.md says of the other trainers, run against them."""

import re

import ignite.engine
import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from torch import nn
from torch.utils.data import DataLoader

import disttrain
from tests.launching import ROOT
from tests.support import Toy, loader_of, reference_run, sgd, toy_batches, update_error, windows_of

PAGE = (ROOT / "docs" / "migration.md").read_text()
LIBRARIES = ["disttrain", "ignite", "lightning", "accelerate"]


@pytest.fixture(autouse=True)
def leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    # Accelerate keeps its accumulation setting per process.
    GradientState().plugin_kwargs = {}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_four_versions_give_the_same_weights(library):
    (code,) = [block for block in re.findall(r"```py\w*\n(.*?)```", PAGE, re.S) if library in block.splitlines()[0]]
    torch.manual_seed(0)
    model, x, y, loss_fn = nn.Linear(4, 3), 5 * torch.randn(24, 4), torch.randint(3, (24,)), nn.CrossEntropyLoss()
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    expected = reference_run(model, sgd, loss_fn, windows_of(x, y, 8), max_grad_norm=1.0)
    assert expected[0].grad_norm > 1
    exec(
        code,
        {"nn": nn, "model": model, "optimizer": sgd(model), "loss_fn": loss_fn, "train_loader": loader_of(x, y, 4)},
    )
    assert update_error(start, model.cpu().state_dict(), expected[-1].weights) < 1e-5


class ToyTask(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(batch[0]).mean()

    def configure_optimizers(self):
        return sgd(self.model, 1.0)


def toy_weight(library, rows, steps):
    model, loader = Toy(), DataLoader(toy_batches(*rows), batch_size=None)
    if library == "lightning":
        trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=steps, devices=1, barebones=True)
        trainer.fit(ToyTask(model), loader)
    elif library == "accelerate":
        accelerator = Accelerator(gradient_accumulation_steps=steps)
        model, optimizer, loader = accelerator.prepare(model, sgd(model, 1.0), loader)
        for x, _ in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).mean())
                optimizer.step()
                optimizer.zero_grad()
    else:
        create = (ignite.engine if library == "ignite" else disttrain).create_supervised_trainer
        create(model, sgd(model, 1.0), lambda y_pred, y: y_pred.mean(), gradient_accumulation_steps=steps).run(loader)
    return model.w.item()


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_table_of_final_weights(library):
    table = re.findall(r"^\| `(\[.*\])` \| (\d) \| (.*) \|$", PAGE, re.M)
    assert len(table) == 3
    for batches, steps, weights in table:
        rows = [[float(item) for item in batch.split(",")] for batch in re.findall(r"\[(.*?)\]", batches)]
        stated = float(weights.split("|")[LIBRARIES.index(library)])
        assert toy_weight(library, rows, int(steps)) == pytest.approx(stated, nan_ok=True), batches

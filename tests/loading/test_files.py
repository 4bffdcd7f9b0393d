"""Which files `weights=` reads, and errors that name a broken one."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file, save
from torch import nn

from disttrain import CheckpointError, create_supervised_trainer
from disttrain.checkpoint import export_weights, safetensors_format
from disttrain.cli import main
from disttrain.handlers import Checkpoint, TensorboardLogger
from tests.architectures import ARCHITECTURES
from tests.support import sgd, toy_batches, toy_trainer

DEEP = "[" * 10**5


def test_a_file_s_header_is_read_once(tmp_path, monkeypatch):
    model, reads, read = nn.ParameterList(torch.zeros(2) for _ in range(300)), [], safetensors_format.read_range
    (tmp_path / "w.safetensors").write_bytes(save({str(n): torch.full((2,), float(n)) for n in range(300)}))
    monkeypatch.setattr(safetensors_format, "read_range", lambda *span: reads.append(span) or read(*span))
    create_supervised_trainer(model, sgd(model), weights=tmp_path / "w.safetensors")
    assert len(reads) == 2 and [parameter[1].item() for parameter in model] == list(range(300))


def test_a_weight_s_memory_can_be_freed_after_loading_and_exporting(tmp_path):
    (tmp_path / "w.safetensors").write_bytes(save({"weight": torch.eye(2), "bias": torch.ones(2).half()}))
    model = nn.Linear(2, 2)
    trainer = create_supervised_trainer(model, sgd(model), weights=tmp_path / "w.safetensors")
    export_weights(trainer, tmp_path / "out.safetensors")
    found = load_file(tmp_path / "out.safetensors")
    assert (found["weight"].tolist(), found["bias"].tolist()) == ([[1, 0], [0, 1]], [1, 1])
    assert all(parameter.untyped_storage().resizable() for parameter in model.parameters())


def test_a_file_that_is_cut_short_after_its_header_was_read_is_named(tmp_path):
    (file := tmp_path / "w.safetensors").write_bytes(save({"weight": torch.eye(2)}))
    reader = safetensors_format.SafetensorsReader("w", [file])
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"w\.safetensors became shorter"):
        reader.read("weight")


@pytest.mark.parametrize("text", ["", "{", DEEP, '{"weight_map": []}', '{"weight_map": {"w": 1}}', "\xff"], ids=len)
def test_a_broken_index_is_named(tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_bytes(text.encode("latin-1"))
    with pytest.raises(CheckpointError, match=r"index\.json is no index of weights"):
        toy_trainer(weights=tmp_path)


@pytest.mark.parametrize("text", [DEEP, "x: 2024-13-45"], ids=len)
@pytest.mark.parametrize("command", [["doctor"], ["verify", __file__]], ids=len)
def test_a_broken_config_is_named(tmp_path, capsys, command, text):
    (tmp_path / "odd.yaml").write_text(f"distributed_type: FSDP\ny:\n  {text[:3000]}")
    assert main([command[0], "--config_file", str(tmp_path / "odd.yaml"), *command[1:]]) in (1, 2)
    assert f"Cannot read the config {tmp_path / 'odd.yaml'}" in "".join(capsys.readouterr())


def test_a_nested_manifest_falls_back_and_a_nested_incident_is_named(tmp_path, capsys):
    def train(epochs):
        trainer = toy_trainer()
        Checkpoint(tmp_path / "checkpoints").attach(trainer)
        with TensorboardLogger(tmp_path) as logger:
            logger.watch(trainer)
            trainer.run(toy_batches([1]), max_epochs=epochs)

    train(2)
    (tmp_path / "checkpoints" / "update-00000002-epoch-0002-end" / "manifest.json").write_text(DEEP)
    train(3)
    (tmp_path / "incidents").mkdir()
    (tmp_path / "incidents" / "update-00000001.json").write_text(DEEP)
    assert main(["report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert (
        "manifest.json is not valid JSON; falling back" in printed and "update-00000001.json cannot be read" in printed
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub's cache, offline. Its function adds a revision whose weights all have one value."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--org--name"

    def add(commit, value, name=None, has_config=True):
        model, snapshot = ARCHITECTURES["qwen3"].build(), repository / "snapshots" / commit
        data = save({key: torch.full_like(tensor, value) for key, tensor in model.state_dict().items()})
        for folder in (snapshot, repository / "blobs", repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (blob := repository / "blobs" / hashlib.sha256(data).hexdigest()).write_bytes(data)
        (snapshot / "model.safetensors").symlink_to(blob)
        if has_config:
            (snapshot / "config.json").write_text(json.dumps(model.config.to_dict()))
        if name:
            (repository / "refs" / name).write_text(commit)

    return add


def loaded_value(weights, revision):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("org/name", revision=revision))
    create_supervised_trainer(model, sgd(model), weights=weights)
    return next(model.parameters()).mean().item()


def test_the_weights_are_those_of_the_config_s_revision(hub):
    hub("a" * 40, 1.0, "v1")
    hub("b" * 40, 2.0, "main", has_config=False)
    assert loaded_value("org/name", "v1") == 1 and loaded_value("org/name@main", "v1") == 2
    hub("c" * 40, 1.0)
    assert loaded_value("org/name", "v1") == 1
    hub("d" * 40, 4.0)
    try:
        assert loaded_value("org/name", "d" * 40) == 4  # Where Transformers notes the commit in the config.
    except CheckpointError as error:
        assert 'whose weights differ. Name the one that you mean, as in weights="org/name@main"' in str(error)
    assert loaded_value(f"org/name@{'d' * 40}", "d" * 40) == 4

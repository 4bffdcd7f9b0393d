"""`disttrain init` on machines with any number of GPUs."""

import math
import re

import pytest
import torch
import yaml
from accelerate import ParallelismConfig

from disttrain.cli import main
from disttrain.doctor.config import check_config
from tests.launching import ROOT


def pretend(monkeypatch, kind, count):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    module = type("Devices", (), {"get_device_name": lambda index: "Some GPU"})
    monkeypatch.setattr(torch, "get_device_module", lambda: module)


def written(folder):
    return {path.stem: yaml.safe_load(path.read_text()) for path in (folder / "configs").iterdir()}


@pytest.mark.parametrize(
    ("gpus", "mesh", "global_batch"),
    [(1, [], 128), (2, [], 128), (3, [], 144), (4, [2, 2], 128), (8, [2, 4], 128), (9, [3, 3], 144), (16, [2, 8], 256)],
)
def test_each_gpu_gets_one_rank(tmp_path, monkeypatch, capsys, gpus, mesh, global_batch):
    pretend(monkeypatch, "cuda", gpus)
    assert main(["init", str(tmp_path)]) == 0 and f"for {gpus} GPU" in capsys.readouterr().out
    configs = written(tmp_path)
    assert configs.keys() == written(ROOT).keys()
    assert configs.pop("cpu") == written(ROOT)["cpu"] and configs.pop("multi_node")["num_processes"] == 2 * gpus
    for config in configs.values():
        assert config["num_processes"] == gpus and list(check_config(config, None, gpus)) == []
    assert list(configs["hsdp"].get("parallelism_config", {}).values()) == mesh
    if mesh:
        assert ParallelismConfig(*mesh).total_size == math.prod(mesh) == gpus
    else:
        assert configs["hsdp"] == configs["fsdp"]
    starter = (tmp_path / "train.py").read_text()
    batch = int(re.search(r"train_set, batch_size=(\d+)", starter)[1])
    assert f"global_batch_size={global_batch}," in starter and global_batch % (gpus * batch) == 0


def test_a_mac_gets_cpu_ranks(tmp_path, monkeypatch, capsys):
    pretend(monkeypatch, "mps", 1)
    assert main(["init", str(tmp_path)]) == 0 and "for CPU ranks" in capsys.readouterr().out
    assert written(tmp_path) == written(ROOT)


def test_configs_for_another_machine(tmp_path, capsys):
    assert main(["init", str(tmp_path), "--gpus", "-1"]) == 2 and "--gpus must be" in capsys.readouterr().err
    assert main(["init", str(tmp_path), "--gpus", "6"]) == 0
    assert main(["init", str(tmp_path), "--gpus", "0"]) == 2 and written(tmp_path)["ddp"]["num_processes"] == 6
    assert main(["init", str(tmp_path), "--gpus", "0", "--force"]) == 0 and written(tmp_path) == written(ROOT)

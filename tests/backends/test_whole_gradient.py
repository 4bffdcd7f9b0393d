"""FSDP keeps only shards of the gradient where the whole would not fit."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from disttrain import Events, create_supervised_trainer
from disttrain.runtime import devices
from tests.layouts import DDP, FSDP, FSDP1, HSDP, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, reference_run, sgd, update_error, weights_of, windows_of

pytestmark = pytest.mark.per_backend


@on_ranks([DDP, FSDP, FSDP1, HSDP, ZERO3], memory=[2_000, 20_000], setting=[False, "never"])
def test_only_a_gradient_that_would_not_fit_is_reduced_after_every_batch(ranks, memory, setting):
    model, (x, y) = Net(), ragged_data(32)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    expected = reference_run(model, sgd, nn.CrossEntropyLoss(), windows_of(x, y, 16))
    trainer = create_supervised_trainer(
        model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=16, sync_each_batch=setting
    )
    reduced = []
    if ranks.layout == FSDP:
        trainer.add_event_handler(Events.BACKWARD_COMPLETED, lambda: reduced.append(model.head.weight.grad is not None))
    # Only the last rank is short of memory, and all must follow it.
    with patch.object(devices, "memory_of", lambda device: memory if ranks.rank == ranks.size - 1 else None):
        trainer.run(loader_of(x, y))
    switched = "sdp" in ranks.layout.config and memory == 2_000 and setting is False
    assert ('sync_each_batch="never" forbids this' in ranks.stdout.getvalue()) == (switched and ranks.rank == 0)
    assert not reduced or reduced[0] == switched
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job\n0::/", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_ranks_on_the_cpu_share_the_memory_of_their_container_or_job(tmp_path, monkeypatch, groups, file):
    monkeypatch.setattr(devices, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_limits_of_control_groups", devices._limits_of_control_groups.__wrapped__)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    (tmp_path / "own").write_text(groups)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("max\n")
    assert devices.memory_of(torch.device("cpu")) == pytest.approx(devices.psutil.virtual_memory().total / 4)
    (tmp_path / file).write_text("4000\n")
    assert devices.memory_of(torch.device("cpu")) == 1000 and devices.memory_use(torch.device("cpu")).free < 0

"""A time-out that the user chose holds for disttrain's own group too, and outlasts a restart of the ranks."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs

from disttrain import create_accelerator
from disttrain.runtime import comm
from tests.starting import Launcher, launch
from tests.support import toy_batches, toy_trainer


def seconds_of(group, device="cpu"):
    return group._get_backend(torch.device(device)).options._timeout.total_seconds()


def handlers(seconds):
    return [InitProcessGroupKwargs(timeout=timedelta(seconds=seconds))]


def start_with(way, seconds):
    if way == "handler":
        create_accelerator(kwargs_handlers=handlers(seconds))
    elif way == "own accelerator":
        toy_trainer(accelerator=Accelerator(cpu=True, kwargs_handlers=handlers(seconds)))
    elif way == "own group":
        dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))
    assert toy_trainer().run(toy_batches([1], [2])).iteration == 1
    assert seconds_of(dist.group.WORLD) == seconds_of(comm.world.group) == seconds_of(comm.new_host_group()) == seconds
    comm.meet("end")  # A rank that left now could close a connection that the other is still setting up.


@pytest.mark.parametrize(
    ("config", "way", "seconds", "variables"),
    [
        ("ddp", "nobody asks", 1800, {}),
        ("ddp", "own accelerator", 7200, {}),
        ("ddp", "own group", 600, {}),
        ("ddp", "handler", 600, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
        ("ddp", "own group", 7200, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
        ("ddp", "variable", 7215, {"DISTTRAIN_TIMEOUT_SECONDS": 7200}),
        ("deepspeed_zero2", "variable", 7200, {"DEEPSPEED_TIMEOUT": 120}),
    ],
)
def test_every_group_has_the_time_out(config, way, seconds, variables):
    launch(start_with, way, seconds, config=config, **variables)


@pytest.mark.parametrize("config", ["fsdp", pytest.param("deepspeed_zero2", marks=pytest.mark.slow)])
def test_a_restart_keeps_the_time_out(config):
    launcher = Launcher()
    for _ in range(2):
        launcher.run(start_with, "handler", 7200, config=config)


def start_by_deepspeed_s_default():
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))
    create_accelerator()
    assert seconds_of(comm.world.group) == 1800


def test_deepspeed_s_short_default_does_not_cut_a_long_save_short():
    launch(start_by_deepspeed_s_default, config="deepspeed_zero2")


def wait_for_a_rank_that_does_not_come(folder):
    if create_accelerator(kwargs_handlers=handlers(10)).process_index == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 10000ms"):
            comm.meet("wait")
        (folder / "gave up").touch()
    while not (folder / "gave up").exists():
        time.sleep(0.1)


@pytest.mark.slow
def test_a_rank_gives_up_after_the_time_out(tmp_path):
    launch(wait_for_a_rank_that_does_not_come, tmp_path)

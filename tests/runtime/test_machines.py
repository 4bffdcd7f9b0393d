"""A launch fits the machines, or every rank is told before training."""

import socket

import psutil
import pytest
import torch.distributed as dist
from accelerate import ParallelismConfig

from disttrain import ConfigurationError, create_accelerator
from disttrain.runtime import preflight
from disttrain.runtime.preflight import DeviceInfo
from tests.scripts.exact_run import train_exactly
from tests.starting import launch

HSDP = {
    "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
    "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": 2,
    "PARALLELISM_CONFIG_DP_SHARD_SIZE": 2,
}


def be_refused(message, **arguments):
    with pytest.raises(ConfigurationError, match=message):
        create_accelerator(**arguments)


def be_refused_before_any_group(message):
    be_refused(message)
    assert not dist.is_initialized()


def train_on_a_mesh(shape):
    trainer = train_exactly("FSDPModule")
    assert trainer.model.blocks[0].fc.weight.device_mesh.shape == shape


@pytest.mark.parametrize(("ranks", "shape"), [(2, (2,)), pytest.param(8, (4, 2), marks=pytest.mark.slow)])
def test_hsdp_keeps_its_shards_and_fits_its_replicas(ranks, shape):
    outputs = launch(train_on_a_mesh, shape, config="fsdp", ranks=ranks, **HSDP)
    note = f"asks for 2 replicas x 2 shards; on {ranks} ranks that becomes {ranks // 2} x 2"
    assert [output.count(note) for output in outputs] == [1] + [0] * (ranks - 1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_hsdp_is_refused_on_ranks_that_its_shards_do_not_divide(ranks):
    message = f"2 replicas x 2 shards, but the number of ranks is {ranks}"
    launch(be_refused_before_any_group, message, config="fsdp", ranks=ranks, **HSDP)


def ask_for_sizes_in_the_script():
    sizes = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    be_refused("2 replicas x 2 shards, but the number of ranks is 2", parallelism_config=sizes)


def test_a_script_s_own_sizes_are_not_changed():
    launch(ask_for_sizes_in_the_script, config="fsdp")


def test_gpus_that_one_machine_was_given_but_does_not_find():
    launch(be_refused_before_any_group, "is '99', but torch .* finds no GPU", CUDA_VISIBLE_DEVICES=["", "99"])


def test_deepspeed_s_fp16_on_a_cpu_without_it():
    message = "fp16, which DeepSpeed does not run on this machine's cpu"
    # DeepSpeed asks oneDNN, which finds fp16 on some newer CPUs.
    launch(be_refused, message, config="deepspeed_zero2", ACCELERATE_MIXED_PRECISION="fp16", ONEDNN_MAX_CPU_ISA="AVX2")


def test_ranks_that_are_each_shown_only_their_own_gpu_do_not_share_it():
    device_infos = [DeviceInfo("a", "cuda", 0, f"GPU-{rank}", 1) for rank in range(8)]
    preflight.check_devices(device_infos, may_share=False)
    assert preflight.idle_gpus(device_infos) is None


def test_one_machine_of_several_lacks_a_gpu():
    device_infos = [
        DeviceInfo(host, "cuda", rank % gpus, "", gpus) for host, gpus in [("a", 8), ("b", 7)] for rank in range(8)
    ]
    with pytest.raises(ConfigurationError, match=r"b runs 8 ranks on 7 GPUs.*--num_processes 14"):
        preflight.check_devices(device_infos, may_share=False)


LOOPBACK = next(name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))


def test_nccl_s_syntax_in_gloo_s_variable():
    launch(train_exactly, "DistributedDataParallel", GLOO_SOCKET_IFNAME=[f"={LOOPBACK}", f"absent,{LOOPBACK[0]}o"])


def test_an_interface_that_one_machine_lacks():
    message = f"is '=absent', which matches no network interface of {socket.gethostname()} .*{LOOPBACK}"
    launch(be_refused_before_any_group, message, GLOO_SOCKET_IFNAME=[LOOPBACK, "=absent"])


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "localhost", "::1", "", None])
def test_loopback_is_no_route_to_another_machine(host):
    assert preflight.address_towards(host) is None

"""Two launchers on machines that are really apart: see tests/machines.py."""

import json
import sys

import pytest

from tests.event_logs import Log
from tests.launching import ROOT
from tests.machines import ADDRESSES, two_machines

SCRIPT = ROOT / "tests" / "scripts" / "two_machines_run.py"


@pytest.fixture
def machines(tmp_path):
    with two_machines(tmp_path) as both:
        yield both


def launch_on(machines, config, *script, main):
    jobs = [
        machine.start(
            "launch/multi_node.sh", config, *script, NODE_RANK=n, NODES=2, RANKS_PER_NODE=1, MAIN_ADDRESS=main
        )
        for n, machine in enumerate(machines)
    ]
    return [job.wait(400) for job in jobs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "wrapper", "main"),
    [
        # As under SLURM. On the main machine, this name leads to loopback.
        ("multi_node", "FSDPModule", "machine0"),
        pytest.param("ddp", "DistributedDataParallel", ADDRESSES[0], marks=pytest.mark.slow),
        pytest.param("deepspeed_zero3", "DeepSpeedEngine", "machine0", marks=pytest.mark.slow),
    ],
)
def test_training_is_exact_and_the_main_machine_holds_the_logs(machines, tmp_path, config, wrapper, main):
    arguments = [wrapper, machines[0].local, tmp_path / "shared"]
    # As a user's own DeepSpeed file may, it leaves open how the machines are started.
    text = (ROOT / "configs" / f"{config}.yaml").read_text().replace("deepspeed_multinode_launcher: standard", "")
    (path := tmp_path / "config.yaml").write_text(text)
    results = launch_on(machines, path, SCRIPT, *arguments, main=main)
    for rank, finished in enumerate(results):
        assert finished.returncode == 0, "\n".join(result.output[-4000:] for result in results)
        assert f"exact on rank {rank} of 2" in finished.output and f"gloo listens on link{rank}" in finished.output
    assert "resumed from" in results[0].output
    assert list(Log(machines[0].disk / "logs").scalars["train/loss"]) == [1, 2, 3, 4]
    assert not [path for path in machines[1].disk.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_ranks_without_a_launcher_and_with_nccl_s_syntax(machines):
    """Rank 0 then serves the store itself."""
    script = SCRIPT.with_name("exact_run.py")
    shared = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "machine0", "MASTER_PORT": 29500}
    jobs = [
        machine.start(sys.executable, script, "DistributedDataParallel", RANK=n, GLOO_SOCKET_IFNAME="^lo", **shared)
        for n, machine in enumerate(machines)
    ]
    for rank, finished in enumerate([job.wait(400) for job in jobs]):
        assert finished.returncode == 0 and f"exact on rank {rank} of 2" in finished.output, finished.output


CHOOSE = """
import json, os, sys
from disttrain.runtime import preflight
for setting in sys.argv[2:]:
    os.environ["GLOO_SOCKET_IFNAME"] = setting
    preflight.choose_interface(preflight.address_towards("machine0"), [None, sys.argv[1]])
    print(json.dumps(os.environ["GLOO_SOCKET_IFNAME"]))
"""


@pytest.mark.slow
def test_the_interface_for_each_setting(machines):
    routed = ["", "^lo", "^lo,docker", "^=lo,docker0", "=link{}", "eth,docker,link", "l"]
    for machine in machines:
        expected = {setting.format(machine.number): f"link{machine.number}" for setting in routed}
        # The user's word holds against the route.
        expected |= {"docker0": "docker0", "lo,docker0": "lo,docker0", "^link": "docker0", "=lo": "lo"}
        finished = machine.start(sys.executable, "-c", CHOOSE, ADDRESSES[1], *expected).wait(200)
        assert finished.returncode == 0, finished.output
        assert dict(zip(expected, map(json.loads, finished.output.split()), strict=True)) == expected

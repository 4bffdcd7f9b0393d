"""The rules of a GPU that the simulated device keeps. If it lost one, the tests on it would prove less."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.layouts import ONE_SIM, Layout
from tests.ranks import on_ranks
from tests.simdevice import build
from tests.simdevice.runtime import counting_waits

pytestmark = pytest.mark.per_backend


@on_ranks([ONE_SIM])
def test_it_computes_what_the_host_does(ranks):
    host = torch.randn(5, 5, requires_grad=True)
    there = host.detach().to("sim").requires_grad_()
    for matrix in (host, there):
        (matrix @ matrix).softmax(0).square().sum().backward()
    assert there.grad.device.type == "sim"
    torch.testing.assert_close(there.grad.cpu(), host.grad)


@on_ranks([ONE_SIM])
def test_only_numbers_and_indices_may_come_from_the_host(ranks):
    there = torch.ones(3, device="sim")
    assert (there * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(TypeError, match="cpu"):
        there.numpy()


@on_ranks([ONE_SIM])
def test_a_copy_to_pinned_memory_lands_when_the_host_waits(ranks):
    pinned = torch.zeros(3).pin_memory()
    pinned.copy_(torch.ones(3, device="sim"), non_blocking=True)
    assert pinned.tolist() == [0, 0, 0]
    torch.sim.synchronize()
    assert pinned.tolist() == [1, 1, 1]


@on_ranks([ONE_SIM])
def test_what_counts_as_a_wait(ranks):
    there = torch.ones(3, device="sim")
    waiting = [there.cpu, there.tolist, there[0].item, there.nonzero, lambda: there[there > 0], there.long().bincount]
    waiting += [lambda: torch.ones(3).to("sim"), lambda: bool(there.sum()), torch.sim.synchronize]
    free = [there.sum, lambda: there.where(there > 0, 0.0), lambda: torch.ones(3).to("sim", non_blocking=True)]
    for call in waiting + free:
        with counting_waits() as waits:
            call()
        assert bool(waits) == (call in waiting), (call, waits)


@on_ranks([Layout("fsdp", 2, sim=True), Layout("ddp", 2, "fp16", sim=True)])
def test_ranks_have_their_own_device_and_a_group_without_the_host(ranks):
    there = torch.full((2,), ranks.rank + 1.0, device="sim")
    dist.all_reduce(there)
    assert there.device.index == ranks.rank and there.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.sim.current_device()))
    thread.start()
    thread.join()
    assert seen == [0]


def test_a_missing_compiler_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="needs a C\\+\\+20 compiler"):
        build.library()

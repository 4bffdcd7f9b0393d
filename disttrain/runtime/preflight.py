"""Checks that a launch fits its machines, and picks gloo's network interface, before any process group starts.

The ranks compare their machines through the launcher's store. A rank that failed alone at this point would leave the
others waiting in `init_process_group`.
"""

import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch

from disttrain.errors import ConfigurationError, DisttrainError
from disttrain.runtime import comm, devices, process_group
from disttrain.wording import counted, some

_VARIABLE = "GLOO_SOCKET_IFNAME"


class DeviceInfo(NamedTuple):
    """Where one rank computes."""

    host: str
    device_type: str
    number: int
    # Tells GPUs apart where each rank is shown only its own, as number 0.
    serial: str
    visible_devices: int


# Every rank's, once `run` has passed.
device_infos: list[DeviceInfo] = []


def run(device: torch.device, check_machine: Callable[[], None], may_share: bool, timeout: timedelta | None) -> None:
    """Raise on all ranks if the launch cannot work, and else point gloo to the other machines."""
    problem = None
    try:
        check_machine()
        _check_interface_setting()
    except ConfigurationError as error:
        problem = str(error)
    address = address_towards(os.environ.get("MASTER_ADDR"))
    answers = [[problem, address, _device_info(device)]]
    if (channel := process_group.open_channel("preflight", timeout)) is not None:
        seconds = (timeout or comm.TIMEOUT).total_seconds()
        answers = channel.gather(answers[0], seconds)
        if missing := [str(rank) for rank, answer in enumerate(answers) if answer is None]:
            raise DisttrainError(
                f"After {seconds:g} s, these ranks have not started: {some(missing)}. Start the launcher on every "
                "machine, and check that each can reach main_process_ip on main_process_port."
            )
    problems, addresses, infos = zip(*answers, strict=True)
    if problem := next(filter(None, problems), None):
        raise ConfigurationError(problem)
    found = [DeviceInfo(*info) for info in infos]
    check_devices(found, may_share)
    choose_interface(address, addresses)
    device_infos.extend(found)


# Devices


def _device_info(device: torch.device) -> DeviceInfo:
    if device.type == "cpu":
        return DeviceInfo(socket.gethostname(), "cpu", 0, "", 0)
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    serial = str(getattr(devices.properties_of(torch.device(device.type, index)), "uuid", ""))
    return DeviceInfo(socket.gethostname(), device.type, index, serial, torch.get_device_module(device).device_count())


def refuse_missing_gpus() -> None:
    """Raise if SLURM or `gpu_ids` has named GPUs that torch does not find. Training on the CPU would waste them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if (named[:1].isdigit() or named.startswith(("GPU-", "MIG-"))) and not torch.accelerator.is_available():
        built_for_gpus = torch.version.cuda or torch.version.hip
        fix = "Check the driver with nvidia-smi" if built_for_gpus else "Install a build of torch for GPUs"
        raise ConfigurationError(
            f"CUDA_VISIBLE_DEVICES is {named!r}, but torch {torch.__version__} finds no GPU on {socket.gethostname()}. "
            f"{fix}. To train on CPU ranks, set CUDA_VISIBLE_DEVICES to nothing."
        )


def refuse_missing_bf16(device: torch.device) -> None:
    if not devices.has_bf16(device, emulated=True):
        raise ConfigurationError(
            f"The config asks for bf16, which {device} of {socket.gethostname()} does not have. "
            "Set mixed_precision to fp16 or 'no'."
        )


def warn_of_emulated_bf16(device: torch.device) -> None:
    if not devices.has_bf16(device, emulated=False):
        comm.warn(f"{device} only emulates bf16, which is slow. On this GPU, set mixed_precision to fp16.")


def check_devices(ranks: Sequence[DeviceInfo], may_share: bool) -> None:
    if len({rank.device_type for rank in ranks}) > 1:
        places = comm.describe_ranks([f"{rank.device_type} on {rank.host}" for rank in ranks])
        raise ConfigurationError(
            f"The ranks found different kinds of device ({places}). Give every machine its GPUs, or hide them all "
            "by setting CUDA_VISIBLE_DEVICES to nothing."
        )
    crowded, ranks_on_it = Counter(ranks).most_common(1)[0]
    if ranks_on_it > 1 and crowded.device_type != "cpu" and not may_share:
        there = [rank for rank in ranks if rank.host == crowded.host]
        gpus = len(set(there))
        raise ConfigurationError(
            f"{crowded.host} runs {len(there)} ranks on {counted(gpus, 'GPU')}, but each rank needs its own. "
            f"Pass --num_processes {gpus * len({rank.host for rank in ranks})}, or use the scripts in launch/, which "
            "count the GPUs. To train on CPU ranks, set CUDA_VISIBLE_DEVICES to nothing."
        )


def idle_gpus(ranks: Sequence[DeviceInfo]) -> str | None:
    """A note for the user, if a machine has GPUs that no rank computes on."""
    used = Counter(rank.host for rank in set(ranks))
    for rank in ranks:
        if used[rank.host] < rank.visible_devices:
            return (
                f"the ranks use {used[rank.host]} of the {rank.visible_devices} GPUs of {rank.host}; to use all, "
                f"pass --num_processes {rank.visible_devices * len(used)}"
            )
    return None


# The network. Left alone, gloo listens on the address of the machine's host name. On many systems that is a loopback
# address, which no other machine can reach.


def address_towards(host: str | None) -> str | None:
    """This machine's address on its route to `host`. None if there is no route, or if `host` is a loopback one."""
    for family, target in _resolve(host):
        # Connecting a UDP socket looks up the route, and sends nothing.
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 1))
            if not _is_loopback(address := probe.getsockname()[0]):
                return str(address)
    return None


def _check_interface_setting() -> None:
    if not _allowed_interfaces() and os.environ.get(_VARIABLE):
        raise ConfigurationError(
            f"{_VARIABLE} is {os.environ[_VARIABLE]!r}, which matches no network interface of {socket.gethostname()} "
            f"({', '.join(_interfaces())}). Name one of them, or unset it."
        )


def choose_interface(own: str | None, everyones: Sequence[str | None]) -> None:
    """Set gloo's variable. The arguments are the ranks' results of `address_towards(MASTER_ADDR)`."""
    setting, interfaces = os.environ.get(_VARIABLE), _interfaces()
    if setting and all(name in interfaces for name in setting.split(",")):
        return
    # On the main machine, MASTER_ADDR may be its own name and so lead to loopback. The route to a peer does not.
    address = own or address_towards(next(filter(None, everyones), None))
    routed = next((name for name, addresses in interfaces.items() if address in addresses), None)
    if setting:
        allowed = _allowed_interfaces()
        os.environ[_VARIABLE] = min(allowed, key=lambda name: (name != routed, _is_loopback(interfaces[name][0])))
    elif routed is not None and not _is_loopback(interfaces[routed][0]) and address != _default_address_of_gloo():
        os.environ[_VARIABLE] = routed


def _default_address_of_gloo() -> str | None:
    """Where this is right it stays, since gloo would take only the first of an interface's addresses."""
    return next((address for _, address in _resolve(socket.gethostname())), None)


def _allowed_interfaces() -> list[str]:
    """Read the variable as NCCL reads its own, from which it is often copied. Gloo knows only exact names.

    It lists prefixes. A leading ^ excludes them, and a leading = (after any ^) asks for whole names.
    """
    setting = os.environ.get(_VARIABLE, "")
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, patterns = setting.startswith("="), tuple(filter(None, setting.removeprefix("=").split(",")))
    return [name for name in _interfaces() if (name in patterns if exact else name.startswith(patterns)) != excludes]


def _interfaces() -> dict[str, list[str]]:
    """The IP addresses of each interface that has any."""
    families = (socket.AF_INET, socket.AF_INET6)
    found = {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _resolve(host: str | None) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return []
    return [(family, str(address[0])) for family, *_, address in found]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback

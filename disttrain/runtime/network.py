"""Choose the network interface on which gloo listens.

Left alone, gloo listens on the address of the machine's host name. On many systems that is a loopback address, which
no other machine can reach.
"""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from disttrain.errors import ConfigurationError

_VARIABLE = "GLOO_SOCKET_IFNAME"


def address_towards(host: str | None) -> str | None:
    """This machine's address on its route to `host`. None if there is no route, or if `host` is a loopback one."""
    for family, target in _resolve(host):
        # Connecting a UDP socket looks up the route, and sends nothing.
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 1))
            if not _is_loopback(address := probe.getsockname()[0]):
                return str(address)
    return None


def check_setting() -> None:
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

"""Two machines on one: network namespaces that reach only each other, each with its own host name and local folder."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.launching import ROOT, Job, environment

# From the range that is reserved for documentation. They exist only inside the namespaces.
ADDRESSES = ["192.0.2.1", "192.0.2.2"]
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


@dataclass
class Machine:
    number: int
    # The process that holds the namespaces.
    pid: int
    # The same path on both machines, and what this one has there as the test sees it.
    local: Path
    disk: Path

    def inside(self, *command):
        enter = ["nsenter", "--target", self.pid, "--user", "--preserve-credentials", "--net", "--uts", "--mount"]
        return [str(part) for part in [*enter, "env", "--chdir", ROOT, *command]]

    def set_up(self, script):
        done = subprocess.run(self.inside("sh", "-ec", script), capture_output=True, text=True, env={"PATH": _PATH})
        if done.returncode:
            pytest.skip(f"this system does not let a test set up two machines: {done.stderr.strip()}")

    def start(self, *command, **variables):
        inherited = {name: value for name, value in environment().items() if name != "GLOO_SOCKET_IFNAME"}
        return Job(self.inside(*command), inherited | {name: str(value) for name, value in variables.items()})


@contextmanager
def two_machines(folder):
    """machine0 and machine1, joined by link0 and link1. As on Debian, each one's own name resolves to loopback."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if shutil.which(tool, path=_PATH) is None]:
        pytest.skip(f"two machines need util-linux and iproute2, but {missing[0]} is missing")
    with ExitStack() as stack:
        # One user namespace owns both, which lets a link join them.
        first = _hold_namespaces(stack, ["unshare", "--map-root-user"])
        second = _hold_namespaces(stack, ["nsenter", f"--target={first}", "-U", "--preserve-credentials", "unshare"])
        machines = [Machine(n, pid, folder / "local", folder / f"disk{n}") for n, pid in enumerate([first, second])]
        (folder / "local").mkdir()
        for machine in machines:
            # A dead end that comes before the link among the interfaces, as Docker's bridge often does.
            machine.set_up(
                "ip link add docker0 type veth peer name docker1; ip address add 192.0.2.200/32 dev docker0;"
                "ip link set docker0 up"
            )
        machines[0].set_up(f"ip link add link0 type veth peer name link1 netns {second}")
        for machine in machines:
            _configure(machine, folder)
        yield machines


def _hold_namespaces(stack, unshare):
    """`cat` ends with its input, so the namespaces go however the test ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [*unshare, "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if (answer := holder.stdout.readline().strip()) != "ready":
        pytest.skip(f"this system does not let a test make namespaces: {answer}")
    return holder.pid


def _configure(machine, folder):
    own, other = machine.number, 1 - machine.number
    machine.disk.mkdir()
    hosts = folder / f"hosts{own}"
    hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 machine{own}\n{ADDRESSES[other]} machine{other}\n")
    machine.set_up(f"""
        hostname machine{own}
        mount --bind '{hosts}' /etc/hosts
        mount --bind '{machine.disk}' '{machine.local}'
        ip link set lo up
        ip address add {ADDRESSES[own]}/24 dev link{own}
        ip link set link{own} up
    """)

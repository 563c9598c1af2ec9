"""Hosts on one machine: a network namespace each, on a switch that is in another.

Nothing is added to the machine's own network. A thread enters a host, and what it then starts or
connects to is that host's.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

_IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin")


def ip(namespace, command):
    subprocess.run([_IP, "-netns", namespace, *command.split()], check=True)


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "a network namespace cannot be entered")


class Host:
    def __init__(self, name, number, prefix):
        self.name, self.address = name, f"10.77.0.{number}"
        self.namespace, self._switch = f"{prefix}-{name}", f"{prefix}-switch"
        self.hardware_address, self._port = f"02:77:00:00:00:{number:02x}", f"port{number}"

    def plug_in(self, others):
        own = f"name wire address {self.hardware_address} netns {self.namespace}"
        ip(self._switch, f"link add {self._port} up master switch type veth peer {own}")
        ip(self.namespace, f"address add {self.address}/24 dev wire")
        ip(self.namespace, "link set lo up")
        self._others = others
        self._come_up()

    @contextmanager
    def entered(self):
        with Path("/proc/thread-self/ns/net").open() as before:
            with Path("/run/netns", self.namespace).open() as own:
                _enter(own)
            try:
                yield
            finally:
                _enter(before)

    @contextmanager
    def cut_off(self):
        """Its programs are told that there is no network."""
        ip(self.namespace, "link set wire down")
        try:
            yield
        finally:
            self._come_up()

    @contextmanager
    def silenced(self):
        """Its packets vanish, both ways, and nobody is told."""
        ip(self._switch, f"link set {self._port} nomaster")
        try:
            yield
        finally:
            ip(self._switch, f"link set {self._port} master switch")

    def _come_up(self):
        ip(self.namespace, "link set wire up")
        # Otherwise a failing look-up would tell of a host that has been silenced.
        for other in self._others:
            known = f"{other.address} lladdr {other.hardware_address} dev wire nud permanent"
            ip(self.namespace, f"neighbour replace {known}")


@contextmanager
def hosts(*names):
    assert os.geteuid() == 0, "making network namespaces needs root"
    assert _IP, "iproute2 is not installed; run tests/install-services"
    prefix = f"tunefleet-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        for name in ("switch", *names):
            subprocess.run([_IP, "netns", "add", f"{prefix}-{name}"], check=True)
            stack.callback(subprocess.run, [_IP, "netns", "delete", f"{prefix}-{name}"])
        ip(f"{prefix}-switch", "link add switch up type bridge")
        made = [Host(name, number, prefix) for number, name in enumerate(names, start=1)]
        for host in made:
            host.plug_in([other for other in made if other is not host])
        yield {host.name: host for host in made}

"""What differs once workers are on several hosts: the network interface, and who sees the run."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil

from tunesmith import storage
from tunesmith.runs.folder import RunFolder


def bind_gloo_towards(peer: str) -> None:
    """Have gloo use the interface that leads to `peer`, unless the user has named one.

    Left alone, gloo looks up this host's name. On Debian and in containers that often gives
    loopback, which no other host can reach.
    """
    with suppress(OSError):  # with no route, torch's own error says more
        family, kind, _, _, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # this only chooses a route, and sends nothing
            own = route.getsockname()[0]
        for interface, addresses in psutil.net_if_addrs().items():
            if own in {one.address for one in addresses} and not ip_address(own).is_loopback:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


@contextmanager
def beacon(folder: RunFolder) -> Iterator[str]:
    """Put a new file in the folder, and yield its name. A host that finds it shares the folder."""
    name = storage.partial_name(folder.path).name
    (folder.path / name).touch()
    try:
        yield name
    finally:
        (folder.path / name).unlink(missing_ok=True)


def sees(folder: RunFolder, beacon: str) -> bool:
    """Whether this host reaches the folder in which another has put the `beacon`."""
    return folder.is_remote or os.path.exists(folder.path / beacon)  # noqa: PTH110 (never raises)

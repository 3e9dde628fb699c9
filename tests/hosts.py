"""Two hosts on this machine, joined by a virtual cable and with no route to anywhere else.

Each has its own network, name and processes, and a private file system at `home`: the path is the
same on both, and what is in it is not. The Python environment is all that they have in common.
"""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests import clouds

BOOT = """set -e
hostname "$1"
mount -t tmpfs home "$2"
mount -t tmpfs shm /dev/shm
echo '{}' > "$2/ray_bootstrap_config.yaml"  # or Ray would ask the clouds where it is
echo up
exec sleep infinity
"""
QUIET = clouds.QUIET | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
    "RAY_AUTH_TOKEN": uuid.uuid4().hex,
    "RAY_worker_niceness": "0",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
    "OMP_NUM_THREADS": "1",
}


@dataclass
class Host:
    address: str
    home: Path  # as the host sees it
    pid: int  # of its first process, with which all others end

    @property
    def files(self):
        """Its home, as this process sees it."""
        return Path(f"/proc/{self.pid}/root{self.home}")

    def start(self, *command, **variables):
        """A process on the host, in its home. `finish` waits for it."""
        places = dict.fromkeys(["HOME", "TMPDIR"], str(self.home))
        places["TUNESMITH_CACHE"] = str(self.home / "cache")
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--pid"]
        with tempfile.NamedTemporaryFile(dir=self.files, suffix=".log", delete=False) as log:
            process = subprocess.Popen(
                [*enter, "env", f"--chdir={self.home}", *map(str, command)],
                stdout=log,
                stderr=log,
                env=os.environ | QUIET | places | variables,
            )
        process.log = self.files / Path(log.name).name
        return process


def finish(process):
    """Its exit status and all that it printed."""
    try:
        return process.wait(timeout=900), process.log.read_text()
    except subprocess.TimeoutExpired:
        pytest.fail(f"{process.args} hangs:\n{process.log.read_text()}")


@contextmanager
def two_hosts():
    if os.geteuid() or not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("two hosts need root, iproute2 and util-linux")
    names = [f"tunesmith-{uuid.uuid4().hex[:6]}" for _ in range(2)]
    with ExitStack() as stack:
        # A short path, since Ray's sockets are under it.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="", dir="/tmp")))
        for name in names:
            if subprocess.call(["ip", "netns", "add", name]):
                pytest.skip("this system allows no network namespaces")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        yield [
            stack.enter_context(_host(name, f"10.77.0.{number}", home))
            for number, name in enumerate(names, 1)
        ]


@contextmanager
def _host(name, address, home):
    for setting in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
        _ip(f"-n {name} {setting}")
    apart = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = ["ip", "netns", "exec", name, *apart, "sh", "-c", BOOT, "sh", name, home]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as boot:
        try:
            assert boot.stdout.readline() == b"up\n"
            yield Host(address, home, psutil.Process(boot.pid).children()[0].pid)
        finally:
            boot.kill()


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)

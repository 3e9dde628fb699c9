"""Programs that tests run beside them, on loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import pytest
import requests


def program(name):
    return shutil.which(name) or pytest.skip(f"no {name} on the PATH")


@cache
def _can_isolate():
    return bool(shutil.which("ip")) and not subprocess.call(["sh", "-c", "unshare -n true 2>&-"])


def isolated(command):
    """In a network namespace that has only loopback, where the system allows one."""
    inside = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return [*inside * _can_isolate(), *map(str, command)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def session():
    client = requests.Session()
    client.trust_env = False
    return client


@contextmanager
def running(command, ready, **options):
    """Until the block ends. It begins once the URL `ready` answers."""
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    )
    try:
        deadline = time.monotonic() + 90
        while True:
            with suppress(requests.ConnectionError):
                if session().get(ready, timeout=30).ok:
                    break
            assert process.poll() is None, f"{command[0]} has ended"
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def llama_server(file, *flags):
    port = free_port()
    where = ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    command = [program("llama-server"), "-m", file, *where, "-t", "1", *flags]
    with running(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"

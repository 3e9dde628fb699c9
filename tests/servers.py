"""Programs that tests run beside them, on loopback."""

import os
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
        with suppress(subprocess.TimeoutExpired):  # llama-server sometimes hangs on its way out
            process.wait(10)
        process.kill()
        process.wait()


@contextmanager
def llama_server(file, *flags):
    port = free_port()
    where = ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    command = [program("llama-server"), "-m", file, *where, "-t", "1", *flags]
    with running(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


def post(url, **body):
    response = session().post(url, json=body, timeout=60)
    assert response.ok, response.text
    return response.json()


class Ollama:
    """A client of the server that `ollama` runs."""

    def __init__(self, host, environment):
        self.url, self._environment = f"http://{host}", environment

    def create(self, modelfile):
        command = [program("ollama"), "create", "m", "-f", modelfile]
        subprocess.run(command, env=self._environment, check=True, capture_output=True)

    def chat(self, messages, most=20, **more):
        usual = {"stream": False, "options": {"num_predict": most, "num_thread": 1}}
        return post(f"{self.url}/api/chat", model="m", messages=messages, **usual | more)

    def prompt(self, messages, **more):
        found = self.chat(messages, _debug_render_only=True, **more)
        return found["_debug_info"]["rendered_template"]


@contextmanager
def ollama(home):
    host = f"127.0.0.1:{free_port()}"
    own = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "store")}
    environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}
    with running([program("ollama"), "serve"], f"http://{host}", env=environment):
        yield Ollama(host, environment)

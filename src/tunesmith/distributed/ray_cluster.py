"""Reaching a Ray cluster, or starting one that talks to nobody, and seeing what it has."""

import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from tunesmith.backends import BACKENDS, HOST
from tunesmith.distributed.local import ON_LOOPBACK
from tunesmith.errors import ConfigError, RunError, gist

log = logging.getLogger(__name__)

MOST_RESTARTS = 10

_RESOURCES = {name: one.ray_resource for name, one in BACKENDS.items() if one.ray_resource}


@dataclass(frozen=True, slots=True)
class WorkerResources:
    """What each worker reserves."""

    device: str
    resources: dict[str, float]
    on_a_node: int
    free: int  # so many workers could start now


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to Ray for the block. A connection that the program has made is left open."""
    if ray.is_initialized():
        yield
        return
    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        try:
            if address == "local":
                with stack.enter_context(quiet()) as for_workers:
                    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
                    ray.init("local", runtime_env={"env_vars": for_workers}, **local, **options)
            else:
                ray.init(address, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"No Ray cluster answers at {address}: {gist(error)}.",
                "Run this on the cluster's head with --ray auto, or try --ray local.",
            ) from None
        stack.callback(ray.shutdown)
        yield


@contextmanager
def with_room(address: str, device: str, workers: int) -> Iterator[WorkerResources]:
    """Connect to the cluster, and check that it has room for the workers."""
    with connected(address):
        each = worker_resources(device, workers)
        if each.free < workers:
            problem = f"The cluster has room for {each.free} of {workers} workers on {each.device}."
            if address == "local":
                raise ConfigError(problem, "Ask for fewer --devices, or another --device.")
            log.warning(f"{problem} Unless it grows, the run may wait for ever.")
        yield each


@contextmanager
def worker(
    work: Callable[[str], Iterator[str]], each: WorkerResources
) -> Iterator[Callable[[str], Iterator[str]]]:
    """`work`, in an actor. If that or its node dies, a new one begins the task again."""

    @ray.remote(num_cpus=each.resources.get("CPU", 0), num_gpus=each.resources.get("GPU", 0))
    class Worker:
        def lines(self, task: str) -> Iterator[str]:
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(each.on_a_node))
            for line in work(task):  # noqa: UP028 (Ray sends values, which `work` cannot take)
                yield line

    new: Any = Worker
    actors, in_use = [new.remote()], threading.Lock()

    def ask(task: str) -> Iterator[str]:
        with in_use:
            while 0 < len(actors) <= 1 + MOST_RESTARTS:
                with suppress(ray.exceptions.RayActorError):
                    yield from map(ray.get, actors[-1].lines.remote(task))
                    return
                if actors:
                    log.warning("Ray has lost a worker, and starts another.")
                    actors.append(new.remote())
        problem = f"Ray has given up after {MOST_RESTARTS} restarts."
        raise RunError(problem, "Ray's logs say more. The same command goes on from there.")

    try:
        yield ask
    finally:
        last = actors[-1]
        actors.clear()
        ray.kill(last)
        with in_use:  # a call to Ray after it has shut down would start a new cluster
            pass


@contextmanager
def quiet() -> Iterator[AbstractContextManager[dict[str, str]]]:
    """Keep a cluster of our own from calling out. Start it inside the context that this yields.

    Even with its usage figures off, Ray asks three clouds' metadata addresses where it is, unless
    its home has a cluster's config, and then posts that the figures are off. So it gets a home of
    its own, and the inner context gives what sends its workers back to the user's.
    """
    changes = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or it would be looked for in either home
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to loopback
        "RAY_worker_niceness": "0",
        **ON_LOOPBACK,
    }
    with tempfile.TemporaryDirectory() as home, _environment(changes):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield _environment({"HOME": home})


def worker_resources(device: str, workers: int) -> WorkerResources:
    """What each worker reserves: one GPU, or a host's TPU chips, or an equal share of the cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if device == "auto":
        present = (d for d, name in _RESOURCES.items() if any(name in node for node in nodes))
        device = next(present, HOST.name)
    if device not in _RESOURCES:
        raise ConfigError(f"Ray does not schedule {device} devices.", "Use --device cpu.")
    name = _RESOURCES[device]
    sizes = [int(node[name]) for node in nodes if name in node] or [1]  # more may be on their way
    if BACKENDS[device].is_host:
        shares = range(1, max(sizes) + 1)
        each = max((n for n in shares if sum(size // n for size in sizes) >= workers), default=1)
    else:
        each = max(sizes) if BACKENDS[device].has_fixed_shapes else 1
    free = sum(int(node.get(name, 0)) // each for node in nodes)
    return WorkerResources(device, {name: each}, min(workers, max(sizes) // each), free)


def beside_the_driver(actor: type, **options: Any) -> Any:
    """A Ray actor class whose instances run on this process's node."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here)(actor).options(**options)


def result_of(call: Any) -> Any:
    """Wait for a remote call. Its error is raised as itself, without Ray's traceback around it."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Set environment variables for the block, and yield the values that they replace."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield before
    finally:
        for name in changes.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)

"""`--ray`: Ray Train places the workers, and starts them again when one or its node dies."""

import json
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from tunesmith.backends import machines
from tunesmith.backends.devices import choose_compute
from tunesmith.backends.machines import Machine
from tunesmith.backends.world import TIMEOUT, World, backend_for
from tunesmith.config import RunSettings, Settings
from tunesmith.distributed import hosts, ray_cluster, ray_files, relay
from tunesmith.distributed.launcher import WorkersLauncher
from tunesmith.errors import ConfigError, Interrupted, TrainingError, TunesmithError, gist
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.machine import NamedHardware
from tunesmith.training import signals

log = logging.getLogger(__name__)

MOST_FAILURES = 10

_POLL_SECONDS, _SLOW_SECONDS = 0.2, 30


@contextmanager
def open_launcher(asked: Settings) -> Iterator["RayLauncher"]:
    """Connect to the cluster, and check that it has room for the workers."""
    with ray_cluster.connected(str(asked.parallel.ray)):
        each = ray_cluster.worker_resources(
            asked.parallel.device, workers := asked.parallel.devices or 1
        )
        if each.free < workers:
            problem = f"The cluster has room for {each.free} of {workers} workers on {each.device}."
            if asked.parallel.ray == "local":
                raise ConfigError(problem, "Ask for fewer --devices, or another --device.")
            log.warning(f"{problem} Unless it grows, the run may wait for ever.")
        yield RayLauncher(each)


class RayLauncher(WorkersLauncher):
    """Trains in Ray Train's workers. It is also the RemoteMachine that the run is planned for."""

    def __init__(self, each: ray_cluster.WorkerResources) -> None:
        self._each = each
        self._machine: Machine | None = None
        self.remote_machine = self

    def describe(self, asked: Settings, stored: torch.dtype | None) -> Machine:
        """What a task with a worker's resources finds, since the head need not have a GPU."""
        if self._each.device == "xla":  # one host of a pod cannot start its chips alone
            chips = int(self._each.resources["TPU"]) * (asked.parallel.devices or 1)
            pod = asked.replace(devices=chips)
            return NamedHardware("tpu-v5e").describe(pod, stored)
        if self._machine is None:
            each = self._each
            wanted = (each.device, asked.parallel.precision, stored, asked.parallel.matmul)
            survey = ray.remote(**_reserving(each.resources))(_survey)
            pending = survey.remote(wanted, asked.placement.memory_bytes, each.on_a_node)
            if not ray.wait([pending], timeout=_SLOW_SECONDS)[0]:
                log.info(f"Waiting for the cluster to have {each.resources} free.")
            found = ray.get(pending)
            if "failure" in found:
                raise relay.revive(*found["failure"])
            self._machine = Machine(**found)
        return self._machine

    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        mailbox = ray_files.beside_the_driver(_Mailbox).remote()
        stop, listener = threading.Event(), relay.Listener()
        with (
            tempfile.TemporaryDirectory() as scratch,
            _offering(folder) as run,
            signals.deferred(stop),
        ):
            fitting = _in_background(self._trainer(run, settings, mailbox, scratch))
            try:
                while True:
                    is_waiting = stop.is_set() and not ray.get(mailbox.has_begun.remote())
                    is_last = fitting.done() or is_waiting
                    for line in ray.get(mailbox.exchange.remote(stop.is_set())):
                        listener.hear(line)
                    if is_last:
                        break
                    time.sleep(_POLL_SECONDS)
            finally:
                listener.end_tasks()
                ray.kill(mailbox)
        resume = folder.resume_command
        if listener.verdict:
            raise listener.verdict
        if stop.is_set() and not folder.fetch().read_summary():
            raise Interrupted(f"Stopped.\nGo on with: {resume}")
        if error := fitting.exception():
            raise TrainingError(
                f"Ray has given up after {MOST_FAILURES} restarts. "
                f"{next(reversed(listener.failures), gist(error))}",
                f"Ray's logs say more. Go on from the last checkpoint with `{resume}`.",
            )

    def _trainer(self, run: "_Run", settings: RunSettings, mailbox: Any, scratch: str) -> Any:
        # Unless the weights are divided, those workers that are left can go on alone.
        is_elastic = (
            not settings.memory.shard
            and settings.parallel.devices > 1
            and settings.parallel.device != "xla"
        )
        return TorchTrainer(
            _work,
            train_loop_config={"run": run, "settings": settings.flat(), "mailbox": mailbox},
            torch_config=_TorchConfig(
                backend_for(settings.parallel.device), timeout_s=int(TIMEOUT.total_seconds())
            ),
            scaling_config=ScalingConfig(
                num_workers=(1, settings.parallel.devices)
                if is_elastic
                else settings.parallel.devices,
                use_gpu=settings.parallel.device == "cuda",
                resources_per_worker=self._each.resources,
            ),
            # Checkpoints are ours. Ray keeps only its own notes here.
            run_config=RunConfig("tunesmith", scratch, failure_config=FailureConfig(MOST_FAILURES)),
        )


@dataclass(frozen=True, slots=True)
class _Run:
    """The ways for a worker to reach the run folder: by its name, or else through the driver."""

    name: str
    beacon: str = ""
    served_at: str = ""

    def open(self) -> RunFolder:
        if hosts.sees(folder := RunFolder(self.name), self.beacon):
            return folder
        return ray_files.open_served(self.name, self.served_at)


@contextmanager
def _offering(folder: RunFolder) -> Iterator[_Run]:
    if folder.is_remote:
        yield _Run(folder.name)
        return
    with ray_files.serving(folder) as url, hosts.beacon(folder) as beacon:
        yield _Run(str(folder.path), beacon, url)


class _TorchBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Ray's own, with gloo on the interface at which the cluster knows each node."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(lambda: hosts.bind_gloo_towards(ray.util.get_node_ip_address()))
        super().on_start(worker_group, backend_config)


class _TorchConfig(TorchConfig):  # type: ignore[misc]
    backend_cls = _TorchBackend


class _Mailbox:
    """An actor beside the driver that carries the workers' messages, and outlives them."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._is_over, self._starts = False, 0

    def begin(self, workers: int) -> bool:
        self._starts += 1
        if self._starts > 1 and not self._is_over:
            text = f"Ray has started the workers again, and there are now {workers}."
            self.put(json.dumps({"level": logging.WARNING, "text": text}))
        return not self._is_over

    def put(self, line: str) -> None:
        self._lines.append(line)
        self._is_over |= bool(json.loads(line).get("failure", [""])[0])  # no restart would mend it

    def exchange(self, stop: bool) -> list[str]:
        lines, self._lines, self._is_over = self._lines, [], self._is_over or stop
        return lines

    def has_begun(self) -> bool:
        return self._starts > 0

    def is_over(self) -> bool:
        return self._is_over


def _work(config: dict[str, Any]) -> None:
    world, mailbox, stop = World.joined(), config["mailbox"], threading.Event()
    if not world.broadcast(world.is_main and ray.get(mailbox.begin.remote(world.size))):
        return

    def watch() -> None:
        while not ray.get(mailbox.is_over.remote()):
            time.sleep(_POLL_SECONDS)
        stop.set()

    if world.is_main:
        threading.Thread(target=watch, daemon=True).start()
    folder, settings = config["run"].open(), RunSettings.parse(config["settings"])
    error = relay.work(folder, settings, world, stop, mailbox.put.remote)
    ray.get(mailbox.is_over.remote())  # it has all that was sent before
    if error and not isinstance(error, Interrupted):
        raise RuntimeError(gist(error))  # or the others would wait for this one


def _survey(wanted: tuple[Any, ...], budget: int | None, workers: int) -> dict[str, Any]:
    try:
        return asdict(machines.this_machine(choose_compute(*wanted), budget, workers))
    except TunesmithError as error:
        return {"failure": relay.describe(error)}


def _reserving(resources: dict[str, float]) -> dict[str, Any]:
    others = dict(resources)
    return {
        "num_cpus": others.pop("CPU", 0),
        "num_gpus": others.pop("GPU", 0),
        "resources": others,
        "max_calls": 1,  # its process then ends, and lets go of the device
    }


def _in_background(trainer: Any) -> "Future[object]":
    """Fit in a thread. In the main one, Ray would take Ctrl-C and stop without saving."""
    outcome: Future[object] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return outcome

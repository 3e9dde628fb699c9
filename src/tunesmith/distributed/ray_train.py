"""`--ray`: Ray Train places the workers, and starts them again when one or its node dies."""

import json
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from tunesmith.backends import BACKENDS, machines
from tunesmith.backends.machines import Machine
from tunesmith.backends.world import TIMEOUT, World
from tunesmith.config import RunSettings, Settings
from tunesmith.distributed import hosts, ray_cluster, ray_files, relay
from tunesmith.distributed.launcher import WorkersLauncher
from tunesmith.errors import Interrupted, TrainingError, gist
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import compute_for, named_hardware
from tunesmith.training import signals

log = logging.getLogger(__name__)

_POLL_SECONDS, _SLOW_SECONDS = 0.2, 30


@contextmanager
def open_launcher(asked: Settings) -> Iterator["RayLauncher"]:
    """Connect to the cluster, and check that it has room for the workers."""
    parallel = asked.parallel
    with ray_cluster.with_room(str(parallel.ray), parallel.device, parallel.devices or 1) as each:
        yield RayLauncher(each)


class RayLauncher(WorkersLauncher):
    """Trains in Ray Train's workers."""

    def __init__(self, each: ray_cluster.WorkerResources) -> None:
        self._each = each
        self._machine: Machine | None = None
        self.remote_machine = self._survey

    def _survey(self, asked: Settings, stored: torch.dtype | None) -> Machine:
        """What a task with a worker's resources finds, since the head need not have a GPU."""
        each, parallel = self._each, asked.parallel
        if chips := int(each.resources.get("TPU", 0)):  # a pod's host cannot start its chips alone
            pod = asked.replace(devices=chips * (parallel.devices or 1))
            return named_hardware("tpu-v5e", pod, stored)

        def measure() -> Machine:
            compute = compute_for(asked, each.device, stored)
            return machines.this_machine(compute, asked.placement.memory_bytes, each.on_a_node)

        if self._machine is None:
            pending = ray.remote(
                num_cpus=each.resources.get("CPU", 0),
                num_gpus=each.resources.get("GPU", 0),
                max_calls=1,  # its process then ends, and lets go of the device
            )(measure).remote()
            if not ray.wait([pending], timeout=_SLOW_SECONDS)[0]:
                log.info(f"Waiting for the cluster to have {each.resources} free.")
            self._machine = ray_cluster.result_of(pending)
        return self._machine

    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        mailbox = ray_cluster.beside_the_driver(_Mailbox).remote()
        stop = threading.Event()
        with (
            tempfile.TemporaryDirectory() as scratch,
            ray_files.serving(folder) as run,
            signals.deferred(stop),
            relay.Listener() as listener,
        ):
            config = {"run": run, "settings": settings.flat(), "mailbox": mailbox}
            fitting = _in_background(self._trainer(config, settings, scratch))
            try:
                is_last = False
                while not is_last:
                    time.sleep(_POLL_SECONDS)
                    is_waiting = stop.is_set() and not ray.get(mailbox.has_begun.remote())
                    is_last = fitting.done() or is_waiting
                    for line in ray.get(mailbox.exchange.remote(stop.is_set())):
                        listener.hear(line)
            finally:
                ray.kill(mailbox)
        listener.raise_our_error()
        if stop.is_set() and not folder.fetch().read_summary():
            raise Interrupted(f"Stopped.\nGo on with: {folder.resume_command}")
        if error := fitting.exception():
            cause = listener.failures[-1] if listener.failures else gist(error)
            raise TrainingError(
                f"Ray has given up after {ray_cluster.MOST_RESTARTS} restarts. {cause}",
                "Ray's logs say more. Go on from the last checkpoint with "
                f"`{folder.resume_command}`.",
            )

    def _trainer(self, config: dict[str, Any], settings: RunSettings, scratch: str) -> Any:
        workers, resources = settings.parallel.devices, self._each.resources
        # Unless the weights are divided, those workers that are left can go on alone.
        is_elastic = workers > 1 and not settings.memory.shard and "TPU" not in resources
        process_group = BACKENDS[settings.parallel.device].process_group
        return TorchTrainer(
            _work,
            train_loop_config=config,
            torch_config=_TorchConfig(process_group, timeout_s=int(TIMEOUT.total_seconds())),
            scaling_config=ScalingConfig(
                num_workers=(1, workers) if is_elastic else workers,
                use_gpu="GPU" in resources,
                resources_per_worker=resources,
            ),
            # Checkpoints are ours. Ray keeps only its own notes here.
            run_config=RunConfig(
                "tunesmith", scratch, failure_config=FailureConfig(ray_cluster.MOST_RESTARTS)
            ),
        )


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
        is_our_error = bool(json.loads(line).get("failure", [""])[0])
        self._is_over |= is_our_error  # no restart would mend it

    def exchange(self, stop: bool) -> list[str]:
        self._is_over |= stop
        lines, self._lines = self._lines, []
        return lines

    def has_begun(self) -> bool:
        return self._starts > 0

    def is_over(self) -> bool:
        return self._is_over


def _work(config: dict[str, Any]) -> None:
    """The program of one worker."""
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
    ray.get(mailbox.is_over.remote())  # once this is answered, it has all that was sent before
    if error and not isinstance(error, Interrupted):
        raise RuntimeError(gist(error))  # or the others would wait for this one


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

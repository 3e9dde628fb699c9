"""The path that every run takes, whether it is new or resumed. Start reading here."""

import gc
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

import torch

from tunesmith import distributed
from tunesmith.config import Settings
from tunesmith.config.settings import Callables
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.sources.streams import Stream
from tunesmith.distributed import torchrun
from tunesmith.distributed.launcher import InProcessLauncher, WorkersLauncher
from tunesmith.distributed.local import LocalLauncher
from tunesmith.errors import ConfigError
from tunesmith.evaluation import metrics
from tunesmith.evaluation.harness import load_tasks
from tunesmith.evaluation.metrics import Metric
from tunesmith.evaluation.rewards import Rewards
from tunesmith.objectives.choice import with_source_hash
from tunesmith.reports import run_page, trackers
from tunesmith.reports.announcement import announce
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.run_log import RunLog
from tunesmith.runs.summary import Summary
from tunesmith.setup.run_spec import RemoteMachine, RunSpec
from tunesmith.training import callbacks, teacher
from tunesmith.training.streaming import feeding


class PendingRun(Protocol):
    """The steps in which a `NewRun` and a `ResumedRun` differ."""

    folder: RunFolder
    settings: Settings
    stream: Stream | None  # the data, if it is tokenised as training goes
    permissions: int  # the most that the run's files may have, once it is resolved

    def locked(self) -> AbstractContextManager[None]:
        """Keep other processes out of the folder."""

    def resolve(self, remote: RemoteMachine | None, own_metric: Metric | None) -> RunSpec:
        """Work out the run, or refuse it. A run that is in the folder stays as it is."""

    def commit(self, spec: RunSpec) -> None:
        """Make the folder ready for training."""


@contextmanager
def _unmapping_files() -> Iterator[None]:
    """Windows cannot move a run's folder while garbage still has its tokens mapped."""
    yield
    if sys.platform == "win32":
        gc.collect()


@_unmapping_files()
@torch.inference_mode(False)  # the caller may have turned autograd off
def launch(run: PendingRun, callables: Callables, messages: RunLog) -> Summary:
    """Resolve a run, train it to the end, and give its verdict."""
    folder, settings = run.folder, run.settings
    trackers.require(settings)
    with run.locked(), _open_launcher(settings) as launcher:
        # Whatever could refuse the run comes first, so that a refusal changes nothing.
        tasks = load_tasks(settings.evaluation)
        own_metric = metrics.users_own(callables.metric or settings.evaluation.metric)
        spec = replace(run.resolve(launcher.remote_machine, own_metric), callables=callables)
        spec = with_source_hash(spec, folder.config)
        _check_user_code(spec)
        announce(spec)
        logits = teacher.score(spec, folder.teacher if spec.has_begun else None)
        launcher.load(folder, spec, tasks)

        with folder.protected(run.permissions):
            run.commit(spec)
            messages.write_to(folder.log)
            folder.write_pinned(spec.pinned)
            teacher.store_in(folder.teacher, logits, spec)
            with folder.resumable(), trackers.reporting(folder, spec.settings):
                with run_page.kept_up(folder, spec), feeding(folder, spec, run.stream):
                    launcher.launch(folder, spec)
                return run_page.conclude(folder, folder.require_summary(), own_metric)


def _open_launcher(asked: Settings) -> AbstractContextManager[InProcessLauncher | WorkersLauncher]:
    """The launcher for these settings. A Ray cluster stays connected for the whole block."""
    address, devices = asked.parallel.ray, asked.parallel.devices or 1
    if sys.platform == "win32" and devices > 1 and address in (None, "none", "local"):
        raise ConfigError(
            f"Windows trains on one device, not on {devices}: it has no NCCL, and no way to "
            "ask a worker process to save and stop.",
            "Use --devices 1, or run tunesmith in WSL 2.",
        )
    if distributed.workers():
        return nullcontext(torchrun.TorchrunLauncher())
    if distributed.uses_ray(address):
        from tunesmith.distributed import ray_train

        return ray_train.open_launcher(asked)
    return nullcontext(LocalLauncher() if devices > 1 else InProcessLauncher())


def _check_user_code(spec: RunSpec) -> None:
    """Raise if the user's objective, a callback or a reward cannot be used on this run."""
    objective, parallel, callables = spec.settings.objective, spec.settings.parallel, spec.callables
    own_objective = callables.objective if spec.settings.traits.is_custom else None
    for option, given in (
        ("objective", own_objective),
        ("reward", callables.rewards),
        ("callbacks", callables.callbacks),
    ):
        if given and (parallel.devices > 1 or parallel.ray):
            kind = "CLASS" if option == "objective" else "FUNCTION"
            raise ConfigError(
                f"A Python object in `{option}` cannot reach other workers.",
                f"Put its code in a file, and name it as {option}='FILE.py:{kind}'.",
            )
    callbacks.functions_of(spec)
    if objective.reward:
        rewards = Rewards(objective.reward, callables.rewards, spec.chat, objective.reward_timeout)
        for store in spec.data.stores:
            rewards.check(Subset.whole(store))
        if objective.check_reward and not spec.has_begun:
            rewards.check_direction(Subset.whole(spec.data.train), spec.batches.steps)

"""Sending a run to wandb, MLflow and trackio, with their own usage reports off by default.

Each tracker has a thread that follows `metrics.jsonl`, so that none can hold training up.
"""

import json
import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tunesmith import storage
from tunesmith.config import RunSettings, Settings
from tunesmith.errors import ConfigError, gist
from tunesmith.runs import metrics
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import TRACKERS
from tunesmith.runs.metrics import Figures
from tunesmith.runs.summary import Summary

log = logging.getLogger(__name__)

FORMAT = 1
POLL_SECONDS, PATIENCE_SECONDS = 2, 60
_PROJECT = "tunesmith"
_PRIVATE = {"system", "teacher_extra_body"}  # settings that may quote the data, or hold a key


# A client is one run's record in a tracker. It goes on with `record`, or else opens a new one.
class _Wandb:
    def __init__(self, name: str, config: dict[str, Any], record: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = import_module("wandb")
        self.record = record or uuid.uuid4().hex[:8]
        is_online = wandb.setup().settings.mode in ("online", "shared")
        if is_online and not wandb.login(prompt=False):
            raise RuntimeError("it has no API key. Run `wandb login`, or set WANDB_MODE=offline")
        self._run = wandb.init(
            project=config.get("project") or os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=os.environ.get("WANDB_NAME") or name,
            id=self.record,
            resume="allow" if is_online else None,
            reinit="create_new",  # which leaves alone a run that the caller has open
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(config, allow_val_change=True)

    def log(self, step: int, figures: Figures) -> None:
        self._run.log(figures, step=step, commit=True)

    def finish(self, summary: Summary | None) -> None:
        if summary:
            self._run.summary.update(_figures(summary) | _texts(summary))
        self._run.finish(exit_code=0 if summary else 1)


class _Mlflow:
    def __init__(self, name: str, config: dict[str, Any], record: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._entities = import_module("mlflow.entities")
        self._client = client = import_module("mlflow").MlflowClient()
        if record:
            self.record = record
            client.update_run(record, "RUNNING")
            return
        project = config.get("project") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        found = client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else client.create_experiment(project)
        self.record = client.create_run(experiment, run_name=name).info.run_id
        params = [self._entities.Param(key, str(value)[:6000]) for key, value in config.items()]
        client.log_batch(self.record, params=params)

    def log(self, step: int, figures: Figures) -> None:
        now, metric = int(1000 * time.time()), self._entities.Metric
        named = {re.sub(r"[^\w./ -]", "_", name): value for name, value in figures.items()}
        self._client.log_batch(self.record, [metric(k, v, now, step) for k, v in named.items()])

    def finish(self, summary: Summary | None) -> None:
        if summary:
            self.log(summary.steps, _figures(summary))
            for name, text in _texts(summary).items():
                self._client.set_tag(self.record, name, text[:5000])
        self._client.set_terminated(self.record, "FINISHED" if summary else "KILLED")


class _Trackio:
    def __init__(self, name: str, config: dict[str, Any], record: str | None) -> None:
        self.record = record or f"{name}-{uuid.uuid4().hex[:8]}"
        project, init = config.get("project") or _PROJECT, import_module("trackio").init
        self._run = init(project, self.record, config=config, resume="allow", embed=False)

    def log(self, step: int, figures: Figures) -> None:
        self._run.log(figures, step=step)

    def finish(self, summary: Summary | None) -> None:
        if summary:
            self._run.log(_figures(summary) | _texts(summary), step=summary.steps)
        self._run.finish()


_Client = _Wandb | _Mlflow | _Trackio
CLIENTS: dict[str, type[_Client]] = {"wandb": _Wandb, "mlflow": _Mlflow, "trackio": _Trackio}


def require(asked: Settings) -> None:
    """Raise unless each tracker's library is installed."""
    for name in asked.run.report_to or ():
        if not find_spec(name):
            remedy = f"Install it with: pip install {name}"
            raise ConfigError(f"--report-to {name} needs {name}, which is not installed.", remedy)


@contextmanager
def reporting(folder: RunFolder, settings: RunSettings) -> Iterator[None]:
    """Send the steps that are taken in the block, and then the verdict if the run has one."""
    ended = threading.Event()
    senders = [_Sender(name, folder, settings, ended) for name in settings.run.report_to or ()]
    for sender in senders:
        sender.start()
    try:
        yield
    finally:
        ended.set()
        deadline = time.monotonic() + PATIENCE_SECONDS
        for sender in senders:
            sender.join(max(0, deadline - time.monotonic()))
            if sender.is_alive():
                log.warning(f"{sender.name} does not answer, and may lack the end of the run.")


class _Sender(threading.Thread):
    """Sends one tracker all that it lacks. The run folder notes its record and its last step."""

    def __init__(
        self, name: str, folder: RunFolder, settings: RunSettings, ended: threading.Event
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._folder, self._ended = folder, ended
        self._config = settings.flat(exclude=_PRIVATE, exclude_none=True)
        self._note: dict[str, Any] = {"format": FORMAT, "record": None, "step": -1}
        self._file = f"{TRACKERS}/{name}.json"
        with suppress(OSError, ValueError):
            self._note |= json.loads((folder.path / self._file).read_bytes())

    def run(self) -> None:
        client, tail = None, metrics.Tail()
        pause, has_warned = POLL_SECONDS, False
        while True:
            is_last, run = self._ended.is_set(), self._folder.last_seen
            try:
                if client is None:
                    client = CLIENTS[self.name](run.name, self._config, self._note["record"])
                    self._save(record=client.record)
                self._send(client, tail)
                if is_last:
                    client.finish(RunFolder(run).read_summary())
                pause = POLL_SECONDS
            except Exception as error:
                if is_last or not has_warned:
                    then = "lacks some of the run" if is_last else "will be tried again"
                    log.warning(f"{self.name} has failed, and {then}: {gist(error)}.")
                tail, has_warned, pause = metrics.Tail(), True, min(2 * pause, 600)
            if is_last:
                return
            self._ended.wait(pause)

    def _send(self, client: _Client, tail: metrics.Tail) -> None:
        """Send the new steps. Those that a resumed run repeats are not sent twice."""
        sent = step = self._note["step"]
        run = self._folder.last_seen
        try:
            rows = list(tail.new_rows(run))  # first, since step 0's is written before any of these
            for row in metrics.before(run) + rows:
                if (row["step"] or 0) > step:
                    values = {metrics.tag(k): v for k, v in row.items() if v is not None}
                    client.log(int(values.pop("train/step")), values)
                    step = int(row["step"] or 0)
        finally:
            if step > sent:
                self._save(step=step)

    def _save(self, **changes: int | str) -> None:
        self._note |= changes
        with suppress(OSError):
            (self._folder.last_seen / TRACKERS).mkdir(exist_ok=True)
            storage.write_json(self._folder.last_seen / self._file, self._note)


def _figures(summary: Summary) -> Figures:
    numbers = {name: x for name, x in asdict(summary).items() if type(x) in (int, float)}
    numbers |= {f"{name}_before": value for name, value in summary.metrics_before.items()}
    numbers |= {f"{name}_after": value for name, value in summary.metrics.items()}
    return {f"result/{name}": float(value) for name, value in numbers.items()}


def _texts(summary: Summary) -> dict[str, str]:
    if not (verdict := summary.verdict):
        return {}
    return {"verdict": verdict.status, "reasons": " ".join(verdict.reasons), "next": verdict.next}

"""Sending a run to its trackers. Each follows `metrics.jsonl` in a thread, so none holds it up."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from tunesmith import storage
from tunesmith.config import RunSettings, Settings
from tunesmith.errors import ConfigError, gist
from tunesmith.reports.tracker_clients import CLIENTS, Client, Figures, Opening
from tunesmith.runs import metrics
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.runs.layout import TRACKERS

log = logging.getLogger(__name__)

FORMAT = 1
POLL_SECONDS, PATIENCE_SECONDS = 2, 60
_PRIVATE = {"system", "teacher_extra_body"}  # settings that may quote the data, or hold a key


def require(asked: Settings) -> None:
    """Raise unless each tracker's library is installed."""
    for name in asked.run.report_to or ():
        if not find_spec(name):
            remedy = f"Install it with: pip install {name}"
            raise ConfigError(f"--report-to {name} needs {name}, which is not installed.", remedy)


@contextmanager
def reporting(folder: RunFolder, settings: RunSettings) -> Iterator[None]:
    """Send the steps of the block, and then the verdict if the run has one."""
    senders = [_Sender(name, folder, settings) for name in settings.run.report_to or ()]
    for sender in senders:
        sender.start()
    try:
        yield
    finally:
        for sender in senders:
            sender.ended.set()
        deadline = time.monotonic() + PATIENCE_SECONDS
        for sender in senders:
            sender.join(max(0, deadline - time.monotonic()))
            if sender.is_alive():
                log.warning(f"{sender.name} does not answer, and may lack the end of the run.")


class _Sender(threading.Thread):
    """Sends one tracker all that it lacks. The run folder notes its record and its last step."""

    def __init__(self, name: str, folder: RunFolder, settings: RunSettings) -> None:
        super().__init__(name=name, daemon=True)
        self._folder, self._settings, self.ended = folder, settings, threading.Event()
        self._note: dict[str, Any] = {"format": FORMAT, "record": None, "step": -1}
        self._file = f"{TRACKERS}/{name}.json"
        with suppress(OSError, ValueError):
            self._note |= json.loads((folder.path / self._file).read_bytes())

    def run(self) -> None:
        client, tail, has_warned = None, metrics.Tail(), False
        pause = POLL_SECONDS
        while True:
            is_last = self.ended.is_set()
            try:
                client = client or self._open()
                self._send(client, tail)
                if is_last:
                    summary = RunFolder(self._folder.last_seen).read_summary()
                    client.finish(_outcome(summary) if summary else None)
                pause = POLL_SECONDS
            except Exception as error:
                if is_last or not has_warned:
                    then = "lacks some of the run" if is_last else "will be tried again"
                    log.warning(f"{self.name} has failed, and {then}: {gist(error)}.")
                tail, has_warned, pause = metrics.Tail(), True, min(2 * pause, 600)
            if is_last:
                return
            self.ended.wait(pause)

    def _open(self) -> Client:
        settings, name = self._settings, self._folder.last_seen.name
        config = settings.flat(exclude_none=True, exclude=_PRIVATE)
        opening = Opening(
            settings.run.project, name, uuid.uuid4().hex[:8], self._note["record"], config
        )
        client = CLIENTS[self.name](opening)
        self._save(record=client.record)
        return client

    def _send(self, client: Client, tail: metrics.Tail) -> None:
        """A resumed run repeats the steps after its checkpoint, which are not sent twice."""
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


def _outcome(summary: Summary) -> tuple[Figures, dict[str, str]]:
    """A finished run's figures, and its verdict's texts."""
    figures = {
        f"result/{name}": float(value)
        for name in Summary.__dataclass_fields__
        if type(value := getattr(summary, name)) in (int, float)
    }
    figures |= {f"result/{name}_before": v for name, v in summary.metrics_before.items()}
    figures |= {f"result/{name}_after": v for name, v in summary.metrics.items()}
    if not (verdict := summary.verdict):
        return figures, {}
    reasons = " ".join(verdict.reasons)
    return figures, {"verdict": verdict.status, "reasons": reasons, "next": verdict.next}

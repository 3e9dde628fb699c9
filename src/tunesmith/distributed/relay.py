"""What workers tell the process that started them, as JSON: rank 0's log, and any failure."""

import json
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tunesmith import errors, progress
from tunesmith.backends.world import World
from tunesmith.config import RunSettings
from tunesmith.distributed.launcher import run_worker
from tunesmith.errors import Interrupted, TunesmithError
from tunesmith.runs.folder import RunFolder

log = logging.getLogger(__name__)

Send = Callable[[str], object]


def work(
    folder: RunFolder, settings: RunSettings, world: World, stop: threading.Event, send: Send
) -> BaseException | None:
    """Run one worker, with its log and errors sent on. Returns what cut it short, if anything."""
    try:
        with forwarding(send if world.is_main else lambda _: None):
            run_worker(folder, settings, world, stop)
        world.wait()  # or one that leaves would take from rank 0 what it is still sending
    except BaseException as error:
        if world.is_main or not isinstance(error, Interrupted):
            send(json.dumps({"failure": describe(error)}))
        if isinstance(error, Interrupted):
            world.wait()
        return error
    return None


def describe(error: BaseException) -> list[str]:
    """An error as JSON: the name and arguments of one of ours, or else its traceback."""
    if isinstance(error, TunesmithError | Interrupted):
        return [type(error).__name__, *error.args]
    return ["", "".join(traceback.format_exception(error))]


def revive(kind: str, *texts: str) -> BaseException:
    """The error that `describe` stood for."""
    if not kind:
        return RuntimeError(f"A worker has failed:\n{texts[0]}")
    error: BaseException = getattr(errors, kind)(*texts)
    return error


@dataclass(slots=True)
class Listener:
    """Repeats the workers' log and progress in this process, and collects their failures."""

    failures: list[BaseException] = field(default_factory=list)
    _tasks: dict[int, progress.Task] = field(default_factory=dict)

    @property
    def verdict(self) -> BaseException | None:
        """A failure that trying again would not mend. Any other may only follow from it."""
        return next((e for e in self.failures if not isinstance(e, RuntimeError)), None)

    def hear(self, line: str | bytes) -> None:
        message: dict[str, Any] = json.loads(line)
        if "failure" in message:
            self.failures.append(revive(*message["failure"]))
        elif "task" in message:
            self._show(**message)
        else:
            log.log(message["level"], "%s", message["text"])

    def end_tasks(self) -> None:
        for key, task in list(self._tasks.items()):
            self._show(key, task.name, task.total, task.done, "", finished=True)

    def _show(
        self, task: int, name: str, total: int | None, done: int, detail: str, finished: bool
    ) -> None:
        shown = self._tasks.setdefault(task, progress.Task(name, total, done))
        shown.total, shown.finished = total, finished
        shown.advance(done - shown.done, detail)
        if finished:
            del self._tasks[task]


class _Forwarder(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(task := record.msg, progress.Task):
            names = ("name", "total", "done", "detail", "finished")
            self._send(json.dumps({"task": id(task)} | {n: getattr(task, n) for n in names}))
        else:
            self._send(json.dumps({"level": record.levelno, "text": record.getMessage()}))


@contextmanager
def forwarding(send: Send) -> Iterator[None]:
    """Send tunesmith's log to `send`, in place of its usual handlers."""
    logger = logging.getLogger("tunesmith")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_Forwarder(send)], False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)

"""What workers tell the process that started them, as lines of JSON: rank 0's log, and failures."""

import json
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from tunesmith import errors, progress
from tunesmith.backends.world import World
from tunesmith.config import RunSettings
from tunesmith.distributed.launcher import run_worker
from tunesmith.errors import Interrupted, TunesmithError
from tunesmith.runs.folder import RunFolder
from tunesmith.training.oom import WorkerOOMError

log = logging.getLogger(__name__)

Send = Callable[[str], object]

_PROGRESS_FIELDS = ("name", "total", "done", "detail", "finished")
_KINDS = vars(errors) | {WorkerOOMError.__name__: WorkerOOMError}


def work(
    folder: RunFolder, settings: RunSettings, world: World, stop: threading.Event, send: Send
) -> BaseException | None:
    """Run one worker, with its log and errors sent on. Returns what cut it short, if anything."""
    try:
        with forwarding(send if world.is_main else lambda _: None):
            run_worker(folder, settings, world, stop)
        world.barrier()  # or one that leaves would take from rank 0 what it is still sending
    except BaseException as error:
        if world.is_main or not isinstance(error, Interrupted):
            send(json.dumps({"failure": describe(error)}))
        if isinstance(error, Interrupted):
            world.barrier()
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
    error: BaseException = _KINDS[kind](*texts)
    return error


class Listener:
    """Repeats the workers' log and progress in this process, and collects their failures."""

    def __init__(self) -> None:
        self.failures: list[BaseException] = []
        self.results: list[object] = []  # of a pool's tasks
        self._tasks: dict[int, progress.ProgressTask] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks.values():  # a killed worker leaves its progress bars open
            task.finish()

    def hear(self, line: str | bytes) -> None:
        match json.loads(line):
            case {"failure": failure}:
                self.failures.append(revive(*failure))
            case {"result": result}:
                self.results.append(result)
            case {"level": level, "text": text}:
                log.log(level, "%s", text)
            case {"task": key, "state": state}:
                new = progress.ProgressTask(state["name"], state["total"], state["done"])
                task = self._tasks.setdefault(key, new)
                task.total, task.finished = state["total"], state["finished"]
                task.advance(state["done"] - task.done, state["detail"])
                if task.finished:
                    del self._tasks[key]

    def raise_our_error(self) -> None:
        """Raise a worker's TunesmithError or Interrupted. Other failures only follow from it."""
        for failure in self.failures:
            if not isinstance(failure, RuntimeError):
                raise failure


class _Forwarder(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(task := record.msg, progress.ProgressTask):
            state = {name: getattr(task, name) for name in _PROGRESS_FIELDS}
            self._send(json.dumps({"task": id(task), "state": state}))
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

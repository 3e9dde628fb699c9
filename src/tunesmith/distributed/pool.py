"""Workers that need nothing of each other, as those of `predict`: each takes the next task.

A program is a generator function from a task to its results, named as `module:function`. Both
travel as JSON. A worker's process lasts from task to task, so the program can keep a model loaded.
"""

import json
import pkgutil
import queue
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from tunesmith import distributed
from tunesmith.backends.devices import choose_backend
from tunesmith.config import PredictOptions
from tunesmith.distributed import local, relay
from tunesmith.errors import ConfigError, RunError

Worker = Callable[[str], Iterator[str]]  # from a task to the lines of `lines_of`


@contextmanager
def started(program: str, asked: PredictOptions) -> Iterator[list[Worker]]:
    """A worker for each device, on this machine or on Ray, for as long as the block lasts."""
    size = asked.devices or 1
    if distributed.uses_ray(asked.ray):
        from tunesmith.distributed import ray_cluster

        with (
            ray_cluster.with_room(str(asked.ray), asked.device, size) as each,
            ExitStack() as stack,
        ):
            work = partial(lines_of, program)
            yield [stack.enter_context(ray_cluster.worker(work, each)) for _ in range(size)]
        return
    if size > (present := choose_backend(asked.device).count()):
        raise ConfigError(
            f"There are {size} workers for {present} device on this machine.",
            f"Use --devices {present}, or name a cluster with --ray.",
        )
    with ExitStack() as stack:
        processes = [local.start(stack, _work, rank, size, program) for rank in range(size)]
        yield [partial(_ask, process) for process in processes]


def spread(workers: list[Worker], tasks: Iterable[object]) -> Iterator[list[Any]]:
    """Give each task to a worker that is free, and yield the results as they arrive."""
    heard: queue.SimpleQueue[str | Worker | Exception] = queue.SimpleQueue()

    def attend(worker: Worker, task: str) -> None:
        try:
            for line in worker(task):
                heard.put(line)
            heard.put(worker)
        except Exception as error:
            heard.put(error)

    left, free, listener = iter(tasks), list(workers), relay.Listener()
    while True:
        while free and (task := next(left, None)):
            arguments = (free.pop(), json.dumps(task))
            threading.Thread(target=attend, args=arguments, daemon=True).start()
        if len(free) == len(workers):
            return
        for news in [heard.get() for _ in range(max(1, heard.qsize()))]:
            if isinstance(news, str):
                listener.hear(news)
            elif isinstance(news, Exception):
                listener.failures.append(news)
            else:
                free.append(news)
        results, listener.results = listener.results, []
        yield results
        if listener.failures:
            raise listener.failures[0]


def lines_of(program: str, task: str) -> Iterator[str]:
    """Run a task here. Yields its results, its log and any failure, for a `relay.Listener`."""
    lines: list[str] = []
    try:
        with relay.forwarding(lines.append):
            for result in pkgutil.resolve_name(program)(json.loads(task)):
                yield from (*lines, json.dumps({"result": result}))
                lines.clear()
    except Exception as error:
        lines.append(json.dumps({"failure": relay.describe(error)}))
    yield from lines


def _ask(process: subprocess.Popen[bytes], task: str) -> Iterator[str]:
    assert process.stdin
    assert process.stdout
    # Through a buffer of its own, so that nothing is left to flush if the worker has died.
    with suppress(OSError), open(process.stdin.fileno(), "w", closefd=False) as pipe:
        print(task, file=pipe)
    while (line := process.stdout.readline()) not in (b"\n", b"\r\n"):
        if not line.endswith(b"\n"):
            raise RunError(
                "A worker has ended early, as when the system runs out of memory.",
                "Run the command again, perhaps with a lower --memory or fewer --devices.",
            )
        yield line.decode()


def _work(program: str) -> None:
    """The program of a local worker. An empty line ends a task's lines."""
    tasks: queue.SimpleQueue[str] = queue.SimpleQueue()
    send = local.connect(tasks.put)
    while True:
        for line in lines_of(program, tasks.get()):
            send(line)
        send("")

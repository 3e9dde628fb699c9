"""Running a function over a stream of jobs on every core, in order and in bounded memory.

loky's processes are started afresh and never import the user's script, so they are safe beside
torch's threads, and a script needs no `if __name__ == "__main__"`.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from typing import Any, TypeVar

Job = TypeVar("Job")
Done = TypeVar("Done")

JOBS_FOR_A_WORKER = 12  # fewer do not repay its start
_AHEAD = 3  # jobs in flight for each worker
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

_function: Callable[[Any], Any]  # in a worker


def in_order(function: Callable[[Job], Done], jobs: Iterator[Job]) -> Generator[Done]:
    """Map `function` over `jobs` in worker processes, or in this one if the jobs are few."""
    import loky

    first = deque(islice(jobs, JOBS_FOR_A_WORKER * loky.cpu_count()))
    count = len(first) // JOBS_FOR_A_WORKER
    jobs = chain((first.popleft() for _ in range(len(first))), jobs)
    if count < 2:
        yield from map(function, jobs)
        return
    pool = loky.ProcessPoolExecutor(
        count, initializer=_start, initargs=(function, os.getpid()), env=_ONE_THREAD
    )
    try:
        pending: deque[Future[Done]] = deque()
        for job in jobs:
            pending.append(pool.submit(_run, job))
            if len(pending) >= _AHEAD * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown()


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    threading.Thread(target=_outlive_no_parent, args=(parent,), daemon=True).start()


def _run(job: object) -> Any:
    return _function(job)


def _outlive_no_parent(parent: int) -> None:
    import psutil

    while psutil.pid_exists(parent):
        time.sleep(1)
    os._exit(1)


def in_order_on_ray(function: Callable[[Job], Done], jobs: Iterator[Job]) -> Generator[Done]:
    """Map `function` over `jobs` as Ray tasks. They reserve no CPU, for training may hold all."""
    import ray

    task, shared = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_call), ray.put(function)
    pending: deque[Any] = deque()
    for job in jobs:
        pending.append(task.remote(shared, job))
        if len(pending) >= len(ray.nodes()) + 1:
            yield ray.get(pending.popleft())
    yield from ray.get(list(pending))


def _call(function: Callable[[Job], Done], job: Job) -> Done:
    return function(job)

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
from itertools import chain, islice
from typing import Any, TypeVar

import loky
import psutil

Job = TypeVar("Job")
Done = TypeVar("Done")

_JOBS_FOR_A_WORKER = 12  # fewer do not repay its start
_AHEAD = 3  # jobs in flight for each worker
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

_function: Callable[[Any], Any]  # in a worker


def in_order(function: Callable[[Job], Done], jobs: Iterator[Job]) -> Generator[Done]:
    """Map `function` over `jobs` in worker processes, or in this one if the jobs are few."""
    first = deque(islice(jobs, _JOBS_FOR_A_WORKER * loky.cpu_count()))
    count = len(first) // _JOBS_FOR_A_WORKER
    jobs = chain((first.popleft() for _ in range(len(first))), jobs)
    if count < 2:
        yield from map(function, jobs)
        return
    with loky.ProcessPoolExecutor(
        count, initializer=_start, initargs=(function, os.getpid()), env=_ONE_THREAD
    ) as pool:
        for future in _ahead((pool.submit(_run, job) for job in jobs), _AHEAD * count):
            yield future.result()


def in_order_on_ray(function: Callable[[Job], Done], jobs: Iterator[Job]) -> Generator[Done]:
    """Map `function` over `jobs` as Ray tasks. They reserve no CPU, for training may hold all."""
    import ray

    task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(lambda call, job: call(job))
    shared = ray.put(function)
    yield from map(ray.get, _ahead((task.remote(shared, j) for j in jobs), len(ray.nodes()) + 1))


def _ahead(submitted: Iterator[Any], count: int) -> Iterator[Any]:
    """Yield the same items, with `count` of them drawn before the first is yielded."""
    pending = deque(islice(submitted, count))
    while pending:
        yield pending.popleft()
        pending.extend(islice(submitted, 1))


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _run(job: object) -> Any:
    return _function(job)


def _exit_with(parent: int) -> None:
    while psutil.pid_exists(parent):
        time.sleep(1)
    os._exit(1)

"""Continuous batching: one thread writes every reply, and new ones join between two tokens."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from tunesmith.errors import gist
from tunesmith.inference import generate, waves
from tunesmith.inference.generate import ReplyStream
from tunesmith.inference.waves import Row, Wave
from tunesmith.models.forward.packed import PackedForward
from tunesmith.server.models import Served, SharedBase

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.02  # for an idle server to wait, so that a burst is prefilled together
_TURN_STEPS = 4  # that an adapter keeps the base for, since a switch costs about a step


class QueueFullError(Exception):
    """More replies wait than may."""


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """One reply to write. `on_end` is called once, with the reason if it has failed."""

    model: Served
    text: ReplyStream
    on_end: Callable[[str | None], object]


class Scheduler:
    """Takes jobs from any thread, and writes them in the one that calls `run`."""

    def __init__(self, bases: Sequence[SharedBase], max_batch: int, max_queue: int) -> None:
        self._batches = [_Batch(base, max_batch) for base in bases]
        self._batch_of = {m: batch for batch in self._batches for m in batch.base.models}
        self._max_queue, self._is_stopping = max_queue, False
        self._changed = threading.Condition()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all of the jobs, or raise QueueFullError."""
        with self._changed:
            waiting = [job for batch in self._batches for job in list(batch.waiting)]
            if sum(not job.text.is_abandoned for job in waiting) + len(jobs) > self._max_queue:
                raise QueueFullError
            for job in jobs:
                self._batch_of[job.model].waiting.append(job)
            self._changed.notify()

    def stop(self) -> None:
        """Have `run` end its jobs and return."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self) -> None:
        """Write replies until `stop`."""
        while not self._is_stopping:
            with self._changed:
                if was_idle := not any(self._batches):
                    self._changed.wait_for(lambda: self._is_stopping or any(self._batches))
            if was_idle:
                time.sleep(_GATHER_SECONDS)
            for batch in self._batches:
                batch.take_turn()
        for batch in self._batches:
            batch.end_all("The server is stopping.")


class _Batch:
    """The jobs of one base: those that wait, and the waves that are being written."""

    def __init__(self, base: SharedBase, most: int) -> None:
        self.base, self._most = base, most
        self.waiting: deque[Job] = deque()
        self._jobs: dict[ReplyStream, Job] = {}  # that have begun
        self._waves: dict[Wave, tuple[Served, int]] = {}  # with the tokens that each has reserved

    def __bool__(self) -> bool:
        return bool(self.waiting or self._jobs)

    def take_turn(self) -> None:
        """Begin the jobs that fit, and write a few tokens of all that have begun."""
        for model, rows in self._admitted().items():
            with self._failing(rows):
                self._begin(model, rows)
        models = dict.fromkeys(model for model, _ in self._waves.values())
        for model in models:
            for _ in range(_TURN_STEPS if len(models) > 1 else 1):
                if own := [w for w, (its, _) in self._waves.items() if its is model and w.rows]:
                    with self._failing([row for wave in own for row in wave.rows]):
                        self._end(waves.decode(cast(PackedForward, self.base.use(model)), own))
        self._waves = {wave: held for wave, held in self._waves.items() if wave.rows}

    def end_all(self, reason: str) -> None:
        """Fail every job."""
        for job in [*self._jobs.values(), *self.waiting]:
            job.on_end(reason)

    def _admitted(self) -> dict[Served, list[Row]]:
        """The oldest jobs that the KV cache has room for. No later one may pass one that waits."""
        room = self.base.room - sum(tokens for _, tokens in self._waves.values())
        taken: dict[Served, list[Row]] = {}
        while self.waiting and len(self._jobs) < (self._most if self.base.in_waves else 1):
            job = self.waiting[0]
            if not job.text.is_abandoned:
                more = taken | {job.model: [*taken.get(job.model, ()), Row(job.text)]}
                if self._jobs and sum(map(self._tokens_for, more.values())) > room:
                    break
                taken, self._jobs[job.text] = more, job
            self.waiting.popleft()
        return taken

    def _tokens_for(self, rows: list[Row]) -> int:
        longest = max(len(row.prompt) for row in rows) + max(row.new for row in rows)
        return len(rows) * (longest + self.base.state_tokens)

    def _begin(self, model: Served, rows: list[Row]) -> None:
        forward = self.base.use(model)
        if self.base.in_waves:
            forward = cast(PackedForward, forward)
            wave = Wave(forward, waves.in_order(rows))
            self._waves[wave] = (model, self._tokens_for(rows))
            self._end(wave.begin(forward, self.base.packer, lambda: None))
        else:
            forward.release()
            generate.write(forward.model, forward.compute, rows[0].text)
            self._end(rows)

    def _end(self, rows: list[Row], failure: str | None = None) -> None:
        for row in rows:
            if job := self._jobs.pop(row.text, None):
                job.on_end(failure)

    @contextmanager
    def _failing(self, rows: list[Row]) -> Iterator[None]:
        """An error in the block, such as an OOM, fails these rows and no others."""
        try:
            yield
        except Exception as error:
            log.warning(f"{len(rows)} replies have failed: {gist(error)}.")
            for wave in self._waves:
                wave.rows = [row for row in wave.rows if row not in rows]
            self._end(rows, f"The model has failed: {gist(error)}.")

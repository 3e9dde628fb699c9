"""A run folder at a URL: written on this machine's disk, and uploaded in the background."""

import logging
import re
import shutil
import threading
import uuid
from pathlib import Path

from filelock import FileLock

from tunesmith import storage
from tunesmith.errors import StorageError, gist
from tunesmith.remote import Remote
from tunesmith.runs import checkpoints
from tunesmith.runs.layout import CONFIG, LOCK, MARKER, OURS, RESULTS, SUMMARY, WINDOWS

log = logging.getLogger(__name__)

_CHECKPOINTS = "checkpoints"
_CHECKPOINT = re.compile(rf"{_CHECKPOINTS}/step-\d+")
_PRUNED = re.compile(rf"({_CHECKPOINT.pattern}|tensorboard)/")
_FIXED = ("tokens", "architecture")
_APPENDED = ("metrics.jsonl", "run.log", "tensorboard/")  # so a link to them would go on changing


class Mirror:
    def __init__(self, url: str) -> None:
        self.remote = Remote(url)
        self._home = storage.cache_folder() / "runs" / storage.digest(self.remote.url)
        self.path = self._home / "run"
        self._unsent = self._home / "unsent"  # while it is there, the local copy is the only one
        self._lock = threading.Lock()
        self._waiting: tuple[Path, int] | None = None
        self._uploader: threading.Thread | None = None
        self._failure: StorageError | None = None

    @property
    def has_unsent(self) -> bool:
        return self._unsent.exists()

    def fetch(self, exactly: bool) -> None:
        """All that a run needs to go on, or its result.

        A local copy that is further on stays, unless it is to be `exactly` as the leader's.
        """
        self._home.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home / "fetching"):
            sizes = self.remote.sizes()
            self.forget_if_gone(sizes)
            if CONFIG not in sizes:
                return
            whole = self._whole_checkpoints(sizes)
            newest = None if SUMMARY in sizes or not whole else whole[-1]
            is_the_same = self._is_the_same_run()
            if is_the_same and self._is_as_far(SUMMARY in sizes, newest, exactly):
                if not self.has_unsent:
                    self.remote.get(CONFIG, self.path / CONFIG)
                return
            wanted = [n for n in sizes if _is_needed(n, newest, SUMMARY in sizes)]
            with storage.staged(self.path) as folder:
                for name in wanted:
                    self.remote.get(name, folder / name)
                if is_the_same:
                    self._carry_over(folder)
            self._unsent.unlink(missing_ok=True)

    def forget_if_gone(self, sizes: dict[str, int]) -> None:
        """The user has deleted the run, and the local copy is only what was left of it."""
        if CONFIG not in sizes and (self.path / CONFIG).exists() and not self._unsent.exists():
            storage.remove(self.path)

    def clear(self, marker: str) -> None:
        names = self.remote.sizes()
        self.remote.delete(n for own in OURS for n in names if n.partition("/")[0] == own)
        self.remote.write(MARKER, marker.encode())
        self._unsent.touch()

    def send(self, keep: int) -> None:
        """The folder as it is now. It takes the place of one that is still waiting."""
        self._unsent.touch()
        snapshot = self._snapshot()
        with self._lock:
            if self._waiting:
                shutil.rmtree(self._waiting[0])
            self._waiting = (snapshot, keep)
            if not self._uploader:
                self._uploader = threading.Thread(target=self._upload_all, daemon=True)
                self._uploader.start()

    def wait(self) -> None:
        """Raises if the last upload has failed."""
        while uploader := self._uploader:
            uploader.join()
        if self._failure:
            raise StorageError(
                f"{self._failure.problem} Nothing is lost: the run is in {self.path}.",
                f"{self._failure.remedy} Then `tunesmith resume {self.remote.url}` on this "
                "machine uploads it.",
            )

    def sweep(self) -> None:
        storage.remove_partial(self._home)

    def _upload_all(self) -> None:
        while True:
            with self._lock:
                job, self._waiting = self._waiting, None
                if job is None:
                    if not self._failure:
                        self._unsent.unlink(missing_ok=True)
                    self._uploader = None
                    return
            try:
                self._upload(*job)
                self._failure = None
            except Exception as error:  # or whoever waits for this thread would wait for ever
                if not isinstance(error, StorageError):
                    error = StorageError(f"An upload has failed: {gist(error)}.", "Mend that.")
                self._failure = error
                log.warning(f"{error.problem} The local copy is kept, and will be sent again.")
            finally:
                shutil.rmtree(job[0], ignore_errors=True)

    def _snapshot(self) -> Path:
        """Training goes on, and may prune a checkpoint while it is still on its way."""
        snapshot = self._home / f"{storage.PARTIAL}{uuid.uuid4().hex[:12]}"
        newest = checkpoints.newest(self.path / _CHECKPOINTS)
        wanted = f"{_CHECKPOINTS}/{newest.name}" if newest else None
        for name in storage.files_under(self.path):
            if _is_needed(name, wanted, finished=(self.path / SUMMARY).exists()):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                copy = shutil.copyfile if name.startswith(_APPENDED) else storage.link
                copy(self.path / name, snapshot / name)
        return snapshot

    def _upload(self, snapshot: Path, keep: int) -> None:
        sizes, names = self.remote.sizes(), storage.files_under(snapshot)
        if self.remote.read(MARKER) not in (None, (snapshot / MARKER).read_bytes()):
            raise StorageError(
                f"{self.remote.url}: another run has taken it.", "Move that one away."
            )
        whole = self._whole_checkpoints(sizes)
        fixed = [*_FIXED, *whole, *(RESULTS.values() if SUMMARY in sizes else ())]
        for name in sorted(names, key=_turn):
            is_fixed = name.startswith(tuple(f"{folder}/" for folder in fixed))
            if not (is_fixed and sizes.get(name) == (snapshot / name).stat().st_size):
                self.remote.put(snapshot / name, name)
        sent = [name.rpartition("/")[0] for name in names if name.endswith(checkpoints.MANIFEST)]
        kept = tuple(f"{one}/" for one in sorted({*whole, *sent}, key=_step)[-keep:])
        old = {n for n in sizes if _PRUNED.match(n)} - {*names}
        # A manifest goes first, so that half of a checkpoint never counts.
        self.remote.delete(sorted((n for n in old if not n.startswith(kept)), key=_turn)[::-1])

    def _whole_checkpoints(self, sizes: dict[str, int]) -> list[str]:
        """Oldest first."""
        whole = []
        for name in sizes:
            folder, _, file = name.rpartition("/")
            if file == checkpoints.MANIFEST and _CHECKPOINT.fullmatch(folder):
                files = (self.remote.read_json(name) or {}).get("files", {})
                if files and all(sizes.get(f"{folder}/{n}") == size for n, size in files.items()):
                    whole.append(folder)
        return sorted(whole, key=_step)

    def _is_the_same_run(self) -> bool:
        marker = self.path / MARKER
        has_begun = marker.exists() and (self.path / CONFIG).exists()
        return has_begun and marker.read_bytes() == self.remote.read(MARKER)

    def _is_as_far(self, finished: bool, newest: str | None, exactly: bool) -> bool:
        if finished or (self.path / SUMMARY).exists():
            return (self.path / SUMMARY).exists()
        own = checkpoints.newest(self.path / _CHECKPOINTS)
        ours, theirs = (_step(str(folder)) if folder else 0 for folder in (own, newest))
        return ours == theirs if exactly else ours >= theirs

    def _carry_over(self, folder: Path) -> None:
        """This may be the process that holds the lock, and that has kept the log for the leader."""
        for name in (LOCK, "run.log"):
            own, fetched = self.path / name, folder / name
            if own.exists() and not (
                fetched.exists() and fetched.stat().st_size > own.stat().st_size
            ):
                fetched.unlink(missing_ok=True)
                storage.link(own, fetched)


def _is_needed(name: str, checkpoint: str | None, finished: bool) -> bool:
    first = name.partition("/")[0]
    if first == _CHECKPOINTS:
        return name.startswith(f"{checkpoint}/")
    if first in RESULTS.values():
        return finished
    return first in (*OURS, MARKER, "lessons") and not name.startswith(WINDOWS)


def _turn(name: str) -> int:
    """Each marker follows all that it vouches for."""
    if name.startswith(_CHECKPOINTS):
        return 3 + name.endswith(checkpoints.MANIFEST)
    return {MARKER: 0, CONFIG: 2, SUMMARY: 5}.get(name, 1)


def _step(folder: str) -> int:
    return int(folder.rpartition("-")[2])

"""A run folder at a URL: written on this machine's disk, and uploaded in the background."""

import logging
import re
import shutil
import threading
import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from tunesmith import shell, storage
from tunesmith.errors import StorageError, gist
from tunesmith.remote import Remote
from tunesmith.runs import checkpoints
from tunesmith.runs.layout import (
    CONFIG,
    EARLIER,
    GITIGNORE,
    INITIAL_ADAPTER,
    LESSONS,
    LOCK,
    MARKER,
    OURS,
    RESULTS,
    SUMMARY,
    WINDOWS,
)

log = logging.getLogger(__name__)

_CHECKPOINTS = "checkpoints"
_CHECKPOINT = re.compile(rf"{_CHECKPOINTS}/step-\d+")
_PRUNED = re.compile(rf"({_CHECKPOINT.pattern}|tensorboard)/")
_FIXED = ("tokens", "architecture", INITIAL_ADAPTER)
_APPENDED = ("metrics.jsonl", "run.log", "tensorboard/")  # so a link to them would go on changing


class Mirror:
    """Keeps a run's local copy, in the cache, in step with the run at a URL."""

    def __init__(self, url: str) -> None:
        self.remote = Remote(url)
        self._home = storage.private_cache("runs") / storage.digest(self.remote.url)
        self.path = self._home / "run"
        self._unsent = self._home / "unsent"  # while it is there, the local copy is the only one
        self._lock = threading.Lock()
        self._waiting: tuple[Path, int] | None = None
        self._uploader: threading.Thread | None = None
        self._failure: StorageError | None = None

    @property
    def has_unsent(self) -> bool:
        return self._unsent.exists()

    @property
    def has_checkpoint(self) -> bool:
        return bool(_uploaded_checkpoints(self.remote.sizes()))

    def fetch(self, exactly: bool) -> None:
        """Download what the run needs to resume, or its result if it has finished.

        A local copy that is further on is kept, unless it must match rank 0's `exactly`.
        """
        self._home.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home / "fetching"):
            sizes = self.remote.sizes()
            self.forget_if_gone(sizes)
            if CONFIG not in sizes:
                return
            finished = SUMMARY in sizes
            uploaded = [] if finished else _uploaded_checkpoints(sizes)
            is_the_same = self._is_the_same_run()
            if is_the_same and self._is_as_far(finished, uploaded, exactly):
                if not self.has_unsent:
                    self.remote.get(CONFIG, self.path / CONFIG)
            else:
                with storage.staged(self.path) as folder:
                    for name in sizes:
                        if _is_needed(name, None, finished):
                            self.remote.get(name, folder / name)
                    self._fetch_checkpoint(folder, uploaded, sizes)
                    if is_the_same:
                        self._carry_over(folder)
                self._unsent.unlink(missing_ok=True)
                return
            if not (self.path / SUMMARY).exists():
                self._fetch_checkpoint(self.path, uploaded, sizes)

    def fetch_checkpoint(self) -> None:
        """Download the newest whole checkpoint, whether or not the run has finished."""
        sizes = self.remote.sizes()
        self._fetch_checkpoint(self.path, _uploaded_checkpoints(sizes), sizes)

    def _fetch_checkpoint(self, run: Path, uploaded: list[str], sizes: dict[str, int]) -> None:
        """Download checkpoints into `run`, newest first, until it has one that is whole.

        Damaged ones stay there, for `checkpoints.newest` to report.
        """
        local = [f"{_CHECKPOINTS}/{one.name}" for one in checkpoints.listed(run / _CHECKPOINTS)]
        for checkpoint in sorted({*uploaded, *local}, key=_step, reverse=True):
            if checkpoint in uploaded and checkpoints.damage(run / checkpoint):
                with storage.staged(run / checkpoint) as folder:
                    for name in sizes:
                        if name.startswith(f"{checkpoint}/"):
                            self.remote.get(name, folder / name.removeprefix(f"{checkpoint}/"))
            if not checkpoints.damage(run / checkpoint):
                return

    def forget_if_gone(self, sizes: dict[str, int]) -> None:
        """Delete the local copy of a run that the user has deleted at its URL."""
        if CONFIG not in sizes and (self.path / CONFIG).exists() and not self._unsent.exists():
            storage.remove(self.path)

    def clear(self, marker: str) -> None:
        """Delete an earlier run at the URL, and claim it with the new run's `marker`."""
        names = self.remote.sizes()
        self.remote.delete(n for own in OURS for n in names if n.partition("/")[0] == own)
        self.remote.write(MARKER, marker.encode())
        self._unsent.touch()

    def send(self, keep: int) -> None:
        """Queue an upload of the folder as it is now, in place of any that has not started."""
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
        """Wait for the queued uploads, and raise if the last one failed."""
        while uploader := self._uploader:
            uploader.join()
        if self._failure:
            raise StorageError(
                f"{self._failure.problem} Nothing is lost: the run is in {self.path}.",
                f"{self._failure.remedy} Then `tunesmith resume {shell.quote(self.remote.url)}` "
                "on this machine uploads it.",
            )

    def sweep(self) -> None:
        """Delete the snapshots that a killed process left behind."""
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
                    error = StorageError(f"An upload has failed: {gist(error)}.", "Fix that cause.")
                self._failure = error
                log.warning(f"{error.problem} The local copy is kept, and will be sent again.")
            finally:
                shutil.rmtree(job[0], ignore_errors=True)

    def _snapshot(self) -> Path:
        """Link the files to upload, since training may prune a checkpoint during its upload."""
        snapshot = self._home / f"{storage.PARTIAL}{uuid.uuid4().hex[:12]}"
        for name in needed_files(self.path):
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
        whole, sent = self._whole_checkpoints(sizes), _uploaded_checkpoints(names)
        for checkpoint in {*sent} & {*whole}:
            manifest = f"{checkpoint}/{checkpoints.MANIFEST}"
            if self.remote.read(manifest) != (snapshot / manifest).read_bytes():
                self.remote.delete([manifest])  # it was damaged, and this step has been redone
                whole.remove(checkpoint)
        fixed = [*_FIXED, *whole, *(RESULTS.values() if SUMMARY in sizes else ())]
        for name in sorted(names, key=_upload_order):
            is_fixed = name.startswith((EARLIER, *(f"{folder}/" for folder in fixed)))
            if not (is_fixed and sizes.get(name) == (snapshot / name).stat().st_size):
                self.remote.put(snapshot / name, name)
        # One that is past this step was found damaged, and must not push out those that are whole.
        ahead = [one for one in whole if sent and _step(one) > _step(sent[0])]
        recent = sorted({*whole, *sent}.difference(ahead), key=_step)[-keep:]
        kept = tuple(f"{one}/" for one in (*recent, *ahead))
        old = {n for n in sizes if _PRUNED.match(n)} - {*names}
        # A manifest goes first, so that half of a checkpoint never counts.
        self.remote.delete(
            sorted((n for n in old if not n.startswith(kept)), key=_upload_order)[::-1]
        )

    def _whole_checkpoints(self, sizes: dict[str, int]) -> list[str]:
        """The uploaded checkpoints whose files all have their listed sizes, oldest first."""
        whole = []
        for folder in _uploaded_checkpoints(sizes):
            manifest = self.remote.read_json(f"{folder}/{checkpoints.MANIFEST}")
            files = (manifest or {}).get("files", {})
            if files and all(sizes.get(f"{folder}/{n}") == size for n, size in files.items()):
                whole.append(folder)
        return whole

    def _is_the_same_run(self) -> bool:
        marker = self.path / MARKER
        has_begun = marker.exists() and (self.path / CONFIG).exists()
        return has_begun and marker.read_bytes() == self.remote.read(MARKER)

    def _is_as_far(self, finished: bool, uploaded: list[str], exactly: bool) -> bool:
        if finished or (self.path / SUMMARY).exists():
            return (self.path / SUMMARY).exists()
        own = checkpoints.listed(self.path / _CHECKPOINTS)
        ours, theirs = (_step(str(folders[-1])) if folders else 0 for folders in (own, uploaded))
        return ours == theirs if exactly else ours >= theirs

    def _carry_over(self, folder: Path) -> None:
        """Link the lock and the log into the new copy, since this process may hold them open."""
        for name in (LOCK, "run.log"):
            own, fetched = self.path / name, folder / name
            if not own.exists():
                continue
            if fetched.exists() and fetched.stat().st_size > own.stat().st_size:
                shutil.copyfile(fetched, own)
            fetched.unlink(missing_ok=True)
            storage.link(own, fetched)


def needed_files(run: Path, *, verified: bool = False) -> list[str]:
    """The files with which another machine can resume the run, or use its result.

    Unless it is to be `verified`, the checkpoint is chosen by its sizes alone, so that it is not
    read again at every save. Whoever fetches it checks its contents.
    """
    saved = reversed(checkpoints.listed(run / _CHECKPOINTS))
    newest = next((one for one in saved if not checkpoints.damage(one, read_files=verified)), None)
    wanted = f"{_CHECKPOINTS}/{newest.name}" if newest else None
    finished = (run / SUMMARY).exists()
    return [name for name in storage.files_under(run) if _is_needed(name, wanted, finished)]


def _uploaded_checkpoints(names: Iterable[str]) -> list[str]:
    """The checkpoint folders among `names` that have their manifest, oldest first."""
    parts = (name.rpartition("/") for name in names)
    folders = (folder for folder, _, file in parts if file == checkpoints.MANIFEST)
    return sorted(filter(_CHECKPOINT.fullmatch, folders), key=_step)


def _is_needed(name: str, checkpoint: str | None, finished: bool) -> bool:
    first = name.partition("/")[0]
    if first == _CHECKPOINTS:
        return name.startswith((f"{checkpoint}/", EARLIER))
    if first in RESULTS.values():
        return finished
    return first in (*OURS, MARKER, LESSONS, GITIGNORE) and not name.startswith(WINDOWS)


def _upload_order(name: str) -> int:
    """A file's place in the upload order: a manifest or marker follows the files that it covers."""
    if name.startswith(_CHECKPOINTS):
        return 3 + name.endswith(checkpoints.MANIFEST)
    return {MARKER: 0, CONFIG: 2, SUMMARY: 5}.get(name, 1)


def _step(folder: str) -> int:
    return int(folder.rpartition("-")[2])

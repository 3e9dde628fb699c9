"""A run folder at a URL: written on this machine's disk, and uploaded in the background."""

import logging
import re
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from tunesmith import shell, storage
from tunesmith.errors import StorageError, gist
from tunesmith.remote import Remote
from tunesmith.runs import checkpoints, layout
from tunesmith.runs.checkpoints import MANIFEST, step_of
from tunesmith.runs.layout import CHECKPOINTS, CONFIG, EARLIER, MARKER, OURS, RESULTS, SUMMARY

log = logging.getLogger(__name__)

_CHECKPOINT = re.compile(rf"{CHECKPOINTS}/step-\d+")
_PRUNED = re.compile(rf"({_CHECKPOINT.pattern}|tensorboard)/")
_UNCHANGING = ("tokens", "architecture", layout.INITIAL_ADAPTER)
_APPENDED = ("metrics.jsonl", "run.log", "tensorboard/")  # so a link to them would go on changing


class Mirror:
    """Keeps a run's local copy, in the cache, in step with the run at a URL."""

    def __init__(self, url: str) -> None:
        self.remote = Remote(url)
        self.home = storage.private_cache("runs") / storage.digest(self.remote.url)
        self.path = self.home / "run"
        self.unsent = self.home / "unsent"  # this file exists while the URL is behind the copy
        self._lock = threading.Lock()
        self._waiting: tuple[Path, int] | None = None
        self._uploader: threading.Thread | None = None
        self._failure: StorageError | None = None

    @property
    def has_checkpoint(self) -> bool:
        return bool(_checkpoints_in(self.remote.sizes()))

    def list_files(self) -> dict[str, int]:
        """The size of each file at the URL. If the run was deleted there, so is the local copy."""
        sizes = self.remote.sizes()
        if CONFIG not in sizes and (self.path / CONFIG).exists() and not self.unsent.exists():
            storage.remove(self.path)
        return sizes

    def fetch(self, exactly: bool) -> None:
        """Download what the run needs to resume, or its result if it has finished.

        A local copy that is further on is kept, unless it must match rank 0's `exactly`.
        """
        with storage.explained(self.path, storage.OTHER_CACHE), FileLock(self.home / "fetching"):
            if CONFIG not in (sizes := self.list_files()):
                return
            if not (self._is_the_same_run() and self._is_as_far(sizes, exactly)):
                self._replace_copy(sizes)
            elif not self.unsent.exists():
                self.remote.get(CONFIG, self.path / CONFIG)
            if not (self.path / SUMMARY).exists():
                self.fetch_checkpoint()

    def fetch_checkpoint(self) -> None:
        """Download checkpoints, newest first, until the copy has one that is whole.

        Damaged ones stay there, for `checkpoints.newest` to report.
        """
        sizes = self.remote.sizes()
        uploaded = _checkpoints_in(sizes)
        local = [f"{CHECKPOINTS}/{one.name}" for one in checkpoints.listed(self.path / CHECKPOINTS)]
        for checkpoint in sorted({*uploaded, *local}, key=step_of, reverse=True):
            if checkpoint in uploaded and checkpoints.damage(self.path / checkpoint):
                with storage.staged(self.path / checkpoint) as folder:
                    for name in sizes:
                        if name.startswith(f"{checkpoint}/"):
                            self.remote.get(name, folder / name.removeprefix(f"{checkpoint}/"))
            if not checkpoints.damage(self.path / checkpoint):
                return

    def clear(self, marker: str) -> None:
        """Delete an earlier run at the URL, and claim the place with the new run's `marker`."""
        names = self.remote.sizes()
        for own in OURS:
            self.remote.delete(name for name in names if name.partition("/")[0] == own)
        self.remote.write(MARKER, marker.encode())
        self.unsent.touch()

    def send(self, keep: int) -> None:
        """Queue an upload of the folder as it is now, in place of any that has not started."""
        self.unsent.touch()
        snapshot = storage.partial_name(self.home)  # training may prune a checkpoint in mid-upload
        for name in needed_files(self.path):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copyfile if name.startswith(_APPENDED) else storage.link
            copy(self.path / name, snapshot / name)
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

    def _upload_all(self) -> None:
        while upload := self._next_upload():
            try:
                self._upload(*upload)
                self._failure = None
            except Exception as error:  # or whoever waits for this thread would wait for ever
                if not isinstance(error, StorageError):
                    error = StorageError(f"An upload has failed: {gist(error)}.", "Fix that cause.")
                self._failure = error
                log.warning(f"{error.problem} The local copy is kept, and will be sent again.")
            shutil.rmtree(upload[0], ignore_errors=True)

    def _next_upload(self) -> tuple[Path, int] | None:
        with self._lock:
            upload, self._waiting = self._waiting, None
            if upload is None:
                if not self._failure:
                    self.unsent.unlink(missing_ok=True)
                self._uploader = None
            return upload

    def _upload(self, snapshot: Path, keep: int) -> None:
        """Send the files that the URL lacks, and then prune its checkpoints to `keep`."""
        sizes, names = self.remote.sizes(), storage.files_under(snapshot)
        if self.remote.read(MARKER) not in (None, (snapshot / MARKER).read_bytes()):
            raise StorageError(f"{self.remote.url}: another run has taken it.", "Move that run.")
        whole = {one for one in _checkpoints_in(sizes) if self._is_whole(one, sizes)}
        sent = _checkpoints_in(names)
        for checkpoint in whole.intersection(sent):
            manifest = f"{checkpoint}/{MANIFEST}"
            if self.remote.read(manifest) != (snapshot / manifest).read_bytes():
                self.remote.delete([manifest])  # it was damaged, and this step has been redone
                whole.remove(checkpoint)

        unchanging = [*_UNCHANGING, *whole, *(RESULTS.values() if SUMMARY in sizes else ())]
        for name in sorted(names, key=_upload_order):
            is_unchanging = name.startswith((EARLIER, *(f"{folder}/" for folder in unchanging)))
            if not (is_unchanging and sizes.get(name) == (snapshot / name).stat().st_size):
                self.remote.put(snapshot / name, name)

        # One that is past this step was found damaged, and must not push out those that are whole.
        ahead = {one for one in whole if sent and step_of(one) > step_of(sent[0])}
        recent = sorted(whole.union(sent) - ahead, key=step_of)[-keep:]
        kept = tuple(f"{one}/" for one in (*recent, *ahead))
        old = [name for name in sizes.keys() - names if _PRUNED.match(name)]
        old.sort(key=_upload_order, reverse=True)  # so that half of a checkpoint never counts
        self.remote.delete(name for name in old if not name.startswith(kept))

    def _is_whole(self, checkpoint: str, sizes: dict[str, int]) -> bool:
        """Whether an uploaded checkpoint's files all have the sizes that its manifest lists."""
        files = (self.remote.read_json(f"{checkpoint}/{MANIFEST}") or {}).get("files", {})
        return bool(files) and all(sizes.get(f"{checkpoint}/{n}") == files[n] for n in files)

    def _is_the_same_run(self) -> bool:
        marker = self.path / MARKER
        has_begun = marker.exists() and (self.path / CONFIG).exists()
        return has_begun and marker.read_bytes() == self.remote.read(MARKER)

    def _is_as_far(self, sizes: dict[str, int], exactly: bool) -> bool:
        if (self.path / SUMMARY).exists() or SUMMARY in sizes:
            return (self.path / SUMMARY).exists()
        ours = max(map(step_of, checkpoints.listed(self.path / CHECKPOINTS)), default=0)
        theirs = max(map(step_of, _checkpoints_in(sizes)), default=0)
        return ours == theirs if exactly else ours >= theirs

    def _replace_copy(self, sizes: dict[str, int]) -> None:
        """Download the run afresh, without its checkpoints."""
        # This process may hold the lock and the log open, so the new copy gets those very files.
        held_open = (layout.LOCK, "run.log") if self._is_the_same_run() else ()
        with storage.staged(self.path) as folder:
            for name in sizes:
                if _is_needed(name, None, SUMMARY in sizes):
                    self.remote.get(name, folder / name)
            for name in storage.contents(self.path).intersection(held_open):
                own, fetched = self.path / name, folder / name
                if sizes.get(name, 0) > own.stat().st_size:
                    shutil.copyfile(fetched, own)
                fetched.unlink(missing_ok=True)
                storage.link(own, fetched)
        self.unsent.unlink(missing_ok=True)


def needed_files(run: Path, *, verified: bool = False) -> list[str]:
    """The files with which another machine can resume the run, or use its result.

    Unless it is to be `verified`, the checkpoint is chosen by its sizes alone, so that it is not
    read again at every save. Whoever fetches it checks its contents.
    """
    saved = reversed(checkpoints.listed(run / CHECKPOINTS))
    newest = next((one for one in saved if not checkpoints.damage(one, read_files=verified)), None)
    wanted = f"{CHECKPOINTS}/{newest.name}" if newest else None
    finished = (run / SUMMARY).exists()
    return [name for name in storage.files_under(run) if _is_needed(name, wanted, finished)]


def _checkpoints_in(names: Iterable[str]) -> list[str]:
    """The checkpoint folders among a run's file names that have their manifest, oldest first."""
    folders = [name.rpartition("/")[0] for name in names if name.endswith(f"/{MANIFEST}")]
    return sorted(filter(_CHECKPOINT.fullmatch, folders), key=step_of)


def _is_needed(name: str, checkpoint: str | None, finished: bool) -> bool:
    first = name.partition("/")[0]
    if first == CHECKPOINTS:
        return name.startswith((f"{checkpoint}/", EARLIER))
    if first in RESULTS.values():
        return finished
    is_ours = first in (*OURS, MARKER, layout.LESSONS, layout.GITIGNORE)
    return is_ours and not name.startswith(layout.WINDOWS)


def _upload_order(name: str) -> int:
    """A file's place in the upload order: a manifest or marker follows the files that it covers."""
    if name.startswith(CHECKPOINTS):
        return 3 + name.endswith(MANIFEST)
    return {MARKER: 0, CONFIG: 2, SUMMARY: 5}.get(name, 1)

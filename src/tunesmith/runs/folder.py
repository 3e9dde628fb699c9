"""The run folder: whose it is, who may write it, and where things are in it."""

import json
import logging
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from tunesmith import remote, storage
from tunesmith.config import FORMAT, MEMORY_OPTIONS, RunSettings, Settings, read_config
from tunesmith.errors import RunError, shell_word
from tunesmith.runs import checkpoints, trust
from tunesmith.runs.layout import (
    BEST,
    CHECKPOINTS,
    CONFIG,
    EARLIER,
    GITIGNORE,
    INITIAL_ADAPTER,
    LESSONS,
    LOCK,
    MARKER,
    OURS,
    PINNED,
    REFERENCE,
    RESULTS,
    ROLLOUTS,
    SUMMARY,
    TEACHER,
    WINDOWS,
)
from tunesmith.runs.mirror import Mirror
from tunesmith.runs.relocation import Tracker
from tunesmith.runs.summary import Summary

__all__ = ["RunFolder", "Summary", "fetch_target", "find_weights", "require_finished", "run_around"]

log = logging.getLogger(__name__)


class _Inside:
    """An attribute that is a path inside the folder, wherever that is now."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self._name


class RunFolder:
    """A run's folder on this machine, which for a run at a URL is its local copy."""

    config = _Inside(CONFIG)
    request = _Inside("request.yaml")
    checkpoints = _Inside(CHECKPOINTS)
    train_tokens = _Inside("tokens/train")
    eval_tokens = _Inside("tokens/eval")
    seen = _Inside("tokens/seen.bin")  # hashes of what the starting model was trained on
    architecture = _Inside("architecture")  # of a model that starts from scratch
    initial_adapter = _Inside(INITIAL_ADAPTER)  # of a run that trains one further
    best = _Inside(f"{CHECKPOINTS}/{BEST}")  # the best weights so far
    reference = _Inside(REFERENCE)  # the starting model's scores, for DPO and KTO
    teacher = _Inside(TEACHER)  # its top logits, for distillation
    rollouts = _Inside(ROLLOUTS)  # some of GRPO's sampled replies, for the report
    answers = _Inside("answers.json")
    report = _Inside("report.html")
    lessons = _Inside(LESSONS)
    log = _Inside("run.log")

    def __init__(self, path: str | os.PathLike[str], url: str | None = None) -> None:
        """`path` is a folder or a URL. With `url`, it is another host's folder, reached there."""
        self._name = os.fspath(path)
        self._url = self._name if remote.is_url(self._name) else url
        self._mirror = Mirror(self._url) if self._url else None
        self._path = self._mirror.path if self._mirror else storage.local_path(path).absolute()
        self._tracker: Tracker | None = None

    @property
    def path(self) -> Path:
        """Where the folder is. While it is `tracked`, this follows it if it is moved."""
        self._follow()
        return self._path

    @property
    def last_seen(self) -> Path:
        """Where the folder was at the last look, for other threads, which must not follow it."""
        return self._path

    @property
    def name(self) -> str:
        """The folder as the user named it, or where it has moved to."""
        self._follow()
        return self._name

    @property
    def resume_command(self) -> str:
        """The command that goes on with this run, ready for a shell."""
        return f"tunesmith resume {shell_word(self.name)}"

    @property
    def is_remote(self) -> bool:
        return self._mirror is not None

    @property
    def has_unsent(self) -> bool:
        return self._mirror is not None and self._mirror.has_unsent

    @property
    def is_ours(self) -> bool:
        """Whether it is a tunesmith run. A copy without hidden files is known by its contents."""
        has_both = self.config.is_file() and (self.train_tokens / "store.json").is_file()
        return has_both or (self.path / MARKER).exists()

    def check_free(self, overwrite: bool) -> None:
        """Raise unless a new run may start here."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.name} is a file.", "Name a new or empty folder with -o.")
        there = self._mirror.remote.sizes() if self._mirror else {}
        if self._mirror:
            self._mirror.forget_if_gone(there)
        names = storage.without_litter(name.partition("/")[0] for name in there)
        is_foreign = not self.is_ours and storage.contents(self.path) - {LOCK}
        if is_foreign or (names and MARKER not in names):
            raise RunError(
                f"{self.name} is not empty, and is not a tunesmith run.",
                "Name a new or empty folder with -o.",
            )
        if not overwrite and (self._result() or SUMMARY in names):
            raise RunError(
                f"{self.name} holds the result of an earlier run.",
                "Name another folder with -o, or replace that run with --overwrite.",
            )
        if not overwrite and (checkpoints.listed(self.checkpoints) or "checkpoints" in names):
            raise RunError(
                f"{self.name} holds a run that has not finished.",
                f"Go on with `{self.resume_command}`, or start again with --overwrite.",
            )
        if self._mirror:
            self._mirror.remote.check_writable()

    def fetch(self, exactly: bool = False) -> "RunFolder":
        """Bring the local copy of a run at a URL up to date."""
        if self._mirror:
            with storage.explained(self.path, "or point TUNESMITH_CACHE at another folder"):
                self._mirror.fetch(exactly)
        return self

    def send(self, keep: int) -> None:
        """Begin to upload a run at a URL, after which `keep` checkpoints stay there."""
        if self._mirror:
            self._mirror.send(keep)

    def send_and_wait(self) -> None:
        """Upload a run at a URL, and wait until it is there."""
        if self._mirror and self.config.exists():
            self._mirror.send(self.read_settings().run.keep_checkpoints)
            self._mirror.wait()

    def windows(self, for_other_hosts: bool) -> str:
        """The folder or URL in which a stream's tokens wait for the workers."""
        root = self._url.rstrip("/") if self._url and for_other_hosts else self.path
        return f"{root}/{WINDOWS}"

    def would_replace(self, name: str | Path) -> bool:
        """Whether a new run here would delete this path or URL, or a link that leads to it."""
        if remote.is_url(name):
            inside = str(name).removeprefix(f"{self.name.rstrip('/')}/")
            return inside.partition("/")[0] in OURS
        path = Path(name).expanduser().absolute()
        ways = {path.resolve(), *(p.parent.resolve() / p.name for p in (path, *path.parents))}
        run = self.path.resolve()
        return any(way.is_relative_to(run / own) for way in ways for own in OURS)

    def is_named(self, name: str) -> bool:
        """Whether a path or a URL is this folder itself."""
        if remote.is_url(name):
            return name.rstrip("/") == self.name.rstrip("/")
        return self.path.exists() and Path(name).expanduser().resolve() == self.path.resolve()

    @property
    def permissions(self) -> int:
        """The folder's own permissions, as a limit for the files in it."""
        return stat.S_IRWXU | self.path.stat().st_mode & storage.UNRESTRICTED

    @contextmanager
    def protected(self, allowed: int) -> Iterator[None]:
        """Keep the run out of git, and allow it only these permissions.

        The folder's own hide what the block writes, and the files get theirs at the end.
        """
        with suppress(OSError), (self.path / GITIGNORE).open("x") as file:
            file.write("# A tunesmith run, which quotes its training data.\n*\n")
        storage.restrict(self.path, allowed, only=())
        try:
            yield
        finally:
            storage.restrict(self.path, allowed, only=(*OURS, LESSONS, GITIGNORE, MARKER, LOCK))

    @contextmanager
    def requested(self, settings: Settings | None) -> Iterator[None]:
        """Hold the lock while a run starts and goes on, and until it has begun, its request.

        Resume repeats a request that was killed. One that is refused leaves no trace.
        """
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        was_ours = self.is_ours
        with ExitStack() as unlocked, self.locked():
            try:
                if not (self.path / MARKER).exists():
                    (self.path / MARKER).write_text(uuid.uuid4().hex, "ascii")
                if settings:
                    trust.record_own(self.path, settings)
                    storage.write_text(self.request, settings.to_yaml())
                yield
            finally:
                self.request.unlink(missing_ok=True)
                has_weights = self._result() or checkpoints.listed(self.checkpoints)
                if not (was_ours or has_weights or self.config.exists() or self.lessons.exists()):
                    with suppress(OSError):
                        for name in (*OURS, GITIGNORE, MARKER):
                            storage.remove(self.path / name)
                        if os.name == "nt":  # which deletes no lock while anyone holds it
                            unlocked.callback(self._remove_lock_and, made)
                        else:
                            self._remove_lock_and(made)

    def _remove_lock_and(self, empty_folders: list[Path]) -> None:
        with suppress(OSError):
            (self.path / LOCK).unlink(missing_ok=True)
            for path in empty_folders:
                path.rmdir()

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Lock the folder for work that precedes a run. If that leaves nothing, nor does this."""
        self.check_free(overwrite)
        with self.requested(None):
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(
                f"{self.name} is being written by another tunesmith process.",
                "Wait for it to end, or name another folder with -o.",
            ) from None
        try:
            with self.tracked():
                yield
        finally:
            lock.release()

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """Follow the folder if it is moved during the block, so that nothing trained is lost."""
        if self._tracker or self._mirror:
            yield
            return
        self._tracker = Tracker(self._path)
        try:
            yield
        finally:
            self._tracker.close()
            self._tracker = None

    def resumable(self) -> AbstractContextManager[None]:
        """Within the block, a full disk is reported with the command that goes on afterwards."""
        return storage.explained(self.name, f"then go on with `{self.resume_command}`")

    def clear(self) -> None:
        """Make room for a new run. Files that the user has put here stay."""
        marker, path = uuid.uuid4().hex, self.path
        if self._mirror:
            self._mirror.clear(marker)
        for name in OURS:
            storage.remove(path / name)
        storage.write_text(path / MARKER, marker)
        self._remember()
        self.sweep()

    def sweep(self) -> None:
        """Delete what a killed process left half-written."""
        for folder in (self.path, self.checkpoints):
            storage.remove_partial(folder)
        if self._mirror:
            self._mirror.sweep()

    def write_settings(self, settings: RunSettings) -> None:
        """Write `config.yaml`, with which the run has begun."""
        storage.write_text(self.config, settings.to_yaml())
        self._remember()
        self.request.unlink(missing_ok=True)

    def write_pinned(self, names: list[str]) -> None:
        """Note which of the memory options in `config.yaml` are the user's, and not the plan's."""
        if names:
            storage.write_json(self.path / PINNED, {"format": FORMAT, "pinned": names})
        else:
            storage.remove(self.path / PINNED)

    def read_pinned(self) -> list[str]:
        """The memory options that the user has set, and that no later plan may change."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            names = json.loads((self.path / PINNED).read_bytes())["pinned"]
            return sorted(MEMORY_OPTIONS.intersection(names))
        return []

    def read_settings(self) -> RunSettings:
        """The frozen settings in `config.yaml`."""
        self.check_started()
        return RunSettings.parse(read_config(self.config), where=str(self.config))

    def check_started(self) -> None:
        """Raise unless a run has begun here."""
        if not (self.is_ours and self.config.exists()):
            raise RunError(
                f"{self.name}: no run has started there.",
                "Name the folder that `tunesmith train` wrote, or run that command again.",
            )

    def write_summary(self, summary: Summary) -> None:
        """Write `summary.json`, with which the run has finished."""
        storage.write_json(self.path / SUMMARY, {"format": FORMAT, **asdict(summary)})

    def read_summary(self) -> Summary | None:
        """The summary, if the run has finished and still has its result."""
        try:
            summary = Summary.from_json(json.loads((self.path / SUMMARY).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return summary if self._result() else None

    @property
    def has_checkpoint(self) -> bool:
        """Whether it has a checkpoint to go on from, here or at its URL."""
        uploaded = self._mirror is not None and self._mirror.has_checkpoint
        return uploaded or checkpoints.newest(self.checkpoints) is not None

    @property
    def saved_step(self) -> int:
        """The step of the newest whole checkpoint, or 0."""
        newest = checkpoints.newest(self.checkpoints)
        return checkpoints.read_state(newest)["step"] if newest else 0

    def fetch_checkpoint(self) -> None:
        """Download the newest checkpoint of a finished run at a URL, which `fetch` leaves there."""
        if self._mirror:
            self._mirror.fetch_checkpoint()

    def reopen(self, summary: Summary) -> Path:
        """Make a finished run unfinished, to train on. Returns where its result is now kept."""
        result, kept = self.weights(), self.path / f"{EARLIER}{summary.steps}"
        with storage.staged(kept) as copy:
            storage.link_all(result, copy)
        self.send_and_wait()
        if self._mirror:
            self._mirror.remote.delete([SUMMARY, self.report.name])
        for path in (self.report, self.path / SUMMARY, result):
            storage.remove(path)
        return kept

    def weights(self) -> Path:
        """The result, or until there is one, the latest weights."""
        if result := self._result():
            return result
        latest = self.latest()
        log.warning(f"{self.name} has not finished; using its checkpoint {latest.name}.")
        return Path(find_weights(str(latest)))

    def latest(self) -> Path:
        """The newest checkpoint, or the result that the run had at that step, if it had one."""
        if not (newest := checkpoints.newest(self.checkpoints)):
            raise RunError(
                f"{self.name} has no result and no checkpoint yet.",
                f"Finish it with `{self.resume_command}`.",
            )
        earlier = self.path / f"{EARLIER}{checkpoints.read_state(newest)['step']}"
        return earlier if earlier.is_dir() else newest

    def is_its_result(self, weights: str) -> bool:
        """Whether `weights` is the run's result, and not one of its checkpoints."""
        return Path(weights).expanduser().resolve().parent == self.path.resolve()

    def _remember(self) -> None:
        if self._tracker:
            self._tracker.remember()

    def _follow(self) -> None:
        if self._tracker and (found := self._tracker.path()) != self._path:
            self._path, self._name = found, str(found)

    def _result(self) -> Path | None:
        return next((p for name in RESULTS.values() if (p := self.path / name).is_dir()), None)


def fetch_target(target: str) -> str:
    """A run, a checkpoint or a model at a URL, as a folder here. Any other is left as it is."""
    if not remote.is_url(target):
        return target
    if (run := RunFolder(target).fetch()).config.exists():
        return str(run.path)
    if (folder := remote.download(target)) is None:
        raise RunError(f"{target}: there is nothing there.", "Check the URL.")
    return str(folder)


def find_weights(target: str) -> str:
    """The adapter or model inside a run or a checkpoint. Any other target is left as it is."""
    if not os.path.isdir(Path(target).expanduser()):  # noqa: PTH112 (never raises)
        return target
    run = RunFolder(target)
    if run.is_ours:
        return str(run.weights())
    checkpoints.require_whole(run.path)
    if (run.path / checkpoints.MANIFEST).exists():
        return str(run._result() or target)
    return target


def require_finished(target: str) -> None:
    """Raise if `target` is a run with no result. Whatever is made from it would pass for that."""
    local = fetch_target(target)
    if (run := run_around(local)) and run.is_named(local) and not run._result():
        raise RunError(
            f"{target} has not finished, and so has no result.",
            f"Finish it with `tunesmith resume {shell_word(target)}`, or to use it as it is, "
            f"name its checkpoint instead: {shell_word(str(run.latest()))}",
        )


def run_around(target: str) -> RunFolder | None:
    """The run that `target` is, or whose checkpoint or result it is."""
    if not os.path.isdir(path := Path(target).expanduser()):  # noqa: PTH112
        return None
    runs = map(RunFolder, (path.absolute(), *path.absolute().parents[:3]))
    run = next((run for run in runs if run.is_ours and run.config.exists()), None)
    is_its_own = run and (run.path == path.absolute() or run.would_replace(path))
    return run if is_its_own else None

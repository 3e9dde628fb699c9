"""The run folder: where things are in it, who may write it, and finding the run behind a TARGET."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from tunesmith import remote, storage
from tunesmith.config import FORMAT, MEMORY_OPTIONS, RunSettings, Settings, read_config
from tunesmith.errors import RunError, shell_word
from tunesmith.runs import checkpoints, layout, trust
from tunesmith.runs.layout import GITIGNORE, LOCK, MARKER, OURS, SUMMARY
from tunesmith.runs.mirror import Mirror
from tunesmith.runs.relocation import FolderHandle
from tunesmith.runs.summary import Summary

log = logging.getLogger(__name__)

_ANOTHER_FOLDER = "Name a new or empty folder with -o."


class _Inside:
    """An attribute that is a path inside the folder, wherever that is now."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self._name


class RunFolder:
    """A run's folder on this machine, which for a run at a URL is its local copy."""

    config = _Inside(layout.CONFIG)
    request = _Inside("request.yaml")  # what `train` was asked, until the run has begun
    checkpoints = _Inside(layout.CHECKPOINTS)
    train_tokens = _Inside("tokens/train")
    eval_tokens = _Inside("tokens/eval")
    seen = _Inside("tokens/seen.bin")  # hashes of what the starting model was trained on
    architecture = _Inside("architecture")  # of a model that starts from scratch
    initial_adapter = _Inside(layout.INITIAL_ADAPTER)  # of a run that trains one further
    best = _Inside(f"{layout.CHECKPOINTS}/{layout.BEST}")  # the best weights so far
    reference = _Inside(layout.REFERENCE)  # the starting model's scores, for DPO and KTO
    teacher = _Inside(layout.TEACHER)  # its top logits, for distillation
    rollouts = _Inside(layout.ROLLOUTS)  # some of GRPO's sampled replies, for the report
    answers = _Inside("answers.json")
    schema = _Inside(layout.SCHEMA)
    report = _Inside("report.html")
    lessons = _Inside(layout.LESSONS)
    log = _Inside("run.log")

    def __init__(self, path: str | os.PathLike[str], url: str | None = None) -> None:
        """`path` is a folder or a URL. With `url`, it is another host's folder, reached there."""
        self._name = os.fspath(path)
        self.url = self._name if remote.is_url(self._name) else url
        self.mirror = Mirror(self.url) if self.url else None
        self.is_remote = self.mirror is not None
        # Other threads read this in place of `path`, since they must not follow the folder.
        self.last_seen = self.mirror.path if self.mirror else storage.local_path(path).absolute()
        self._handle: FolderHandle | None = None

    @property
    def path(self) -> Path:
        """Where the folder is. While it is `tracked`, this follows it if it is moved."""
        self._follow()
        return self.last_seen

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
    def is_ours(self) -> bool:
        """Whether it is a tunesmith run. A copy without hidden files is known by its contents."""
        has_both = self.config.is_file() and (self.train_tokens / "store.json").is_file()
        return has_both or (self.path / MARKER).exists()

    @property
    def result(self) -> Path | None:
        """The folder of the trained adapter or model, once the run has finished."""
        candidates = (self.path / name for name in layout.RESULTS.values())
        return next(filter(Path.is_dir, candidates), None)

    @property
    def has_checkpoint(self) -> bool:
        """Whether it has a checkpoint to go on from, here or at its URL."""
        is_uploaded = self.mirror is not None and self.mirror.has_checkpoint
        return is_uploaded or checkpoints.newest(self.checkpoints) is not None

    @property
    def has_unsent(self) -> bool:
        """Whether the run is at a URL, which lacks some of the local copy."""
        return self.mirror is not None and self.mirror.unsent.exists()

    def fetch(self, exactly: bool = False) -> "RunFolder":
        """Bring the local copy of a run at a URL up to date."""
        if self.mirror:
            self.mirror.fetch(exactly)
        return self

    def send(self, keep: int) -> None:
        """Begin to upload a run at a URL, after which `keep` checkpoints stay there."""
        if self.mirror:
            self.mirror.send(keep)

    def send_and_wait(self) -> None:
        """Upload a run at a URL, and wait until it is there."""
        if self.mirror and self.config.exists():
            self.mirror.send(self.read_settings().run.keep_checkpoints)
            self.mirror.wait()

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

    @contextmanager
    def protected(self, allowed: int) -> Iterator[None]:
        """Keep the run out of git, and allow it only these permissions.

        The folder is limited at once, which hides what the block writes, and the files at the end.
        """
        with suppress(OSError), (self.path / GITIGNORE).open("x") as file:
            file.write("# A tunesmith run, which quotes its training data.\n*\n")
        storage.restrict(self.path, allowed, only=())
        try:
            yield
        finally:
            names = (*OURS, layout.LESSONS, GITIGNORE, MARKER, LOCK)
            storage.restrict(self.path, allowed, only=names)

    @contextmanager
    def claimed(self, overwrite: bool, request: Settings | None = None) -> Iterator[None]:
        """Lock the folder for a new run. Remove it afterwards if nothing was written.

        The `request` is kept until the run has begun, so that `resume` can repeat it after a kill.
        """
        self.check_free(overwrite)
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        was_ours = self.is_ours
        with ExitStack() as after_unlocking, self.locked():
            try:
                if not (self.path / MARKER).exists():
                    (self.path / MARKER).write_text(uuid.uuid4().hex, "ascii")
                self.check_free(overwrite)  # another process may have finished here meanwhile
                if request:
                    trust.record_own(self.path, request)
                    storage.write_text(self.request, request.to_yaml())
                yield
            finally:
                self.request.unlink(missing_ok=True)
                has_weights = self.result or checkpoints.listed(self.checkpoints)
                if not (was_ours or has_weights or self.config.exists() or self.lessons.exists()):
                    if os.name == "nt":  # which deletes no lock while anyone holds it
                        after_unlocking.callback(self._remove, made)
                    else:
                        self._remove(made)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock when its holder dies."""
        try:
            lock = FileLock(self.path / LOCK, blocking=False).acquire()
        except Timeout:
            raise RunError(
                f"{self.name} is being written by another tunesmith process.",
                "Wait for it to end, or name another folder with -o.",
            ) from None
        with lock, self.tracked():
            yield

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """Follow the folder if it is moved during the block, so that nothing trained is lost."""
        if self._handle or self.mirror:
            yield
            return
        self._handle = FolderHandle(self.last_seen)
        try:
            yield
        finally:
            self._handle.close()
            self._handle = None

    def resumable(self) -> AbstractContextManager[None]:
        """Within the block, a full disk is reported with the command that goes on afterwards."""
        return storage.explained(self.name, f"then go on with `{self.resume_command}`")

    def clear(self) -> None:
        """Make room for a new run. Files that the user has put here stay."""
        marker, path = uuid.uuid4().hex, self.path
        if self.mirror:
            self.mirror.clear(marker)
        for name in OURS:
            storage.remove(path / name)
        storage.write_text(path / MARKER, marker)
        if self._handle:
            self._handle.remember()
        self.sweep()

    def sweep(self) -> None:
        """Delete what a killed process left half-written."""
        storage.remove_partial(self.path)
        storage.remove_partial(self.checkpoints)
        if self.mirror:
            storage.remove_partial(self.mirror.home)

    def write_settings(self, settings: RunSettings) -> None:
        """Write `config.yaml`, with which the run has begun."""
        storage.write_text(self.config, settings.to_yaml())
        if self._handle:
            self._handle.remember()
        self.request.unlink(missing_ok=True)

    def read_settings(self) -> RunSettings:
        """The frozen settings in `config.yaml`. Raises unless a run has begun here."""
        if not (self.is_ours and self.config.exists()):
            raise RunError(
                f"{self.name}: no run has started there.",
                "Name the folder that `tunesmith train` wrote, or run that command again.",
            )
        return RunSettings.parse(read_config(self.config), where=str(self.config))

    def write_pinned(self, names: list[str]) -> None:
        """Note which of the memory options in `config.yaml` are the user's, and not the plan's."""
        if names:
            storage.write_json(self.path / layout.PINNED, {"format": FORMAT, "pinned": names})
        else:
            storage.remove(self.path / layout.PINNED)

    def read_pinned(self) -> list[str]:
        """The memory options that the user has set, and that no later plan may change."""
        stored = storage.read_json(self.path / layout.PINNED) or {}
        return sorted(MEMORY_OPTIONS.intersection(stored.get("pinned", ())))

    def write_summary(self, summary: Summary) -> None:
        """Write `summary.json`, with which the run has finished."""
        storage.write_json(self.path / SUMMARY, {"format": FORMAT, **asdict(summary)})

    def read_summary(self) -> Summary | None:
        """The summary, if the run has finished and still has its result."""
        if self.result and (stored := storage.read_json(self.path / SUMMARY)):
            with suppress(TypeError):  # it lacks a field
                return Summary.from_json(stored)
        return None

    def require_summary(self) -> Summary:
        """The summary of a run that has just been trained to its end."""
        summary = self.read_summary()
        assert summary, f"{self.name} has no summary"
        return summary

    def reopen(self, summary: Summary) -> Path:
        """Make a finished run unfinished, to train on. Returns where its result is now kept."""
        result, kept = self.weights(), self.path / f"{layout.EARLIER}{summary.steps}"
        with storage.staged(kept) as copy:
            storage.link_all(result, copy)
        self.send_and_wait()
        if self.mirror:
            self.mirror.remote.delete([SUMMARY, self.report.name])
        for path in (self.report, self.path / SUMMARY, result):
            storage.remove(path)
        return kept

    def weights(self) -> Path:
        """The result, or until there is one, the latest weights."""
        if self.result:
            return self.result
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
        earlier = self.path / f"{layout.EARLIER}{checkpoints.step_of(newest)}"
        return earlier if earlier.is_dir() else newest

    def check_free(self, overwrite: bool) -> None:
        """Raise unless a new run may be written here."""
        if self.path.is_file():
            raise RunError(f"{self.name} is a file.", _ANOTHER_FOLDER)
        files = self.mirror.list_files() if self.mirror else {}
        at_url = storage.without_litter(name.partition("/")[0] for name in files)
        is_foreign = not self.is_ours and storage.contents(self.path) - {LOCK}
        if is_foreign or (at_url and MARKER not in at_url):
            problem = f"{self.name} is not empty, and is not a tunesmith run."
            raise RunError(problem, _ANOTHER_FOLDER)
        if not overwrite and (self.result or SUMMARY in at_url):
            raise RunError(
                f"{self.name} holds the result of an earlier run.",
                "Name another folder with -o, or replace that run with --overwrite.",
            )
        if not overwrite and (checkpoints.listed(self.checkpoints) or layout.CHECKPOINTS in at_url):
            raise RunError(
                f"{self.name} holds a run that has not finished.",
                f"Go on with `{self.resume_command}`, or start again with --overwrite.",
            )
        if self.mirror:
            self.mirror.remote.check_writable()

    def _remove(self, made_folders: list[Path]) -> None:
        with suppress(OSError):
            for name in (*OURS, GITIGNORE, MARKER, LOCK):
                storage.remove(self.path / name)
            for path in made_folders:
                path.rmdir()

    def _follow(self) -> None:
        if self._handle and (found := self._handle.path()) != self.last_seen:
            self.last_seen, self._name = found, str(found)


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
    folder = RunFolder(target)
    if folder.is_ours:
        return str(folder.weights())
    checkpoints.require_whole(folder.path)
    is_a_checkpoint = (folder.path / checkpoints.MANIFEST).exists()
    return str(folder.result) if is_a_checkpoint and folder.result else target


def require_finished(target: str) -> None:
    """Raise if `target` is a run with no result, so that its checkpoint cannot pass for one."""
    local = fetch_target(target)
    if (run := run_around(local)) and run.is_named(local) and not run.result:
        raise RunError(
            f"{target} has not finished, and so has no result.",
            f"Finish it with `tunesmith resume {shell_word(target)}`, or to use it as it is, "
            f"name its checkpoint instead: {shell_word(str(run.latest()))}",
        )


def run_around(target: str) -> RunFolder | None:
    """The run that `target` is, or whose checkpoint or result it is."""
    path = Path(target).expanduser().absolute()
    if os.path.isdir(path):  # noqa: PTH112
        for run in map(RunFolder, (path, *path.parents[:3])):
            if run.is_ours and run.config.exists():
                return run if run.path == path or run.would_replace(path) else None
    return None

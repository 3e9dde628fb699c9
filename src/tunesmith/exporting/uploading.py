"""An export to a URL or to the Hub: written and checked on this machine, and then uploaded."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub

from tunesmith import progress, remote, storage
from tunesmith.config import ExportOptions
from tunesmith.errors import ExportError, gist
from tunesmith.exporting.destination import RECORD, check_names

_UNFINISHED = "tunesmith-upload.json"  # names what a killed upload may have left
_HUBS_OWN = {".gitattributes"}


@contextmanager
def placed(output: str, options: ExportOptions) -> Iterator[Path]:
    """Where to write. A destination that cannot be written is refused first."""
    to_the_hub = output.startswith("hf://")
    if options.public and not to_the_hub:
        raise ExportError(f"{output} is not on the Hub.", "Leave --public out.")
    if not (to_the_hub or remote.is_url(output)):
        yield storage.local_path(output)
        return
    folder, _, name = output.rstrip("/").rpartition("/")
    is_a_file = name.lower().endswith(".gguf") and not to_the_hub
    store = _Repository(output, options) if to_the_hub else _Bucket(folder if is_a_file else output)
    if is_a_file:
        _check_file(store, name, options.overwrite)
    else:
        ours = [*_listed(store, RECORD), *_listed(store, _UNFINISHED)]
        check_names(output, store.names(), ours, options.overwrite)
    store.check_writable()
    storage.cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=storage.cache_folder()) as scratch:
        yield Path(scratch, name)
        if isinstance(store, _Bucket) and is_a_file:
            store.put_beside(Path(scratch), name)
        else:
            store.replace_with(Path(scratch, name))


class _Bucket:
    def __init__(self, url: str) -> None:
        self._remote = remote.Remote(url)
        self.url, self.read = self._remote.url, self._remote.read

    def names(self) -> set[str]:
        return storage.without_litter(self._remote.sizes())

    def check_writable(self) -> None:
        self._remote.check_writable()

    def replace_with(self, folder: Path) -> None:
        """The record goes first and comes last, so that half of an export never looks whole."""
        old, new = self.names(), storage.files_under(folder)
        self._remote.write(_UNFINISHED, json.dumps({"files": sorted(old.union(new))}).encode())
        self._remote.delete(sorted(old - {_UNFINISHED}, key=lambda name: name != RECORD))
        self._put(folder, sorted(new, key=lambda name: (name == RECORD, name == "config.json")))
        self._remote.delete([_UNFINISHED])

    def put_beside(self, folder: Path, file: str) -> None:
        """Its Modelfile takes the file's name, since the folder may hold others."""
        (folder / "Modelfile").rename(folder / f"{file[:-5]}.Modelfile")
        self._put(folder, sorted(storage.files_under(folder), key=lambda name: name == file))

    def _put(self, folder: Path, names: list[str]) -> None:
        with progress.task("Uploading", len(names)) as task:
            for name in names:
                self._remote.put(folder / name, name)
                task.advance()
        sizes = self._remote.sizes()
        if short := [n for n in names if sizes.get(n) != (folder / n).stat().st_size]:
            self._remote.delete([RECORD])
            raise ExportError(f"{self.url}/{short[0]} did not arrive whole.", "Export again.")


class _Repository:
    """It changes in one commit, so it needs no marker."""

    def __init__(self, url: str, options: ExportOptions) -> None:
        self.url, self._id, self._is_public = url, url.removeprefix("hf://"), options.public
        self._api = huggingface_hub.HfApi()

    def names(self) -> set[str]:
        with self._explained():
            if not self._api.repo_exists(self._id):
                return set()
            return set(self._api.list_repo_files(self._id)) - _HUBS_OWN

    def read(self, name: str) -> bytes | None:
        if name not in self.names():
            return None
        with self._explained():
            return Path(self._api.hf_hub_download(self._id, name)).read_bytes()

    def check_writable(self) -> None:
        with self._explained():
            created = self._api.create_repo(self._id, private=not self._is_public, exist_ok=True)
            self._id = created.repo_id
            is_private = self._api.model_info(self._id).private
        if not (is_private or self._is_public):
            raise ExportError(
                f"{self.url} is there already, and is public.",
                "Add --public to publish this model, or name another repository.",
            )

    def replace_with(self, folder: Path) -> None:
        new = storage.files_under(folder)
        with self._explained():
            changes: list[Any] = [
                *(huggingface_hub.CommitOperationAdd(name, folder / name) for name in new),
                *map(huggingface_hub.CommitOperationDelete, sorted(self.names().difference(new))),
            ]
            self._api.create_commit(self._id, changes, commit_message="Export with tunesmith")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (hub.HFValidationError, hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
            raise ExportError(
                f"{self.url} cannot be written: {gist(error)}.",
                "Name it as hf://user/repo, and run `hf auth login` with a token that may write.",
            ) from None


def _listed(store: _Bucket | _Repository, record: str) -> list[str]:
    try:
        return [record, *json.loads(store.read(record) or b"")["files"]]
    except (ValueError, KeyError, TypeError):
        return []


def _check_file(store: _Bucket | _Repository, name: str, overwrite: bool) -> None:
    stem = name[:-5]
    if not overwrite and (taken := store.names() & {name, f"{stem}.Modelfile", f"{stem}.md"}):
        raise ExportError(
            f"{store.url}/{min(taken)} is there already.",
            "Name another file with -o, or replace it with --overwrite.",
        )

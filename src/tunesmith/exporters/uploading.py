"""An export to a URL or to the Hub: written and checked on this machine, and then uploaded."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub

from tunesmith import progress, remote, storage
from tunesmith.config import ExportOptions
from tunesmith.data.prompting import Prompting
from tunesmith.errors import ExportError, gist
from tunesmith.exporters.destination import CARD_MARK, RECORD, check_names, hide_private, plain_name

log = logging.getLogger(__name__)

_UNFINISHED = "tunesmith-upload.json"  # names what a killed upload may have left
_SOUND = (None, "learned", "unproven")
_HUBS_OWN = {".gitattributes"}


@contextmanager
def placed(
    output: str,
    kind: str,
    options: ExportOptions,
    verdict: str | None,
    trained: Prompting,
) -> Iterator[Path]:
    """Yield the local path to write to, and upload it afterwards if `output` is a URL.

    A remote destination that cannot be written is refused before any work is done. So is a model
    whose `verdict` says that training failed. `trained` is what its chat template will hold.
    """
    to_the_hub = output.startswith("hf://")
    if options.public and not to_the_hub:
        raise ExportError(f"{output} is not on the Hub.", "Leave --public out.")
    if not (to_the_hub or remote.is_url(output)):
        yield storage.local_path(output)
        return
    if verdict not in _SOUND and not options.allow_failed:
        raise ExportError(
            f"The verdict on this model's training is `{verdict}`, so it was not uploaded.",
            "Train it again as the verdict advises, or add --allow-failed to upload it as it is.",
        )
    folder, _, name = output.rstrip("/").rpartition("/")
    is_a_file = kind == "gguf" and name.lower().endswith(".gguf") and not to_the_hub
    store = _Repository(output, options) if to_the_hub else _Bucket(folder if is_a_file else output)
    if is_a_file:
        _check_file(store, name, options.overwrite)
    else:
        ours = [*_listed(store, RECORD), *_listed(store, _UNFINISHED)]
        check_names(output, store.names(), ours, options.overwrite)
    store.check_writable()
    held = {"system prompt": trained.system, "tools": trained.tools}
    if named := " and ".join(name for name, value in held.items() if value):
        log.warning(
            f"The chat template holds the run's {named}, for all to see who can read "
            f'{remote.shown(output)}. To leave a system prompt out, add --system "".'
        )
    storage.cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=storage.cache_folder()) as scratch:
        if isinstance(store, _Bucket) and is_a_file:
            # With that name taken, its Modelfile is named after it, for the folder may hold others.
            (taken := Path(scratch, "Modelfile")).touch()
            yield Path(scratch, name)
            taken.unlink()
            store.put_beside(Path(scratch), name)
        else:
            yield (written := Path(scratch, re.sub(r"(?i)\.gguf$", "", name)))
            hide_private(written)
            store.replace_with(written)


class _Bucket:
    """A destination at an fsspec URL."""

    def __init__(self, url: str) -> None:
        self._remote = remote.Remote(url)
        self.url, self.read = self._remote.url, self._remote.read

    def names(self) -> set[str]:
        return storage.without_litter(self._remote.sizes())

    def check_writable(self) -> None:
        self._remote.check_writable()

    def replace_with(self, folder: Path) -> None:
        """Upload `folder`. The record is deleted first and written last, to mark a whole export."""
        old, new = self.names(), storage.files_under(folder)
        self._remote.write(_UNFINISHED, json.dumps({"files": sorted(old.union(new))}).encode())
        self._remote.delete(sorted(old - {_UNFINISHED}, key=lambda name: name != RECORD))
        self._put(folder, sorted(new, key=lambda name: (name == RECORD, name == "config.json")))
        self._remote.delete([_UNFINISHED])

    def put_beside(self, folder: Path, file: str) -> None:
        self._put(
            folder,
            sorted(
                storage.files_under(folder), key=lambda name: (name == file, name[-3:] != ".md")
            ),
        )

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
    """A destination on the Hub. It changes in one commit, so an upload is never half done."""

    def __init__(self, url: str, options: ExportOptions) -> None:
        self.url, self._id, self._is_public = url, url.removeprefix("hf://"), options.public
        self._api = huggingface_hub.HfApi()
        if not re.fullmatch(r"[^/]+/[^/]+", self._id):  # the Hub would guess whose it is
            raise ExportError(f"{url} is not a repository's name.", "Name it as hf://user/repo.")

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
            self._api.create_repo(self._id, private=not self._is_public, exist_ok=True)
            is_private = self._api.model_info(self._id).private
        if not (is_private or self._is_public):
            raise ExportError(
                f"{self.url} is there already, and is public.",
                "Add --public to publish this model, or name another repository.",
            )
        if is_private and self._is_public:  # its history would be published with it
            log.warning(
                f"{self.url} is there already and stays private: --public applies only to a new "
                "repository. Change its visibility in its settings on the Hub."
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
    """Raise unless a GGUF export's three names are free, or its card shows an earlier export."""
    stem = plain_name(name[: -len(".gguf")])
    if not (taken := store.names() & {name, f"{stem}.Modelfile", f"{stem}.md"}):
        return
    if CARD_MARK.encode() not in (store.read(f"{stem}.md") or b""):
        problem = f"{store.url}/{min(taken)} is there already, and no export wrote it."
        raise ExportError(problem, "Name another file with -o.")
    if not overwrite:
        raise ExportError(
            f"{store.url}/{name} is an earlier export.", "Replace it with --overwrite."
        )

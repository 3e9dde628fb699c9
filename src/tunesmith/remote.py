"""Files at an fsspec URL, such as `s3://bucket/run`, and telling URLs, Hub ids and paths apart."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import tenacity
from filelock import FileLock

from tunesmith import progress, storage
from tunesmith.errors import StorageError, gist

RETRY_SECONDS = (1.0, 4.0, 15.0)  # the pauses between attempts to write

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_WEB = ("http://", "https://")
_REMEDY = "Check the URL, the connection and your credentials."
_FROM_FIRST_WILDCARD = re.compile(r"/?[^/]*[*?\[].*")
# Of language models, only GPT-2's have no owner.
_HUB_ID = re.compile(r"(?a)\w[\w.-]*/\w[\w.-]*|(distil)?gpt2(-medium|-large|-xl)?")
_USUAL_FOLDER = re.compile(
    r"(data(set)?|corpus|doc|input|run|out(put)?|result|model|adapter|checkpoint|export|save|tmp)s?"
)
_FILE_NAME = re.compile(
    r"(?i).*\.(jsonl?|ndjson|[ct]sv|tab|ya?ml|parquet|arrow|feather|xlsx?|h(df)?5|txt|md|pdf|docx?"
    r"|x?html?|ipynb|py|gguf|safetensors|bin|pt|zip|gz|bz2|xz|zst)"
)


def is_url(name: object) -> bool:
    """Whether a name is an fsspec URL. `hf://` names a Hub repository, and does not count."""
    return isinstance(name, str) and bool(re.match(r"(?!hf://)\w{2,}://", name))


def hub_id_of(name: str) -> str | None:
    """The Hub id in a MODEL or DATA that is not on disk, or None if it may be a mistyped path.

    A path can be private, so it is never sent to the Hub. `hf://` always names the Hub.
    """
    if name.startswith("hf://"):
        return name.removeprefix("hf://")
    if not _HUB_ID.fullmatch(name) or _FILE_NAME.fullmatch(name):
        return None
    owner, _, rest = name.partition("/")
    here = storage.contents(Path())
    alike = difflib.get_close_matches(owner, here, n=len(here) + 1, cutoff=0.75)
    is_a_typo = any(os.path.exists(Path(other, rest)) for other in alike)  # noqa: PTH110
    return None if owner in here or is_a_typo or _USUAL_FOLDER.fullmatch(owner) else name


def shown(url: str) -> str:
    """A URL as it may be shown or stored: without a web link's query, which may be a secret."""
    return url.partition("?")[0] if url.startswith(_WEB) else url


class Remote:
    """A folder, a file or a glob pattern at a URL. Its methods take names relative to the URL.

    An object store cannot rename, so callers write the file that marks completion last.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        self.url, scheme = shown(url).rstrip("/"), url.partition("://")[0]
        if re.match(r"\w+://[^/]*:[^/]*@", url):
            raise StorageError(
                f"A {scheme}:// URL holds a password, which the run would keep and show.",
                "Leave it out, and put it in fsspec's config or in your client's own.",
            )
        try:
            self._files, self.path = fsspec.core.url_to_fs(url.rstrip("/"))
        except ImportError as error:
            package = _PACKAGES.get(scheme)
            remedy = f"Install it with: pip install {package}" if package else f"{gist(error)}."
            raise StorageError(f"{self.url} needs a library that is missing.", remedy) from None
        except Exception as error:
            raise StorageError(f"{self.url} cannot be opened: {gist(error)}.", _REMEDY) from None
        self._root = self.path if url.startswith(_WEB) else _FROM_FIRST_WILDCARD.sub("", self.path)

    def listing(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of each file, by name. If the URL is one file, its name is empty."""

        def find() -> Any:
            self._files.invalidate_cache()
            if self.url.startswith(_WEB):
                return {self.path: self._files.info(self.path)}
            search = self._files.find if self._root == self.path else self._files.glob
            return search(self.path, detail=True)

        files = {}
        for key, details in (self._retried("listed", find, may_be_missing=True) or {}).items():
            name = key.lstrip("/").removeprefix(self._root.strip("/")).lstrip("/")
            leaves_the_folder = ".." in re.split(r"[/\\]", name)  # a key can be any text
            if details["type"] == "file" and not key.endswith("/") and not leaves_the_folder:
                files[name] = details
        return files

    def sizes(self) -> dict[str, int]:
        return {name: details["size"] for name, details in self.listing().items()}

    def read(self, name: str) -> bytes | None:
        read = partial(self._files.cat_file, self._at(name))
        return self._retried("read", read, may_be_missing=True)  # type: ignore[no-any-return]

    def read_json(self, name: str) -> Any:
        """A file's JSON value, or None if it is missing or only partly written."""
        with suppress(ValueError):
            return json.loads(self.read(name) or b"")

    def get(self, name: str, path: Path) -> None:
        with storage.staged_files(path.parent, [path.name]) as staging:
            copy = str(staging / path.name)
            self._retried("read", lambda: self._files.get_file(self._at(name), copy))

    def write(self, name: str, data: bytes, pauses: Sequence[float] | None = None) -> None:
        self._retried("written", lambda: self._files.pipe_file(self._made(name), data), pauses)

    def put(self, path: Path, name: str) -> None:
        self._retried("written", lambda: self._files.put_file(str(path), self._made(name)))

    def delete(self, names: Iterable[str]) -> None:
        """Delete these files in order, passing over any that is missing."""
        for name in names:
            remove = partial(self._files.rm_file, self._at(name))
            self._retried("written", remove, may_be_missing=True)

    def check_writable(self) -> None:
        trial = storage.partial_name(Path()).name
        self.write(trial, b".", pauses=())
        self.delete([trial])

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}" if name else str(self._root)

    def _made(self, name: str) -> str:
        """A file's path, with its folder made. On an object store that would create the bucket."""
        if not self._files.async_impl:
            self._files.makedirs(self._files._parent(self._at(name)), exist_ok=True)
        return self._at(name)

    def _retried(
        self,
        verb: str,
        work: Callable[[], Any],
        pauses: Sequence[float] | None = None,
        may_be_missing: bool = False,
    ) -> Any:
        """Call `work`, and again after each pause if it fails. `verb` is for the error message."""
        if pauses is None:
            pauses = RETRY_SECONDS if verb == "written" else [1.0]
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Exception)
            & tenacity.retry_if_not_exception_type((FileNotFoundError, PermissionError)),
            stop=tenacity.stop_after_attempt(len(pauses) + 1),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, pauses or [0])),
            reraise=True,
        )
        try:
            return retrying(work)
        except Exception as error:  # each store's client has its own classes
            if may_be_missing and isinstance(error, FileNotFoundError):
                return None
            cause = gist(error).replace(self.path, shown(self.path))
            raise StorageError(f"{self.url} cannot be {verb}: {cause}.", _REMEDY) from None


def download(url: str) -> Path | None:
    """Download a file or a folder into the cache, skipping files that have not changed."""
    remote = Remote(url)
    if not (listing := remote.listing()):
        return None
    home = storage.private_cache("downloads") / storage.digest(url)
    last_part = PurePosixPath(remote.path).name.partition("?")[0]
    root = home / (re.sub(r"[^\w.-]", "_", last_part)[-100:].lstrip(".") or "data")
    record = home / ".versions.json"
    with storage.explained(home, storage.OTHER_CACHE), FileLock(home / ".lock"):
        versions = storage.read_json(record) or {}
        for name in {*versions, *storage.files_under(root)} - listing.keys():
            storage.remove(root / name)
        for name, details in progress.track(f"Fetching {remote.url}", listing.items()):
            copy = root / name
            if not (copy.exists() and versions.get(name) == _version(copy, details)):
                remote.get(name, copy)
                versions[name] = _version(copy, details)
        storage.write_json(record, {name: versions[name] for name in listing})
    return root


def _version(copy: Path, details: dict[str, Any]) -> str:
    """A hash that changes when the remote file does, or when its local copy is damaged."""
    return storage.digest(details, storage.checksum(copy))
